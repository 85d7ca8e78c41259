#include "codegen/grouped.h"

#include "ir/ops/experts.h"

Grouped kernel_grouped(const Kernel *k) {
    const Node *node = group_anchor(k->group), *x = node->in[ROUTED_X];
    DType rounding = (DType)node->attrs[GROUPED_ROUNDING].i,
          second = rounding == F32 ? node->in[ROUTED_WEIGHTS]->dtype : rounding;
    return (Grouped){.is_outer = node->op == &op_grouped_outer,
                     .experts = node_size(node->in[GROUPED_STARTS]) - 1,
                     .rows = x->shape.dims[0],
                     .choices = x->shape.dims[1],
                     .inputs = shape_last(x->shape),
                     .outputs = shape_last(node->shape),
                     .factors = x->dtype == second ? second : F32};
}

static void print_operand(Printer *p, int operand) {
    const LibraryArg *arg = &p->kernel->library_args.items[operand];
    print_line(p, "{%s, %" PRId64 ", {%" PRId64 ", %" PRId64 ", %" PRId64 "}},",
               arg_format(&p->kernel->args.items[operand]).text, arg->first, arg->strides[0], arg->strides[1],
               arg->strides[2]);
}

void print_grouped_shape(Printer *p) {
    const Grouped g = kernel_grouped(p->kernel);
    print_line(p, "%d, %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ", %" PRId64 ",", g.is_outer,
               g.experts, g.rows, g.choices, g.inputs, g.outputs);
    print_operand(p, ROUTED_X);
    print_operand(p, ROUTED_WEIGHTS);
    print_line(p, "FORMAT_%s,", dtype_names[group_anchor(p->kernel->group)->attrs[GROUPED_ROUNDING].i]);
}

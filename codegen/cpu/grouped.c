// The CPU's products for experts: how many choices they take at once, and how they multiply.
#include "codegen/grouped.h"

#include "codegen/cpu/cpu.h"
#include "codegen/cpu/templates/blocking.h"

enum { GATHERED_FLOATS = 1 << 20 };

// In decoding an expert has a row or two, and reading its weights is all the work.
static bool is_thin(const Kernel *k, Grouped g) {
    const int64_t *strides = k->library_args.items[1].strides;
    int64_t serial_terms = strides[2] == 1 ? g.inputs : g.inputs / WIDEST_LANES;
    return !g.is_outer && (g.rows <= THIN_ROWS || g.rows * g.choices <= 2 * g.experts) &&
           (strides[1] == 1 || strides[2] == 1) && serial_terms <= THIN_LONGEST_SUM;
}

static int64_t matmul_floats(Grouped g, int64_t together, Multiplier by) {
    return g.is_outer ? matmul_scratch(g.inputs, g.outputs, ceil_div(together, by.terms), 0).end
                      : matmul_scratch(together, g.outputs, ceil_div(g.inputs, by.terms), 0).end;
}

void print_grouped_kernel(Printer *p, KernelInfo *info) {
    const Kernel *k = p->kernel;
    const Grouped g = kernel_grouped(k);
    const Multiplier by = choose_multiplier(k, g.factors == BF16);
    bool thin = is_thin(k, g);
    int64_t widths = gathered_stride(g.inputs) + (g.is_outer ? gathered_stride(g.outputs) : 0);
    int64_t most = thin ? THIN_ROWS : min64(max64(GATHERED_FLOATS / widths, WIDEST_TILE), BLOCK_ROWS);
    int64_t together = min64(most, g.rows * g.choices);
    int64_t for_matmul =
        thin ? together * (THIN_COLUMNS + padded(g.inputs, WIDEST_LANES)) : matmul_floats(g, together, by);
    info->scratch_bytes = (together * widths + for_matmul) * (int64_t)sizeof(float);
    info->multiplier = by.name;
    info->multiplies = true;
    info->streams = thin;
    info->parts_each = 2;
    info->pieces = g.is_outer ? g.experts * ceil_div(g.inputs, WIDEST_TILE)
                              : ceil_div(g.rows * g.choices, WIDEST_TILE) * ceil_div(g.outputs, WIDEST_TILE);
    info->nanoseconds = k->bytes / FROM_MEMORY + k->flops / MATMUL_FLOPS / by.terms;
    print_line(p, "#include \"grouped.h\"");
    print_line(p, "static const GroupedCall " SYMBOL_MARK "_shape = {");
    if (!thin) print_line(p, ".multiplier = &by_%s,", by.name);
    print_line(p, ".together = %" PRId64 ",", together);
    print_line(p, ".shape = {");
    print_grouped_shape(p);
    print_line(p, "},");
    print_line(p, "};");
    print_template_call(p, info, "grouped", NULL);
}

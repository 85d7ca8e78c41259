// The experts' products once their choices have been sorted. Their work is that of the choices.
#include <string.h>

#include "ir/ops/experts.h"
#include "ir/ops/rules.h"

static int64_t expert_count(const Node *z) { return node_size(z->in[GROUPED_STARTS]) - 1; }

static bool infer_grouped(Builder *b, Node *z) {
    Shape x = z->in[ROUTED_X]->shape, second = z->in[ROUTED_WEIGHTS]->shape;
    const Node *order = z->in[GROUPED_ORDER], *starts = z->in[GROUPED_STARTS];
    Shape by_choice = shape_with(x, 2, shape_last(second)),
          by_expert = SHAPE(expert_count(z), shape_last(x), shape_last(second));
    bool is_outer = z->op == &op_grouped_outer;
    bool fits = x.rank == 3 && shape_equal(second, is_outer ? by_choice : by_expert) &&
                dtype_is_float(z->in[ROUTED_X]->dtype) && dtype_is_float(z->in[ROUTED_WEIGHTS]->dtype) &&
                order->dtype == I32 && shape_equal(order->shape, SHAPE(shape_span(x, 0, 2))) &&
                starts->dtype == I32 && starts->shape.rank == 1 && expert_count(z) > 0 &&
                dtype_is_float((DType)z->attrs[GROUPED_ROUNDING].i);
    return (fits || REJECT(b, "the operands of %s do not fit each other", z->op->name)) &&
           set_type(z, F32, is_outer ? by_expert : by_choice);
}

static void add_choice(const Evaluation *e, int64_t expert, int64_t choice) {
    int64_t inputs = shape_last(e->node->in[ROUTED_X]->shape), outputs = shape_last(e->node->shape);
    DType rounding = (DType)e->node->attrs[GROUPED_ROUNDING].i;
    for (int64_t i = 0; i < inputs; i++)
        for (int64_t j = 0; j < outputs; j++) {
            int64_t of_expert = (expert * inputs + i) * outputs + j, of_choice = choice * outputs + j;
            bool is_outer = e->node->op == &op_grouped_outer;
            Scalar second = e->in[ROUTED_WEIGHTS][is_outer ? of_choice : of_expert];
            if (rounding != F32) second = scalar_cast(second, F32, rounding);
            e->out[is_outer ? of_expert : of_choice].f += e->in[ROUTED_X][choice * inputs + i].f * second.f;
        }
}

static void evaluate_grouped(const Evaluation *e) {
    const Scalar *order = e->in[GROUPED_ORDER], *starts = e->in[GROUPED_STARTS];
    int64_t choices = node_size(e->node->in[GROUPED_ORDER]);
    for (int64_t expert = 0; expert < expert_count(e->node); expert++)
        for (int64_t at = max64(starts[expert].i, 0); at < min64(starts[expert + 1].i, choices); at++)
            if (order[at].i >= 0 && order[at].i < choices) add_choice(e, expert, order[at].i);
}

// The kernels widen and round as they read, so no step makes a copy of all the experts.
static Node *simplify_grouped(Builder *b, const Node *z) {
    Node *in[GROUPED_STARTS + 1];
    memcpy(in, z->in, (size_t)z->count * sizeof *in);
    bool has_weights = z->op == &op_grouped_matmul;
    Node *x = half_behind(b, in[ROUTED_X]), *second = (has_weights ? narrow_behind : half_behind)(b, in[1]);
    Node *base = beneath_views(in[ROUTED_WEIGHTS]);
    bool rounds = has_weights && base->op == &op_cast && dtype_is_half(base->dtype) &&
                  dtype_is_float(base->in[0]->dtype) && z->attrs[GROUPED_ROUNDING].i == F32;
    if (!x && !second && !rounds) return NULL;
    if (x) in[ROUTED_X] = x;
    if (second || rounds)
        in[ROUTED_WEIGHTS] = rounds ? viewed_like(b, in[ROUTED_WEIGHTS], base->in[0]) : second;
    return emit(
        b, (Call){z->op, z->count, in, ATTRS(rounds ? int_attr(base->dtype) : z->attrs[GROUPED_ROUNDING])});
}

static int64_t grouped_flops(const Node *z) {
    return capped(2.0 * (double)node_size(z->in[ROUTED_X]) * (double)shape_last(z->shape));
}

static Arrangement grouped_arrangement(int slot) {
    return slot == ROUTED_X || slot == ROUTED_WEIGHTS ? ANY_STRIDES : DENSE;
}

#define GROUPED(op_name, its_operands)                                                                       \
    {                                                                                                        \
        op_name, KIND_LIBRARY, TAKES({"rounding", ATTR_WORD, F32, .words = element_names}),                  \
            .operands = (its_operands), .infer = infer_grouped, .gradient = not_differentiable,              \
            .simplify = simplify_grouped, .evaluate = evaluate_grouped,                                      \
            .library = {LAUNCH_AS_GROUPED, .flops = grouped_flops, .arrangement = grouped_arrangement},      \
    }

const Op op_grouped_matmul = GROUPED("grouped_matmul", "x, weights, order, starts");
const Op op_grouped_outer = GROUPED("grouped_outer", "x, y, order, starts");

const Op *const grouped_ops[] = {&op_grouped_matmul, &op_grouped_outer, NULL};

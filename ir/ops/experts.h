// Routed experts. Each row has a few *choices*, and each choice names the expert whose matrix it meets.
//
// Until ranks and micro-batches have divided the rows, a product is one of the two routed ops. It then
// decomposes into a sort of its choices by expert, and one of the two grouped ops, which have kernels.
#pragma once

#include "ir/build.h"

// routed_matmul: x [rows, choices, in] by weights [experts, in, out] gives [rows, choices, out].
// routed_outer: x [rows, choices, in] by y [rows, choices, out] gives a sum for each expert, [experts, in,
// out]. A choice of an expert that does not exist counts as zeros, which is how a rank passes over the
// others'.
extern const Op op_routed_matmul, op_routed_outer, op_grouped_matmul, op_grouped_outer;

enum { ROUTED_X, ROUTED_WEIGHTS, ROUTED_Y = ROUTED_WEIGHTS, ROUTED_EXPERTS };
// Expert e has the choices from order[starts[e]] to before order[starts[e + 1]].
enum { GROUPED_ORDER = ROUTED_EXPERTS, GROUPED_STARTS };

// Attributes. A product that is summed adds up each row's choices, and is [rows, out].
enum { ROUTED_SUMMED, OUTER_EXPERTS = ROUTED_SUMMED, GROUPED_ROUNDING = ROUTED_SUMMED };

static inline bool is_routed(const Node *node) {
    return node->op == &op_routed_matmul || node->op == &op_routed_outer;
}
static inline bool sums_choices(const Node *node) {
    return node->op == &op_routed_matmul && node->attrs[ROUTED_SUMMED].i;
}

// What models call. Both take x, weight and experts first, and have one attribute.
extern const Op op_expert_linear, op_mix_experts;
enum { EXPERTS_TRANSPOSED };
enum { MIX_SHARES = ROUTED_EXPERTS + 1 };

// What the ops that read or write at computed positions share.
#pragma once

#include "ir/ops/rules.h"

// Whether `index` has the shape of `x`, except along `axis`.
MUST_USE bool check_indexes(Builder *b, const Node *x, const Node *index, int axis);
// The element of `x` that element i of the index selects.
int64_t selected(const Node *x, const Node *index, const Scalar *ids, int axis, int64_t i);
// The `allows_split` rule of an op that indexes its first operand.
bool table_allows(const Node *y, Split split);

// As ir_check_index, but an empty index fits any axis, even an empty one.
Node *ir_checked_places(Builder *b, Node *ids, int64_t bound);
// One place for each slice along `axis`, as an index of that shape.
Node *ir_spread_places(Builder *b, Node *places, Shape shape, int axis);
// The slices of x at those places, which must be in range.
Node *ir_take_slices(Builder *b, Node *x, Node *places, int axis);

// Scatters that replace an element, or keep the larger or smaller one, or multiply. Only the first has a
// gradient.
extern const Op op_scatter, op_scatter_max, op_scatter_min, op_scatter_mul;
// `op` is one of those, or op_scatter_add. The values broadcast to the index.
Node *ir_scatter(Builder *b, const Op *op, Node *base, Node *index, Node *values, int axis);
// What a model gives as the source of a scatter into x, in x's type.
Node *ir_source_for(Builder *b, const Node *x, Node *source);

// Shorthands for building nodes. Pointwise ones broadcast their operands, but do not promote types.
#pragma once

#include "ir/builder.h"
#include "model/batch_rows.h"

// A set of axes, with bit i for axis i.
typedef uint32_t Axes;
static inline Axes axis_bit(int axis) { return UINT32_C(1) << axis; }
static inline Axes all_axes(const Node *x) { return axis_bit(x->shape.rank) - 1; }
static inline Axes last_axis(const Node *x) { return axis_bit(x->shape.rank) >> 1; }
Axes reduced_axes(const Node *reduction);

// `op` is op_input, op_param, op_state or op_setting.
Node *ir_stored(Builder *b, const Op *op, int index, TensorSpec spec);
// One rank's rows of an input, and which rows a node of op_input has.
Node *ir_input_rows(Builder *b, const Node *whole, BatchRows rows, int64_t runs);
BatchRows input_rows(const Node *input);
// What generation keeps from one step to the next.
Node *ir_cache(Builder *b, int64_t offset, Shape shape, DType dtype);
Node *ir_full_scalar(Builder *b, Shape shape, DType dtype, Scalar value);
// A 64-bit integer stays exact in an integer type, here and in the shorthands that take a constant.
Node *ir_full(Builder *b, Shape shape, DType dtype, long double value);
static inline Node *ir_like(Builder *b, const Node *x, long double value) {
    return ir_full(b, x->shape, x->dtype, value);
}
// In place of an operand that a library op does without.
static inline Node *ir_absent(Builder *b, DType dtype) { return ir_full(b, SCALAR_SHAPE, dtype, 0); }
Node *ir_constant(Builder *b, const double *values, int count);
// Each element's position in row-major order, as i32 if that is enough.
Node *ir_positions(Builder *b, Shape shape);
// Each element's coordinate along `axis`.
Node *ir_coordinates(Builder *b, Shape shape, int axis);

Node *ir_unary(Builder *b, const Op *op, Node *x);
Node *ir_binary(Builder *b, const Op *op, Node *x, Node *y);
Node *ir_where(Builder *b, Node *condition, Node *x, Node *y);
Node *ir_cast(Builder *b, Node *x, DType dtype);
// A cast that tpcc adds itself. Gradients pass through it unrounded, and it is applied beneath any views.
Node *ir_convert(Builder *b, Node *x, DType dtype);
// Applies the chain of views that ends in `x` to `base` instead.
Node *viewed_like(Builder *b, const Node *x, Node *base);
// The half-precision value that x is a widened view of, viewed alike; or NULL.
Node *half_behind(Builder *b, Node *x);
// The same, or the blocks that it is a view of.
Node *narrow_behind(Builder *b, Node *x);
// From f32 to a parameter's or optimizer state's type. bf16 rounds randomly, so that it is right on average.
Node *ir_round_for_storage(Builder *b, Node *x, DType dtype);
// Uniform in [0, 1), different for each call, seed and step.
Node *ir_uniform(Builder *b, Shape shape);

static inline Node *ir_neg(Builder *b, Node *x) { return ir_unary(b, &op_neg, x); }
static inline Node *ir_exp(Builder *b, Node *x) { return ir_unary(b, &op_exp, x); }
static inline Node *ir_log(Builder *b, Node *x) { return ir_unary(b, &op_log, x); }
static inline Node *ir_sqrt(Builder *b, Node *x) { return ir_unary(b, &op_sqrt, x); }
static inline Node *ir_detach(Builder *b, Node *x) { return ir_unary(b, &op_detach, x); }
static inline Node *ir_add(Builder *b, Node *x, Node *y) { return ir_binary(b, &op_add, x, y); }
static inline Node *ir_sub(Builder *b, Node *x, Node *y) { return ir_binary(b, &op_sub, x, y); }
static inline Node *ir_mul(Builder *b, Node *x, Node *y) { return ir_binary(b, &op_mul, x, y); }
static inline Node *ir_div(Builder *b, Node *x, Node *y) { return ir_binary(b, &op_div, x, y); }
static inline Node *ir_square(Builder *b, Node *x) { return ir_mul(b, x, x); }
// x OP constant
static inline Node *ir_with(Builder *b, const Op *op, Node *x, long double y) {
    return ir_binary(b, op, x, ir_like(b, x, y));
}
// constant OP x
static inline Node *ir_from(Builder *b, long double x, const Op *op, Node *y) {
    return ir_binary(b, op, ir_like(b, y, x), y);
}
static inline Node *ir_scale(Builder *b, Node *x, double factor) { return ir_with(b, &op_mul, x, factor); }
// An offset of 0 leaves x as it is, even at -0.
static inline Node *ir_shift(Builder *b, Node *x, double offset) {
    return offset == 0 ? x : ir_with(b, &op_add, x, offset);
}
static inline Node *ir_keep_if(Builder *b, Node *condition, Node *x) {
    return ir_where(b, condition, x, ir_like(b, x, 0));
}
static inline Node *ir_zero_if(Builder *b, Node *condition, Node *x) {
    return ir_where(b, condition, ir_like(b, x, 0), x);
}

Node *ir_reshape(Builder *b, Node *x, Shape shape);
Node *ir_broadcast(Builder *b, Node *x, Shape shape);
Node *ir_permute(Builder *b, Node *x, const int64_t *order);
Node *ir_transpose(Builder *b, Node *x, int axis0, int axis1);
// Swaps the last two axes.
static inline Node *ir_mt(Builder *b, Node *x) {
    return ir_transpose(b, x, x->shape.rank - 2, x->shape.rank - 1);
}
// These two take matrices.
bool is_transpose(const Node *x);
Node *without_transposes(Node *x);
Node *ir_slice(Builder *b, Node *x, int axis, int64_t start, int64_t end);
Node *ir_strided_slice(Builder *b, Node *x, int axis, int64_t start, int64_t end, int64_t step);
// Element (i, j, ...) is element offset + i * strides[0] + j * strides[1] + ... of x, in row-major order.
Node *ir_strided(Builder *b, Node *x, Shape shape, const int64_t *strides, int64_t offset);
Node *ir_flip(Builder *b, Node *x, int axis);
Node *ir_cat(Builder *b, Node *const *parts, int count, int axis);
// Zeros before and after x along `axis`.
Node *ir_pad(Builder *b, Node *x, int axis, int64_t before, int64_t after);

// Reductions keep their axes, with size 1.
Node *ir_reduce(Builder *b, const Op *op, Node *x, Axes axes);
static inline Node *ir_sum(Builder *b, Node *x, Axes axes) { return ir_reduce(b, &op_sum, x, axes); }
Node *ir_mean(Builder *b, Node *x, Axes axes);
// The sum of every element, as a scalar.
static inline Node *ir_total(Builder *b, Node *x) {
    return ir_reshape(b, ir_sum(b, x, all_axes(x)), SCALAR_SHAPE);
}
// Reduces a matrix's rows in blocks: row i of the result joins rows [i * block, (i + 1) * block).
Node *ir_reduce_blocks(Builder *b, const Op *op, Node *x, int64_t block);

// log_softmax is shifted - log_total. A loss that needs one element of it can subtract after picking.
typedef struct {
    Node *shifted, *log_total;
} LogSoftmax;
LogSoftmax ir_log_softmax(Builder *b, Node *x, Axes axes);

// out[i] = decay[i] * out[i - 1] + x[i] along `axis`.
Node *ir_scan(Builder *b, Node *x, Node *decay, int axis);
// The same ids as i32. One outside [0, bound) is an error when the step runs.
Node *ir_check_index(Builder *b, Node *ids, int64_t bound);
Node *ir_gather(Builder *b, Node *x, Node *index, int axis);
Node *ir_scatter_add(Builder *b, Node *base, Node *index, Node *values, int axis);
// The cache with those elements replaced. Of two values for one place, the later stays.
Node *ir_write_cache(Builder *b, Node *cache, Node *index, Node *values, int axis);
// A library op's result; the first is the node itself.
Node *ir_result(Builder *b, Node *x, int index);
// A flat result, for the peer in that place.
Node *ir_collective(Builder *b, Collective collective, int place, Node *x);
// The same value, computed here and not by its readers. With `apart`, it starts a kernel of its own.
Node *ir_pin(Builder *b, Node *x, bool apart);
// Nodes that are made between these two are in a new loop, unless they would be the same in every turn.
void ir_open_loop(Builder *b, int64_t turns);
void ir_close_loop(Builder *b);
Node *ir_carry(Builder *b, Node *first);
Node *ir_next(Builder *b, Node *carry, Node *value);
Node *ir_part(Builder *b, Node *rows);
Node *ir_stack(Builder *b, Node *x);
// The number of the turn, from 0, as an i32 scalar.
Node *ir_turn(Builder *b);
// The batch axes must be equal.
Node *ir_matmul(Builder *b, Node *x, Node *y);

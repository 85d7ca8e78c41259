// What the files of the op table share.
#pragma once

#include "ir/build.h"

// Each file's ops, NULL-terminated.
extern const Op *const source_ops[], *const unary_ops[], *const binary_ops[], *const logic_ops[];
extern const Op *const activation_ops[], *const view_ops[], *const cat_ops[], *const reduce_ops[];
extern const Op *const scan_ops[], *const index_ops[], *const matmul_ops[], *const norm_ops[];
extern const Op *const dropout_ops[], *const attention_ops[], *const sequence_ops[], *const loss_ops[];

extern const Op *const select_ops[], *const precision_ops[], *const gemm_ops[], *const collective_ops[];
extern const Op *const convolution_ops[], *const loop_ops[], *const custom_gradient_ops[],
                                                                 *const fp8_ops[], *const generation_ops[];
extern const Op *const window_ops[], *const pooling_ops[], *const interpolate_ops[], *const pad_ops[];
extern const Op *const channel_norm_ops[],
    *const recurrence_ops[], *const rounding_ops[], *const scatter_ops[], *const slices_ops[];
extern const Op *const rearrange_ops[], *const running_ops[], *const embedding_bag_ops[], *const draws_ops[];
extern const Op *const experts_ops[], *const grouped_ops[], *const gated_recurrence_ops[],
                                                                *const causal_conv_ops[];

// Turns a possibly negative axis of a tensor of rank `rank` into one in [0, rank).
MUST_USE bool resolve_axis(Builder *b, int64_t given, int rank, int *axis);
// The axes in a `dim` attribute; all of them if it is absent or empty.
MUST_USE bool resolve_axes(Builder *b, const Attr *dim, int rank, Axes *axes);
MUST_USE bool resolve_shape(Builder *b, const Attr *attr, Shape *shape);
MUST_USE bool require_float(Builder *b, const Node *x, const char *what);
MUST_USE bool require_integer(Builder *b, const Node *x, const char *what);
// Gives `node` a type, and returns true.
bool set_type(Node *node, DType dtype, Shape shape);
// A scalar as a vector of one element, since PyTorch lets a scalar have axis 0.
Node *at_least_1d(Builder *b, Node *x);

// Shape rules for pointwise ops, by the types that they take.
bool infer_float(Builder *b, Node *node);
bool infer_number(Builder *b, Node *node);
bool infer_comparison(Builder *b, Node *node);
bool infer_logic(Builder *b, Node *node);
// Emits the call as it is, broadcasting its operands.
Node *lower_pointwise(Builder *b, const Call *call);
Node *fold_constants(Builder *b, const Node *node);
Node *pass_gradient(Builder *b, Node *node, Node *g, int operand);
// The factor rule of an op whose every axis divides, in all its tensors alike.
int every_axis(const Node *node, int slot, int axis);

// Whether simplifying it must keep the sign of a zero. The model's own values do; gradients and updates,
// which are full of zeros that passes made, need not.
static inline bool keeps_signs_of_zeros(const Node *node) {
    return node->dtype == F32 && (node->phase == PHASE_FORWARD || node->recomputed);
}

// The sum of two concatenations that are cut alike, or of a value and a scatter into zeros; or NULL.
Node *simplify_sum_of_cats(Builder *b, Node *x, Node *y);
Node *simplify_sum_with_scatter(Builder *b, Node *x, Node *y);

// Less its mean over those axes, and over its deviation there.
Node *ir_normalize(Builder *b, Node *x, Axes axes, double eps);

// A new i32 scalar that differs by seed, by step and from every other key.
Node *ir_random_key(Builder *b);
// Uniform in [0, 1). The kernels' random_uniform computes the same.
double random_uniform(int64_t key, int64_t position);
MUST_USE bool require_probability(Builder *b, const Attr *attr, const char *what);

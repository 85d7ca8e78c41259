// Convolution in the IR. Three tensors take part, all with their channels last:
//
//     image     [batch, positions..., groups, inputs]
//     weights   [groups, outputs, taps..., inputs]
//     response  [batch, windows..., groups, outputs]
//
// Each is a sum of products of the other two, so three ops make up a convolution, its transpose, and all
// their gradients. Weights that are a result have their inputs before their taps, as a parameter does.
#pragma once

#include "ir/build.h"

enum { MOST_WINDOW_AXES = 3 };

typedef enum { CONV_IMAGE, CONV_WEIGHTS, CONV_RESPONSE, CONV_ROLES } ConvolutionRole;

// Tap t of window w lies at the position w * stride + t * dilation - padding. Outside the image are zeros.
typedef struct {
    int64_t positions, taps, windows, stride, dilation, padding;
} WindowAxis;

typedef struct {
    ConvolutionRole result;
    int64_t batch, groups, inputs, outputs;
    int64_t pieces;    // of a sum for the weights: each takes a share of the windows, and has its own result
    bool has_epilogue; // as a matmul has: its kernel hands each row of channels to the ops that are fused
                       // with it
    int axis_count;
    WindowAxis axes[MOST_WINDOW_AXES];
} Convolution;

// By the role of their result.
extern const Op convolve_ops[CONV_ROLES];

static inline bool is_convolution(const Node *node) {
    return node->op->library.launch == LAUNCH_AS_CONVOLUTION;
}
static inline bool is_depthwise(const Convolution *c) { return c->inputs == 1 && c->outputs == 1; }

Convolution convolution_of(const Node *node);
static inline bool takes_epilogue(const Node *node) {
    return node->op->kind == KIND_MATMUL || (is_convolution(node) && convolution_of(node).has_epilogue);
}
// The product of that tensor's positions, taps or windows.
int64_t convolution_extent(const Convolution *c, ConvolutionRole role);
// The operands are the other two tensors, in the order of their roles.
Node *ir_convolve(Builder *b, const Convolution *c, Node *first, Node *second);

// From weights as a result to weights as an operand.
Node *ir_inputs_last(Builder *b, Node *weights);
// From [batch, channels, ...] to [batch, ..., channels], and back.
Node *ir_channels_last(Builder *b, Node *x);
Node *ir_channels_first(Builder *b, Node *x);

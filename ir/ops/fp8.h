// What passes need of the FP8 ops. Every operand here is a bf16 matrix.
#pragma once

#include "ir/build.h"

extern const Op op_fp8_matmul;

static inline bool is_product(const Node *node) {
    return node->op == &op_matmul || node->op == &op_fp8_matmul;
}

// Of a linear layer's forward pass.
Node *ir_fp8_matmul(Builder *b, Node *x, Node *y);
DType fp8_operand_format(const Node *node, int operand);
// One f32, which is infinite if an element is not finite.
Node *ir_fp8_scale(Builder *b, Node *matrix, DType format);
// The values that FP8 would give it, still in bf16.
Node *ir_round_to_fp8(Builder *b, Node *matrix, DType format);
Node *ir_pack_fp8(Builder *b, Node *matrix, Node *scale, DType format);

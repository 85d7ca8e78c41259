// What the experts' kernels are told, on any target. ir/ops/experts.h says what they compute.
#pragma once

#include "types.h"

enum { GROUPED_X, GROUPED_SECOND, GROUPED_ORDER, GROUPED_STARTS, GROUPED_RESULT }; // arguments

typedef struct {
    Format format;
    i64 first; // the element of its argument that it starts at, which for blocks may be inside one
    i64 strides[3];
} GroupedOperand;

typedef struct {
    int is_outer;
    i64 experts, rows, choices, inputs, outputs;
    GroupedOperand x, second; // the weights, or of an outer product y
    Format rounding;          // of the weights, as they are read
} GroupedShape;

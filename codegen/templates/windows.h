// What a convolution's kernel is told, on any target. The tensors are those of ir/ops/convolve.h.
#pragma once

#include "types.h"

typedef enum { CONV_IMAGE, CONV_WEIGHTS, CONV_RESPONSE, CONV_ROLES } ConvolutionRole;

// Tap t of window w lies at the position w * stride + t * dilation - padding.
typedef struct {
    i64 positions, taps, windows, stride, dilation, padding;
} WindowAxis;

// There are always three axes. Of fewer, the first is OUTER and the second INNER. A *line* runs along INNER.
enum { OUTER, MIDDLE, INNER, WINDOW_AXES };

typedef struct {
    ConvolutionRole result;
    i64 batch, groups, inputs, outputs, pieces;
    i64 positions, taps, windows; // over all the axes
    WindowAxis axes[WINDOW_AXES];
    Format formats[CONV_ROLES];
} ConvolutionShape;

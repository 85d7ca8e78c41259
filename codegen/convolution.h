// What both back ends print of a convolution.
#pragma once

#include "codegen/body.h"
#include "ir/ops/convolve.h"

static inline Convolution kernel_convolution(const Kernel *k) {
    return convolution_of(group_anchor(k->group));
}
bool multiplies_in(const Kernel *k, DType dtype);
// The members of a ConvolutionShape.
void print_convolution_shape(Printer *p);

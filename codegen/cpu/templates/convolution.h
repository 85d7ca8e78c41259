// What a kernel for a convolution includes, unless it is depthwise.
#pragma once

#include "kernel.h"
#include "windows.h"

typedef struct {
    const Multiplier *multiplier;
    i64 windows, taps; // that are gathered together
    i64 band;          // positions along the first axis that are folded into together
    ConvolutionShape shape;
} ConvolutionCall;

void run_convolution(const ConvolutionCall *call, void *const *args, int part, int parts, float *scratch);
void run_winograd(const ConvolutionShape *s, void *const *args, int part, int parts, float *scratch);

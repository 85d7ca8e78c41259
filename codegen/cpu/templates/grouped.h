// The call of the experts' kernel.
#pragma once

#include "grouped_shape.h"
#include "kernel.h"

typedef struct {
    const Multiplier *multiplier; // or null, to read the weights as a thin product does
    i64 together;                 // the most choices in one product
    GroupedShape shape;
} GroupedCall;

void run_grouped(const GroupedCall *call, void *const *args, int part, int parts, float *scratch);

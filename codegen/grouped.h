// What both back ends need for the experts' products.
#pragma once

#include "codegen/body.h"

typedef struct {
    bool is_outer;
    int64_t experts, rows, choices, inputs, outputs;
    DType factors; // the type that both have when they are multiplied, or f32 if they differ
} Grouped;

Grouped kernel_grouped(const Kernel *k);
// The members of templates/grouped_shape.h's GroupedShape.
void print_grouped_shape(Printer *p);

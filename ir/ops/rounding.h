// Rounding of f32 values. None passes a gradient.
#pragma once

#include "ir/build.h"

// A half goes to the even neighbour.
Node *ir_nearest(Builder *b, Node *x);
Node *ir_floor(Builder *b, Node *x);
Node *ir_ceil(Builder *b, Node *x);
Node *ir_trunc(Builder *b, Node *x);

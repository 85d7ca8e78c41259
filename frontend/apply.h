// Calling an op from a model: its attributes, and PyTorch's type promotion.
#pragma once

#include "frontend/lowering.h"

// Keeps 64-bit integers exact.
MUST_USE bool read_number(const Scope *scope, const Json *json, const char *what, Number *number);
// Promotes the operands, reads the attributes from `node`, and lowers the op.
MUST_USE bool apply_op(Lowering *l, const Scope *scope, const Op *op, const Json *node, Values operands,
                       int wanted, Values *results);

// The `inputs` and `params` sections.
#pragma once

#include "frontend/lowering.h"

MUST_USE bool declare_inputs(Lowering *l, Scope *scope, const Json *inputs);
MUST_USE bool declare_params(Lowering *l, Scope *scope, const Json *params);
// It is stored in its declared type if `stored` is NO_DTYPE.
const Value *add_param(Lowering *l, Variable param, DType stored);

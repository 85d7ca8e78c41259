// Which optimizer trains each parameter: that of its group, or else `train`'s own.
#pragma once

#include "frontend/lowering.h"

// Gives each trained parameter its rule and its state, and sets the peak rate and the weight decay.
// `other_keys` are those of `train` that are no optimizer's. `train` may be NULL.
MUST_USE bool declare_optimizers(Lowering *l, const Json *train, const char *const *other_keys);

// --freeze and --lora: which parameters train, and low-rank adapters on linear layers.
#pragma once

#include "frontend/lowering.h"

// Adds an adapter's product to the op's result, if --lora asks for one.
MUST_USE bool adapt_node(Lowering *l, const Call *call, Values operands, Value *result);
MUST_USE bool choose_trainable(Lowering *l);

// Which attention cuDNN is offered. tpcc's own kernels are compiled all the same, to check it and to stand
// by.
#pragma once

#include "codegen/kernel.h"

// Fills the attention kernel's `offer`, and says how its statistics are kept.
void offer_to_cudnn(Kernel *k, const Fusion *fusion, int sm, AttentionPolicy policy);

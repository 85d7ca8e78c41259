// --quantize: which matrices are held in fewer bits.
#pragma once

#include "frontend/model.h"

// Changes the types and roles in the model's signature, and not its graph, which must then be lowered again.
void choose_quantized(Model *model, const LowerOptions *options);

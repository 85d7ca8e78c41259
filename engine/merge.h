// Folding low-rank adapters into the weights that they adapt.
#pragma once

#include "base/error.h"

// `source` is what a run with --lora saved. `folder` gets f32 weights, and any Hugging Face files.
MUST_USE bool merge_adapters(const char *source, const char *folder, Error *error);

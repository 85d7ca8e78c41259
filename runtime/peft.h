// The adapters that peft saves, read as if tpcc had saved them.
#pragma once

#include "runtime/files/tensor_file.h"

#define PEFT_WEIGHTS_NAME "adapter_model.safetensors"

bool is_peft(TensorFile *file);
// Gives the tensors the model's own names, and notes each adapter's scale from the config beside the file.
MUST_USE bool peft_as_weights(TensorFile *file, Error *error);

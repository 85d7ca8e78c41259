// The two halves of the CUDA back end.
#pragma once

#include "codegen/backend.h"

void cuda_print(const Kernel *kernel, KernelInfo *info, Text *out);
bool cuda_build(const Strings *sources, Target target, Program *program, Error *error);

// The two halves of the CPU back end.
#pragma once

#include "codegen/backend.h"

void cpu_print(const Kernel *kernel, KernelInfo *info, Text *out);
bool cpu_build(const Strings *sources, Target target, Program *program, Error *error);

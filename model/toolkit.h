// Finding the CUDA libraries, for the compiler and the runtime alike.
#pragma once

#include "base/library.h"

// What to do about a CUDA library that is nowhere to be found.
#define TOOLKIT_ADVICE                                                                                       \
    "install the CUDA toolkit 12 or later, or NVIDIA's wheels, and set CUDA_HOME to its folder or to their " \
    "Python environment"

// Where a CUDA library with one of the NULL-terminated names may be, best first. docs/cuda.md gives the
// order.
Strings toolkit_paths(const char *const *names, Arena *arena);
// Opens the first of those that loads. It stays loaded.
void *open_toolkit_library(const char *const *names);

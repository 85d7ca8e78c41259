// Shared libraries that are loaded when first needed, so that tpcc builds and runs without them.
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct {
    const char *name;
    void *pointer; // to the function pointer that receives it
} LibraryFunction;

// Tries each of the NULL-terminated names in $CUDA_HOME, $CUDA_PATH, the library path and the toolkit's usual
// folders. `prefix`, if given, receives what the name was found under. The library stays loaded.
void *open_toolkit_library(const char *const *names, Arena *arena, const char **prefix);
// Returns the name of the first that is missing, or NULL.
const char *find_functions(void *library, const LibraryFunction *functions, int count);

// Shared libraries that are loaded when first needed, so that tpcc builds and runs without them.
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct {
    const char *name;
    void *pointer; // to the function pointer that receives it
} LibraryFunction;

// Opens the library of that name in the folder that `library` came from.
void *open_library_beside(void *library, const char *name);
// Returns the name of the first that is missing, or NULL.
const char *find_functions(void *library, const LibraryFunction *functions, int count);

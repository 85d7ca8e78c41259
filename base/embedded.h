// Files that the build compiles into the program: kernel templates and the module library.
#pragma once

#include "base/text.h"

typedef struct {
    const char *name;
    Bytes contents; // followed by a NUL
} EmbeddedFile;

// Ends with an entry that has no name.
extern const EmbeddedFile embedded_files[];

const EmbeddedFile *embedded_find(const char *name);

// The JSON files that make up a model. A plan keeps them, so it can be rebuilt where they are absent.
#pragma once

#include "base/json.h"

#define LIBRARY_PREFIX "std/"

enum { MODEL_FORMAT_VERSION = 1 };

typedef struct {
    const char *name;
    Bytes text;
    const Json *json; // parsed on first use
} SourceFile;

typedef struct {
    Arena *arena;
    VEC(SourceFile) files; // the model first, then what it includes
} Sources;

void sources_add(Sources *sources, const char *name, Bytes text);
const Json *sources_main(Sources *sources, Error *error);
// The file that an entry of an `include` list names: "std/NAME", or a path relative to the includer.
const Json *sources_include(Sources *sources, const Json *entry, Error *error);
MUST_USE bool check_format_version(const Json *file, Error *error);

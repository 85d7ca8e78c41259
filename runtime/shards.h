// Which files of a folder are its data.
#pragma once

#include "base/error.h"
#include "base/text.h"

// A folder may hold both kinds, as llm.c's and nanoGPT's do, which their names tell apart.
typedef enum { ALL_DATA, TRAINING_DATA, EVALUATION_DATA } DataUse;

// Paths, in the order of their names, with numbers in them compared as numbers.
MUST_USE bool list_shards(Arena *arena, const char *folder, DataUse use, Sink warnings, Strings *paths,
                          Error *error);

// Compiled code and what was learnt of a GPU, on disk, each named by a digest of all that went into it.
#pragma once

#include "base/error.h"
#include "base/hash.h"

// $TPCC_CACHE_DIR, or tpcc under the XDG cache folder. Creates it.
const char *cache_folder(Arena *arena, Error *error);
// False when the entry is missing or damaged.
bool cache_get(const char *folder, Digest key, Arena *arena, Bytes *contents);
MUST_USE bool cache_put(const char *folder, Digest key, Bytes contents, Error *error);
// A digest of the embedded templates whose names start with `prefix`.
Digest digest_templates(const char *prefix);
// Removes the entries that were used longest ago, down to TPCC_CACHE_MB, and what killed processes left.
void cache_trim(const char *folder);

#define CACHE_WORK_PREFIX "tpcc-building-"

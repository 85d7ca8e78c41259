// Sizes past which input is refused. docs/limits.md lists them, with those of shapes.
#pragma once

#include <stdint.h>

#define LARGEST_TEXT (INT64_C(128) << 20)     // bytes of a JSON file, or of a safetensors header
#define LARGEST_PLAN (INT64_C(1) << 30)       // bytes; of a dump of the IR too
#define LARGEST_LOWERING (INT64_C(512) << 20) // bytes that a model's forward graph and its names take
#define MOST_TOTAL_ELEMENTS 0x1p54 // of all its values together, so that no sum of their bytes can overflow

enum {
    DEEPEST_JSON = 200,
    DEEPEST_NESTING = 32, // of modules, and of includes
    MOST_INCLUDES = 1024,
    MOST_REPEATS = 100000,
    MOST_NODES = 500000, // each call of a module counts too
    MOST_GROUPS = 4096,
    MOST_UPDATE_NODES = 20000000, // of all parameters' rules together
    DEEPEST_EXPRESSION = 200,
    LONGEST_EXPRESSION = 4096,
    MOST_SHARDS = 65536,
};

// Prints the body of an attention kernel, which is its mask. As in body.h, both targets share the text. The
// surrounding code provides `args`, `batch`, `head`, `query`, `key` and `lanes`.
#pragma once

#include "codegen/body.h"

// What a vector's lanes count along.
typedef enum { LANES_BY_QUERY = 2, LANES_BY_KEY } MaskLanes;

// The mask's arguments, and the values that are the same for every key.
void print_mask_before_keys(Printer *p, MaskLanes lanes);
// The other values, and then `bias`.
void print_mask_at_key(Printer *p, MaskLanes lanes);

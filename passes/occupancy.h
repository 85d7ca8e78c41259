// Which bytes of the arena are taken at which times.
#pragma once

#include "base/arena.h"

typedef struct {
    int64_t first, end;
} Extent;

typedef struct {
    Arena arena;
    struct Period *periods;
    int times;
} Occupancy;

Occupancy occupancy_new(int times);
// Takes the lowest bytes that are free for all of those times, and returns their offset.
int64_t occupancy_take(Occupancy *occupancy, Extent times, int64_t bytes);

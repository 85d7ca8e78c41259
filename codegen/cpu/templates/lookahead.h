// Lists memory that will be needed soon, for a register tile to fetch while it multiplies.
#pragma once

#include "multiplier.h"

// The cache lines of a rectangle that have not been asked for yet.
typedef struct {
    const char *run; // of contiguous bytes
    i64 run_bytes, stride, at, left;
} Lines;

// `count` runs of contiguous bytes, `stride` apart.
INLINE Lines lines_of(const void *first, i64 bytes, i64 count, i64 stride) {
    const i64 skew = (i64)((u64)first % LINE_BYTES), run_bytes = skew + bytes;
    return (Lines){(const char *)first - skew, run_bytes, stride, 0,
                   bytes ? count * units_in(run_bytes, LINE_BYTES) : 0};
}

// None, unless the matrix is contiguous one way or the other.
INLINE Lines matrix_lines(Matrix m, i64 rows, i64 columns) {
    if (m.strides.column == 1)
        return lines_of(first_byte(m), bytes_of(m.format, columns), rows, bytes_of(m.format, m.strides.row));
    if (m.strides.row != 1) return (Lines){0};
    return lines_of(first_byte(m), bytes_of(m.format, rows), columns, bytes_of(m.format, m.strides.column));
}

// Moves lines to the tile's list, as far as its depth leaves time for them.
INLINE void want(Product *tile, Lines *lines, i64 most) {
    const i64 count = smaller(smaller(most, lines->left), tile->depth / STEPS_PER_FETCH - tile->wanted_count);
    Lines rest = *lines;
    for (const char **to = tile->wanted + tile->wanted_count, **end = to + count; to < end; to++) {
        *to = rest.run + rest.at;
        rest.at += LINE_BYTES;
        if (rest.at < rest.run_bytes) continue;
        rest.at = 0;
        rest.run += rest.stride;
    }
    rest.left -= count;
    *lines = rest;
    tile->wanted_count += count;
}

INLINE void want_all(Product *tile, Lines lines) { want(tile, &lines, lines.left); }

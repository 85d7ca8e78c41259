// Lists memory that will be needed soon, for a register tile to fetch while it multiplies.
#pragma once

#include "tile.h"

enum { LINE_BYTES = 64 };

// The cache lines of a rectangle that have not been asked for yet.
typedef struct {
    const char *run; // of contiguous bytes
    i64 run_bytes, stride, at, left;
} Lines;

// None, unless the rectangle is contiguous one way or the other.
INLINE Lines lines_of(const void *first, Strides bytes, i64 rows, i64 columns, i64 element) {
    const int by_rows = bytes.column == element;
    if (!by_rows && bytes.row != element) return (Lines){0};
    const i64 skew = (i64)((u64)first % LINE_BYTES), run_bytes = skew + (by_rows ? columns : rows) * element;
    return (Lines){(const char *)first - skew, run_bytes, by_rows ? bytes.row : bytes.column, 0,
                   rows && columns ? (by_rows ? rows : columns) * units_in(run_bytes, LINE_BYTES) : 0};
}

INLINE Lines matrix_lines(Matrix m, Range rows, Range columns) {
    const i64 element = m.format == FORMAT_f32 ? 4 : 2;
    return lines_of(matrix_from(m, rows.first, columns.first).data,
                    (Strides){m.strides.row * element, m.strides.column * element}, rows.end - rows.first,
                    columns.end - columns.first, element);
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

// What gated_recurrence.h needs of a CPU. One thread does everything, a vector of columns at a time.
#pragma once

#include "multiplier.h"
#include "small_matrices.h"

#define EACH_ROW(i, rows) for (i64 i = 0; (i) < (rows); (i)++)
#define EACH_VECTOR_OF(i, j, rows, columns) EACH_ROW(i, rows) for (i64 j = 0; (j) < (columns); (j) += LANES)

INLINE float sum_of_lanes(vf32 x) {
    if (LANES > 8) x += SHUFFLE(x, x, PARTNER, 8);
    if (LANES > 4) x += SHUFFLE(x, x, PARTNER, 4);
    return x[0] + x[1] + (x[2] + x[3]);
}

static void load_block(Block to, Location from) {
    pack(to.at, to.stride, (Matrix){from.at, FORMAT_f32, {from.row_stride, from.column_stride}}, to.rows,
         to.columns);
}

static void store_block(Location to, Block from) {
    const i64 fast = to.column_stride == 1 ? from.columns / LANES * LANES : 0;
    EACH_ROW(i, from.rows) {
        const float *row = from.at + i * from.stride;
        for (i64 j = 0; j < fast; j += LANES)
            store_vector(to.at + i * to.row_stride + j, load_vector(row + j));
        for (i64 j = fast; j < from.columns; j++) to.at[i * to.row_stride + j * to.column_stride] = row[j];
    }
}

// Tiles read both factors where they lie, unless b is transposed.
static void multiply(Block c, Assignment assignment, Factor a, Factor b, float *spare) {
    const i64 width = padded(c.columns, LANES);
    if (b.place.column_stride != 1) {
        const Block packed = {spare, b.rows, b.columns, c.stride};
        load_block(packed, b.place);
        b = as_is(packed);
    }
    Product p = {.a_row = a.place.row_stride,
                 .a_step = a.place.column_stride,
                 .b_step = b.place.row_stride,
                 .c_row = c.stride,
                 .depth = b.rows,
                 .accumulate = assignment == ADD};
    for (i64 j = 0; j < width; j += TILE_COLUMNS)
        for (i64 i = 0; i < c.rows; i += TILE_ROWS) {
            p.a = a.place.at + i * p.a_row;
            p.b = b.place.at + j;
            p.c = c.at + i * c.stride + j;
            tile_for(&by_floats, smaller(c.rows - i, TILE_ROWS), width - j)(&p);
        }
}

#include "gated_recurrence.h"

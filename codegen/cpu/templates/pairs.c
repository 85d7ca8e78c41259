// Multiplies pairs of bf16, and sums in f32. Whatever the operands are stored as, packing rounds them to
// bf16.
#include "dots.h"

#define ADD_PRODUCTS add_pair_products
#include "tiles.h"

enum { STAGED = 256 }; // terms of a line that pass through f32 at once

// Any other matrix is first widened.
INLINE int is_direct(Matrix m) {
    return (m.format == FORMAT_f32 || m.format == FORMAT_bf16) && m.strides.column == 1;
}

static void pair_columns(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    const char *row = first_byte(from);
    for (i64 i = 0; i < rows; i++, to += to_row, row += bytes_of(from.format, from.strides.row)) {
        const float *terms = (const float *)row;
        if (from.format == FORMAT_bf16)
            for (i64 j = 0; j < columns / 2; j += LANES)
                __builtin_memcpy(to + j, row + j * sizeof(float), sizeof(vf32));
        else
            for (i64 j = 0; j < columns; j += 2 * (i64)LANES)
                store_vector(to + j / 2,
                             pair_neighbours(load_vector(terms + j), load_vector(terms + j + LANES)));
    }
}

INLINE vf32 load_pairs(Format format, const char *upper, const char *lower, i64 at) {
    if (format == FORMAT_f32)
        return pair_lanes(load_as(format, upper, at, 1, LANES), load_as(format, lower, at, 1, LANES));
    const vu32 first = extend_halves(read_vhalf((const mem_bf16 *)upper + at, 1, LANES));
    return (vf32)(first | (vu32)load_as(format, lower, at, 1, LANES));
}

// An odd last row pairs with zeros.
INLINE void pair_rows_of(Format format, float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    const i64 stride = bytes_of(format, from.strides.row);
    const char *row = first_byte(from);
    for (i64 i = 0; i + 1 < rows; i += 2, to += to_row, row += 2 * stride)
        for (i64 j = 0; j < columns; j += LANES)
            store_vector(to + j, load_pairs(format, row, row + stride, j));
    for (i64 j = 0; rows % 2 && j < columns; j += LANES)
        store_vector(to + j, pair_lanes(load_as(format, row, j, 1, LANES), splat_f32(0)));
}

static void pair_rows(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    if (from.format == FORMAT_bf16)
        pair_rows_of(FORMAT_bf16, to, to_row, from, rows, columns);
    else
        pair_rows_of(FORMAT_f32, to, to_row, from, rows, columns);
}

static void pack_along(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    if (is_direct(from) && columns % (2 * (i64)LANES) == 0) {
        pair_columns(to, to_row, from, rows, columns);
        return;
    }
    float staged[LANES * STAGED] ALIGNED;
    from.rounding = FORMAT_f32;
    for (i64 i = 0; i < rows; i += LANES)
        for (i64 j = 0; j < columns; j += STAGED) {
            const i64 tall = smaller(rows - i, LANES), wide = smaller(columns - j, STAGED);
            const i64 filled = padded(wide, LANES), needed = padded(wide, 2 * (i64)LANES);
            pack(staged, STAGED, matrix_from(from, i, j), tall, wide);
            for (i64 row = 0; filled < needed && row < tall; row++)
                store_vector(staged + row * STAGED + filled, splat_f32(0));
            pair_columns(to + i * to_row + j / 2, to_row, float_rows(staged, STAGED), tall, needed);
        }
}

// The terms of a word are neighbours in memory, so whole words are transposed.
static void pack_contiguous_columns(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    const Matrix lines = transposed(from);
    if (is_in_words(&by_pairs, lines, rows)) {
        pack(to, to_row, transposed(float_rows((const float *)first_byte(from), lines.strides.row / 2)),
             rows / 2, columns);
        return;
    }
    float words[LANES * STAGED] ALIGNED;
    for (i64 j = 0; j < columns; j += LANES)
        for (i64 i = 0; i < rows; i += 2 * (i64)STAGED) {
            const i64 tall = smaller(rows - i, 2 * (i64)STAGED), wide = smaller(columns - j, LANES);
            pack_along(words, STAGED, matrix_from(lines, j, i), wide, tall);
            pack(to + i / 2 * to_row + j, to_row, transposed(float_rows(words, STAGED)), units_in(tall, 2),
                 wide);
        }
}

static void pack_down(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    if (from.strides.row == 1 && from.strides.column != 1) {
        pack_contiguous_columns(to, to_row, from, rows, columns);
        return;
    }
    const i64 direct = is_direct(from) ? columns / LANES * LANES : 0;
    if (direct) pair_rows(to, to_row, from, rows, direct);
    float staged[LANES * STAGED] ALIGNED;
    from.rounding = FORMAT_f32;
    for (i64 i = 0; i < rows && direct < columns; i += LANES)
        for (i64 j = direct; j < columns; j += STAGED) {
            const i64 tall = smaller(rows - i, LANES), wide = smaller(columns - j, STAGED);
            pack(staged, STAGED, matrix_from(from, i, j), tall, wide);
            pair_rows(to + i / 2 * to_row + j, to_row, float_rows(staged, STAGED), tall, padded(wide, LANES));
        }
}

const Multiplier by_pairs = {.terms = 2,
                             .format = FORMAT_bf16,
                             .pack_along = pack_along,
                             .pack_down = pack_down,
                             .tiles = EVERY_TILE,
                             .tall_tile = tall_tile};

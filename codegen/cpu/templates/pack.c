// Packing into f32.
#include "matrix.h"

// Turns four elements of LANES lines into four rows of a vector each.
INLINE void transpose_four(float *to, i64 to_row, const float *from, i64 stride) {
    const i64 apart = 4 * stride * (i64)sizeof(float);
    vf32 a = load_quads(from, apart), b = load_quads(from + stride, apart);
    vf32 c = load_quads(from + 2 * stride, apart), d = load_quads(from + 3 * stride, apart);
    vf32 ab_low = SHUFFLE(a, b, ZIP_SINGLES, 0), ab_high = SHUFFLE(a, b, ZIP_SINGLES, 1);
    vf32 cd_low = SHUFFLE(c, d, ZIP_SINGLES, 0), cd_high = SHUFFLE(c, d, ZIP_SINGLES, 1);
    store_vector(to, SHUFFLE(ab_low, cd_low, ZIP_PAIRS, 0));
    store_vector(to + to_row, SHUFFLE(ab_low, cd_low, ZIP_PAIRS, 1));
    store_vector(to + 2 * to_row, SHUFFLE(ab_high, cd_high, ZIP_PAIRS, 0));
    store_vector(to + 3 * to_row, SHUFFLE(ab_high, cd_high, ZIP_PAIRS, 1));
}

static void pack_slowly(float *to, i64 to_row, const float *from, Strides strides, Range rows, Range columns,
                        i64 width) {
    for (i64 i = rows.first; i < rows.end; i++) {
        for (i64 j = columns.first; j < width; j += LANES) store_vector(to + i * to_row + j, splat_f32(0));
        for (i64 j = columns.first; j < columns.end; j++)
            to[i * to_row + j] = from[i * strides.row + j * strides.column];
    }
}

static void pack_floats(float *to, i64 to_row, const float *from, Strides strides, i64 rows, i64 columns) {
    const i64 width = padded(columns, LANES);
    i64 fast_columns = columns / LANES * LANES, fast_rows = strides.column == 1 ? rows
                                                            : strides.row == 1  ? rows / 4 * 4
                                                                                : 0;
    if (strides.column == 1) {
        for (i64 i = 0; i < rows; i++)
            for (i64 j = 0; j < fast_columns; j += LANES)
                store_vector(to + i * to_row + j, load_vector(from + i * strides.row + j));
    } else {
        for (i64 j = 0; j < fast_columns; j += LANES)
            for (i64 i = 0; i < fast_rows; i += 4)
                transpose_four(to + i * to_row + j, to_row, from + j * strides.column + i, strides.column);
    }
    if (fast_rows < rows)
        pack_slowly(to, to_row, from, strides, (Range){fast_rows, rows}, (Range){0, fast_columns},
                    fast_columns);
    if (fast_columns < width)
        pack_slowly(to, to_row, from, strides, (Range){0, rows}, (Range){fast_columns, columns}, width);
}

INLINE void widen_rows(Format format, float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    const i64 step = from.strides.column, fast = step == 1 ? columns / LANES * LANES : 0;
    for (i64 i = 0, at = from.first; i < rows; i++, to += to_row, at += from.strides.row) {
        for (i64 j = 0; j < fast; j += LANES)
            store_vector(to + j, load_as(format, from.data, at + j, 1, LANES));
        for (i64 j = fast; j < columns; j += LANES) store_vector(to + j, splat_f32(0));
        for (i64 j = fast; j < columns; j++)
            to[j] = first_lane(load_as(format, from.data, at + j * step, 1, ONCE));
    }
}

#define DEFINE_WIDENING(name)                                                                                \
    static void widen_rows_##name(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {               \
        widen_rows(FORMAT_##name, to, to_row, from, rows, columns);                                          \
    }
#define NAME_WIDENING(name) [FORMAT_##name] = widen_rows_##name,
EACH_FORMAT(DEFINE_WIDENING)

static void round_rows(float *x, i64 row_stride, Format format, i64 rows, i64 columns) {
    for (i64 i = 0; i < rows; i++, x += row_stride)
        for (i64 j = 0; j < columns; j += LANES) store_vector(x + j, round_to(format, load_vector(x + j)));
}

// Widens in the order that the matrix lies in, and then transposes.
static void pack_columns(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    enum { STAGED_ROWS = 128 };
    float staged[LANES * STAGED_ROWS] ALIGNED;
    for (i64 j = 0; j < columns; j += LANES)
        for (i64 i = 0; i < rows; i += STAGED_ROWS) {
            const i64 tall = smaller(rows - i, STAGED_ROWS), wide = smaller(columns - j, LANES);
            pack(staged, STAGED_ROWS, transposed(matrix_from(from, i, j)), wide, tall);
            pack_floats(to + i * to_row + j, to_row, staged, (Strides){1, STAGED_ROWS}, tall, wide);
        }
}

void pack(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    static Packer *const widen[] = {EACH_FORMAT(NAME_WIDENING)};
    if (from.format == FORMAT_f32 && !needs_rounding(from)) {
        pack_floats(to, to_row, (const float *)first_byte(from), from.strides, rows, columns);
    } else if (from.strides.row == 1 && from.strides.column != 1) {
        pack_columns(to, to_row, from, rows, columns);
    } else {
        widen[from.format](to, to_row, from, rows, columns);
        if (needs_rounding(from)) round_rows(to, to_row, from.rounding, rows, columns);
    }
}

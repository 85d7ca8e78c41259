#include "tile.h"

#define UNROLLED _Pragma("GCC unroll 8")

typedef vf32 Sums[TILE_ROWS][TILE_VECTORS];

// Two pointers and one stride reach all six rows in x86 addressing.
INLINE void multiply_step(Sums sums, const float *upper, const float *lower, i64 a_row, const float *b,
                          const int rows, const int vectors) {
    vf32 row[TILE_VECTORS];
    UNROLLED for (i64 j = 0; j < vectors; j++) row[j] = load_vector(b + j * LANES);
    UNROLLED for (int i = 0; i < rows; i++) {
        vf32 factor = splat_f32((i < 3 ? upper : lower)[i % 3 * a_row]);
        UNROLLED for (i64 j = 0; j < vectors; j++) sums[i][j] = multiply_add(factor, row[j], sums[i][j]);
    }
}

INLINE void multiply_tile(const Product *p, const int rows, const int vectors) {
    Sums sums;
    float *c = p->c;
    const i64 a_row = p->a_row, a_step = p->a_step, b_step = p->b_step, c_row = p->c_row;
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (i64 j = 0; j < vectors; j++) sums[i][j] = splat_f32(0);
    }
    const float *upper = p->a, *lower = p->a + 3 * a_row, *b = p->b;
    for (const char *const *line = p->wanted, *const *end = line + p->wanted_count; line < end; line++) {
        __builtin_prefetch(*line, 0, 2);
        UNROLLED for (int k = 0; k < STEPS_PER_FETCH; k++, upper += a_step, lower += a_step, b += b_step)
            multiply_step(sums, upper, lower, a_row, b, rows, vectors);
    }
#pragma GCC unroll 2
    for (i64 k = p->depth - p->wanted_count * STEPS_PER_FETCH; k;
         k--, upper += a_step, lower += a_step, b += b_step)
        multiply_step(sums, upper, lower, a_row, b, rows, vectors);
    if (p->accumulate) {
        UNROLLED for (int i = 0; i < rows; i++) {
            UNROLLED for (i64 j = 0; j < vectors; j++) sums[i][j] += load_vector(c + i * c_row + j * LANES);
        }
    }
    UNROLLED for (int i = 0; i < rows; i++) {
        UNROLLED for (i64 j = 0; j < vectors; j++) store_vector(c + i * c_row + j * LANES, sums[i][j]);
    }
}

#if LANES == 16
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2) f(rows, 3) f(rows, 4)
#else
#define EACH_WIDTH(f, rows) f(rows, 1) f(rows, 2)
#endif
#define DEFINE_TILE(rows, vectors)                                                                           \
    static void tile_##rows##_##vectors(const Product *p) { multiply_tile(p, rows, vectors); }
#define NAME_TILE(rows, vectors) tile_##rows##_##vectors,

EACH_WIDTH(DEFINE_TILE, 1)
EACH_WIDTH(DEFINE_TILE, 2)
EACH_WIDTH(DEFINE_TILE, 3)
EACH_WIDTH(DEFINE_TILE, 4)
EACH_WIDTH(DEFINE_TILE, 5)
EACH_WIDTH(DEFINE_TILE, 6)

TileFunction *const tile_functions[TILE_ROWS][TILE_VECTORS] = {
    {EACH_WIDTH(NAME_TILE, 1)}, {EACH_WIDTH(NAME_TILE, 2)}, {EACH_WIDTH(NAME_TILE, 3)},
    {EACH_WIDTH(NAME_TILE, 4)}, {EACH_WIDTH(NAME_TILE, 5)}, {EACH_WIDTH(NAME_TILE, 6)},
};

void multiply(Product product, i64 rows, i64 columns) {
    Product tile = product;
    for (i64 i = 0, height; i < rows; i += height) {
        // Two rows cannot hide the latency of an FMA, so eight go as four and four.
        height = rows - i == 8 ? 4 : smaller(rows - i, TILE_ROWS);
        tile.a = product.a + i * product.a_row;
        for (i64 j = 0; j < columns; j += TILE_COLUMNS) {
            tile.b = product.b + j;
            tile.c = product.c + i * product.c_row + j;
            tile_functions[height - 1][smaller(columns - j, TILE_COLUMNS) / LANES - 1](&tile);
        }
    }
}

// Four floats from each of LANES / 4 places, `stride` apart.
INLINE vf32 load_quads(const float *from, i64 stride) {
    vf32 x;
    typedef const float Quad[4] __attribute__((unused));
#if NATIVE_X86 && LANES == 16
    __asm__("vmovups %1, %x0\n\tvinsertf32x4 $1, %2, %0, %0\n\tvinsertf32x4 $2, %3, %0, %0\n\tvinsertf32x4 "
            "$3, %4, %0, %0"
            : "=v"(x)
            : "m"(*(Quad *)from), "m"(*(Quad *)(from + stride)), "m"(*(Quad *)(from + 2 * stride)),
              "m"(*(Quad *)(from + 3 * stride)));
#elif NATIVE_X86
    __asm__("vmovups %1, %x0\n\tvinsertf128 $1, %2, %0, %0"
            : "=x"(x)
            : "m"(*(Quad *)from), "m"(*(Quad *)(from + stride)));
#else
    UNROLLED for (int i = 0; i < LANES / 4; i++)
        __builtin_memcpy((float *)&x + 4 * i, from + i * stride, 4 * sizeof(float));
#endif
    return x;
}

// Shuffles that stay within each quad, which are the cheap ones everywhere.
#define ZIP_SINGLES(lane, half) ((lane) / 4 * 4 + 2 * (half) + (lane) % 4 / 2 + (lane) % 2 * LANES)
#define ZIP_PAIRS(lane, half) ((lane) / 4 * 4 + 2 * (half) + (lane) % 2 + (lane) % 4 / 2 * LANES)

// Turns four elements of LANES lines into four rows of a vector each.
INLINE void transpose_four(float *to, i64 to_row, const float *from, i64 stride) {
    vf32 a = load_quads(from, 4 * stride), b = load_quads(from + stride, 4 * stride);
    vf32 c = load_quads(from + 2 * stride, 4 * stride), d = load_quads(from + 3 * stride, 4 * stride);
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

#define WIDEN_ROWS(t)                                                                                        \
    static void widen_rows_##t(float *to, i64 to_row, const mem_##t *from, Strides strides, i64 rows,        \
                               i64 columns) {                                                                \
        const i64 fast = strides.column == 1 ? columns / LANES * LANES : 0;                                  \
        for (i64 i = 0; i < rows; i++, to += to_row, from += strides.row) {                                  \
            for (i64 j = 0; j < fast; j += LANES) store_vector(to + j, load_##t(from + j, 1, LANES));        \
            for (i64 j = fast; j < columns; j += LANES) {                                                    \
                const i64 lanes = smaller(columns - j, LANES);                                               \
                store_vector(to + j, where_f32(lanes_in_use(lanes),                                          \
                                               load_##t(from + j * strides.column, strides.column, lanes),   \
                                               splat_f32(0)));                                               \
            }                                                                                                \
        }                                                                                                    \
    }
WIDEN_ROWS(bf16)
WIDEN_ROWS(f16)

void pack(float *to, i64 to_row, Matrix from, i64 rows, i64 columns) {
    enum { STAGED_ROWS = 128 };
    if (from.format == FORMAT_f32) {
        pack_floats(to, to_row, from.data, from.strides, rows, columns);
    } else if (from.strides.row != 1 || from.strides.column == 1) {
        (from.format == FORMAT_bf16 ? widen_rows_bf16 : widen_rows_f16)(to, to_row, from.data, from.strides,
                                                                        rows, columns);
    } else { // widened in the order that it lies in, and then transposed
        float staged[LANES * STAGED_ROWS] __attribute__((aligned(64)));
        for (i64 j = 0; j < columns; j += LANES)
            for (i64 i = 0; i < rows; i += STAGED_ROWS) {
                const i64 tall = smaller(rows - i, STAGED_ROWS), wide = smaller(columns - j, LANES);
                pack(staged, STAGED_ROWS,
                     (Matrix){matrix_from(from, i, j).data, from.format, {from.strides.column, 1}}, wide,
                     tall);
                pack_floats(to + i * to_row + j, to_row, staged, (Strides){1, STAGED_ROWS}, tall, wide);
            }
    }
}

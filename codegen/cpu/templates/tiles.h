// The register tiles of one multiplier, whose file first defines ADD_PRODUCTS(a, b, sums) on vectors of
// words.
#pragma once

#include "multiplier.h"

typedef vf32 Sums[TILE_ROWS][TILE_VECTORS];

// Two pointers and one stride reach all six rows in x86 addressing.
INLINE void multiply_step(Sums sums, const float *upper, const float *lower, i64 a_row, const float *b,
                          const int rows, const int vectors) {
    vf32 row[TILE_VECTORS];
    UNROLLED for (i64 j = 0; j < vectors; j++) row[j] = load_vector(b + j * LANES);
    UNROLLED for (int i = 0; i < rows; i++) {
        vf32 factor = splat_f32((i < 3 ? upper : lower)[i % 3 * a_row]);
        UNROLLED for (i64 j = 0; j < vectors; j++) sums[i][j] = ADD_PRODUCTS(factor, row[j], sums[i][j]);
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

static void tall_tile(const Product *p, const char *ahead, i64 bytes_a_step) {
    vf32 sums[TALL_ROWS] = {0};
    const float *a = p->a, *b = p->b;
    for (i64 k = p->depth; k; k--, a++, b += LANES, ahead += bytes_a_step) {
        __builtin_prefetch(ahead, 0, 2);
        __builtin_prefetch(ahead + bytes_a_step / 2, 0, 2);
        const vf32 row = load_vector(b);
        UNROLLED for (i64 i = 0; i < TALL_ROWS; i++) sums[i] =
            ADD_PRODUCTS(splat_f32(a[i * SHORT_WORDS]), row, sums[i]);
    }
    if (p->accumulate) {
        UNROLLED for (i64 i = 0; i < TALL_ROWS; i++) sums[i] += load_vector(p->c + i * LANES);
    }
    UNROLLED for (i64 i = 0; i < TALL_ROWS; i++) store_vector(p->c + i * LANES, sums[i]);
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

#define EVERY_TILE                                                                                           \
    {                                                                                                        \
        {EACH_WIDTH(NAME_TILE, 1)}, {EACH_WIDTH(NAME_TILE, 2)}, {EACH_WIDTH(NAME_TILE, 3)},                  \
            {EACH_WIDTH(NAME_TILE, 4)}, {EACH_WIDTH(NAME_TILE, 5)}, {EACH_WIDTH(NAME_TILE, 6)},              \
    }

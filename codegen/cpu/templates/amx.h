// Intel's matrix unit: eight registers of 16 rows of 16 words. Unless the target has it, it is emulated, so
// that the code around it can be tested on any processor.
#pragma once

#include "kernel.h"

// A square of 2 x 2 registers holds the sums. The other four take two of A's and two of B's.
#if HAS_AMX
typedef struct {
    int unused;
} Square;

INLINE void claim_unit(void) {
    static const struct {
        unsigned char palette, start_row, reserved[14];
        unsigned short row_bytes[16];
        unsigned char rows[16];
    } layout ALIGNED = {1, .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                        .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    __asm__ volatile("ldtilecfg %0" ::"m"(layout));
}

// Until then, the system saves its 8 KiB whenever it switches threads.
INLINE void release_unit(void) { __asm__ volatile("tilerelease"); }

#define LOAD_TILE(tile, from, row)                                                                           \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile ::"r"(from), "r"((i64)((row) * sizeof(float)))       \
                     : "memor"                                                                               \
                       "y")
#define STORE_TILE(tile, to, row)                                                                            \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"((i64)((row) * sizeof(float)))     \
                     : "memory")
#define MULTIPLY_TILES(sums, a, b) __asm__ volatile("tdpbf16ps %tmm" #b ", %tmm" #a ", %tmm" #sums)

INLINE void clear_square(Square *square) {
    __asm__ volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
}

INLINE void load_square(Square *square, const float *from, i64 row) {
    LOAD_TILE(0, from, row);
    LOAD_TILE(1, from + AMX_WORDS, row);
    LOAD_TILE(2, from + AMX_WORDS * row, row);
    LOAD_TILE(3, from + AMX_WORDS * row + AMX_WORDS, row);
}

INLINE void store_square(const Square *square, float *to, i64 row) {
    STORE_TILE(0, to, row);
    STORE_TILE(1, to + AMX_WORDS, row);
    STORE_TILE(2, to + AMX_WORDS * row, row);
    STORE_TILE(3, to + AMX_WORDS * row + AMX_WORDS, row);
}

// `a` is [AMX_SIDE][AMX_WORDS], and `b` is [AMX_WORDS][AMX_SIDE], with those strides between rows.
INLINE void add_to_square(Square *square, const float *a, i64 a_row, const float *b, i64 b_row) {
    LOAD_TILE(4, a, a_row);
    LOAD_TILE(6, b, b_row);
    MULTIPLY_TILES(0, 4, 6);
    LOAD_TILE(7, b + AMX_WORDS, b_row);
    MULTIPLY_TILES(1, 4, 7);
    LOAD_TILE(5, a + AMX_WORDS * a_row, a_row);
    MULTIPLY_TILES(2, 5, 6);
    MULTIPLY_TILES(3, 5, 7);
}

// On whatever the registers hold.
INLINE void multiply_in_place(void) {
    MULTIPLY_TILES(0, 4, 6);
    MULTIPLY_TILES(1, 4, 7);
    MULTIPLY_TILES(2, 5, 6);
    MULTIPLY_TILES(3, 5, 7);
}
#else
#include "dots.h"

typedef struct {
    vf32 sums[AMX_SIDE][AMX_SIDE / LANES];
} Square;

INLINE void claim_unit(void) {}
INLINE void release_unit(void) {}
INLINE void clear_square(Square *square) { __builtin_memset(square, 0, sizeof *square); }

INLINE void load_square(Square *square, const float *from, i64 row) {
    for (i64 i = 0; i < AMX_SIDE; i++)
        __builtin_memcpy(square->sums[i], from + i * row, sizeof square->sums[i]);
}

INLINE void store_square(const Square *square, float *to, i64 row) {
    for (i64 i = 0; i < AMX_SIDE; i++)
        __builtin_memcpy(to + i * row, square->sums[i], sizeof square->sums[i]);
}

INLINE void add_to_square(Square *square, const float *a, i64 a_row, const float *b, i64 b_row) {
    for (i64 i = 0; i < AMX_SIDE; i++)
        for (i64 k = 0; k < AMX_WORDS; k++)
            for (i64 j = 0; j < AMX_SIDE / LANES; j++)
                square->sums[i][j] = add_pair_products(
                    splat_f32(a[i * a_row + k]), load_vector(b + k * b_row + j * LANES), square->sums[i][j]);
}
#endif

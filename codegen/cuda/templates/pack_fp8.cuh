// A bf16 matrix over its scale, in FP8, and its transpose: tensor cores take FP8 only with the depth
// contiguous.
//
// A thread has a square of 8 by 8 and transposes it in registers. A warp has 8 squares across and 4 down, so
// it reads and writes whole 32-byte sectors both ways, and no two threads meet.
#pragma once

#include "gemm.h"
#include "pack.cuh"

enum { SQUARE = 8, SQUARES_ACROSS = FP8_TILE_COLUMNS / SQUARE };
static_assert(SQUARES_ACROSS * (FP8_TILE_ROWS / SQUARE) == BLOCK_THREADS);

// The instruction puts its first operand in the upper byte.
INLINE u32 narrow_pair(mem_e4m3 *, float first, float second) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

INLINE u32 narrow_pair(mem_e5m2 *, float first, float second) {
    unsigned short pair;
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(second), "f"(first));
    return pair;
}

template <typename Byte> INLINE void store_line(Byte *to, const float (&x)[SQUARE]) {
    Words<2> line;
    UNROLLED for (int i = 0; i < 2; i++) line.at[i] =
        narrow_pair(to, x[4 * i], x[4 * i + 1]) | narrow_pair(to, x[4 * i + 2], x[4 * i + 3]) << 16;
    *(Words<2> *)to = line;
}

// `transposed` is null if nothing reads it.
template <typename Byte>
INLINE void pack_fp8(const LibraryCall &call, const mem_bf16 *x, const float *scale, Byte *packed,
                     const void *transposed) {
    const i64 *sizes = call.tensors[0].sizes, *strides = call.tensors[0].strides,
              *padded = call.tensors[2].sizes;
    const u32 tiles_across = (padded[1] - 1) / FP8_TILE_COLUMNS + 1;
    const i64 top = (i64)(blockIdx.x / tiles_across) * FP8_TILE_ROWS + threadIdx.x / SQUARES_ACROSS * SQUARE;
    const i64 left =
        (i64)(blockIdx.x % tiles_across) * FP8_TILE_COLUMNS + threadIdx.x % SQUARES_ACROSS * SQUARE;
    if (top >= padded[0] || left >= padded[1]) return;

    const bool is_inside = top + SQUARE <= sizes[0] && left + SQUARE <= sizes[1];
    const bool is_aligned = strides[1] == 1 && strides[0] % SQUARE == 0 && (u64)x % WIDEST_ACCESS == 0;
    const mem_bf16 *corner = x + top * strides[0] + left * strides[1];
    Pack<as_bf16, SQUARE> rows[SQUARE];
    if (is_inside && is_aligned) {
        UNROLLED for (int i = 0; i < SQUARE; i++) rows[i].load<true>(corner + i * strides[0], 1, SQUARE);
    } else {
        UNROLLED for (int i = 0; i < SQUARE; i++) rows[i].load<false>(
            corner + i * strides[0], strides[1], top + i < sizes[0] ? min(sizes[1] - left, (i64)SQUARE) : 0);
    }

    const float inverse = 1 / *scale;
    float line[SQUARE];
    UNROLLED for (int i = 0; i < SQUARE; i++) {
        UNROLLED for (int j = 0; j < SQUARE; j++) line[j] = rows[i][j] * inverse;
        store_line(packed + (top + i) * padded[1] + left, line);
    }
    if (!call.tensors[3].sizes[0]) return;
    UNROLLED for (int j = 0; j < SQUARE; j++) {
        UNROLLED for (int i = 0; i < SQUARE; i++) line[i] = rows[i][j] * inverse;
        store_line((Byte *)transposed + (left + j) * padded[0] + top, line);
    }
}

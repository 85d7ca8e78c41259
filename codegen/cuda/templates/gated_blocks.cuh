// What gated_recurrence.h needs of a GPU. A block's threads share each loop, and the matrices lie in its own
// part of the scratch memory.
#pragma once

#include "scalar.cuh"
#include "small_matrices.h"

enum { LANES = 1 };

// Every loop starts from this, so that it sees what the one before wrote.
INLINE u32 thread_in_step() {
    __syncthreads();
    return threadIdx.x;
}

#define EACH_ROW(i, rows) _Pragma("unroll 1") for (u32 i = thread_in_step(); i < (rows); i += BLOCK_THREADS)
#define EACH_VECTOR_OF(i, j, rows, columns)                                                                  \
    _Pragma("unroll 1") for (u32 at_ = thread_in_step(), i = at_ / (u32)(columns), j = at_ % (u32)(columns); \
                             i < (rows);                                                                     \
                             at_ += BLOCK_THREADS, i = at_ / (u32)(columns), j = at_ % (u32)(columns))

INLINE float sum_of_lanes(float x) { return x; }
INLINE float multiply_add(float x, float y, float z) { return fmaf(x, y, z); }

INLINE float &element(Location place, i64 row, i64 column) {
    return place.at[row * place.row_stride + column * place.column_stride];
}

INLINE void load_block(Block to, Location from) {
    EACH_VECTOR_OF(i, j, to.rows, to.columns) to.at[i * to.stride + j] = element(from, i, j);
}

INLINE void store_block(Location to, Block from) {
    EACH_VECTOR_OF(i, j, from.rows, from.columns) element(to, i, j) = from.at[i * from.stride + j];
}

// A thread has a square of the result. One that crosses an edge repeats the last row or column.
INLINE void multiply(Block c, Assignment assignment, Factor a, Factor b, float *) {
    constexpr int SIDE = 4;
    const int last_row = c.rows - 1, last_column = c.columns - 1;
    EACH_VECTOR_OF(down, across, last_row / SIDE + 1, last_column / SIDE + 1) {
        const int top = down * SIDE, left = across * SIDE;
        float sums[SIDE][SIDE] = {};
#pragma unroll 1
        for (int k = 0; k < b.rows; k++)
            UNROLLED for (int i = 0; i < SIDE; i++) UNROLLED for (int j = 0; j < SIDE; j++) sums[i][j] =
                fmaf(element(a.place, min(top + i, last_row), k),
                     element(b.place, k, min(left + j, last_column)), sums[i][j]);
        UNROLLED for (int i = 0; i < SIDE; i++) UNROLLED for (int j = 0; j < SIDE; j++) {
            float *to = c.at + (top + i) * c.stride + left + j;
            if (top + i <= last_row && left + j <= last_column)
                *to = assignment == ADD ? *to + sums[i][j] : sums[i][j];
        }
    }
}

#include "gated_recurrence.h"

// A plain shared-memory matmul with a fused epilogue, for any strides.
#pragma once

#include "scalar.cuh"

struct Matrix {
    const void *data;
    Format format;
    i64 row, column;
};

enum { SLAB_DEPTH = 16, THREADS_ACROSS = 16, THREAD_TILE = MATMUL_TILE / THREADS_ACROSS };

typedef float Slab[SLAB_DEPTH][MATMUL_TILE + 1];

// slab[k][i] = m[first + i][k0 + k], or 0 outside the matrix. Neighbouring threads read neighbouring floats.
INLINE void load_slab(Slab &slab, Matrix m, i64 first, i64 end, i64 k0, i64 depth) {
    for (int e = threadIdx.x; e < SLAB_DEPTH * MATMUL_TILE; e += BLOCK_THREADS) {
        const int k = m.column == 1 ? e % SLAB_DEPTH : e / MATMUL_TILE,
                  i = m.column == 1 ? e / SLAB_DEPTH : e % MATMUL_TILE;
        slab[k][i] = first + i < end && k0 + k < depth
                         ? read_element(m.data, m.format, (first + i) * m.row + (k0 + k) * m.column)
                         : 0.0f;
    }
}

typedef float Tile[MATMUL_TILE][MATMUL_TILE + 1];

INLINE void multiply_tile(Tile &tile, Matrix a, Matrix b, i64 top, i64 bottom, i64 left, i64 right,
                          i64 depth) {
    __shared__ Slab a_slab, b_slab;
    const int y = threadIdx.x / THREADS_ACROSS, x = threadIdx.x % THREADS_ACROSS;
    float sums[THREAD_TILE][THREAD_TILE] = {};
    for (i64 k0 = 0; k0 < depth; k0 += SLAB_DEPTH) {
        load_slab(a_slab, a, top, bottom, k0, depth);
        load_slab(b_slab, Matrix{b.data, b.format, b.column, b.row}, left, right, k0, depth);
        __syncthreads();
#pragma unroll 4
        for (int k = 0; k < SLAB_DEPTH; k++)
            for (int i = 0; i < THREAD_TILE; i++)
                for (int j = 0; j < THREAD_TILE; j++)
                    sums[i][j] = fmaf(a_slab[k][y + i * THREADS_ACROSS], b_slab[k][x + j * THREADS_ACROSS],
                                      sums[i][j]);
        __syncthreads();
    }
    for (int i = 0; i < THREAD_TILE; i++)
        for (int j = 0; j < THREAD_TILE; j++)
            tile[y + i * THREADS_ACROSS][x + j * THREADS_ACROSS] = sums[i][j];
    __syncthreads();
}

// A thread block owns TALL rows, a multiple of BLOCK. If BLOCK > 1 the epilogue sums down the columns, so one
// thread takes each column, in order.
template <i64 ROWS, i64 COLUMNS, i64 DEPTH, i64 BLOCK, i64 TALL, typename Epilogue>
INLINE void matmul(Matrix a, Matrix b, u64 batch, u32 place, Epilogue epilogue) {
    __shared__ Tile tile;
    const i64 across = (COLUMNS + MATMUL_TILE - 1) / MATMUL_TILE, first = place / across * TALL,
              left = place % across * MATMUL_TILE;
    const i64 end = minimum_i64(first + TALL, ROWS);
    const int groups = BLOCK > 1 ? 1 : BLOCK_THREADS / MATMUL_TILE, group = threadIdx.x / MATMUL_TILE,
              x = threadIdx.x % MATMUL_TILE;
    for (i64 top = first; top < end; top += MATMUL_TILE) {
        multiply_tile(tile, a, b, top, end, left, COLUMNS, DEPTH);
        if (group >= groups || left + x >= COLUMNS) continue;
#pragma unroll 1
        for (int y = group; y < MATMUL_TILE && top + y < end; y += groups)
            epilogue(batch * ROWS + top + y, left + x, tile[y][x]);
    }
}

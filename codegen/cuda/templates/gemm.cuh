// For a product that cuBLASLt has no algorithm for. epilogue.cuh does all that follows the addend.
#pragma once

#include "gemm.h"
#include "scalar.cuh"

static_assert((int)GEMM_F32 == FORMAT_f32 && (int)GEMM_BF16 == FORMAT_bf16 && (int)GEMM_F16 == FORMAT_f16);

// Both formats are an f16's upper bits, once E4M3's are moved down by one and its smaller bias is made up
// for.
INLINE float widen_fp8(GemmType type, u32 x) {
    if (type == GEMM_E5M2) return widen_f16(x << 8);
    return (x & 0x7f) == 0x7f ? NOT_A_NUMBER : 256 * widen_f16((x & 0x80) << 8 | (x & 0x7f) << 7);
}

INLINE float gemm_element(const Gemm &g, int which, const void *data, i64 batch, i64 row, i64 column) {
    const Gemm::GemmOperand &m = g.operands[which];
    const GemmType type = g.operand_types[which];
    const i64 at = batch * m.next + (m.transposed ? column * m.leading + row : row * m.leading + column);
    return type >= GEMM_E4M3 ? widen_fp8(type, ((const unsigned char *)data)[at])
                             : read_element(data, (Format)type, at);
}

INLINE float plain_product(const Gemm &g, const void *left, const void *right, i64 batch, i64 row,
                           i64 column) {
    __shared__ float lefts[PLAIN_GEMM_TILE][PLAIN_GEMM_TILE], rights[PLAIN_GEMM_TILE][PLAIN_GEMM_TILE];
    const int y = threadIdx.x / PLAIN_GEMM_TILE, x = threadIdx.x % PLAIN_GEMM_TILE;
    float sum = 0;
    for (i64 k = 0; k < g.depth; k += PLAIN_GEMM_TILE) {
        lefts[y][x] =
            row < g.rows && k + x < g.depth ? gemm_element(g, GEMM_LEFT, left, batch, row, k + x) : 0;
        rights[y][x] = column < g.columns && k + y < g.depth
                           ? gemm_element(g, GEMM_RIGHT, right, batch, k + y, column)
                           : 0;
        __syncthreads();
        for (int i = 0; i < PLAIN_GEMM_TILE; i++) sum = fmaf(lefts[y][i], rights[i][x], sum);
        __syncthreads();
    }
    return sum;
}

KERNEL(PLAIN_GEMM_TILE *PLAIN_GEMM_TILE)
plain_gemm(const Gemm g, const void *left, const void *right, const float *left_scale,
           const float *right_scale, const void *addend, void *result) {
    const u32 across = (g.columns - 1) / PLAIN_GEMM_TILE + 1, down = (g.rows - 1) / PLAIN_GEMM_TILE + 1;
    const i64 batch = blockIdx.x / across / down,
              row = (i64)(blockIdx.x / across % down) * PLAIN_GEMM_TILE + threadIdx.x / PLAIN_GEMM_TILE,
              column = (i64)(blockIdx.x % across) * PLAIN_GEMM_TILE + threadIdx.x % PLAIN_GEMM_TILE,
              at = (batch * g.rows + row) * g.columns + column;
    const Format format = (Format)g.result_type;
    float x = plain_product(g, left, right, batch, row, column);
    if (row >= g.rows || column >= g.columns) return;
    if (left_scale) x *= *left_scale * *right_scale;
    if (addend) x += read_element(addend, format, at);
    write_element(result, format, at, x);
}

// A few rows times a matrix of weights that is read once, as it lies. A block has eight columns of the
// result.
#pragma once

#include "eights.cuh"
#include "team.cuh"

enum { MOST_THIN_ROWS = 16 };
static_assert(BLOCK_THREADS / WARP == EIGHT, "a warp may have each of a block's columns");

// A dense matrix. Rows of blocks are always whole eights.
struct EightsOf {
    const void *data;
    Format format;
    i64 width;

    MEMBER Eight at(i64 row, i64 column) const {
        if (width % EIGHT == 0) return aligned_eight(data, format, row * width + column);
        return scattered_eight(data, format, row * width + column, 1, width - column);
    }
};

struct ThinProduct {
    EightsOf x, weights;
    float *result;
    i64 rows, depth, columns, row_stride, column_stride;

    // Under autocast they are rounded to the other operand's type, as their narrow copy would be.
    MEMBER Eight weights_at(i64 row, i64 column) const {
        Eight w = weights.at(row, column);
        if (x.format == FORMAT_f32) return w;
        UNROLLED for (int i = 0; i < EIGHT; i++) w.at[i] =
            x.format == FORMAT_bf16 ? round_bf16(w.at[i]) : round_f16(w.at[i]);
        return w;
    }

    MEMBER void put(int row, i64 column, float sum) const {
        result[row * row_stride + column * column_stride] = sum;
    }

    // The weights are [columns, depth], and a warp runs along one of their rows.
    MEMBER void by_dots() const {
        const i64 column = (i64)blockIdx.x * EIGHT + threadIdx.x / WARP;
        if (column >= columns) return;
        float sums[MOST_THIN_ROWS] = {};
#pragma unroll 2
        for (i64 k = threadIdx.x % WARP * EIGHT; k < depth; k += WARP * EIGHT) {
            const Eight w = weights_at(column, k);
            UNROLLED for (int row = 0; row < MOST_THIN_ROWS; row++) if (row < rows) sums[row] =
                add_dot(sums[row], x.at(row, k), w);
        }
        UNROLLED for (int row = 0; row < MOST_THIN_ROWS; row++) {
            if (row >= rows) continue;
            const float sum = across_team<add_f32, WARP>(sums[row], 0);
            if (threadIdx.x % WARP == 0) put(row, column, sum);
        }
    }

    // The weights are [depth, columns], and the block's threads take turns at their rows.
    MEMBER void by_sums_of_rows() const {
        const i64 left = (i64)blockIdx.x * EIGHT;
        Eight sums[MOST_THIN_ROWS] = {};
        for (i64 k = threadIdx.x; k < depth; k += BLOCK_THREADS) {
            const Eight w = weights_at(k, left);
            UNROLLED for (int row = 0; row < MOST_THIN_ROWS; row++) if (row < rows)
                add_scaled(sums[row], w, read_element(x.data, x.format, row * depth + k));
        }
        UNROLLED for (int row = 0; row < MOST_THIN_ROWS; row++) {
            if (row >= rows) continue;
            UNROLLED for (int i = 0; i < EIGHT; i++) {
                const float sum = across_team<add_f32, BLOCK_THREADS>(sums[row].at[i], i % 2);
                if (!threadIdx.x && left + i < columns) put(row, left + i, sum);
            }
        }
    }
};

INLINE void thin_product(const LibraryCall &call, const void *x, const void *weights, float *result) {
    enum { X, WEIGHTS, RESULT };
    enum { TRANSPOSED, X_FORMAT, WEIGHT_FORMAT };
    const i64 *sizes = call.tensors[RESULT].sizes, *strides = call.tensors[RESULT].strides;
    const i64 depth = call.tensors[X].sizes[1];
    const ThinProduct product = {
        {x, (Format)call.attributes[X_FORMAT], depth},
        {weights, (Format)call.attributes[WEIGHT_FORMAT], call.tensors[WEIGHTS].sizes[1]},
        result,
        sizes[0],
        depth,
        sizes[1],
        strides[0],
        strides[1]};
    if (call.attributes[TRANSPOSED])
        product.by_dots();
    else
        product.by_sums_of_rows();
}

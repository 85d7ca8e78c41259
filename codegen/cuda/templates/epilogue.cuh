// A gemm's epilogue, for when cuBLASLt has no algorithm with it, or is faster without it.
#pragma once

#include "gemm.h"
#include "pack.cuh"

INLINE i64 thread_in_grid() { return (i64)blockIdx.x * BLOCK_THREADS + threadIdx.x; }
INLINE int lanes_from(i64 first, i64 end) {
    return end - first < EPILOGUE_LANES ? end - first : EPILOGUE_LANES;
}

template <Activation ACTIVATION> INLINE float activated(float x, float saved) {
    const float LINEAR = 1.5957691216f, CUBIC = 0.044715f * LINEAR;
    const float u = ACTIVATION == ACTIVATION_GELU ? x : saved;
    const float gate = sigmoid_f32(u * (LINEAR + CUBIC * u * u));
    switch (ACTIVATION) {
    case ACTIVATION_RELU: return maximum_f32(x, 0);
    case ACTIVATION_GELU: return x * gate;
    case ACTIVATION_GELU_SLOPE: return x * gate * (1 + u * (1 - gate) * (LINEAR + 3 * CUBIC * u * u));
    default: return x;
    }
}

// The product is in `before` if there is one, and otherwise in `result`. `bias` is null if it has been added.
template <typename As, Activation ACTIVATION>
INLINE void finish_gemm(i64 size, i64 columns, const void *bias, const void *saved, void *result,
                        void *before) {
    typedef typename As::Bits Bits;
    typedef Pack<As, EPILOGUE_LANES> Neighbours;
    const i64 first = thread_in_grid() * EPILOGUE_LANES;
    if (first >= size) return;
    const int lanes = lanes_from(first, size);
    Neighbours product, kept = {};
    product.template load<true>((const Bits *)(before ? before : result) + first, 1, lanes);
    if (ACTIVATION == ACTIVATION_GELU_SLOPE) kept.template load<true>((const Bits *)saved + first, 1, lanes);

    float x[EPILOGUE_LANES];
    UNROLLED for (int i = 0; i < EPILOGUE_LANES; i++) x[i] = product[i];
    if (bias) {
        UNROLLED for (int i = 0; i < EPILOGUE_LANES; i++) x[i] +=
            As::decode(((const Bits *)bias)[(first + i) % columns]);
        if (before) Neighbours::template store<true>((Bits *)before + first, 1, lanes, x);
    }
    UNROLLED for (int i = 0; i < EPILOGUE_LANES; i++) x[i] = activated<ACTIVATION>(x[i], kept[i]);
    Neighbours::template store<true>((Bits *)result + first, 1, lanes, x);
}

// Sums down the columns of a matrix, into one row of `sums` for each stretch of its rows.
template <typename As, bool ALIGNED>
INLINE void sum_stretches(const void *matrix, i64 rows, i64 columns, i64 row_stride, i64 column_stride,
                          i64 stretches, float *sums) {
    const i64 packs = (columns - 1) / EPILOGUE_LANES + 1;
    const i64 stretch = thread_in_grid() / packs, first = thread_in_grid() % packs * EPILOGUE_LANES;
    if (stretch >= stretches) return;
    const int lanes = lanes_from(first, columns);
    float totals[EPILOGUE_LANES] = {};
    for (i64 row = rows * stretch / stretches; row < rows * (stretch + 1) / stretches; row++) {
        Pack<As, EPILOGUE_LANES> terms;
        terms.template load<ALIGNED>((const typename As::Bits *)matrix + row * row_stride +
                                         first * column_stride,
                                     column_stride, lanes);
        UNROLLED for (int i = 0; i < EPILOGUE_LANES; i++) totals[i] += terms[i];
    }
    Pack<as_f32, EPILOGUE_LANES>::store<false>(sums + stretch * columns + first, 1, lanes, totals);
}

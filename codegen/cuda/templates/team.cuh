// Reductions between threads, in a fixed order. A *team* is the ACROSS neighbouring threads that share a row.
// Every thread of the block must call these.
#pragma once

#include "scalar.cuh"

// The whole team gets the result. Two calls in a row must not use the same `exchange`.
template <auto JOIN, int ACROSS, typename T> INLINE T across_team(T x, int exchange) {
    UNROLLED for (int distance = (ACROSS < WARP ? ACROSS : WARP) / 2; distance; distance /= 2) x =
        JOIN(x, __shfl_xor_sync(~0U, x, distance));
    if constexpr (ACROSS > WARP) {
        T *const by_warp = (T *)(shared_memory + exchange * EXCHANGE_BYTES);
        if (threadIdx.x % WARP == 0) by_warp[threadIdx.x / WARP] = x;
        __syncthreads();
        const T *const own = by_warp + threadIdx.x / ACROSS * (ACROSS / WARP);
        x = own[0];
        UNROLLED for (int warp = 1; warp < ACROSS / WARP; warp++) x = JOIN(x, own[warp]);
    }
    return x;
}

// Joins each column's values down the block's DOWN teams. The first team gets the result.
template <auto JOIN, int ACROSS, int DOWN, typename T, int LANES> INLINE void down_teams(T (&x)[LANES]) {
    if constexpr (DOWN > 1) {
        T *const own = (T *)shared_memory + threadIdx.x;
        __syncthreads();
        UNROLLED for (int i = 0; i < LANES; i++) own[i * ACROSS * DOWN] = x[i];
        __syncthreads();
        if (threadIdx.x >= ACROSS) return;
#pragma unroll 1
        for (int team = 1; team < DOWN; team++)
            UNROLLED for (int i = 0; i < LANES; i++) x[i] = JOIN(x[i], own[(i * DOWN + team) * ACROSS]);
    }
}

// A softmax's denominator can be summed before its peak is known, by rescaling whenever the peak rises.
INLINE float shift_for(float peak) { return peak == -INFINITE ? 0 : peak; }
INLINE float rescaled(float total, float old_peak, float peak) {
    return total * exp_from_peak_f32(old_peak - shift_for(peak));
}

// One thread's share of a long row. What rounding drops is kept, or a large term would swallow the small
// ones.
struct LongSum {
    float sum = 0, dropped = 0;

    template <int LANES> MEMBER void add(const float (&x)[LANES], int lanes) {
        float term = dropped;
        UNROLLED for (int i = 0; i < LANES; i++) if (i < lanes) term += x[i];
        const float next = sum + term;
        dropped = fabsf(next) < INFINITE ? term - (next - sum) : 0;
        sum = next;
    }

    template <int LANES>
    MEMBER void add_exponentials(float (&x)[LANES], int lanes, float old_peak, float peak) {
        const float shrink = rescaled(1, old_peak, peak);
        sum *= shrink;
        dropped *= shrink;
        UNROLLED for (int i = 0; i < LANES; i++) if (i < lanes) x[i] =
            exp_from_peak_f32(x[i] - shift_for(peak));
        add(x, lanes);
    }
};

// A scan's sum in two parts: `high` is the sum rounded, and `low` is what that rounding dropped.
struct RunningSum {
    float high = 0, low = 0;

    // Becomes decay * itself + x. An infinity or a NaN stays as it is, with no low part.
    MEMBER float advance(float decay, float x) {
        const float carried = high * decay, rough = carried + x, part_of_x = rough - carried;
        const float dropped = (carried - (rough - part_of_x)) + (x - part_of_x) + low * decay;
        low = fabsf(dropped) < INFINITE ? dropped : 0;
        high = rough + low;
        low = fabsf(high) < INFINITE ? low - (high - rough) : 0;
        return high;
    }
};

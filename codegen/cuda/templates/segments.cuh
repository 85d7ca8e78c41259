// A scatter-add whose rows have been sorted by destination, so that those of one destination are a *segment*.
//
// The sorted *entries* are cut into windows of SEGMENT_WINDOW, and one thread sums a pack of each segment
// within a window. If the segment starts inside the window, no other thread of the launch has that
// destination, so it adds its sum there. A window's first segment may have begun earlier, so its sum becomes
// an entry of the next launch. Each launch so has far fewer entries, until one window holds them all, and the
// order of every sum is fixed.
#pragma once

#include "loop.cuh"
#include "sort.cuh"

template <int LANES> struct alignas(LANES >= 4 ? WIDEST_ACCESS : 4 * LANES) Sums {
    float at[LANES];

    template <bool ALIGNED> MEMBER void add_to(float *to, i64 stride, int lanes) {
        Pack<as_f32, LANES> old = {};
        old.template load<ALIGNED>(to, stride, lanes);
#pragma unroll
        for (int lane = 0; lane < LANES; lane++) at[lane] += old[lane];
        Pack<as_f32, LANES>::template store<ALIGNED>(to, stride, lanes, at);
    }
};

// An entry stands for SPACING sorted rows, and has the destination of the first. `add_row` adds a row's pack
// to the sums, in the first launch; later ones add the `earlier` sums, and all but the last leave some for
// `later`.
template <typename L, i64 SPACING, typename AddRow, typename Deliver>
INLINE void sum_segments(const i64 *sorted, const void *earlier, void *later, AddRow add_row,
                         Deliver deliver) {
    typedef typename L::Index Index;
    typedef Sums<L::LANES> Own;
    constexpr Index ENTRIES = (L::BLOCK + SPACING - 1) / SPACING,
                    WINDOWS = (ENTRIES + SEGMENT_WINDOW - 1) / SEGMENT_WINDOW;
    const Index slot = (Index)blockIdx.x * BLOCK_THREADS + threadIdx.x, pack = slot % L::PACKS,
                first = slot / L::PACKS % ENTRIES, outer = slot / L::PACKS / ENTRIES, top = outer * L::BLOCK;
    if (outer >= L::ROWS / L::BLOCK) return;
    const auto key_at = [=](Index entry) { return sorted[top + entry * SPACING]; };
    const int destination = value_in(key_at(first));
    const bool opens_window = first % SEGMENT_WINDOW == 0;
    if (!opens_window && value_in(key_at(first - 1)) == destination) return;

    Own sums = {};
    Index entry = first;
#pragma unroll 1
    do {
        if constexpr (SPACING == 1) {
            const Index row = top + position_in(key_at(entry));
            add_row(row, place_at<L>(row, pack * L::LANES), sums.at);
        } else {
            const Own terms = ((const Own *)earlier)[(outer * ENTRIES + entry) * L::PACKS + pack];
#pragma unroll
            for (int lane = 0; lane < L::LANES; lane++) sums.at[lane] += terms.at[lane];
        }
        entry++;
    } while (entry % SEGMENT_WINDOW && entry < ENTRIES && value_in(key_at(entry)) == destination);

    if (opens_window && WINDOWS > 1)
        ((Own *)later)[(outer * WINDOWS + first / SEGMENT_WINDOW) * L::PACKS + pack] = sums;
    else
        deliver(place_at<L>(top, pack * L::LANES), destination, sums);
}

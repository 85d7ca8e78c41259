// A running sum down a block of rows, for when its columns are too few to keep the card busy. A thread has a
// *stretch* of one column, and a block of threads has a *tile* of DOWN stretches. The thread sums its
// stretch, learns what comes before it, and goes through it again for the results.
//
// With several TILES, an earlier launch leaves each tile's total in memory, so no block waits for another.
#pragma once

#include "loop.cuh"

template <typename T> struct Total {
    u64 bits; // unsigned, so that it wraps

    MEMBER T add(T x) { return (T)(bits += x); }
    MEMBER void add(Total other) { bits += other.bits; }
};

template <> struct Total<float> {
    RunningSum sum;

    MEMBER float add(float x) { return sum.advance(1, x); }
    MEMBER void add(Total other) {
        add(other.sum.high);
        add(other.sum.low);
    }
};

template <typename L, typename T, int TILES, u32 STRETCH> struct Stretch {
    typedef typename L::Index Index;
    u32 tile;
    Index slot, column, first, end;

    MEMBER Stretch(u32 block)
        : tile(block % TILES), slot((Index)(block / TILES) * L::ACROSS + own_member<L>()) {
        const Index top = slot / L::COLUMNS * L::BLOCK, bottom = top < L::ROWS ? top + L::BLOCK : 0;
        column = slot % L::COLUMNS;
        first = top + (tile * L::DOWN + own_team<L>()) * STRETCH;
        end = first + STRETCH < bottom ? first + STRETCH : bottom;
    }

    MEMBER bool has_column() const { return slot < L::ROWS / L::BLOCK * L::COLUMNS; }

    template <typename Term> MEMBER Total<T> sum(Term term) const {
        Total<T> total = {};
#pragma unroll 1
        for (Index row = first; row < end; row++) total.add(term(row, place_at<L>(row, column)));
        return total;
    }

    // The sum of `own` over the first `teams` teams. Each round doubles how many teams every sum covers. Its
    // barriers keep a sum from being replaced while another thread still reads it.
    INLINE Total<T> sum_of_teams(Total<T> own, u32 teams) {
        Total<T> *const sums = (Total<T> *)shared_memory + own_member<L>();
        const u32 team = own_team<L>();
#pragma unroll 1
        for (u32 covered = 1;; covered *= 2) {
            __syncthreads();
            sums[team * L::ACROSS] = own;
            __syncthreads();
            if (covered == L::DOWN) break;
            if (team >= covered) own.add(sums[(team - covered) * L::ACROSS]);
        }
        // Choosing between two structs with `?:` here makes NVRTC 13.0 hang when the loop is in a batch.
        Total<T> total = {};
        if (teams) total.add(sums[(teams - 1) * L::ACROSS]);
        return total;
    }

    template <typename Term> MEMBER void total_tile(void *totals, Term term) const {
        const Total<T> total = sum_of_teams(sum(term), L::DOWN);
        if (own_team<L>() == 0 && has_column()) ((Total<T> *)totals)[slot * TILES + tile] = total;
    }

    // There are no more tiles than teams, so a team fetches the total of each earlier one.
    template <typename Term> MEMBER void run(T *results, const void *totals, Term term) const {
        Total<T> total = sum_of_teams(sum(term), own_team<L>());
        if constexpr (TILES > 1) {
            Total<T> earlier = {};
            if (own_team<L>() < tile && has_column())
                earlier.add(((const Total<T> *)totals)[slot * TILES + own_team<L>()]);
            total.add(sum_of_teams(earlier, tile));
        }
#pragma unroll 1
        for (Index row = first; row < end; row++)
            results[(i64)row * L::COLUMNS + column] = total.add(term(row, place_at<L>(row, column)));
    }
};

// Deals a loop kernel's rows and columns out to threads. A thread takes a *pack* of neighbouring columns at a
// time, and a block is DOWN *teams* of ACROSS threads.
//
// L has the loop's sizes and that geometry; codegen/cuda/loop.c prints it, and the statements for one row.
#pragma once

#include "pack.cuh"
#include "team.cuh"

template <typename L> INLINE u32 own_team() { return threadIdx.x / L::ACROSS; }
template <typename L> INLINE u32 own_member() { return threadIdx.x % L::ACROSS; }

// Where a pack is. It starts at place `at` of a *run*, within which every tensor has one stride.
template <typename Index> struct Place {
    Index column, run;
    i64 at;
    int chunk;   // how many packs of the row the thread has before this one
    int lanes;   // that are in use
    bool marked; // if not, it is known to lack the column that its sweep marks
};

template <typename L, typename Index> INLINE int lanes_from(Index column) {
    constexpr int LEFT_OVER = L::COLUMNS % L::LANES;
    return LEFT_OVER && column + L::LANES > L::COLUMNS ? LEFT_OVER : L::LANES;
}

template <typename L, typename Index> INLINE Place<Index> place_at(Index row, Index column, int chunk = 0) {
    constexpr Index RUNS = L::COLUMNS / L::RUN;
    const Index run = RUNS > 1 ? column / L::RUN : 0;
    return {column, row * RUNS + run, (i64)(column - run * L::RUN), chunk, lanes_from<L>(column), true};
}

// A thread has one pack of each row in a block of BLOCK rows, and visits them in order: so it alone adds to
// that column's scan or scatter. Only where columns are summed do several teams share the rows.
template <typename L> struct ByPacks {
    typedef typename L::Index Index;
    Index top, left;

    MEMBER ByPacks(u32 block) {
        const Index slot = (Index)block * L::ACROSS + own_member<L>();
        top = slot / L::PACKS * L::BLOCK;
        left = slot % L::PACKS * L::LANES;
    }

    MEMBER Index column(int chunk) const { return left; }

    template <typename Visit> MEMBER void each_pack(Visit visit) const {
#pragma unroll 1
        for (Index row = top + own_team<L>(); row < top + L::BLOCK && row < L::ROWS; row += L::DOWN)
            visit(row, place_at<L>(row, left));
    }
};

// A team has whole rows, to reduce them, and a block of threads has TALL rows. A thread has the same columns
// in every sweep of every row, so it may read back what it stored without a barrier.
template <typename L, int TALL> struct ByRows {
    typedef typename L::Index Index;
    static constexpr Index NO_PACK = ~(Index)0;
    Index top;

    MEMBER ByRows(u32 block) : top((Index)block * TALL) {}

    INLINE Index column(int chunk) { return ((Index)chunk * L::ACROSS + own_member<L>()) * L::LANES; }

    // A team past the last row is not `active`: it must keep up with the barriers, but touch no memory. Turns
    // alternate between two exchanges, since a fast warp may start the next while a slow one reads the last.
    template <typename Visit> MEMBER void each_row(Visit visit) const {
        constexpr bool ALWAYS = L::ROWS % TALL == 0 && TALL % L::DOWN == 0;
#pragma unroll 1
        for (int turn = 0; turn * L::DOWN < TALL; turn++) {
            const Index row = top + turn * L::DOWN + own_team<L>();
            visit(row, ALWAYS || (row < top + TALL && row < L::ROWS), turn % 2);
        }
    }

    // Of a row that is held in registers, which only an unrolled loop can index.
    template <typename Visit> INLINE void sweep_held(Index row, bool active, Visit visit) {
#pragma unroll
        for (int chunk = 0; chunk < L::CHUNKS; chunk++)
            if (active && column(chunk) < L::COLUMNS) visit(place_at<L>(row, column(chunk), chunk));
    }

    // Of a longer row. Nearly all its packs are whole and lack the column `mark`, such as a label, so they
    // take a loop that tests for neither. The marked pack and the row's end come after them.
    template <typename Visit> INLINE void sweep(Index row, bool active, i64 mark, Visit visit) {
        constexpr int WHOLE_CHUNKS = L::COLUMNS / L::LANES / L::ACROSS;
        if (!active) return;
        const Index marked_pack = (Index)mark / L::LANES;
        const bool has_mark =
            mark >= 0 && mark < (i64)L::COLUMNS && marked_pack % L::ACROSS == own_member<L>();
        const int marked_chunk = has_mark ? marked_pack / L::ACROSS : WHOLE_CHUNKS;
#pragma unroll 2
        for (int chunk = 0; chunk < WHOLE_CHUNKS; chunk++) {
            Place<Index> place = place_at<L>(row, column(chunk), chunk);
            place.lanes = L::LANES;
            place.marked = false;
            if (chunk != marked_chunk) visit(place);
        }
#pragma unroll 1
        for (int chunk = marked_chunk; chunk < L::CHUNKS; chunk = max(chunk + 1, WHOLE_CHUNKS))
            if (column(chunk) < L::COLUMNS) visit(place_at<L>(row, column(chunk), chunk));
    }
};

// For a short scatter. Each destination has one owner among OWNERS warps, which meets its rows in order, so
// no two threads write one element. The warp's lanes look through 32 rows at a time for those that it owns.
template <typename L, int OWNERS, typename Destination, typename Visit>
INLINE void by_destinations(u32 block, Destination destination_of, Visit visit) {
    typedef typename L::Index Index;
    constexpr Index STRIPS = (L::PACKS + WARP - 1) / WARP;
    const Index warp = (Index)block * L::DOWN + own_team<L>(), owner = warp / STRIPS % OWNERS,
                top = warp / STRIPS / OWNERS * L::BLOCK, bottom = top + L::BLOCK,
                column = (warp % STRIPS * WARP + own_member<L>()) * L::LANES;
    if (top >= L::ROWS) return;
    for (Index first = top; first < bottom; first += WARP) {
        const Index candidate = first + own_member<L>();
        const bool is_owned = candidate < bottom && (u32)destination_of(candidate) % OWNERS == owner;
        for (u32 owned = __ballot_sync(~0U, is_owned); owned; owned &= owned - 1) {
            const Index row = first + __ffs(owned) - 1;
            if (column < L::COLUMNS) visit(row, place_at<L>(row, column));
        }
    }
}

// A thread's share of the sums, or other reductions, down the columns of one block of rows.
template <typename L, typename As, auto JOIN> struct ColumnSums {
    typedef typename As::Value Value;
    Value at[L::CHUNKS][L::LANES];

    MEMBER ColumnSums(Value neutral) {
#pragma unroll
        for (int i = 0; i < L::CHUNKS * L::LANES; i++) at[i / L::LANES][i % L::LANES] = neutral;
    }

    MEMBER void add(int chunk, int lane, Value x) { at[chunk][lane] = JOIN(at[chunk][lane], x); }

    // Joins the teams' shares, so every thread of the block must call it. Each block of rows has a row of
    // `to`.
    template <bool ALIGNED, typename Deal, typename Element>
    MEMBER void store(const Deal &deal, Element *to) {
        Element *const row = to + (i64)(deal.top / L::BLOCK) * L::COLUMNS;
#pragma unroll
        for (int chunk = 0; chunk < L::CHUNKS; chunk++) {
            const auto column = deal.column(chunk);
            down_teams<JOIN, L::ACROSS, L::DOWN>(at[chunk]);
            if (own_team<L>() == 0 && deal.top < L::ROWS && column < L::COLUMNS)
                Pack<As, L::LANES>::template store<ALIGNED>(row + column, 1, lanes_from<L>(column),
                                                            at[chunk]);
        }
    }
};

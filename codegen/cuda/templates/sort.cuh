// Sorts ROWS rows of LENGTH keys, as far as the first KEPT of each. One launch makes short sorted *runs*, and
// each further one merges MERGED_RUNS of them into one. A key holds its position, so no two are equal.
//
// S has those sizes and describes the launch; codegen/cuda/sort.c prints it.
#pragma once

#include "team.cuh"

// The key of a value that has 32 bits is one integer.
INLINE i64 key_of(int value, i64 position) { return value * 0x100000000LL + position; }
INLINE int value_in(i64 key) { return (int)(key >> 32); }
INLINE int position_in(i64 key) { return (int)key; }

struct alignas(16) WideKey {
    i64 value, position;

    MEMBER bool operator<(const WideKey &other) const {
        return value != other.value ? value < other.value : position < other.position;
    }
};

INLINE int position_in(WideKey key) { return (int)key.position; }

constexpr i64 LARGEST_I64 = 0x7fffffffffffffff;
INLINE void make_last(i64 &key) { key = LARGEST_I64; }
INLINE void make_last(WideKey &key) { key = {LARGEST_I64, LARGEST_I64}; }

// A row's runs, each of which stands for SPAN of its elements. They lie end to end.
template <typename S, i64 SPAN> struct Runs {
    static constexpr u32 COUNT = (S::LENGTH + SPAN - 1) / SPAN, PITCH = SPAN < S::KEPT ? SPAN : S::KEPT,
                         REST = S::LENGTH - (COUNT - 1) * SPAN, LAST = REST < PITCH ? REST : PITCH,
                         KEYS = (COUNT - 1) * PITCH + LAST;

    INLINE u32 size(u32 run) { return run < COUNT - 1 ? PITCH : run < COUNT ? LAST : 0; }
};

// A block sorts the runs that fill its shared memory with a bitonic network. Every exchange moves the lesser
// key down: for that, the first step of each merge pairs one half with the other's mirror image.
template <typename S, typename Key, typename Read, typename Put> INLINE void sort_runs(Read read, Put put) {
    typedef Runs<S, S::SPAN> Made;
    constexpr u32 SPAN = S::SPAN;
    Key *const keys = (Key *)shared_memory;
    const i64 first_run = (i64)blockIdx.x * (SORTED_TOGETHER / SPAN);
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < SORTED_TOGETHER; slot += BLOCK_THREADS) {
        const u64 run = first_run + slot / SPAN, row = run / Made::COUNT,
                  position = run % Made::COUNT * SPAN + slot % SPAN;
        if (row < S::ROWS && position < S::LENGTH)
            keys[slot] = read(row, position);
        else
            make_last(keys[slot]);
    }
#pragma unroll 1
    for (u32 half = 1; half < SPAN; half *= 2) {
#pragma unroll 1
        for (u32 distance = half; distance > 0; distance /= 2) {
            __syncthreads(); // a slot changes hands between steps; within one, each pair has one thread
#pragma unroll
            for (u32 done = 0; done < SORTED_TOGETHER / 2; done += BLOCK_THREADS) {
                const u32 pair = done + threadIdx.x, low = 2 * pair - (pair & (distance - 1)),
                          high = low ^ (distance == half ? 2 * half - 1 : distance);
                const Key first = keys[low], second = keys[high];
                if (first < second) continue;
                keys[low] = second;
                keys[high] = first;
            }
        }
    }
    __syncthreads();
#pragma unroll 1
    for (u32 slot = threadIdx.x; slot < SORTED_TOGETHER; slot += BLOCK_THREADS) {
        const u64 run = first_run + slot / SPAN, row = run / Made::COUNT;
        if (row < S::ROWS && slot % SPAN < Made::size(run % Made::COUNT))
            put(row, run % Made::COUNT * Made::PITCH + slot % SPAN, keys[slot]);
    }
}

// For a few keys of many, it is less work for a block to sweep its run once for each.
template <typename S, typename Read, typename Put> INLINE void pick_from_runs(Read read, Put put) {
    typedef Runs<S, S::SPAN> Made;
    const u32 row = blockIdx.x / Made::COUNT, run = blockIdx.x % Made::COUNT, first = run * S::SPAN,
              end = min(first + (u32)S::SPAN, (u32)S::LENGTH);
    i64 previous = LOWEST_RANK;
#pragma unroll 1
    for (u32 picked = 0; picked < Made::size(run); picked++) {
        i64 least = LARGEST_I64;
#pragma unroll 4
        for (u32 position = first + threadIdx.x; position < end; position += BLOCK_THREADS) {
            const i64 key = read(row, position);
            if (previous < key) least = minimum_i64(least, key);
        }
        previous = across_team<minimum_i64, BLOCK_THREADS>(least, picked % 2);
        if (threadIdx.x == 0) put(row, run * Made::PITCH + picked, previous);
    }
}

// A thread has one key, whose place is the number of lesser keys in the runs that merge, so each place is
// written once. It searches them side by side, so that their loads are under way together.
template <typename S, typename Key, typename Put> INLINE void merge_runs(const Key *all, Put put) {
    typedef Runs<S, S::SPAN / MERGED_RUNS> Old;
    typedef Runs<S, S::SPAN> Made;
    constexpr u32 BLOCKS = (Old::KEYS + BLOCK_THREADS - 1) / BLOCK_THREADS,
                  WAYS = Old::COUNT < MERGED_RUNS ? Old::COUNT : MERGED_RUNS;
    const u32 row = blockIdx.x / BLOCKS, own = blockIdx.x % BLOCKS * BLOCK_THREADS + threadIdx.x,
              made = own / Old::PITCH / MERGED_RUNS;
    if (own >= Old::KEYS) return;
    const Key *const keys = all + (i64)row * Old::KEYS, key = keys[own];
    u32 lesser[WAYS] = {};
#pragma unroll 1
    for (u32 step = 1U << (31 - __clz(Old::PITCH)); step > 0; step /= 2) {
#pragma unroll
        for (u32 way = 0; way < WAYS; way++) {
            const u32 run = made * MERGED_RUNS + way, count = lesser[way] + step;
            const Key other = keys[count <= Old::size(run) ? run * Old::PITCH + count - 1 : own];
            if (other < key) lesser[way] = count;
        }
    }
    u32 place = 0;
#pragma unroll
    for (u32 way = 0; way < WAYS; way++) place += lesser[way];
    if (place < Made::PITCH) put(row, made * Made::PITCH + place, key);
}

// `read(row, position)` gives a key. Launches take turns with two halves of `scratch`, and write from TO on.
template <typename S, typename Key, typename Read, typename Put>
INLINE void sort_with(const Key *scratch, Read read, Put put) {
    if constexpr (S::MERGES)
        merge_runs<S>(scratch + S::FROM, put);
    else if constexpr (S::PICKS)
        pick_from_runs<S>(read, put);
    else
        sort_runs<S, Key>(read, put);
}

template <typename S, typename Key, typename Read> INLINE void sort_keys(Key *scratch, Read read) {
    sort_with<S>(scratch, read, [=](i64 row, u32 place, Key key) {
        scratch[S::TO + row * Runs<S, S::SPAN>::KEYS + place] = key;
    });
}

// The last launch writes only the keys' positions, to a matrix with those strides.
template <typename S, typename Key, typename Read>
INLINE void sort_positions(Key *scratch, int *positions, const i64 *strides, Read read) {
    if constexpr (S::SPAN < S::LENGTH)
        sort_keys<S>(scratch, read);
    else
        sort_with<S>(scratch, read, [=](i64 row, u32 place, Key key) {
            positions[row * strides[0] + place * strides[1]] = position_in(key);
        });
}

// NaN is the largest. Ties go to the earlier position, whichever way the values go.
INLINE i64 sorting_key(float x, bool descends, i64 position) {
    const int value = VALUE_ORDER(__float_as_int(x));
    return key_of(descends ? -value : value, position);
}
INLINE WideKey sorting_key(i64 x, bool descends, i64 position) { return {descends ? ~x : x, position}; }

template <typename S, typename Element>
INLINE void sort_matrix(const LibraryCall &call, bool descends, const Element *x, int *positions,
                        void *scratch) {
    const i64 *from = call.tensors[0].strides;
    const auto read = [=](i64 row, i64 column) {
        return sorting_key(x[row * from[0] + column * from[1]], descends, column);
    };
    sort_positions<S>((decltype(read(0, 0)) *)scratch, positions, call.tensors[1].strides, read);
}

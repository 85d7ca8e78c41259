// A tree of periods, each half as long as its parent. A question about any span of time needs only two of
// them on each level, so planning stays near linear in the number of buffers.
#include "passes/occupancy.h"

#include <string.h>

// In order, and merged where they touch.
typedef VEC(Extent) Extents;

typedef struct Period {
    Extents throughout; // by buffers that do not span its parent too
    Extents sometimes;  // by those, and by any in its descendants
} Period;

enum { MOST_PERIODS = 4 * 32 };

// The periods that lie within a span of time, and the ones above them.
typedef struct {
    Period *periods[MOST_PERIODS];
    bool within[MOST_PERIODS];
    int count;
} Cover;

Occupancy occupancy_new(int times) {
    Occupancy o = {.times = times};
    o.periods = NEW_ARRAY(&o.arena, Period, 4 * (int64_t)times);
    return o;
}

static void find_cover(Period *periods, int64_t index, Extent own, Extent wanted, Cover *cover) {
    if (own.end <= wanted.first || wanted.end <= own.first) return;
    bool within = cover->within[cover->count] = wanted.first <= own.first && own.end <= wanted.end;
    cover->periods[cover->count++] = &periods[index];
    if (within) return;
    int64_t middle = (own.first + own.end) / 2;
    find_cover(periods, 2 * index, (Extent){own.first, middle}, wanted, cover);
    find_cover(periods, 2 * index + 1, (Extent){middle, own.end}, wanted, cover);
}

static int first_ending_after(const Extents *taken, int64_t offset) {
    int low = 0;
    for (int high = taken->count; low < high;) {
        int middle = (low + high) / 2;
        if (taken->items[middle].end > offset)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

static int64_t next_gap(const Extents *taken, int64_t offset, int64_t bytes) {
    for (int i = first_ending_after(taken, offset);
         i < taken->count && taken->items[i].first < offset + bytes; i++)
        offset = taken->items[i].end;
    return offset;
}

static void add_extent(Arena *arena, Extents *taken, Extent extent) {
    int first = first_ending_after(taken, extent.first - 1), end = first, count = taken->count;
    for (; end < count && taken->items[end].first <= extent.end; end++)
        extent =
            (Extent){min64(extent.first, taken->items[end].first), max64(extent.end, taken->items[end].end)};
    if (first == end) VEC_PUSH(arena, *taken, extent);
    memmove(taken->items + first + 1, taken->items + end, (size_t)(count - end) * sizeof extent);
    taken->items[first] = extent;
    taken->count = count - (end - first) + 1;
}

int64_t occupancy_take(Occupancy *o, Extent times, int64_t bytes) {
    Cover cover = {.count = 0};
    find_cover(o->periods, 1, (Extent){0, o->times}, times, &cover);
    int64_t offset = 0;
    for (int64_t tried = -1; tried != offset && bytes;) {
        tried = offset;
        for (int i = 0; i < cover.count; i++)
            offset = next_gap(cover.within[i] ? &cover.periods[i]->sometimes : &cover.periods[i]->throughout,
                              offset, bytes);
    }
    for (int i = 0; i < cover.count && bytes; i++) {
        add_extent(&o->arena, &cover.periods[i]->sometimes, (Extent){offset, offset + bytes});
        if (cover.within[i])
            add_extent(&o->arena, &cover.periods[i]->throughout, (Extent){offset, offset + bytes});
    }
    return offset;
}

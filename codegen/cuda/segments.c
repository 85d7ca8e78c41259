// The launches of a long scatter-add, for templates/segments.cuh: those that sort its rows by destination,
// and then one for each *level* of sums. Scratch memory has the sort's keys, and then what each level leaves.
#include "codegen/cuda/loop.h"
#include "codegen/cuda/sort.h"

static Sorting sorting_of(const Kernel *k) {
    return (Sorting){k->rows / k->block, k->block, k->block, sizeof(int64_t)};
}

// The sorted rows that an entry stands for.
static int64_t spacing_at(int level) { return level ? SEGMENT_WINDOW * spacing_at(level - 1) : 1; }

static int64_t entries_at(const Kernel *k, int level) {
    return k->rows / k->block * ceil_div(k->block, spacing_at(level));
}

static int count_levels(const Kernel *k) {
    int levels = 1;
    while (spacing_at(levels) < k->block) levels++;
    return levels;
}

static int64_t entry_bytes(const Geometry *g) { return g->packs * g->lanes * (int64_t)sizeof(float); }

// Where that level leaves its sums.
static int64_t offset_after(const Kernel *k, const Geometry *g, int level) {
    if (!level) return round_up(sorting_scratch_bytes(sorting_of(k), true), WIDEST_ACCESS);
    return offset_after(k, g, level - 1) + entries_at(k, level) * entry_bytes(g);
}

int segment_launches(const Kernel *k) { return sorting_launches(sorting_of(k)) + count_levels(k); }

int64_t segment_scratch_bytes(const Kernel *k, const Geometry *g) {
    return offset_after(k, g, count_levels(k) - 1);
}

static void print_sort(Loop *l, KernelInfo *info) {
    info->flops = 0;
    print_sorting(l->p, sorting_of(l->k), l->k->launch, info);
    LINE("sort_keys<S>((i64 *)scratch, [&](const Index outer, const Index position) {");
    LINE("const auto destination_of = [&](const Index row) {");
    print_destination(l);
    LINE("};");
    LINE("return key_of(destination_of(outer * L::BLOCK + position), position);");
    LINE("});");
}

// After the first level, an entry is read, and at worst so is its destination, which is then written.
static void count_work(const Loop *l, int level, KernelInfo *info) {
    int64_t entries = entries_at(l->k, level);
    info->pieces = ceil_div(entries * l->g.packs, BLOCK_THREADS);
    if (level) info->bytes = 3 * entries * entry_bytes(&l->g);
    if (level) info->flops = 0;
    model_time(info, H100_F32);
    model_round_trips(info, 2 + min64(ceil_div(l->k->block, spacing_at(level)), SEGMENT_WINDOW));
}

static void print_level(Loop *l, int level, KernelInfo *info) {
    const Instr *scatter = find_instr(l->k, INSTR_SCATTER);
    Sorting sorting = sorting_of(l->k);
    count_work(l, level, info);
    LINE("const auto add_row = [&](const Index row, const Place<Index> place, float *const sums) {");
    if (!level) print_statements(l);
    LINE("};");
    LINE("const auto deliver = [&](const Place<Index> place, const i64 destination, Sums<L::LANES> sums) {");
    print_place(l);
    LINE("sums.add_to%s);",
         pack_access(l, scatter, arena_format(&l->arena, " + destination * %" PRId64, scatter->extent)));
    LINE("};");
    LINE("sum_segments<L, %" PRId64 ">((i64 *)scratch + %" PRId64 ", scratch + %" PRId64
         ", scratch + %" PRId64 ", add_row, deliver);",
         spacing_at(level), sorting_offset(sorting, sorting_launches(sorting) - 1),
         level ? offset_after(l->k, &l->g, level - 1) : 0, offset_after(l->k, &l->g, level));
}

void print_by_segments(Loop *l, KernelInfo *info) {
    int level = l->k->launch - sorting_launches(sorting_of(l->k));
    if (level < 0)
        print_sort(l, info);
    else
        print_level(l, level, info);
}

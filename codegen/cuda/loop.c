// Prints a loop kernel as a call to the template that deals it out, with the statements for a row as its
// argument.
#include "codegen/cuda/loop.h"
#include "model/signature.h"

enum { TOTAL_BYTES = 8 }; // of the templates' Total

static bool is_update(const Kernel *k) { return group_anchor(k->group)->phase == PHASE_UPDATE; }

static bool needs_halt(const Kernel *k) {
    for (int i = 0; i < k->args.count; i++)
        if (k->args.items[i].fault) return true;
    return is_update(k);
}

static int64_t scratch_bytes(const Kernel *k, const Geometry *g) {
    if (g->deal == DEAL_SEGMENTS) return segment_scratch_bytes(k, g);
    return g->tiles > 1 ? k->rows / k->block * k->columns * g->tiles * TOTAL_BYTES : 0;
}

int adapt_loop(Kernel *k, Arena *arena) {
    Geometry g = loop_geometry(k);
    if (k->reduces_rows && !g.holds_row) merge_sweeps(k, arena);
    if (scratch_bytes(k, &g)) add_scratch_arg(k, scratch_bytes(k, &g), arena);
    int64_t cell = SETTING_HALT * (int64_t)sizeof(int32_t);
    if (needs_halt(k))
        VEC_PUSH(arena, k->args,
                 (KernelArg){.fixed = {SPACE_SETTINGS, cell, cell, sizeof(int32_t),
                                       is_update(k) ? USE_READ : USE_WRITE}});
    return g.deal == DEAL_SEGMENTS ? segment_launches(k) : g.tiles > 1 ? 2 : 1;
}

static void print_by_packs(Loop *l, KernelInfo *info) {
    LINE("const ByPacks<L> deal(block);");
    print_carried(l);
    LINE("deal.each_pack([&](const Index row, const Place<Index> place) {");
    print_statements(l);
    LINE("});");
    print_column_sums(l);
}

static void print_by_whole_rows(Loop *l, KernelInfo *info) {
    LINE("const ByRows<L, %" PRId64 "> deal(block);", l->g.tall);
    print_carried(l);
    LINE("deal.each_row([&](const Index row, const bool active, const int exchange) {");
    print_statements(l);
    LINE("});");
    print_column_sums(l);
}

static void print_by_destinations(Loop *l, KernelInfo *info) {
    LINE("const auto destination_of = [&](const Index row) {");
    print_destination(l);
    LINE("};");
    LINE("by_destinations<L, %" PRId64
         ">(block, destination_of, [&](const Index row, const Place<Index> place) {",
         l->g.owners);
    print_statements(l);
    LINE("});");
}

static void print_by_stretches(Loop *l, KernelInfo *info) {
    const Instr *scan = find_instr(l->k, INSTR_SCAN);
    LINE("const auto term = [&](const Index row, const Place<Index> place) {");
    LINE("v%s value;", register_type(scan->dtype));
    print_statements(l);
    LINE("return value;");
    LINE("};");
    LINE("const Stretch<L, v%s, %" PRId64 ", %" PRId64 "> stretch(block);", register_type(scan->dtype),
         l->g.tiles, l->g.stretch);
    if (l->g.tiles > 1 && !l->k->launch) {
        info->bytes -= dtype_size(scan->dtype, l->k->rows * l->k->columns);
        LINE("stretch.total_tile(scratch, term);");
    } else {
        LINE("stretch.run(a%d, %s, term);", scan->arg, l->g.tiles > 1 ? "scratch" : "nullptr");
    }
}

// Offsets are always 64 bits wide. Positions are divided, which is far cheaper in 32.
static void print_sizes(Loop *l) {
    const Kernel *k = l->k;
    int64_t past_last_row = k->rows + MOST_BLOCK_THREADS * k->block; // that a spare thread may start at
    LINE("struct L {");
    LINE("typedef %s Index;", max64(k->rows * k->columns, past_last_row) < INT32_MAX ? "u32" : "u64");
    LINE("enum : Index { ROWS = %" PRId64 ", COLUMNS = %" PRId64 ", RUN = %" PRId64 ", BLOCK = %" PRId64
         ", PACKS = %" PRId64 " };",
         k->rows, k->columns, k->run, k->block, l->g.packs);
    LINE("enum { LANES = %d, ACROSS = %d, DOWN = %d, CHUNKS = %" PRId64 " };", l->g.lanes, l->g.across,
         l->g.down, l->g.chunks);
    LINE("};");
    LINE("typedef L::Index Index;");
}

void print_loop_body(Printer *p, KernelInfo *info) {
    static void (*const deals[])(Loop *, KernelInfo *) = {[DEAL_PACKS] = print_by_packs,
                                                          [DEAL_ROWS] = print_by_whole_rows,
                                                          [DEAL_DESTINATIONS] = print_by_destinations,
                                                          [DEAL_SEGMENTS] = print_by_segments,
                                                          [DEAL_STRETCHES] = print_by_stretches};
    const Kernel *k = p->kernel;
    Loop *l = &(Loop){p, k, loop_geometry(k)};
    info->pieces = l->g.blocks;
    info->cuda = (CudaKernel){(int64_t)l->g.across * l->g.down, l->g.shared_bytes};
    info->scratch_bytes = scratch_bytes(k, &l->g);
    if (needs_halt(k)) LINE("int *const halt = (int *)a%d;", k->args.count - 1);
    if (is_update(k)) LINE("if (*halt) return;");
    if (info->scratch_bytes) LINE("char *const scratch = (char *)a%d;", k->args.count - 1 - needs_halt(k));
    print_sizes(l);
    deals[l->g.deal](l, info);
    model_time(info, H100_F32);
    model_round_trips(info, l->g.round_trips);
    arena_free(&l->arena);
}

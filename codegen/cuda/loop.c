// Prints a loop kernel's statements. Values are one thread's scalars, in a loop over the lanes of a pack that
// the compiler unrolls; around that loop, packs are loaded and stored whole.
//
// For instruction 7, v7 is its value, x7 the pack that it loads, and y7 the lanes that it stores or sums.
#include "codegen/cuda/cuda.h"

typedef struct {
    Printer *p;
    const Kernel *k;
    const Geometry *g;
    Arena arena;
} Loop;

#define LINE(...) print_line(l->p, __VA_ARGS__)

static const char *join_of(Loop *l, const Instr *reduction) {
    return arena_format(&l->arena, "%s_%s", reduction->op->combine->name, register_type(reduction->dtype));
}

static const char *neutral_of(Loop *l, const Instr *reduction) {
    return constant_of(reduction_neutral(reduction->op, reduction->dtype), reduction->dtype, &l->arena);
}

static const char *pack_type(Loop *l, const Instr *instr) {
    return arena_format(&l->arena, "Pack<as_%s, LANES>", dtype_names[instr->dtype]);
}

// The template argument, address, stride and lane count of a pack's load or store.
static const char *pack_access(Loop *l, const Instr *instr) {
    const char *aligned = is_aligned(l->k, instr, l->g->lanes) ? "true" : "false";
    if (instr->kind == INSTR_REDUCE_COLUMNS || instr->kind == INSTR_SCAN)
        return arena_format(&l->arena, "<%s>(a%d + (i64)%s * COLUMNS + column, 1, lanes", aligned, instr->arg,
                            instr->kind == INSTR_SCAN ? "row" : "(top / BLOCK)");
    const char *moved =
        instr->count > (instr->kind == INSTR_STORE) ? row_index_offset(l->k, instr, &l->arena) : "";
    return arena_format(&l->arena, "<%s>(%s", aligned, access_of(l->k, instr, moved, &l->arena));
}

static bool is_held(const Loop *l, const Instr *instr) {
    return l->g->holds_row && reads_each_row(l->k, instr);
}

// Only a row that is not held keeps its column sums in memory.
static bool sums_in_registers(const Loop *l, const Instr *instr) {
    return instr->kind == INSTR_REDUCE_COLUMNS && (l->g->deal != DEAL_ROWS || l->g->holds_row);
}

static bool is_long_sum(const Loop *l, const Instr *instr) {
    return instr->kind == INSTR_REDUCE_ROW && instr->op == &op_sum && instr->dtype == F32 && !l->g->holds_row;
}

static const char *lanes_of(Loop *l, int i) {
    return arena_format(&l->arena, sums_in_registers(l, &l->k->body.items[i]) ? "y%d[chunk]" : "y%d", i);
}

static void print_lane_count(Loop *l) {
    LINE("const int lanes = COLUMNS %% LANES && column + LANES > COLUMNS ? COLUMNS %% LANES : LANES;");
}

static void print_position(Loop *l) {
    print_lane_count(l);
    LINE("const Index run = row * (COLUMNS / RUN) + (RUN < COLUMNS ? column / RUN : 0);");
    LINE("const i64 at = RUN < COLUMNS ? column %% RUN : column, first_at = at;");
}

// Opens a scope that has `chunk` and `column`, for each pack of the row that the thread takes.
static void open_chunks(Loop *l) {
    if (l->g->deal != DEAL_ROWS) {
        LINE("if (column < COLUMNS) {");
        return;
    }
    LINE(l->g->holds_row ? "#pragma unroll" : "#pragma unroll 2");
    LINE("for (int chunk = 0; chunk < CHUNKS; chunk++) {");
    LINE("const Index column = ((Index)chunk * ACROSS + member) * LANES;");
    LINE("if (!active || column >= COLUMNS) continue;");
}

static void print_lane_effect(Loop *l, int i, const Instr *instr) {
    const char *type = register_type(instr->dtype), *own = lanes_of(l, i);
    int x = instr->in[0], y = instr->in[1];
    if (is_long_sum(l, instr) || instr->kind == INSTR_STORE)
        LINE("y%d[lane] = v%d;", i, x);
    else if (instr->kind == INSTR_REDUCE_ROW)
        LINE("v%d = %s(v%d, v%d);", i, join_of(l, instr), i, x);
    else if (sums_in_registers(l, instr))
        LINE("%s[lane] = %s(%s[lane], v%d);", own, join_of(l, instr), own, x);
    else if (instr->kind == INSTR_REDUCE_COLUMNS)
        LINE("y%d[lane] = row > top ? %s(x%d[lane], v%d) : v%d;", i, join_of(l, instr), i, x, x);
    else if (instr_scans_floats(instr))
        LINE("y%d[lane] = running%d[lane].advance(v%d, v%d);", i, i, y, x);
    else if (instr->kind == INSTR_SCAN)
        LINE("y%d[lane] = row > top ? add_%s(mul_%s(v%d, y%d[lane]), v%d) : v%d;", i, type, type, y, i, x, x);
    else if (instr_overwrites(instr) && moves_packs(l->k, instr))
        LINE("y%d[lane] = v%d;", i, y);
    else if (instr_overwrites(instr))
        LINE("store_%s(a%d + (%s + (i64)v%d * %" PRId64 "), v%d);", dtype_names[instr->dtype], instr->arg,
             offset_of(l->k, instr, &l->arena), x, instr->extent, y);
    else if (moves_packs(l->k, instr))
        LINE("y%d[lane] = x%d[lane] + v%d;", i, i, y);
    else
        LINE("a%d[%s + (i64)v%d * %" PRId64 "] += v%d;", instr->arg, offset_of(l->k, instr, &l->arena), x,
             instr->extent, y);
}

static bool stores_pack(const Loop *l, const Instr *instr) {
    return instr_is_effect(instr) && moves_packs(l->k, instr) && !sums_in_registers(l, instr);
}

static void print_before_lanes(Loop *l, int stage, const bool *needed) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        bool purpose = is_purpose_of(instr, stage),
             adds_to_memory = purpose && stores_pack(l, instr) && !instr_overwrites(instr) &&
                              (instr->kind == INSTR_SCATTER || instr->kind == INSTR_REDUCE_COLUMNS);
        if (adds_to_memory || (needed[i] && moves_packs(l->k, instr) && !is_held(l, instr))) {
            LINE("%s x%d = {};", pack_type(l, instr), i);
            LINE("%sx%d.load%s);", instr->kind == INSTR_REDUCE_COLUMNS ? "if (row > top) " : "", i,
                 pack_access(l, instr));
        }
        if (purpose && (is_long_sum(l, instr) || (stores_pack(l, instr) && instr->kind != INSTR_SCAN)))
            LINE("v%s y%d[LANES];", register_type(instr->dtype), i);
        if (purpose && instr->peak) LINE("const float old_peak%d = v%d;", i, instr->peak);
    }
}

// Every load comes before any store, so a store may overwrite what was loaded.
static void print_sweep(Loop *l, int stage) {
    const bool *needed = sweep_needs(l->k, stage, &l->arena);
    open_chunks(l);
    print_position(l);
    print_before_lanes(l, stage, needed);
    LINE("UNROLLED for (int lane = 0; lane < LANES; lane++) {");
    LINE("if (lane >= lanes) break;");
    LINE("const i64 at = first_at + lane;");
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (!needed[i]) continue;
        LINE("const v%s v%d = %s;", register_type(instr->dtype), i,
             moves_packs(l->k, instr)
                 ? arena_format(&l->arena, "x%d%s[lane]", i, is_held(l, instr) ? "[chunk]" : "")
                 : value_expression(l->k, instr, &l->arena));
    }
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (is_purpose_of(instr, stage)) print_lane_effect(l, i, instr);
    }
    LINE("}");
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (!is_purpose_of(instr, stage)) continue;
        if (instr->peak)
            LINE("sum%d.add_exponentials(y%d, lanes, old_peak%d, v%d);", i, i, i, instr->peak);
        else if (is_long_sum(l, instr))
            LINE("sum%d.add(y%d, lanes);", i, i);
        else if (stores_pack(l, instr))
            LINE("%s::store%s, y%d);", pack_type(l, instr), pack_access(l, instr), i);
    }
    LINE("}");
}

// All at once, so that they are in flight together.
static void print_held_loads(Loop *l, int stage) {
    bool any = false;
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (!is_held(l, instr) || instr->stage != stage) continue;
        LINE("%s x%d[CHUNKS] = {};", pack_type(l, instr), i);
        any = true;
    }
    if (!any) return;
    open_chunks(l);
    print_position(l);
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (is_held(l, instr) && instr->stage == stage) LINE("x%d[chunk].load%s);", i, pack_access(l, instr));
    }
    LINE("}");
}

// A team past the last row must keep up with the barriers, but touch no memory.
static void print_row_instr(Loop *l, int i, const Instr *instr) {
    const char *type = register_type(instr->dtype);
    bool touches_memory =
        instr->kind == INSTR_LOAD || instr->kind == INSTR_GATHER || instr->kind == INSTR_CHECK;
    if (instr->kind == INSTR_REDUCE_ROW) {
        if (is_long_sum(l, instr)) LINE("v%d = sum%d.sum;", i, i);
        if (instr->peak) LINE("v%d = rescaled(v%d, own_peak%d, v%d);", i, i, instr->peak, instr->peak);
        if (instr->op == &op_amax) LINE("const v%s own_peak%d = v%d;", type, i, i);
        LINE("v%d = across_team<%s, ACROSS>(v%d, %d + turn %% 2);", i, join_of(l, instr), i, 2 * i);
    } else if (instr->kind == INSTR_STORE) {
        LINE("if (active && !member) store_%s(a%d + (%s), v%d);", dtype_names[instr->dtype], instr->arg,
             offset_of(l->k, instr, &l->arena), instr->in[0]);
    } else {
        LINE(touches_memory && l->g->deal == DEAL_ROWS ? "const v%s v%d = active ? %s : 0;"
                                                       : "const v%s v%d = %s;",
             type, i, value_expression(l->k, instr, &l->arena));
    }
}

static void print_once_a_row(Loop *l, int stage) {
    if (!stage) LINE("const Index run = row * (COLUMNS / RUN);");
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (instr->stage == stage && !instr->varies) print_row_instr(l, i, instr);
    }
}

static void print_row(Loop *l) {
    for (int stage = 0; stage < l->k->stages; stage++) {
        bool sweeps = false;
        print_once_a_row(l, stage);
        print_held_loads(l, stage);
        for (int i = 0; i < l->k->body.count; i++) {
            const Instr *instr = &l->k->body.items[i];
            sweeps |= is_purpose_of(instr, stage);
            if (instr_accumulates_in(instr, stage) && is_long_sum(l, instr)) LINE("LongSum sum%d;", i);
            if (instr_accumulates_in(instr, stage))
                LINE("v%s v%d = %s;", register_type(instr->dtype), i, neutral_of(l, instr));
        }
        if (sweeps) print_sweep(l, stage);
    }
}

// What lasts from row to row: column sums, and a scan's last values.
static void print_carried(Loop *l) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (instr->kind == INSTR_SCAN) LINE("v%s y%d[LANES] = {};", register_type(instr->dtype), i);
        if (instr_scans_floats(instr)) LINE("RunningSum running%d[LANES];", i);
        if (!sums_in_registers(l, instr)) continue;
        LINE("v%s y%d[CHUNKS][LANES];", register_type(instr->dtype), i);
        LINE("UNROLLED for (int i = 0; i < CHUNKS * LANES; i++) y%d[i / LANES][i %% LANES] = %s;", i,
             neutral_of(l, instr));
    }
}

static void print_column_sums(Loop *l) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (!sums_in_registers(l, instr)) continue;
        LINE("UNROLLED for (int chunk = 0; chunk < CHUNKS; chunk++) {");
        if (l->g->deal == DEAL_ROWS) LINE("const Index column = (chunk * ACROSS + member) * LANES;");
        print_lane_count(l);
        LINE("down_teams<%s, ACROSS, DOWN>(y%d[chunk]);", join_of(l, instr), i);
        LINE("if (!team && top < ROWS && column < COLUMNS) %s::store%s, y%d[chunk]);", pack_type(l, instr),
             pack_access(l, instr), i);
        LINE("}");
    }
}

static void print_by_packs(Loop *l) {
    LINE("const Index slot = (Index)block * ACROSS + member;");
    LINE("const Index top = slot / PACKS * BLOCK, column = slot %% PACKS * LANES;");
    LINE("const int chunk = 0;");
    print_carried(l);
    LINE("#pragma unroll 1");
    LINE("for (Index row = top + team; row < top + BLOCK && row < ROWS; row += DOWN) {");
    print_row(l);
    LINE("}");
    print_column_sums(l);
}

static void print_by_rows(Loop *l) {
    bool sums_columns = false;
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        sums_columns |= instr->kind == INSTR_REDUCE_COLUMNS;
    }
    LINE("constexpr Index TALL = %s;", sums_columns ? "BLOCK" : "DOWN");
    LINE("const Index top = block * TALL;");
    print_carried(l);
    LINE("#pragma unroll 1");
    LINE("for (Index turn = 0; turn * DOWN < TALL; turn++) {");
    LINE("const Index row = top + turn * DOWN + team;");
    LINE("const bool active = (ROWS %% TALL == 0 && TALL %% DOWN == 0) || (row < top + TALL && row < ROWS);");
    print_row(l);
    LINE("}");
    print_column_sums(l);
}

// Each destination has one owner, which meets its rows in order, so the sums need no atomics and never vary.
static void print_by_destinations(Loop *l) {
    int index = 0;
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (instr->kind == INSTR_SCATTER) index = instr->in[0];
    }
    LINE("constexpr Index OWNERS = %" PRId64 ", STRIPS = (PACKS + WARP - 1) / WARP;", l->g->owners);
    LINE("const Index warp = (Index)block * DOWN + team, top = warp / STRIPS / OWNERS * BLOCK;");
    LINE("const Index column = (warp %% STRIPS * WARP + member) * LANES;");
    LINE("for (Index first = top; first < top + BLOCK && top < ROWS; first += WARP) {");
    LINE("bool owned = false;");
    LINE("if (const Index row = first + member; row < top + BLOCK) {");
    print_once_a_row(l, 0);
    LINE("owned = (u32)v%d %% OWNERS == warp / STRIPS %% OWNERS;", index);
    LINE("}");
    LINE("for (u32 rows = __ballot_sync(~0U, owned); rows; rows &= rows - 1) {");
    LINE("const Index row = first + __ffs(rows) - 1;");
    print_row(l);
    LINE("}");
    LINE("}");
}

void print_loop_body(Printer *p, const Geometry *g) {
    static void (*const deals[])(Loop *) = {[DEAL_PACKS] = print_by_packs,
                                            [DEAL_ROWS] = print_by_rows,
                                            [DEAL_DESTINATIONS] = print_by_destinations};
    const Kernel *k = p->kernel;
    Loop *l = &(Loop){p, k, g};
    // Offsets are always 64 bits wide. Positions are divided, which is far cheaper in 32.
    bool small =
        max64(k->rows * k->columns, g->blocks * MOST_BLOCK_THREADS / g->packs * k->block) < INT32_MAX;
    LINE("typedef %s Index;", small ? "u32" : "u64");
    LINE("constexpr Index ROWS = %" PRId64 ", COLUMNS = %" PRId64 ", RUN = %" PRId64 ", BLOCK = %" PRId64
         ", PACKS = %" PRId64 ";",
         k->rows, k->columns, k->run, k->block, g->packs);
    LINE("constexpr int LANES = %d, ACROSS = %d, DOWN = %d, CHUNKS = %" PRId64 ";", g->lanes, g->across,
         g->down, g->chunks);
    LINE("const u32 member = threadIdx.x %% ACROSS, team = threadIdx.x / ACROSS;");
    deals[g->deal](l);
    arena_free(&l->arena);
}

// The statements for one row of a loop kernel. Values are one thread's scalars, in a loop over the lanes of a
// pack that the compiler unrolls; around that loop, packs are loaded and stored whole.
//
// For instruction 7, v7 is its value, x7 the pack that it loads, and y7 the lanes that it stores or sums.
#include "codegen/cuda/loop.h"

static const char *join_of(Loop *l, const Instr *reduction) {
    if (reduction->op == &op_amax && reduction->dtype == F32) return "larger_or_nan";
    return arena_format(&l->arena, "%s_%s", reduction->op->combine->name, register_type(reduction->dtype));
}

static const char *neutral_of(Loop *l, const Instr *reduction) {
    return constant_of(reduction_neutral(reduction->op, reduction->dtype), reduction->dtype, &l->arena);
}

static const char *pack_type(Loop *l, const Instr *instr) {
    return arena_format(&l->arena, "Pack<as_%s, L::LANES>", dtype_names[instr->dtype]);
}

static const char *alignment_of(const Loop *l, const Instr *instr) {
    return is_aligned(l->k, instr, l->g.lanes) ? "true" : "false";
}

const char *pack_access(Loop *l, const Instr *instr, const char *more_offset) {
    if (instr->kind == INSTR_REDUCE_COLUMNS || instr->kind == INSTR_SCAN)
        return arena_format(&l->arena, "<%s>(a%d + (i64)%s * L::COLUMNS + column, 1, lanes",
                            alignment_of(l, instr), instr->arg,
                            instr->kind == INSTR_SCAN ? "row" : "(row / L::BLOCK)");
    return arena_format(&l->arena, "<%s>(%s", alignment_of(l, instr),
                        access_of(l->k, instr, more_offset, &l->arena));
}

// A gather or a scatter moves it by the row's index.
static const char *own_access(Loop *l, const Instr *instr) {
    bool is_indexed = instr->kind == INSTR_GATHER || instr->kind == INSTR_SCATTER;
    return pack_access(l, instr, is_indexed ? row_index_offset(l->k, instr, &l->arena) : "");
}

static bool is_held(const Loop *l, const Instr *instr) {
    return l->g.holds_row && reads_each_row(l->k, instr);
}

// Only a row that is not held keeps its column sums in memory.
static bool sums_in_registers(const Loop *l, const Instr *instr) {
    return instr->kind == INSTR_REDUCE_COLUMNS && (l->g.deal != DEAL_ROWS || l->g.holds_row);
}

static bool is_long_sum(const Loop *l, const Instr *instr) {
    return instr->kind == INSTR_REDUCE_ROW && instr->op == &op_sum && instr->dtype == F32 && !l->g.holds_row;
}

// Whether the template does the storing, and the statements only hand it their values.
static bool hands_over(const Loop *l) { return l->g.deal == DEAL_SEGMENTS || l->g.deal == DEAL_STRETCHES; }

// Marks: in a long row, a comparison of the column with a value, such as a label, holds in one pack at most.

static bool is_column(const Kernel *k, const Instr *instr) {
    const Layout *layout = &instr->layout;
    Digit inner = layout_innermost(layout);
    bool repeats = true;
    for (int i = 0; i + 1 < layout->count; i++) repeats &= !layout->digits[i].stride;
    return instr->kind == INSTR_INDEX && repeats && !layout->offset && inner.stride == 1 &&
           inner.extent == k->columns;
}

// The first such comparison that the sweep makes, and the value. Both are -1 if it makes none.
typedef struct {
    int comparison, value;
} Mark;

static Mark find_mark(const Loop *l, const bool *needed) {
    const Instr *body = l->k->body.items;
    for (int i = 0; l->g.deal == DEAL_ROWS && !l->g.holds_row && i < l->k->body.count; i++)
        for (int side = 0; side < 2 && needed[i] && body[i].op == &op_eq; side++)
            if (is_column(l->k, &body[body[i].in[side]]) && !body[body[i].in[!side]].varies)
                return (Mark){i, body[i].in[!side]};
    return (Mark){-1, -1};
}

static bool is_zero_unless_marked(const Loop *l, const Instr *instr, Mark mark) {
    if (instr->op != &op_where || instr->in[0] != mark.comparison) return false;
    const Instr *otherwise = &l->k->body.items[instr->in[2]];
    return otherwise->kind == INSTR_CONSTANT && otherwise->value.f == 0;
}

// Sweeps

void print_place(Loop *l) { LINE("const auto [column, run, at, chunk, lanes, marked] = place;"); }

static void print_value(Loop *l, int i, const char *expression) {
    LINE("const v%s v%d = %s;", register_type(l->k->body.items[i].dtype), i, expression);
}

// A store rounds, so it can skip a cast to its own type.
static int stored_value(const Loop *l, const Instr *store) {
    const Instr *value = &l->k->body.items[store->in[0]];
    bool only_rounds = value->op == &op_cast && dtype_is_half(store->dtype) && value->dtype == store->dtype &&
                       dtype_is_float(l->k->body.items[value->in[0]].dtype);
    return only_rounds ? value->in[0] : store->in[0];
}

static void print_joining_in_memory(Loop *l, const Instr *scatter) {
    const char *element = arena_format(&l->arena, "a%d[%s + (i64)v%d * %" PRId64 "]", scatter->arg,
                                       offset_of(l->k, scatter, &l->arena), scatter->in[0], scatter->extent);
    LINE("%s = %s(%s, v%d);", element, join_of(l, scatter), element, scatter->in[1]);
}

static void print_lane_effect(Loop *l, int i, const Instr *instr) {
    const char *type = register_type(instr->dtype);
    int x = instr->in[0], y = instr->in[1];
    if (l->g.deal == DEAL_SEGMENTS)
        LINE("sums[lane] += v%d;", y);
    else if (l->g.deal == DEAL_STRETCHES)
        LINE("value = v%d;", x);
    else if (instr->kind == INSTR_STORE)
        LINE("y%d[lane] = v%d;", i, stored_value(l, instr));
    else if (is_long_sum(l, instr))
        LINE("y%d[lane] = v%d;", i, x);
    else if (instr->kind == INSTR_REDUCE_ROW)
        LINE("v%d = %s(v%d, v%d);", i, join_of(l, instr), i, x);
    else if (sums_in_registers(l, instr))
        LINE("y%d.add(chunk, lane, v%d);", i, x);
    else if (instr->kind == INSTR_REDUCE_COLUMNS)
        LINE("y%d[lane] = row %% L::BLOCK ? %s(x%d[lane], v%d) : v%d;", i, join_of(l, instr), i, x, x);
    else if (instr_scans_floats(instr))
        LINE("y%d[lane] = running%d[lane].advance(v%d, v%d);", i, i, y, x);
    else if (instr->kind == INSTR_SCAN)
        LINE("y%d[lane] = row %% L::BLOCK ? add_%s(mul_%s(v%d, y%d[lane]), v%d) : v%d;", i, type, type, y, i,
             x, x);
    else if (replaces_elements(instr) && moves_packs(l->k, instr))
        LINE("y%d[lane] = v%d;", i, y);
    else if (replaces_elements(instr))
        LINE("store_%s(a%d + (%s + (i64)v%d * %" PRId64 "), v%d);", dtype_names[instr->dtype], instr->arg,
             offset_of(l->k, instr, &l->arena), x, instr->extent, y);
    else if (moves_packs(l->k, instr))
        LINE("y%d[lane] = %s(x%d[lane], v%d);", i, join_of(l, instr), i, y);
    else
        print_joining_in_memory(l, instr);
}

static bool stores_pack(const Loop *l, const Instr *instr) {
    return instr_is_effect(instr) && moves_packs(l->k, instr) && !sums_in_registers(l, instr) &&
           !hands_over(l);
}

static void print_before_lanes(Loop *l, int stage, const bool *needed) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        bool purpose = is_purpose_of(instr, stage),
             adds_to_memory = purpose && stores_pack(l, instr) && !replaces_elements(instr) &&
                              (instr->kind == INSTR_SCATTER || instr->kind == INSTR_REDUCE_COLUMNS);
        if (adds_to_memory || (needed[i] && moves_packs(l->k, instr) && !is_held(l, instr))) {
            LINE("%s x%d = {};", pack_type(l, instr), i);
            LINE("%sx%d.load%s);", instr->kind == INSTR_REDUCE_COLUMNS ? "if (row % L::BLOCK) " : "", i,
                 own_access(l, instr));
        }
        if (purpose && (is_long_sum(l, instr) || (stores_pack(l, instr) && instr->kind != INSTR_SCAN)))
            LINE("v%s y%d[L::LANES];", register_type(instr->dtype), i);
        if (purpose && instr->peak) LINE("const float old_peak%d = v%d;", i, instr->peak);
    }
}

// Only a team that has whole rows loops over their packs. In the other deals the template gives one.
static void open_sweep(Loop *l, Mark mark) {
    if (l->g.deal != DEAL_ROWS)
        LINE("{");
    else if (l->g.holds_row)
        LINE("deal.sweep_held(row, active, [&](const Place<Index> place) {");
    else
        LINE("deal.sweep(row, active, %s, [&](const Place<Index> place) {",
             mark.value < 0 ? "-1" : arena_format(&l->arena, "v%d", mark.value));
    print_place(l);
}

static void close_sweep(Loop *l) { LINE(l->g.deal == DEAL_ROWS ? "});" : "}"); }

static const char *lane_expression(Loop *l, int i, Mark mark) {
    const Instr *instr = &l->k->body.items[i];
    if (moves_packs(l->k, instr))
        return arena_format(&l->arena, "x%d%s[lane]", i, is_held(l, instr) ? "[chunk]" : "");
    const char *expression = value_expression(l->k, instr, &l->arena);
    return i == mark.comparison ? arena_format(&l->arena, "marked && %s", expression) : expression;
}

static void print_lanes(Loop *l, int stage, const bool *needed, Mark mark) {
    LINE("UNROLLED for (int lane = 0; lane < L::LANES; lane++) {");
    LINE("if (lane >= lanes) break;");
    LINE("const i64 at = place.at + lane;");
    for (int i = 0; i < l->k->body.count; i++)
        if (needed[i]) print_value(l, i, lane_expression(l, i, mark));
    for (int i = 0; i < l->k->body.count; i++)
        if (is_purpose_of(&l->k->body.items[i], stage)) print_lane_effect(l, i, &l->k->body.items[i]);
    LINE("}");
}

static void print_after_lanes(Loop *l, int stage, Mark mark) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (!is_purpose_of(instr, stage)) continue;
        if (instr->peak)
            LINE("sum%d.add_exponentials(y%d, lanes, old_peak%d, v%d);", i, i, i, instr->peak);
        else if (is_long_sum(l, instr))
            LINE("%ssum%d.add(y%d, lanes);",
                 is_zero_unless_marked(l, &l->k->body.items[instr->in[0]], mark) ? "if (marked) " : "", i, i);
        else if (stores_pack(l, instr))
            LINE("%s::store%s, y%d);", pack_type(l, instr), own_access(l, instr), i);
    }
}

// Every load comes before any store, so a store may overwrite what was loaded.
static void print_sweep(Loop *l, int stage) {
    const bool *needed = sweep_needs(l->k, stage, &l->arena);
    Mark mark = find_mark(l, needed);
    open_sweep(l, mark);
    print_before_lanes(l, stage, needed);
    print_lanes(l, stage, needed, mark);
    print_after_lanes(l, stage, mark);
    close_sweep(l);
}

// All at once, so that they are in flight together.
static void print_held_loads(Loop *l, int stage) {
    bool any = false;
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (!is_held(l, instr) || instr->stage != stage) continue;
        LINE("%s x%d[L::CHUNKS] = {};", pack_type(l, instr), i);
        any = true;
    }
    if (!any) return;
    open_sweep(l, (Mark){-1, -1});
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (is_held(l, instr) && instr->stage == stage) LINE("x%d[chunk].load%s);", i, own_access(l, instr));
    }
    close_sweep(l);
}

// A team that is not active must touch no memory.
static void print_row_instr(Loop *l, int i, const Instr *instr) {
    const char *type = register_type(instr->dtype);
    bool touches_memory =
        instr->kind == INSTR_LOAD || instr->kind == INSTR_GATHER || instr->kind == INSTR_CHECK;
    if (instr->kind == INSTR_REDUCE_ROW) {
        if (is_long_sum(l, instr)) LINE("v%d = sum%d.sum;", i, i);
        if (instr->peak) LINE("v%d = rescaled(v%d, own_peak%d, v%d);", i, i, instr->peak, instr->peak);
        if (instr->op == &op_amax) LINE("const v%s own_peak%d = v%d;", type, i, i);
        LINE("v%d = across_team<%s, L::ACROSS>(v%d, %d + exchange);", i, join_of(l, instr), i, 2 * i);
    } else if (instr->kind == INSTR_STORE) {
        LINE("if (active && !own_member<L>()) store_%s(a%d + (%s), v%d);", dtype_names[instr->dtype],
             instr->arg, offset_of(l->k, instr, &l->arena), instr->in[0]);
    } else {
        LINE(touches_memory && l->g.deal == DEAL_ROWS ? "const v%s v%d = active ? %s : 0;"
                                                      : "const v%s v%d = %s;",
             type, i, value_expression(l->k, instr, &l->arena));
    }
}

static void print_once_a_row(Loop *l, int stage) {
    if (!stage) LINE("const Index run = row * (L::COLUMNS / L::RUN);");
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (instr->stage == stage && !instr->varies) print_row_instr(l, i, instr);
    }
}

void print_statements(Loop *l) {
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

void print_carried(Loop *l) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (instr->kind == INSTR_SCAN) LINE("v%s y%d[L::LANES] = {};", register_type(instr->dtype), i);
        if (instr_scans_floats(instr)) LINE("RunningSum running%d[L::LANES];", i);
        if (sums_in_registers(l, instr))
            LINE("ColumnSums<L, as_%s, %s> y%d(%s);", dtype_names[instr->dtype], join_of(l, instr), i,
                 neutral_of(l, instr));
    }
}

void print_column_sums(Loop *l) {
    for (int i = 0; i < l->k->body.count; i++) {
        const Instr *instr = &l->k->body.items[i];
        if (sums_in_registers(l, instr))
            LINE("y%d.store<%s>(deal, a%d);", i, alignment_of(l, instr), instr->arg);
    }
}

void print_destination(Loop *l) {
    int index = find_instr(l->k, INSTR_SCATTER)->in[0];
    bool *needed = NEW_ARRAY(&l->arena, bool, index + 1);
    needed[index] = true;
    for (int i = index; i >= 0; i--)
        for (int j = 0; needed[i] && j < l->k->body.items[i].count; j++)
            needed[l->k->body.items[i].in[j]] = true;
    LINE("const auto [column, run, at, chunk, lanes, marked] = place_at<L>(row, (Index)0);");
    for (int i = 0; i <= index; i++)
        if (needed[i]) print_value(l, i, value_expression(l->k, &l->k->body.items[i], &l->arena));
    LINE("return v%d;", index);
}

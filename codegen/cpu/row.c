// One row of a CPU kernel: what happens once, and the body of each sweep.
#include "codegen/cpu/cpu.h"

// The previous row's results are in the output, and what their rounding dropped is in `low`.
static void print_float_scan(Printer *p, const Instr *instr) {
    const Kernel *k = p->kernel;
    print_line(p, "float *const here = a%d + row * %" PRId64 " + column;", instr->arg, k->columns);
    print_line(p, "RunningSum sum = {0};");
    print_line(p, "if (row %% %" PRId64 ") {", k->block);
    print_line(p, "sum.high = load_f32(here - %" PRId64 ", 1, lanes);", k->columns);
    print_line(p, "sum.low = load_f32(low + column - left, 1, lanes);");
    print_line(p, "}");
    print_line(p, "sum = advance_sum(sum, v%d, v%d);", instr->in[1], instr->in[0]);
    print_line(p, "store_f32(here, 1, lanes, sum.high);");
    print_line(p, "store_f32(low + column - left, 1, lanes, sum.low);");
}

static void print_effect(Printer *p, const Instr *instr, Arena *arena) {
    const Kernel *k = p->kernel;
    const char *type = dtype_names[instr->dtype];
    int x = instr->in[0], y = instr->in[1];
    if (instr->kind == INSTR_STORE) {
        print_line(p, "store_%s(%s, v%d);", type, access_of(k, instr, "", arena), x);
    } else if (instr_scans_floats(instr)) {
        print_float_scan(p, instr);
    } else if (instr->kind == INSTR_SCATTER) {
        const char *moved = row_index_offset(k, instr, arena),
                   *access = access_of(k, instr, moved ? moved : "", arena);
        const char *where =
                       moved ? access : arena_format(arena, "%s, v%d, %" PRId64, access, x, instr->extent),
                   *value = arena_format(arena, "v%d", y);
        if (!replaces_elements(instr))
            value = arena_format(arena, "%s_%s(%s_%s(%s), %s)", instr->op->combine->name, type,
                                 moved ? "load" : "gather", type, where, value);
        if (!moved && scatters_float_sums(instr))
            print_line(p, "scatter_add_f32(%s, v%d);", where, y);
        else
            print_line(p, "%s_%s(%s, %s);", moved ? "store" : "scatter", type, where, value);
    } else {
        int64_t rows_joined = instr->kind == INSTR_SCAN ? 1 : k->block;
        const char *here = arena_format(arena, "a%d + row / %" PRId64 " * %" PRId64 " + column", instr->arg,
                                        rows_joined, k->columns);
        const char *joined =
            instr->kind == INSTR_SCAN
                ? arena_format(arena, "add_%s(mul_%s(v%d, load_%s(%s - %" PRId64 ", 1, lanes)), v%d)", type,
                               type, y, type, here, k->columns, x)
                : arena_format(arena, "%s_%s(load_%s(%s, 1, lanes), v%d)", instr->op->combine->name, type,
                               type, here, x);
        print_line(p, "store_%s(%s, 1, lanes, row %% %" PRId64 " ? %s : v%d);", type, here, k->block, joined,
                   x);
    }
}

static void print_instr(Printer *p, int i, Arena *arena) {
    const Instr *instr = &p->kernel->body.items[i];
    if (instr_is_effect(instr))
        print_effect(p, instr, arena);
    else
        print_line(p, "const v%s v%d = %s;", register_type(instr->dtype), i,
                   value_expression(p->kernel, instr, arena));
}

// Effects come last, so a store may overwrite what was loaded.
void print_sweep_body(Printer *p, int stage) {
    const Kernel *k = p->kernel;
    Arena arena = {0};
    const bool *needed = sweep_needs(k, stage, &arena);
    for (int i = 0; i < k->body.count; i++)
        if (needed[i]) print_instr(p, i, &arena);
    for (int i = 0; i < k->body.count; i++) {
        const Instr *instr = &k->body.items[i];
        if (instr_accumulates_in(instr, stage))
            print_line(p, "v%d = ACCUMULATE(%s, %s, v%d, v%d, lanes);", i, instr->op->combine->name,
                       register_type(instr->dtype), i, instr->in[0]);
        else if (is_purpose_of(instr, stage))
            print_instr(p, i, &arena);
    }
    arena_free(&arena);
}

void print_row(Printer *p, void (*sweep)(Printer *, int stage)) {
    const Kernel *k = p->kernel;
    Arena arena = {0};
    for (int stage = 0; stage < k->stages; stage++) {
        bool sweeps = false;
        for (int i = 0; i < k->body.count; i++) {
            const Instr *instr = &k->body.items[i];
            const char *type = register_type(instr->dtype);
            sweeps |= is_purpose_of(instr, stage);
            if (instr_accumulates_in(instr, stage))
                print_line(p, "v%s v%d = splat_%s(%s);", type, i, type,
                           constant_of(reduction_neutral(instr->op, instr->dtype), instr->dtype, &arena));
            else if (instr->stage != stage || instr->varies)
                continue;
            else if (instr->kind == INSTR_REDUCE_ROW)
                print_line(p, "v%d = across_%s_%s(v%d);", i, instr->op->combine->name, type, i);
            else
                print_instr(p, i, &arena);
        }
        if (sweeps) sweep(p, stage);
    }
    arena_free(&arena);
}

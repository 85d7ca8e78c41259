// Runs a launch: block after block, and within one each warp from barrier to barrier. Lanes that have parted
// run earliest instruction first, which brings them together again.
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "sim/ptx.h"

static const Warp *running_warp;
static const Instr *running_instr;

static void describe_site(void) {
    fprintf(stderr, "  in %s, block %" PRIu64 ", warp %d: %.*s\n", running_warp->grid->function->name,
            running_warp->registers[CTAID][0], running_warp->first_thread / LANES,
            (int)strcspn(running_instr->text, ";"), running_instr->text);
}

static void set_next(Warp *w, uint32_t lanes, int next) {
    for (int lane = 0; lane < LANES; lane++)
        if (lanes >> lane & 1) w->next[lane] = next;
}

static uint32_t guarded(const Warp *w, const Instr *in, uint32_t lanes) {
    uint32_t passing = 0;
    for (int lane = 0; lane < LANES; lane++)
        passing |= (uint32_t)((w->registers[in->guard][lane] & 1) != in->negated) << lane;
    return lanes & passing;
}

// Runs `lanes` from `at` until they part, stop, or reach `others`, where other lanes are. Returns those of
// them that now wait for the rest of the warp.
static uint32_t run_together(Warp *w, uint32_t lanes, int at, int others) {
    for (;; at++) {
        const Instr *in = running_instr = &w->grid->function->code.items[at];
        Flow flow = in->opcode->flow;
        w->active = in->guard ? guarded(w, in, lanes) : lanes;
        if (at == others || (flow == FLOW_TOGETHER && w->active && w->active != UINT32_MAX)) {
            set_next(w, lanes, at);
            return at == others ? 0 : lanes;
        }
        if (!w->active) continue;
        if (in->opcode->run) {
            in->opcode->run(w, in);
            continue;
        }
        set_next(w, lanes, at + 1);
        if (flow == FLOW_BRANCH) set_next(w, w->active, in->target);
        if (flow == FLOW_EXIT) w->live &= ~w->active;
        if (flow == FLOW_BARRIER) w->at_barrier |= w->active;
        return 0;
    }
}

static void run_to_barrier(Warp *w) {
    running_warp = w;
    w->at_barrier = 0;
    for (uint32_t waiting = 0, ready; (ready = w->live & ~w->at_barrier);) {
        REQUIRE(ready & ~waiting,
                "a warp is stuck: not all its lanes reach an instruction that needs them all");
        int first = INT_MAX, others = INT_MAX;
        uint32_t lanes = 0;
        for (int lane = 0; lane < LANES; lane++)
            if ((ready & ~waiting) >> lane & 1 && w->next[lane] < first) first = w->next[lane];
        for (int lane = 0; lane < LANES; lane++) {
            if (!(ready >> lane & 1)) continue;
            if (w->next[lane] == first) lanes |= UINT32_C(1) << lane;
            if (w->next[lane] > first && w->next[lane] < others) others = w->next[lane];
        }
        waiting = (waiting & ~lanes) | run_together(w, lanes, first, others);
    }
    REQUIRE(w->live || !w->copies.count, "a missing cp.async wait: a warp ended with copies in flight");
}

static void set_coordinates(Warp *w, int first_register, int lane, uint64_t index, const unsigned *sizes) {
    for (int axis = 0; axis < 3; index /= sizes[axis++]) {
        w->registers[first_register + axis][lane] = index % sizes[axis];
        w->registers[first_register + 3 + axis][lane] = sizes[axis];
    }
}

static void run_block(Warp *warps, int threads, uint64_t block) {
    int count = (int)ceil_div(threads, LANES);
    intervals.block = ++intervals.now;
    for (Warp *w = warps; w < warps + count; w++) {
        w->live = UINT32_MAX >> max64(w->first_thread + LANES - threads, 0);
        set_next(w, w->live, 0);
        for (int lane = 0; lane < LANES; lane++) set_coordinates(w, CTAID, lane, block, w->grid->blocks);
    }
    for (bool live = true; live; intervals.now++) {
        live = false;
        for (Warp *w = warps; w < warps + count; w++) {
            run_to_barrier(w);
            live |= w->live != 0;
        }
    }
}

static Window new_window(Arena *arena, int64_t bytes) {
    return (Window){NEW_ARRAY(arena, char, bytes), NEW_ARRAY(arena, Shadow, bytes), bytes};
}

void run_grid(const Grid *grid) {
    Arena arena = {0};
    CUfunction f = grid->function;
    int threads = (int)(grid->threads[0] * grid->threads[1] * grid->threads[2]);
    Window shared = new_window(&arena, f->static_shared + grid->shared_bytes),
           local = new_window(&arena, f->local_bytes * threads);
    Warp *warps = NEW_ARRAY(&arena, Warp, ceil_div(threads, LANES));
    for (int first = 0; first < threads; first += LANES) {
        Warp *w = &warps[first / LANES];
        *w = (Warp){grid,
                    arena_alloc(&arena, (size_t)f->registers * sizeof *w->registers),
                    .first_thread = first,
                    .shared = shared,
                    local,
                    .arena = &arena};
        for (int lane = 0; lane < LANES; lane++) {
            set_coordinates(w, TID, lane, (uint64_t)first + (uint64_t)lane, grid->threads);
            w->registers[LANEID][lane] = (uint64_t)lane;
            for (int i = 0; i < f->constants.count; i++)
                w->registers[f->constants.items[i].number][lane] = f->constants.items[i].value;
        }
    }
    describe_fault_site = describe_site;
    for (uint64_t block = 0; block < (uint64_t)grid->blocks[0] * grid->blocks[1] * grid->blocks[2]; block++)
        run_block(warps, threads, block);
    describe_fault_site = NULL;
    arena_free(&arena);
}

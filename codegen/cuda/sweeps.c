// A row that is too long for registers is read once for each sweep, so this merges sweeps. Cross-entropy and
// its gradient then take two: one for the peak and the denominator, and one for everything else.
#include "codegen/cuda/loop.h"

static bool applies(const Instr *instr, const Op *op) {
    return instr->kind == INSTR_APPLY && instr->op == op;
}
static bool reduces_row_by(const Instr *instr, const Op *op) {
    return instr->kind == INSTR_REDUCE_ROW && instr->op == op;
}

// Finds sum(exp(x - amax(x))).
static void sum_with_peak(Instr *body, Instr *sum) {
    if (!reduces_row_by(sum, &op_sum) || !applies(&body[sum->in[0]], &op_exp)) return;
    const Instr *shifted = &body[body[sum->in[0]].in[0]];
    if (!applies(shifted, &op_sub)) return;
    const Instr *peak = &body[shifted->in[1]];
    if (!reduces_row_by(peak, &op_amax) || peak->in[0] != shifted->in[0] || !body[peak->in[0]].varies) return;
    sum->peak = shifted->in[1];
    sum->in[0] = shifted->in[0];
}

// `deferred`, if given, marks the reductions to finish in the sweep `last`. Returns the last sweep.
static int assign_sweeps(Kernel *k, const bool *deferred, int last) {
    int latest = 0;
    k->stages = 0;
    for (int i = 0; i < k->body.count; i++) {
        Instr *instr = &k->body.items[i];
        instr->stage = deferred && deferred[i] ? last : 0;
        for (int j = 0; j < instr->count; j++)
            instr->stage = (int)max64(instr->stage, k->body.items[instr->in[j]].stage);
        if (instr->kind == INSTR_REDUCE_ROW || (instr_is_effect(instr) && instr->varies))
            latest = (int)max64(latest, instr->stage);
        instr->stage += instr->kind == INSTR_REDUCE_ROW;
        k->stages = (int)max64(k->stages, instr->stage + 1);
    }
    return latest;
}

// By instruction: the reductions that no sweep waits for.
static bool *find_deferrable(const Kernel *k, Arena *arena) {
    bool *awaited = NEW_ARRAY(arena, bool, k->body.count),
         *deferrable = NEW_ARRAY(arena, bool, k->body.count);
    for (int i = k->body.count - 1; i >= 0; i--) {
        const Instr *instr = &k->body.items[i];
        bool reduces = instr->kind == INSTR_REDUCE_ROW;
        deferrable[i] = reduces && !awaited[i] && !instr->peak;
        if (instr->peak) awaited[instr->peak] = true;
        for (int j = 0; j < instr->count; j++)
            awaited[instr->in[j]] |= awaited[i] || reduces || instr->varies;
    }
    return deferrable;
}

static void count_rereading(Kernel *k, Arena *arena) {
    bool *read = NEW_ARRAY(arena, bool, k->body.count);
    for (int stage = 0; stage < k->stages; stage++) {
        const bool *needed = sweep_needs(k, stage, arena);
        for (int i = 0; i < k->body.count; i++) {
            const Instr *instr = &k->body.items[i];
            if (!needed[i] || !reads_each_row(k, instr)) continue;
            if (read[i]) k->bytes += k->rows * k->columns * dtype_bytes(instr->dtype);
            read[i] = true;
        }
    }
}

void merge_sweeps(Kernel *k, Arena *arena) {
    for (int i = 0; i < k->body.count; i++) sum_with_peak(k->body.items, &k->body.items[i]);
    assign_sweeps(k, find_deferrable(k, arena), assign_sweeps(k, NULL, 0));
    count_rereading(k, arena);
}

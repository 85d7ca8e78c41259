// A gated recurrence, a chunk of positions at a time, for both targets. One thread of a CPU, or one block of
// a GPU's, has a head. Within a chunk all is small matrix products; only the state passes to the next.
//
// With S the state before a chunk, D[t][s] the decay from s to t, and γ and δ the decays from its start and
// to its end:
//   writes    U = V, or by the delta rule β∘W, where W = V − (γ∘K) S − (D∘KKᵀ) U over earlier positions
//   out       (γ∘Q) S + (D∘QKᵀ) U
//   next      γ[last] S + (δ∘K)ᵀ U
// Decays are running products, and not differences of logarithms, so a decay of 0 restarts it exactly.
//
// The target's gated_blocks file comes first. It has Block, a vector of columns and the loops over those,
// each of which waits for all that came before it, and the functions that multiply, load and store.
#pragma once

#include "gated_chunks.h"

typedef struct {
    const LibraryCall *call;
    void *const *args;
    i64 batch, head;
    i64 length, size, value_size;
    float *scratch;
} Head;

typedef struct {
    i64 first, rows; // of positions
    int has_beta;
    Block q, k, scaled, of_q, of_k, of_scaled;
    Block misses, writes, out, of_writes; // W and U; in the backward pass `out` is its gradient
    Block decays, scores, overlaps, of_scores, of_overlaps;
    Block state, of_state;
    Block gate, beta, from_start, to_end, of_gate, of_beta, of_end, by_state_row; // one row each
    float *spare;
} Chunk;

#define EACH_VECTOR(i, j, block) EACH_VECTOR_OF(i, j, (block).rows, (block).columns)
#define AT(block, i, j) (*(vf32 *)((block).at + (i) * (block).stride + (j)))

// Less than this could soon be subnormal, which is slow on many processors.
#define FAINTEST_DECAY 0x1p-80f

INLINE Block take_block(float **scratch, i64 rows, i64 columns) {
    const Block block = {*scratch, rows, columns, GATED_STRIDE(columns)};
    *scratch += rows * block.stride;
    return block;
}

// The states come first, so that they stay in place when the last chunk is shorter.
INLINE Chunk chunk_at(const Head *h, i64 first) {
    const i64 rows = h->length - first < GATED_CHUNK ? h->length - first : GATED_CHUNK;
    float *next = h->scratch;
    Chunk c = {first, rows, h->args[GATED_BETA] != 0};
    Block *const states[LIKE_STATES] = {&c.state, &c.of_state};
    Block *const keys[LIKE_KEYS] = {&c.q, &c.k, &c.scaled, &c.of_q, &c.of_k, &c.of_scaled};
    Block *const values[LIKE_VALUES] = {&c.misses, &c.writes, &c.out, &c.of_writes};
    Block *const scores[LIKE_SCORES] = {&c.decays, &c.scores, &c.overlaps, &c.of_scores, &c.of_overlaps};
    Block *const gates[LIKE_GATES - 1] = {&c.gate,    &c.beta,    &c.from_start, &c.to_end,
                                          &c.of_gate, &c.of_beta, &c.of_end};
    UNROLLED for (int i = 0; i < LIKE_STATES; i++) * states[i] = take_block(&next, h->size, h->value_size);
    UNROLLED for (int i = 0; i < LIKE_KEYS; i++) * keys[i] = take_block(&next, rows, h->size);
    UNROLLED for (int i = 0; i < LIKE_VALUES; i++) * values[i] = take_block(&next, rows, h->value_size);
    UNROLLED for (int i = 0; i < LIKE_SCORES; i++) * scores[i] = take_block(&next, rows, rows);
    UNROLLED for (int i = 0; i < LIKE_GATES - 1; i++) * gates[i] = take_block(&next, 1, rows);
    c.by_state_row = take_block(&next, 1, h->size);
    c.spare = next;
    return c;
}

// This head's part of a tensor, from that row on. A gate is taken as one row.
INLINE Location place_of(const Head *h, int tensor, i64 first_row) {
    const i64 *sizes = h->call->tensors[tensor].sizes, *strides = h->call->tensors[tensor].strides;
    const i64 head = h->head / (h->call->tensors[GATED_V].sizes[1] / sizes[1]);
    const Location place = {(float *)h->args[tensor] + h->batch * strides[0] + head * strides[1] +
                                first_row * strides[2],
                            strides[2], strides[3]};
    return place;
}

INLINE Location gate_place(const Head *h, int tensor, i64 first) {
    Location place = place_of(h, tensor, first);
    place.column_stride = place.row_stride;
    return place;
}

INLINE void clear(Block block) { EACH_VECTOR(i, j, block) AT(block, i, j) = splat_f32(0); }

INLINE void scale_rows(Block to, Block from, Block factors, float sign) {
    EACH_VECTOR(i, j, to) AT(to, i, j) = AT(from, i, j) * (sign * factors.at[i]);
}

INLINE void multiply_each(Block to, Block by) { EACH_VECTOR(i, j, to) AT(to, i, j) *= AT(by, i, j); }

INLINE float dot_rows(Block a, Block b, i64 row) {
    vf32 sum = splat_f32(0);
    for (i64 j = 0; j < a.columns; j += LANES) sum = multiply_add(AT(a, row, j), AT(b, row, j), sum);
    return sum_of_lanes(sum);
}

// The factors are `step` apart. Four sums keep the multiplier busy.
INLINE vf32 weigh_rows(const float *factors, i64 step, Block rows, i64 first, i64 end, i64 j) {
    vf32 sums[4] = {splat_f32(0), splat_f32(0), splat_f32(0), splat_f32(0)};
    i64 s = first;
    for (; s + 4 <= end; s += 4) {
        UNROLLED for (int i = 0; i < 4; i++) sums[i] =
            multiply_add(splat_f32(factors[(s + i) * step]), AT(rows, s + i, j), sums[i]);
    }
    for (; s < end; s++) sums[0] = multiply_add(splat_f32(factors[s * step]), AT(rows, s, j), sums[0]);
    return sums[0] + sums[1] + (sums[2] + sums[3]);
}

INLINE void find_decays(const Chunk *c) {
    EACH_VECTOR(i, j, c->gate) AT(c->gate, i, j) = exp_f32(AT(c->gate, i, j));
    EACH_VECTOR_OF(i, j, 1, c->rows) {
        vf32 decay = splat_f32(0);
        for (i64 t = 0; t < c->rows; t++) {
            decay *= c->gate.at[t];
            decay = where_f32(decay < FAINTEST_DECAY, splat_f32(0), decay);
            decay = where_f32(index_i32(j, 1) == (int)t, splat_f32(1), decay);
            AT(c->decays, t, j) = decay;
        }
        AT(c->to_end, i, j) = decay;
    }
    EACH_ROW(t, c->rows) {
        const float decay = c->gate.at[0] * c->decays.at[t * c->decays.stride];
        c->from_start.at[t] = decay < FAINTEST_DECAY ? 0 : decay;
    }
}

INLINE void apply_delta_rule(const Chunk *c) {
    multiply(c->overlaps, SET, as_is(c->k), turned(c->k), c->spare);
    multiply_each(c->overlaps, c->decays);
    scale_rows(c->scaled, c->k, c->from_start, -1);
    multiply(c->misses, ADD, as_is(c->scaled), as_is(c->state), c->spare);
    EACH_VECTOR_OF(i, j, 1, c->writes.columns) {
        for (i64 t = 0; t < c->rows; t++) {
            AT(c->misses, t, j) -= weigh_rows(c->overlaps.at + t * c->overlaps.stride, 1, c->writes, 0, t, j);
            AT(c->writes, t, j) = AT(c->misses, t, j) * c->beta.at[t];
        }
    }
}

// What both passes need of a chunk, whose state is in place.
INLINE void enter_chunk(const Head *h, const Chunk *c) {
    load_block(c->q, place_of(h, GATED_Q, c->first));
    load_block(c->k, place_of(h, GATED_K, c->first));
    load_block(c->has_beta ? c->misses : c->writes, place_of(h, GATED_V, c->first));
    load_block(c->gate, gate_place(h, GATED_LOG_DECAY, c->first));
    find_decays(c);
    multiply(c->scores, SET, as_is(c->q), turned(c->k), c->spare);
    multiply_each(c->scores, c->decays);
    if (!c->has_beta) return;
    load_block(c->beta, gate_place(h, GATED_BETA, c->first));
    apply_delta_rule(c);
}

INLINE void decay_across(const Chunk *c, Block state) {
    EACH_VECTOR(i, j, state) AT(state, i, j) *= c->from_start.at[c->rows - 1];
}

INLINE void run_forwards(const Head *h) {
    void *const *results = h->args + GATED_OPERANDS;
    const Block state = chunk_at(h, 0).state;
    if (h->args[GATED_STATE])
        load_block(state, place_of(h, GATED_STATE, 0));
    else
        clear(state);
    for (i64 first = 0; first < h->length; first += GATED_CHUNK) {
        const Chunk c = chunk_at(h, first);
        if (results[GATED_CHUNK_STATES])
            store_block(place_of(h, GATED_OPERANDS + GATED_CHUNK_STATES, first / GATED_CHUNK * h->size),
                        state);
        enter_chunk(h, &c);
        scale_rows(c.scaled, c.q, c.from_start, 1);
        multiply(c.out, SET, as_is(c.scaled), as_is(state), c.spare);
        multiply(c.out, ADD, as_is(c.scores), as_is(c.writes), c.spare);
        store_block(place_of(h, GATED_OPERANDS + GATED_OUT, first), c.out);
        decay_across(&c, state);
        scale_rows(c.scaled, c.k, c.to_end, 1);
        multiply(state, ADD, turned(c.scaled), as_is(c.writes), c.spare);
    }
    if (results[GATED_LAST_STATE]) store_block(place_of(h, GATED_OPERANDS + GATED_LAST_STATE, 0), state);
}

// The backward pass

// Turns the writes' gradient into that of the misses, which is v's too.
INLINE void undo_delta_rule(const Chunk *c) {
    EACH_VECTOR_OF(i, j, 1, c->writes.columns) {
        for (i64 t = c->rows - 1; t >= 0; t--) {
            const vf32 whole = AT(c->of_writes, t, j) - weigh_rows(c->overlaps.at + t, c->overlaps.stride,
                                                                   c->of_writes, t + 1, c->rows, j);
            AT(c->misses, t, j) *= whole;
            AT(c->of_writes, t, j) = whole * c->beta.at[t];
        }
    }
    EACH_ROW(t, c->rows) {
        vf32 sum = splat_f32(0);
        for (i64 j = 0; j < c->misses.columns; j += LANES) sum += AT(c->misses, t, j);
        c->of_beta.at[t] = sum_of_lanes(sum);
    }
    multiply(c->of_overlaps, SET, as_is(c->of_writes), turned(c->writes), c->spare);
    EACH_VECTOR(t, j, c->of_overlaps)
    AT(c->of_overlaps, t, j) = where_f32(index_i32(j, 1) < (int)t, -AT(c->of_overlaps, t, j), splat_f32(0));
}

// What reaches q and k through the states on either side. `of_gate` gets what each position owes to the decay
// from the start, and `of_end` to that until the end.
INLINE void through_states(const Chunk *c) {
    multiply(c->of_q, SET, as_is(c->out), turned(c->state), c->spare);
    scale_rows(c->of_q, c->of_q, c->from_start, 1);
    multiply(c->of_k, SET, as_is(c->writes), turned(c->of_state), c->spare);
    scale_rows(c->of_k, c->of_k, c->to_end, 1);
    EACH_ROW(t, c->rows) {
        c->of_gate.at[t] = dot_rows(c->q, c->of_q, t);
        c->of_end.at[t] = dot_rows(c->k, c->of_k, t);
    }
    if (!c->has_beta) return;
    multiply(c->of_scaled, SET, as_is(c->of_writes), turned(c->state), c->spare);
    scale_rows(c->of_scaled, c->of_scaled, c->from_start, -1);
    EACH_ROW(t, c->rows) c->of_gate.at[t] += dot_rows(c->k, c->of_scaled, t);
    EACH_VECTOR(t, j, c->of_k) AT(c->of_k, t, j) += AT(c->of_scaled, t, j);
}

// A gate's gradient is the sum of every term whose decay spans it, so nothing cancels. This uses up the
// scores.
INLINE void sum_for_gates(const Chunk *c) {
    EACH_VECTOR_OF(i, j, 1, c->rows) {
        vf32 below = splat_f32(0);
        for (i64 t = c->rows - 1; t >= 0; t--) {
            below += AT(c->scores, t, j) * AT(c->of_scores, t, j);
            if (c->has_beta) below += AT(c->overlaps, t, j) * AT(c->of_overlaps, t, j);
            AT(c->scores, t, j) = where_f32(index_i32(j, 1) < (int)t, below, splat_f32(0));
        }
    }
    EACH_ROW(i, c->state.rows) c->by_state_row.at[i] = dot_rows(c->state, c->of_state, i);
    EACH_ROW(only, 1) {
        float spanning = 0;
        for (i64 i = 0; i < c->state.rows; i++) spanning += c->by_state_row.at[i];
        spanning *= c->from_start.at[c->rows - 1];
        for (i64 t = c->rows - 2; t >= 0; t--) c->of_gate.at[t] += c->of_gate.at[t + 1];
        for (i64 t = 0; t < c->rows; spanning += c->of_end.at[t++]) c->of_gate.at[t] += spanning;
    }
    EACH_ROW(t, c->rows) {
        vf32 sum = splat_f32(0);
        for (i64 j = 0; j < c->rows; j += LANES) sum += AT(c->scores, t, j);
        c->of_gate.at[t] += sum_of_lanes(sum);
    }
}

INLINE void through_pairs(const Chunk *c) {
    multiply_each(c->of_scores, c->decays);
    multiply(c->of_q, ADD, as_is(c->of_scores), as_is(c->k), c->spare);
    multiply(c->of_k, ADD, turned(c->of_scores), as_is(c->q), c->spare);
    if (!c->has_beta) return;
    multiply_each(c->of_overlaps, c->decays);
    multiply(c->of_k, ADD, as_is(c->of_overlaps), as_is(c->k), c->spare);
    multiply(c->of_k, ADD, turned(c->of_overlaps), as_is(c->k), c->spare);
}

INLINE void pass_to_earlier_state(const Chunk *c) {
    decay_across(c, c->of_state);
    scale_rows(c->scaled, c->q, c->from_start, 1);
    multiply(c->of_state, ADD, turned(c->scaled), as_is(c->out), c->spare);
    if (!c->has_beta) return;
    scale_rows(c->scaled, c->k, c->from_start, -1);
    multiply(c->of_state, ADD, turned(c->scaled), as_is(c->of_writes), c->spare);
}

INLINE void store_gradients(const Head *h, const Chunk *c) {
    const Block gradients[] = {c->of_q, c->of_k, c->of_writes, c->of_gate, c->of_beta};
    UNROLLED for (int operand = GATED_Q; operand <= GATED_BETA; operand++) {
        const int tensor = GATED_GRAD_OPERANDS + operand;
        if (!h->args[tensor]) continue;
        store_block(operand <= GATED_V ? place_of(h, tensor, c->first) : gate_place(h, tensor, c->first),
                    gradients[operand]);
    }
}

INLINE void run_backwards(const Head *h) {
    clear(chunk_at(h, 0).of_state);
    for (i64 number = (h->length - 1) / GATED_CHUNK; number >= 0; number--) {
        const Chunk c = chunk_at(h, number * GATED_CHUNK);
        load_block(c.state, place_of(h, GATED_STATE, number * h->size));
        load_block(c.out, place_of(h, GATED_OF_OUT, c.first));
        enter_chunk(h, &c);
        scale_rows(c.scaled, c.k, c.to_end, 1);
        multiply(c.of_writes, SET, as_is(c.scaled), as_is(c.of_state), c.spare);
        multiply(c.of_writes, ADD, turned(c.scores), as_is(c.out), c.spare);
        multiply(c.of_scores, SET, as_is(c.out), turned(c.writes), c.spare);
        if (c.has_beta) undo_delta_rule(&c);
        through_states(&c);
        sum_for_gates(&c);
        through_pairs(&c);
        store_gradients(h, &c);
        if (number) pass_to_earlier_state(&c);
    }
}

// Heads are counted through the batch.
INLINE Head head_at(const LibraryCall *call, void *const *args, i64 number, float *scratch) {
    const i64 *v = call->tensors[GATED_V].sizes;
    const Head head = {call, args,   number / v[1], number % v[1], v[2], call->tensors[GATED_K].sizes[3],
                       v[3], scratch};
    return head;
}

INLINE i64 count_heads(const LibraryCall *call) {
    return call->tensors[GATED_V].sizes[0] * call->tensors[GATED_V].sizes[1];
}

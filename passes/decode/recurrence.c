// Recurrent layers and causal convolutions keep their states in caches, and go on from them.
#include "ir/ops/recurrence.h"

#include "ir/ops/gated.h"
#include "passes/decode/decoder.h"

enum { STEPS_AXIS, EXAMPLES_AXIS };

// [examples, 1]: whether the window has the example's first token.
static Node *begins_here(Decoder *d) {
    Builder *b = &d->r.b;
    Node *is_first = ir_binary(b, &op_and, d->is_token, ir_with(b, &op_eq, d->positions, 0));
    return ir_slice(b, is_first, 1, 0, 1);
}

// [examples, 1]
static Node *count_tokens(Decoder *d) {
    return ir_sum(&d->r.b, ir_cast(&d->r.b, d->is_token, I32), axis_bit(1));
}

// The state after an example's last token in the window; padding follows that.
static Node *after_last_token(Decoder *d, Node *before, Node *after_each) {
    Builder *b = &d->r.b;
    Shape one_step = shape_insert(before->shape, STEPS_AXIS, 1);
    Node *states = ir_cat(b, (Node *[]){ir_reshape(b, before, one_step), after_each}, 2, STEPS_AXIS);
    Node *counts = ir_broadcast(b, count_tokens(d), one_step);
    return ir_reshape(b, ir_gather(b, states, counts, STEPS_AXIS), before->shape);
}

Node *resume_recurrence(Decoder *d, const Node *old, Node **in) {
    static const int first_states[] = {
        [FIELD_HIDDEN] = RECUR_FIRST_HIDDEN, [FIELD_MEMORY] = LSTM_FIRST_MEMORY};
    Builder *b = &d->r.b;
    if (old->attrs[RECUR_REVERSE].i)
        return reject(b, "cannot generate from this model, because this layer reads the positions backwards");
    if (old->shape.dims[STEPS_AXIS] != d->capacity || old->shape.dims[EXAMPLES_AXIS] != d->examples)
        return refuse_mixing(d, TIME);
    d->factors[old->id] = on_axes(d, EXAMPLES_AXIS, STEPS_AXIS);
    for (int i = 0; i < old->count; i++)
        in[i] = operand_with(d, old->in[i], i == RECUR_INPUTS ? d->factors[old->id] : (Factors){0});
    if (builder_failed(b)) return &b->placeholder;

    int state_count = cell_of(old) == CELL_LSTM ? 2 : 1;
    Node *caches[COUNT_OF(first_states)];
    for (int i = 0; i < state_count; i++) {
        Node **first = &in[first_states[i]];
        caches[i] = new_cache(d, (*first)->shape, F32);
        *first = ir_where(b, begins_here(d), *first, caches[i]);
    }
    Node *y = emit_like(b, old, in);
    for (int i = 0; i < state_count; i++)
        update_cache(d, caches[i],
                     after_last_token(d, in[first_states[i]], recurrence_field(b, y, y, (Field)i)));
    return y;
}

// Padding neither decays the state nor adds to it.
Node *resume_gated_chunks(Decoder *d, const Node *old, Node **in) {
    enum { POSITIONS_AXIS = 2 };
    Builder *b = &d->r.b;
    if (old->shape.dims[0] != d->examples || old->shape.dims[POSITIONS_AXIS] != d->capacity)
        return refuse_mixing(d, TIME);
    d->factors[old->id] = on_axes(d, 0, POSITIONS_AXIS);
    for (int i = 0; i < GATED_STATE; i++)
        if (!is_absent(old->in[i])) in[i] = operand_with(d, old->in[i], d->factors[old->id]);
    if (builder_failed(b)) return &b->placeholder;
    Node *is_token = ir_reshape(b, d->is_token, SHAPE(d->examples, 1, d->window.length, 1));
    in[GATED_K] = ir_keep_if(b, is_token, in[GATED_K]);
    in[GATED_LOG_DECAY] = ir_keep_if(b, is_token, in[GATED_LOG_DECAY]);
    Node *cache = new_cache(d, shape_with(old->shape, POSITIONS_AXIS, shape_last(in[GATED_K]->shape)), F32);
    in[GATED_STATE] = ir_zero_if(b, ir_reshape(b, begins_here(d), SHAPE(d->examples, 1, 1, 1)), cache);
    Node *y = emit_like(b, old, in);
    update_cache(d, cache, ir_result(b, y, GATED_LAST_STATE));
    return y;
}

// Its cache is the last few inputs.
Node *resume_causal_taps(Decoder *d, const Node *old, Node **in) {
    enum { POSITIONS_AXIS = 1 };
    Builder *b = &d->r.b;
    if (old->shape.dims[0] != d->examples || old->shape.dims[POSITIONS_AXIS] != d->capacity)
        return refuse_mixing(d, TIME);
    Factors own = d->factors[old->id] = on_axes(d, 0, POSITIONS_AXIS);
    for (int i = 0; i < old->count; i++)
        if (!is_absent(old->in[i]))
            in[i] = operand_with(d, old->in[i], i == TAPS_WEIGHTS ? (Factors){0} : own);
    if (builder_failed(b)) return &b->placeholder;
    Shape kept = shape_with(old->shape, POSITIONS_AXIS, shape_last(in[TAPS_WEIGHTS]->shape) - 1),
          by_example = SHAPE(d->examples, 1, 1);
    if (!shape_size(kept)) return emit_like(b, old, in);
    Node *cache = new_cache(d, kept, F32);
    Node *before = ir_zero_if(b, ir_reshape(b, begins_here(d), by_example), cache);
    Node *extended = ir_cat(b, (Node *[]){before, in[TAPS_X]}, 2, POSITIONS_AXIS);
    Node *last =
        ir_add(b, ir_reshape(b, count_tokens(d), by_example), ir_coordinates(b, kept, POSITIONS_AXIS));
    update_cache(d, cache, ir_gather(b, extended, last, POSITIONS_AXIS));
    return ir_sum_taps(b, extended, in[TAPS_WEIGHTS], in[TAPS_VISIBLE]);
}

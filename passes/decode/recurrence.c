// A recurrent layer keeps its states in caches, and goes on from them.
#include "ir/ops/recurrence.h"

#include "passes/decode/decoder.h"

enum { STEPS_AXIS, EXAMPLES_AXIS };

// [examples, 1]: whether the window has the example's first token.
static Node *begins_here(Decoder *d) {
    Builder *b = &d->r.b;
    Node *is_first = ir_binary(b, &op_and, d->is_token, ir_with(b, &op_eq, d->positions, 0));
    return ir_slice(b, is_first, 1, 0, 1);
}

// The state after an example's last token in the window; padding follows that.
static Node *after_last_token(Decoder *d, Node *before, Node *after_each) {
    Builder *b = &d->r.b;
    Shape one_step = shape_insert(before->shape, STEPS_AXIS, 1);
    Node *states = ir_cat(b, (Node *[]){ir_reshape(b, before, one_step), after_each}, 2, STEPS_AXIS);
    Node *counts = ir_broadcast(b, ir_sum(b, ir_cast(b, d->is_token, I32), axis_bit(1)), one_step);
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

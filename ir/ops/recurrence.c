// One layer of an LSTM, a GRU or a plain RNN, in one direction. Only the product with the hidden state
// belongs to it: the inputs' product, and the gradients of both weights, are each one matmul over all steps.
#include "ir/ops/recurrence.h"

#include "ir/ops/rules.h"

static const char *const cell_names[] = {"plain", "lstm", "gru", NULL};
static const char *const activation_names[] = {"tanh", "relu", NULL};
static const int gate_counts[] = {[CELL_PLAIN] = 1, [CELL_LSTM] = 4, [CELL_GRU] = 3};

enum { STEPS, BATCH, FEATURES };

static int64_t field_width(const Node *node, Field field) {
    Cell cell = cell_of(node);
    if (field == FIELD_MEMORY && cell != CELL_LSTM) return 0;
    if (field == FIELD_INPUTS && (cell != CELL_GRU || node->op != &op_recurrence_grad)) return 0;
    return hidden_size(node) * (field < FIELD_SUMS ? 1 : gate_counts[cell]);
}

static int64_t field_start(const Node *node, Field field) {
    int64_t start = 0;
    for (Field earlier = 0; earlier < field; earlier++) start += field_width(node, earlier);
    return start;
}

Node *recurrence_field(Builder *b, const Node *node, Node *record, Field field) {
    if (builder_failed(b)) return &b->placeholder;
    return ir_slice(b, record, FEATURES, field_start(node, field), field_start(node, field + 1));
}

bool has_recurrence(const Graph *graph) {
    for (int id = 0; id < graph->nodes.count; id++)
        if (is_recurrence(graph->nodes.items[id])) return true;
    return false;
}

// Shapes

static bool check_weight_and_inputs(Builder *b, Cell cell, const Node *weight, const Node *inputs) {
    if (!require_float(b, weight, "the weight")) return false;
    if (weight->shape.rank != 2 || weight->shape.dims[0] != gate_counts[cell] * weight->shape.dims[1])
        return REJECT(b, "the weight must have the shape [%d * size, size], not %s", gate_counts[cell],
                      phrase_shape(weight->shape).text);
    if (inputs->shape.rank != 3 || inputs->shape.dims[FEATURES] != weight->shape.dims[0])
        return REJECT(b, "the inputs must have the shape [steps, batch, %" PRId64 "], not %s",
                      weight->shape.dims[0], phrase_shape(inputs->shape).text);
    int64_t steps = inputs->shape.dims[STEPS];
    return (steps > 0 && steps <= INT32_MAX) ||
           REJECT(b, "there must be from 1 to 2^31 - 1 steps, not %" PRId64, steps);
}

static Shape operand_shape(const Node *y, int operand) {
    Shape inputs = y->in[RECUR_INPUTS]->shape;
    bool has_gates =
        operand == RECUR_INPUTS ||
        (cell_of(y) == CELL_GRU && operand == (y->op == &op_recurrence ? (int)GRU_BIAS : GRU_GRAD_INPUTS));
    Shape shape = has_gates ? inputs : shape_with(inputs, FEATURES, hidden_size(y));
    return y->op == &op_recurrence && operand != RECUR_INPUTS ? shape_remove(shape, STEPS) : shape;
}

static bool infer_recurrence(Builder *b, Node *y) {
    int least, most;
    op_operand_range(y->op, &least, &most);
    if (y->count != (cell_of(y) == CELL_PLAIN ? least : most))
        return REJECT(b, "this cell takes another number of operands");
    if (!check_weight_and_inputs(b, cell_of(y), y->in[RECUR_WEIGHT], y->in[RECUR_INPUTS])) return false;
    for (int i = RECUR_INPUTS; i < y->count; i++)
        if (y->in[i]->dtype != F32 || !shape_equal(y->in[i]->shape, operand_shape(y, i)))
            return REJECT(b, "operand %d must be f32%s", i + 1, phrase_shape(operand_shape(y, i)).text);
    return set_type(y, F32, shape_with(y->in[RECUR_INPUTS]->shape, FEATURES, field_start(y, FIELD_COUNT)));
}

// Only the batch divides. It comes just before the features in all but the weight.
static int recurrence_factor(const Node *y, int slot, int axis) {
    return slot != RECUR_WEIGHT && axis == slot_shape(y, slot).rank - 2 ? BATCH : WHOLE;
}

static int64_t recurrence_reach(const Node *y) { return y->shape.dims[STEPS]; }

// Gradients

// The value at the step that runs first, or last.
static Node *at_end(Builder *b, const Node *y, Node *x, bool last) {
    if (builder_failed(b)) return x;
    int64_t step = last != (bool)y->attrs[RECUR_REVERSE].i ? x->shape.dims[STEPS] - 1 : 0;
    return ir_reshape(b, ir_slice(b, x, STEPS, step, step + 1), shape_remove(x->shape, STEPS));
}

// The state that each step began with.
static Node *states_before(Builder *b, Node *y, Field field, Node *first) {
    int64_t steps = y->shape.dims[STEPS];
    Node *after = recurrence_field(b, y, y, field);
    first = ir_reshape(b, first, shape_insert(first->shape, STEPS, 1));
    if (y->attrs[RECUR_REVERSE].i)
        return ir_cat(b, (Node *[]){ir_slice(b, after, STEPS, 1, steps), first}, 2, STEPS);
    return ir_cat(b, (Node *[]){first, ir_slice(b, after, STEPS, 0, steps - 1)}, 2, STEPS);
}

// Nothing but this reads the sums, so only the states have gradients coming in.
static Node *run_backwards(Builder *b, Node *y, Node *g) {
    Nodes in = {0};
    Arena *arena = &b->graph->arena;
    VEC_PUSH(arena, in, y->in[RECUR_WEIGHT]);
    VEC_PUSH(arena, in, recurrence_field(b, y, y, FIELD_SUMS));
    VEC_PUSH(arena, in, recurrence_field(b, y, g, FIELD_HIDDEN));
    if (cell_of(y) == CELL_LSTM) {
        VEC_PUSH(arena, in, states_before(b, y, FIELD_MEMORY, y->in[LSTM_FIRST_MEMORY]));
        VEC_PUSH(arena, in, recurrence_field(b, y, g, FIELD_MEMORY));
    } else if (cell_of(y) == CELL_GRU) {
        VEC_PUSH(arena, in, states_before(b, y, FIELD_HIDDEN, y->in[RECUR_FIRST_HIDDEN]));
        VEC_PUSH(arena, in, y->in[RECUR_INPUTS]);
    }
    return emit(b, (Call){&op_recurrence_grad, in.count, in.items, y->op->attr_count, y->attrs});
}

// A row for each step of each example, in the type that the weight is multiplied in.
static Node *as_factor(Builder *b, const Node *y, Node *x) {
    Shape rows = SHAPE(shape_span(x->shape, STEPS, FEATURES), shape_last(x->shape));
    return ir_convert(b, ir_reshape(b, x, rows), y->in[RECUR_WEIGHT]->dtype);
}

static Node *recurrence_gradient(Builder *b, Node *y, Node *g, int operand) {
    Node *back = run_backwards(b, y, g), *of_sums = recurrence_field(b, back, back, FIELD_SUMS);
    if (builder_failed(b)) return back;
    bool is_gru = cell_of(y) == CELL_GRU;
    switch (operand) {
    case RECUR_WEIGHT: {
        Node *hidden = states_before(b, y, FIELD_HIDDEN, y->in[RECUR_FIRST_HIDDEN]);
        return ir_matmul(b, ir_mt(b, as_factor(b, y, of_sums)), as_factor(b, y, hidden));
    }
    case RECUR_INPUTS: return is_gru ? recurrence_field(b, back, back, FIELD_INPUTS) : of_sums;
    case RECUR_FIRST_HIDDEN: return at_end(b, y, recurrence_field(b, back, back, FIELD_HIDDEN), false);
    default:
        return is_gru ? ir_reshape(b, ir_sum(b, of_sums, axis_bit(STEPS)), y->in[GRU_BIAS]->shape)
                      : at_end(b, y, recurrence_field(b, back, back, FIELD_MEMORY), false);
    }
}

#define ACTIVATION_AND_DIRECTION                                                                             \
    {"nonlinearity", ATTR_WORD, .words = activation_names}, { "reverse", ATTR_BOOL }

const Op op_recurrence = {"recurrence",
                          TAKES({"cell", ATTR_WORD, .words = cell_names}, ACTIVATION_AND_DIRECTION),
                          .operands = "weight, inputs, hidden, memory_or_bias?",
                          .infer = infer_recurrence,
                          .gradient = recurrence_gradient,
                          .factor = recurrence_factor,
                          .narrow_operands = 1,
                          .reach = recurrence_reach};

const Op op_recurrence_grad = {"recurrence_grad",
                               TAKES({"cell", ATTR_WORD, .words = cell_names}, ACTIVATION_AND_DIRECTION),
                               .operands = "weight, sums, of_hidden, kept?, of_memory_or_inputs?",
                               .infer = infer_recurrence,
                               .gradient = not_differentiable,
                               .factor = recurrence_factor,
                               .reach = recurrence_reach};

// What models call

enum { CALL_INPUTS, CALL_WEIGHT, CALL_HIDDEN, CALL_MEMORY_OR_BIAS };

// An optional operand, for each example. It is zero by default.
static Node *for_each_example(Builder *b, const Call *call, int operand, int64_t width) {
    Shape shape = SHAPE(call->in[CALL_INPUTS]->shape.dims[BATCH], width);
    return operand < call->count ? ir_broadcast(b, call->in[operand], shape) : ir_full(b, shape, F32, 0);
}

// The results are the hidden state after each step, and then the final states.
static Node *lower_layer(Builder *b, const Call *call, Cell cell) {
    Node *inputs = call->in[CALL_INPUTS], *weight = call->in[CALL_WEIGHT];
    if (!check_weight_and_inputs(b, cell, weight, inputs)) return &b->placeholder;
    int64_t size = shape_last(weight->shape);
    Node *in[] = {weight, inputs, for_each_example(b, call, CALL_HIDDEN, size), NULL};
    if (cell != CELL_PLAIN)
        in[LSTM_FIRST_MEMORY] =
            for_each_example(b, call, CALL_MEMORY_OR_BIAS, cell == CELL_GRU ? weight->shape.dims[0] : size);
    Node *y = emit(b, (Call){&op_recurrence, COUNT_OF(in) - (cell == CELL_PLAIN), in,
                             ATTRS(int_attr(cell), call->attrs[0], call->attrs[1])});
    Node *states = recurrence_field(b, y, y, call->result == 2 ? FIELD_MEMORY : FIELD_HIDDEN);
    return call->result ? at_end(b, y, states, true) : states;
}

static Node *lower_rnn(Builder *b, const Call *call) { return lower_layer(b, call, CELL_PLAIN); }
static Node *lower_lstm(Builder *b, const Call *call) { return lower_layer(b, call, CELL_LSTM); }
static Node *lower_gru(Builder *b, const Call *call) { return lower_layer(b, call, CELL_GRU); }

static int64_t outputs_and_one_state(const Call *call) { return 2; }
static int64_t outputs_and_two_states(const Call *call) { return 3; }

static const Op op_rnn = {"rnn",
                          TAKES(ACTIVATION_AND_DIRECTION),
                          .operands = "inputs, weight, hidden?",
                          .promotion = PROMOTE_TO_FLOAT,
                          .lower = lower_rnn,
                          .result_count = outputs_and_one_state,
                          .optional_results = true};

static const Op op_lstm = {"lstm",
                           TAKES(ACTIVATION_AND_DIRECTION),
                           .operands = "inputs, weight, hidden?, memory?",
                           .promotion = PROMOTE_TO_FLOAT,
                           .lower = lower_lstm,
                           .result_count = outputs_and_two_states,
                           .optional_results = true};

static const Op op_gru = {"gru",
                          TAKES(ACTIVATION_AND_DIRECTION),
                          .operands = "inputs, weight, hidden?, bias?",
                          .promotion = PROMOTE_TO_FLOAT,
                          .lower = lower_gru,
                          .result_count = outputs_and_one_state,
                          .optional_results = true};

const Op *const recurrence_ops[] = {&op_recurrence, &op_recurrence_grad, &op_rnn, &op_lstm, &op_gru, NULL};

// What one step of each cell computes, forwards and backwards, and the loops that take those steps.
//
// The backward step works the gates out again from their sums, which costs little beside its matmul.
#include "ir/ops/recurrence.h"

// One turn of a loop that is being built.
typedef struct {
    Builder *b;
    const Node *node;
    bool for_cpu;
    bool reversed;            // so the turns take the steps from last to first
    Node *weight;             // as `laid_out` gives it
    Node *hidden, *memory;    // the carries: the states, or their gradients
    Node *gives[FIELD_COUNT]; // NULL for a field that the cell lacks
} Step;

// This step's row of an operand.
static Node *row_of(const Step *s, int operand) {
    return emit(s->b, (Call){&op_part, OPERANDS(s->node->in[operand]),
                             ATTRS(int_attr(s->reversed), int_attr(s->for_cpu))});
}

static Node *gate_of(const Step *s, Node *sums, int gate) {
    int64_t size = hidden_size(s->node);
    return ir_slice(s->b, sums, 1, gate * size, (gate + 1) * size);
}

static Node *sigmoid(const Step *s, Node *x) { return ir_unary(s->b, &op_sigmoid, x); }

static Node *activation(const Step *s, Node *x) {
    return ir_unary(s->b, s->node->attrs[RECUR_ACTIVATION].i == RECUR_RELU ? &op_relu : &op_tanh, x);
}

// The gradient of a function's operand, given that of its result y.
static Node *back_through(const Step *s, Node *y, Node *g) {
    return builder_failed(s->b) ? y : y->op->gradient(s->b, y, g, 0);
}

// The product with the weight

enum { PANEL_COLUMNS = 64, FEWEST_PANEL_ROWS = 5, FEWEST_PANEL_STEPS = 4 };

// The right factor of every step's product. A CPU's matmul would pack it again in each
// step, so it is copied once into [panels, depth, columns], which it reads where it lies.
static Node *laid_out(Builder *b, const Node *node, bool for_cpu) {
    Node *weight = node->in[RECUR_WEIGHT];
    if (node->op == &op_recurrence) weight = ir_mt(b, weight);
    int64_t depth = weight->shape.dims[0], columns = weight->shape.dims[1];
    if (!for_cpu || weight->dtype != F32 || columns < PANEL_COLUMNS ||
        node->shape.dims[0] < FEWEST_PANEL_STEPS || node->shape.dims[1] < FEWEST_PANEL_ROWS)
        return weight;
    int64_t panels = ceil_div(columns, PANEL_COLUMNS);
    weight = ir_pad(b, weight, 1, 0, panels * PANEL_COLUMNS - columns);
    return ir_unary(b, &op_copy,
                    ir_transpose(b, ir_reshape(b, weight, SHAPE(depth, panels, PANEL_COLUMNS)), 0, 1));
}

// Under autocast the weight is narrow, and x follows it.
static Node *times_weight(const Step *s, Node *x) {
    Builder *b = s->b;
    if (s->weight->shape.rank != 3) return ir_matmul(b, ir_convert(b, x, s->weight->dtype), s->weight);
    int64_t panels = s->weight->shape.dims[0], rows = x->shape.dims[0];
    Node *products = ir_matmul(b, ir_broadcast(b, x, shape_insert(x->shape, 0, panels)), s->weight);
    Node *joined = ir_reshape(b, ir_transpose(b, products, 0, 1), SHAPE(rows, panels * PANEL_COLUMNS));
    return ir_slice(b, joined, 1, 0,
                    s->node->in[RECUR_WEIGHT]->shape.dims[s->node->op == &op_recurrence_grad]);
}

// Plain

static void plain_forward(Step *s, Node *product) {
    s->gives[FIELD_SUMS] = ir_add(s->b, product, row_of(s, RECUR_INPUTS));
    s->gives[FIELD_HIDDEN] = activation(s, s->gives[FIELD_SUMS]);
}

static void plain_backward(Step *s, Node *of_hidden) {
    s->gives[FIELD_SUMS] = back_through(s, activation(s, row_of(s, GRAD_SUMS)), of_hidden);
}

// LSTM

typedef struct {
    Node *input, *forget, *candidate, *output; // the gates, in the weight's order
    Node *memory, *shown;                      // the new memory, and its activation
} Lstm;

static Lstm lstm_of(const Step *s, Node *sums, Node *old_memory) {
    Lstm c = {0};
    c.input = sigmoid(s, gate_of(s, sums, 0));
    c.forget = sigmoid(s, gate_of(s, sums, 1));
    c.candidate = activation(s, gate_of(s, sums, 2));
    c.output = sigmoid(s, gate_of(s, sums, 3));
    Node *kept = ir_mul(s->b, c.forget, old_memory);
    c.memory = ir_add(s->b, kept, ir_mul(s->b, c.input, c.candidate));
    c.shown = activation(s, c.memory);
    return c;
}

static void lstm_forward(Step *s, Node *product) {
    s->gives[FIELD_SUMS] = ir_add(s->b, product, row_of(s, RECUR_INPUTS));
    Lstm c = lstm_of(s, s->gives[FIELD_SUMS], s->memory);
    s->gives[FIELD_MEMORY] = c.memory;
    s->gives[FIELD_HIDDEN] = ir_mul(s->b, c.output, c.shown);
}

static void lstm_backward(Step *s, Node *of_hidden) {
    Builder *b = s->b;
    Node *old_memory = row_of(s, GRAD_KEPT);
    Node *of_memory = ir_add(b, s->memory, row_of(s, LSTM_GRAD_OF_MEMORY));
    Lstm c = lstm_of(s, row_of(s, GRAD_SUMS), old_memory);
    of_memory = ir_add(b, of_memory, back_through(s, c.shown, ir_mul(b, of_hidden, c.output)));
    Node *of_gates[4];
    of_gates[0] = back_through(s, c.input, ir_mul(b, of_memory, c.candidate));
    of_gates[1] = back_through(s, c.forget, ir_mul(b, of_memory, old_memory));
    of_gates[2] = back_through(s, c.candidate, ir_mul(b, of_memory, c.input));
    of_gates[3] = back_through(s, c.output, ir_mul(b, of_hidden, c.shown));
    s->gives[FIELD_MEMORY] = ir_mul(b, of_memory, c.forget);
    s->gives[FIELD_SUMS] = ir_cat(b, of_gates, COUNT_OF(of_gates), 1);
}

// GRU

typedef struct {
    Node *reset, *update, *candidate; // in the weight's order
} Gru;

static Gru gru_of(const Step *s, Node *sums, Node *inputs) {
    Node *gates[2];
    for (int i = 0; i < COUNT_OF(gates); i++) {
        Node *from_inputs = gate_of(s, inputs, i);
        gates[i] = sigmoid(s, ir_add(s->b, from_inputs, gate_of(s, sums, i)));
    }
    Node *recalled = ir_mul(s->b, gates[0], gate_of(s, sums, 2));
    return (Gru){gates[0], gates[1], activation(s, ir_add(s->b, gate_of(s, inputs, 2), recalled))};
}

static void gru_forward(Step *s, Node *product) {
    Builder *b = s->b;
    s->gives[FIELD_SUMS] = ir_add(b, product, s->node->in[GRU_BIAS]);
    Gru c = gru_of(s, s->gives[FIELD_SUMS], row_of(s, RECUR_INPUTS));
    s->gives[FIELD_HIDDEN] = ir_add(b, c.candidate, ir_mul(b, c.update, ir_sub(b, s->hidden, c.candidate)));
}

static void gru_backward(Step *s, Node *of_hidden) {
    Builder *b = s->b;
    Node *sums = row_of(s, GRAD_SUMS), *old_hidden = row_of(s, GRAD_KEPT);
    Gru c = gru_of(s, sums, row_of(s, GRU_GRAD_INPUTS));
    Node *of_candidate = back_through(s, c.candidate, ir_mul(b, of_hidden, ir_from(b, 1, &op_sub, c.update)));
    Node *of_reset = back_through(s, c.reset, ir_mul(b, of_candidate, gate_of(s, sums, 2)));
    Node *of_update = back_through(s, c.update, ir_mul(b, of_hidden, ir_sub(b, old_hidden, c.candidate)));
    s->gives[FIELD_HIDDEN] = ir_mul(b, of_hidden, c.update);
    s->gives[FIELD_INPUTS] = ir_cat(b, (Node *[]){of_reset, of_update, of_candidate}, 3, 1);
    s->gives[FIELD_SUMS] = ir_cat(b, (Node *[]){of_reset, of_update, ir_mul(b, of_candidate, c.reset)}, 3, 1);
}

// Loops

// `backward` gives the hidden state's gradient only as far as it does not pass through the weight.
static const struct {
    void (*forward)(Step *s, Node *product);
    void (*backward)(Step *s, Node *of_hidden);
} cells[] = {[CELL_PLAIN] = {plain_forward, plain_backward},
             [CELL_LSTM] = {lstm_forward, lstm_backward},
             [CELL_GRU] = {gru_forward, gru_backward}};

static void step_forwards(Step *s) {
    s->hidden = ir_carry(s->b, s->node->in[RECUR_FIRST_HIDDEN]);
    if (cell_of(s->node) == CELL_LSTM) s->memory = ir_carry(s->b, s->node->in[LSTM_FIRST_MEMORY]);
    cells[cell_of(s->node)].forward(s, times_weight(s, s->hidden));
}

static void step_backwards(Step *s) {
    Builder *b = s->b;
    Node *zeros = ir_full(b, shape_remove(s->node->in[GRAD_OF_HIDDEN]->shape, 0), F32, 0);
    s->hidden = ir_carry(b, zeros);
    if (cell_of(s->node) == CELL_LSTM) s->memory = ir_carry(b, zeros);
    cells[cell_of(s->node)].backward(s, ir_add(b, s->hidden, row_of(s, GRAD_OF_HIDDEN)));
    Node *product = times_weight(s, s->gives[FIELD_SUMS]), *direct = s->gives[FIELD_HIDDEN];
    s->gives[FIELD_HIDDEN] = direct ? ir_add(b, product, direct) : product;
}

// Readers slice their fields out of the cat, which `simplify` then does away with.
static Node *loop_of(Builder *b, const Node *node, bool for_cpu) {
    bool is_gradient = node->op == &op_recurrence_grad;
    int64_t steps = node->shape.dims[0];
    Step s = {b, node, for_cpu, .reversed = is_gradient != (bool)node->attrs[RECUR_REVERSE].i};
    s.weight = laid_out(b, node, for_cpu);
    ir_open_loop(b, steps);
    (is_gradient ? step_backwards : step_forwards)(&s);
    Node *fields[FIELD_COUNT];
    int count = 0;
    for (Field field = 0; field < FIELD_COUNT; field++)
        if (s.gives[field])
            fields[count++] =
                emit(b, (Call){&op_stack, OPERANDS(s.gives[field]),
                               ATTRS(int_attr(steps), int_attr(s.reversed), int_attr(for_cpu))});
    ir_next(b, s.hidden, s.gives[FIELD_HIDDEN]);
    if (s.memory) ir_next(b, s.memory, s.gives[FIELD_MEMORY]);
    ir_close_loop(b);
    return ir_cat(b, fields, count, 2);
}

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    bool for_cpu;
} Looper;

static Node *rewrite_as_loop(Rewriter *r, const Node *old, Node **in) {
    Builder *b = &r->b;
    b->section = last_section(b->graph);
    if (!is_recurrence(old) || builder_failed(b)) return emit_like(b, old, in);
    if (r->from->loop_turns.count) return reject(b, "a graph that has loops cannot have recurrences too");
    Node moved = *old;
    moved.in = in;
    return node_size(old) ? loop_of(b, &moved, ((Looper *)r)->for_cpu) : ir_like(b, old, 0);
}

Graph *graph_with_recurrent_loops(const Graph *graph, bool for_cpu, Error *error) {
    Looper l = {rewriter_new(graph, error), for_cpu};
    rewrite_nodes(&l.r, has_recurrence(graph) ? rewrite_as_loop : NULL);
    rewrite_roots(&l.r);
    return rewriter_finish(&l.r);
}

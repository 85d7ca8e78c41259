// One gated linear recurrence: S ← aS + k uᵀ, and out = Sᵀq. u is v, or by the delta rule β(v − Sᵀk) after
// the decay. codegen/templates/gated_recurrence.h computes it in chunks.
#include <math.h>

#include "ir/ops/gated.h"
#include "ir/ops/rules.h"

enum { BATCH, HEADS, POSITIONS, SIZE };

static const Op op_gated_chunks_grad;

typedef struct {
    int64_t heads, sharing, length, size, value_size; // `sharing` heads have one q and one k
} Sizes;

static Sizes sizes_of(const Node *node) {
    const int64_t *k = node->in[GATED_K]->shape.dims, *v = node->in[GATED_V]->shape.dims;
    return (Sizes){v[BATCH] * v[HEADS], v[HEADS] / k[HEADS], v[POSITIONS], k[SIZE], v[SIZE]};
}

// That many states for each head, one under the other.
static Shape states_shape(const Node *node, int64_t count) {
    return shape_with(node->in[GATED_V]->shape, POSITIONS, count * sizes_of(node).size);
}

static Shape chunk_states_shape(const Node *node) {
    return states_shape(node, ceil_div(sizes_of(node).length, GATED_CHUNK));
}

static Shape operand_shape(const Node *node, int operand) {
    Shape v = node->in[GATED_V]->shape, k = node->in[GATED_K]->shape;
    if (operand == GATED_STATE)
        return node->op == &op_gated_chunks ? states_shape(node, 1) : chunk_states_shape(node);
    if (operand == GATED_LOG_DECAY || operand == GATED_BETA) return shape_with(v, SIZE, 1);
    return operand > GATED_K ? v : shape_with(shape_with(v, HEADS, k.dims[HEADS]), SIZE, k.dims[SIZE]);
}

// Each head has its own gradients for q and k, even if it shares them.
static TensorSpec gradient_type(const Node *node, int operand) {
    return (TensorSpec){.dtype = F32,
                        shape_with(node->in[GATED_V]->shape, SIZE, shape_last(operand_shape(node, operand)))};
}

static TensorSpec state_type(const Node *node, int result) {
    return (TensorSpec){.dtype = F32,
                        result == GATED_CHUNK_STATES ? chunk_states_shape(node) : states_shape(node, 1)};
}

static bool infer_gated(Builder *b, Node *y) {
    Shape k = y->in[GATED_K]->shape, v = y->in[GATED_V]->shape;
    if (k.rank != 4 || v.rank != 4 || !k.dims[HEADS] || v.dims[HEADS] % k.dims[HEADS])
        return REJECT(b, "k and v must have four axes, and v's heads must be a multiple of k's");
    bool is_forward = y->op == &op_gated_chunks;
    for (int i = 0; i < y->count; i++) {
        if (is_absent(y->in[i]) && (i == GATED_BETA || (i == GATED_STATE && is_forward))) continue;
        if (y->in[i]->dtype != F32 || !shape_equal(y->in[i]->shape, operand_shape(y, i)))
            return REJECT(b, "operand %d must be f32%s", i + 1, phrase_shape(operand_shape(y, i)).text);
    }
    return set_type(y, F32, is_forward ? v : gradient_type(y, GATED_Q).shape);
}

static Node *gated_gradient(Builder *b, Node *y, Node *g, int operand) {
    if (!is_absent(y->in[GATED_STATE])) return NULL;
    Node *in[GATED_GRAD_OPERANDS] = {[GATED_STATE] = ir_result(b, y, GATED_CHUNK_STATES), [GATED_OF_OUT] = g};
    for (int i = 0; i < GATED_STATE; i++) in[i] = y->in[i];
    Node *by_head = ir_result(b, emit(b, (Call){&op_gated_chunks_grad, COUNT_OF(in), in}), operand);
    Shape shape = y->in[operand]->shape;
    if (shape_equal(by_head->shape, shape)) return by_head;
    Node *by_group = ir_reshape(b, by_head, shape_insert(shape, POSITIONS, sizes_of(y).sharing));
    return ir_reshape(b, ir_sum(b, by_group, axis_bit(POSITIONS)), shape);
}

// The meaning, a position at a time

typedef struct {
    const Scalar *q, *k, *v, *of_out;
    double decay, beta;
    bool has_beta;
} Step;

static Step step_at(const Evaluation *e, int64_t head, int64_t t) {
    Sizes s = sizes_of(e->node);
    int64_t own = head * s.length + t, shared = head / s.sharing * s.length + t;
    bool has_beta = !is_absent(e->node->in[GATED_BETA]);
    return (Step){.q = e->in[GATED_Q] + shared * s.size,
                  .k = e->in[GATED_K] + shared * s.size,
                  .v = e->in[GATED_V] + own * s.value_size,
                  .of_out = e->node->count > GATED_OF_OUT ? e->in[GATED_OF_OUT] + own * s.value_size : NULL,
                  .decay = exp(e->in[GATED_LOG_DECAY][own].f),
                  .beta = has_beta ? e->in[GATED_BETA][own].f : 1,
                  .has_beta = has_beta};
}

static double dot(const Scalar *x, const double *y, int64_t size) {
    double sum = 0;
    for (int64_t i = 0; i < size; i++) sum += x[i].f * y[i];
    return sum;
}

// One column of the state goes from `before` to `after`. Returns what beta scales.
static double advance(Step step, int64_t column, int64_t size, const double *before, double *after) {
    double miss = step.v[column].f - (step.has_beta ? step.decay * dot(step.k, before, size) : 0);
    for (int64_t i = 0; i < size; i++) after[i] = step.decay * before[i] + step.k[i].f * step.beta * miss;
    return miss;
}

static void evaluate_column(const Evaluation *e, int64_t head, int64_t column, double *state) {
    Sizes s = sizes_of(e->node);
    int64_t states = e->result == GATED_CHUNK_STATES ? ceil_div(s.length, GATED_CHUNK) : 1;
    bool starts_empty = is_absent(e->node->in[GATED_STATE]);
    for (int64_t i = 0; i < s.size; i++)
        state[i] = starts_empty ? 0 : e->in[GATED_STATE][(head * s.size + i) * s.value_size + column].f;
    for (int64_t t = 0; t <= s.length; t++) {
        bool is_kept = e->result == GATED_CHUNK_STATES ? t % GATED_CHUNK == 0 && t < s.length
                                                       : e->result == GATED_LAST_STATE && t == s.length;
        int64_t place = head * states + (e->result == GATED_CHUNK_STATES ? t / GATED_CHUNK : 0);
        for (int64_t i = 0; is_kept && i < s.size; i++)
            e->out[(place * s.size + i) * s.value_size + column].f = state[i];
        if (t == s.length) break;
        Step step = step_at(e, head, t);
        advance(step, column, s.size, state, state);
        if (e->result == GATED_OUT)
            e->out[(head * s.length + t) * s.value_size + column].f = dot(step.q, state, s.size);
    }
}

// `states` has room for one column before and after every position, and for its gradient.
static void evaluate_column_backward(const Evaluation *e, int64_t head, int64_t column, double *states) {
    Sizes s = sizes_of(e->node);
    double *of_state = states + (s.length + 1) * s.size;
    for (int64_t i = 0; i < s.size; i++) states[i] = of_state[i] = 0;
    for (int64_t t = 0; t < s.length; t++)
        advance(step_at(e, head, t), column, s.size, states + t * s.size, states + (t + 1) * s.size);
    for (int64_t t = s.length - 1; t >= 0; t--) {
        Step step = step_at(e, head, t);
        INVARIANT(step.of_out);
        double *before = states + t * s.size, *after = before + s.size, of_out = step.of_out[column].f;
        double miss = advance(step, column, s.size, before, after);
        Scalar *out = e->out + (head * s.length + t) * shape_last(gradient_type(e->node, e->result).shape);
        for (int64_t i = 0; i < s.size; i++) of_state[i] += step.q[i].f * of_out;
        double of_write = dot(step.k, of_state, s.size),
               of_recalled = step.has_beta ? -step.beta * of_write : 0;
        if (e->result == GATED_V) out[column].f = step.beta * of_write;
        if (e->result == GATED_BETA) out->f += of_write * miss;
        for (int64_t i = 0; i < s.size; i++) {
            double decayed = step.decay * before[i], of_decayed = of_state[i] + step.k[i].f * of_recalled;
            if (e->result == GATED_Q) out[i].f += after[i] * of_out;
            if (e->result == GATED_K) out[i].f += of_state[i] * step.beta * miss + decayed * of_recalled;
            if (e->result == GATED_LOG_DECAY) out->f += of_decayed * decayed;
            of_state[i] = step.decay * of_decayed;
        }
    }
}

// The state's columns never meet.
static void evaluate_gated(const Evaluation *e) {
    Sizes s = sizes_of(e->node);
    double *states = NEW_ARRAY(e->scratch, double, (s.length + 2) * s.size);
    for (int64_t head = 0; head < s.heads; head++)
        for (int64_t column = 0; column < s.value_size; column++)
            (e->node->op == &op_gated_chunks ? evaluate_column : evaluate_column_backward)(e, head, column,
                                                                                           states);
}

// The records

static int gated_factor(const Node *y, int slot, int axis) { return axis <= HEADS ? axis : WHOLE; }
static int64_t gated_heads(const Node *y, int axis) {
    return axis == HEADS ? y->in[GATED_K]->shape.dims[HEADS] : 0;
}
static int64_t gated_pieces(const Node *y) { return sizes_of(y).heads; }

// The backward pass repeats much of the forward one.
static int64_t gated_flops(const Node *y) {
    Sizes s = sizes_of(y);
    double with_state = (double)s.size * (double)s.value_size, deltas = !is_absent(y->in[GATED_BETA]);
    double within = (double)min64(s.length, GATED_CHUNK) * (double)(s.size + s.value_size);
    double passes = y->op == &op_gated_chunks ? 1 : 2.5;
    return capped(2 * passes * (double)s.heads * (double)s.length *
                  ((2 + deltas) * with_state + (1 + deltas) * within));
}

// The last term is where a CPU transposes a factor.
static int64_t gated_scratch_bytes(const Node *y) {
    Sizes s = sizes_of(y);
    int64_t rows = min64(s.length, GATED_CHUNK), longest = max64(max64(s.size, s.value_size), rows);
    int64_t floats = rows * (LIKE_KEYS * GATED_STRIDE(s.size) + LIKE_VALUES * GATED_STRIDE(s.value_size) +
                             LIKE_SCORES * GATED_STRIDE(rows)) +
                     LIKE_STATES * s.size * GATED_STRIDE(s.value_size) +
                     (LIKE_GATES + longest) * GATED_STRIDE(longest);
    return floats * (int64_t)sizeof(float);
}

#define GATED_KERNEL(name)                                                                                   \
    .kernel = (name), .flops = gated_flops, .scratch_bytes = gated_scratch_bytes, .pieces = gated_pieces,    \
    .multiplies = true

const Op op_gated_chunks = {"gated_chunks",
                            KIND_LIBRARY,
                            .operands = "q, k, v, log_decay, beta, state",
                            .infer = infer_gated,
                            .gradient = gated_gradient,
                            .factor = gated_factor,
                            .heads = gated_heads,
                            .library = {GATED_KERNEL("gated_forward"), .further_results = GATED_LAST_STATE,
                                        .result_type = state_type},
                            .evaluate = evaluate_gated};

static const Op op_gated_chunks_grad = {
    "gated_chunks_grad",
    KIND_LIBRARY,
    .operands = "q, k, v, log_decay, beta, chunk_states, of_out",
    .infer = infer_gated,
    .gradient = not_differentiable,
    .factor = gated_factor,
    .heads = gated_heads,
    .library = {GATED_KERNEL("gated_backward"), .further_results = GATED_BETA, .result_type = gradient_type},
    .evaluate = evaluate_gated};

// What models call

static Node *as_gate(Builder *b, Node *gate, Shape v) {
    gate = ir_broadcast(b, gate, shape_remove(v, SIZE));
    return ir_reshape(b, gate, shape_with(v, SIZE, 1));
}

Node *ir_gated_recurrence(Builder *b, Node *q, Node *k, Node *v, Node *log_decay, Node *beta) {
    if (!node_size(k) || !node_size(v)) return ir_like(b, v, 0);
    Node *none = ir_absent(b, F32);
    return emit(b, (Call){&op_gated_chunks, OPERANDS(q, k, v, as_gate(b, log_decay, v->shape),
                                                     beta ? as_gate(b, beta, v->shape) : none, none)});
}

static Node *lower_gated_recurrence(Builder *b, const Call *call) {
    enum { LARGEST_SIZE = 1 << 12 };
    Node *const *in = call->in;
    Shape k = in[GATED_K]->shape, v = in[GATED_V]->shape;
    if (k.rank != 4 || v.rank != 4 || !shape_equal(in[GATED_Q]->shape, k))
        return reject(b, "q, k and v must be [batch, heads, positions, size], and q and k alike");
    if (k.dims[BATCH] != v.dims[BATCH] || k.dims[POSITIONS] != v.dims[POSITIONS])
        return reject(b, "k and v must agree in batch and positions");
    if (!k.dims[HEADS] || v.dims[HEADS] % k.dims[HEADS])
        return reject(b, "v's %" PRId64 " heads are not a multiple of k's %" PRId64, v.dims[HEADS],
                      k.dims[HEADS]);
    if (max64(k.dims[SIZE], v.dims[SIZE]) > LARGEST_SIZE)
        return reject(b, "a head's size is at most %d", LARGEST_SIZE);
    double scale = call->attrs[0].given ? call->attrs[0].f : 1 / sqrt((double)k.dims[SIZE]);
    return ir_gated_recurrence(b, ir_scale(b, in[GATED_Q], scale), in[GATED_K], in[GATED_V],
                               in[GATED_LOG_DECAY], call->count > GATED_BETA ? in[GATED_BETA] : NULL);
}

static const Op op_gated_recurrence = {"gated_recurrence", TAKES({"scale", ATTR_NUMBER, .computed = true}),
                                       .operands = "q, k, v, log_decay, beta?", .promotion = PROMOTE_TO_FLOAT,
                                       .lower = lower_gated_recurrence};

const Op *const gated_recurrence_ops[] = {&op_gated_recurrence, &op_gated_chunks, &op_gated_chunks_grad,
                                          NULL};

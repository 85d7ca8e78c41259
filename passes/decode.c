// Turns a causal model's forward pass into a step that takes a few positions, and keeps what later ones need.
//
// The graph is lowered at the longest length. Positions are then followed from the tokens as a factor, by the
// rules that sharding uses, and everything that has them shrinks to a window. Where such a value meets one
// that does not depend on the tokens, such as rope's angles or a table of positions, the window is picked
// from it.
#include "ir/interpret.h"
#include "passes/shard/shard.h"

enum { TIME, EXAMPLES, FACTORS };

// A batch of one has no factor of examples.
typedef struct {
    Split of[FACTORS];
} Factors;

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    Window window;
    DType autocast;
    Factors *factors; // by old id; those that depend on the tokens have time
    int64_t examples, capacity, cache_bytes;
    Node *is_token, *positions; // [examples, window]; padding has position 0
} Decoder;

static bool has_time(const Decoder *d, const Node *old) { return d->factors[old->id].of[TIME].over; }

static Factors on_axes(const Decoder *d, int examples, int time) {
    return (Factors){{{PEERS_DATA, time, d->capacity, 1},
                      d->examples > 1 ? (Split){PEERS_DATA, examples, d->examples, 1} : (Split){0}}};
}

static Shape in_window(const Decoder *d, Shape shape, Factors f) {
    int axis = f.of[TIME].axis;
    return shape_with(shape, axis, shape.dims[axis] / d->capacity * d->window.length);
}

static int64_t stride_of(Split split, Shape shape) {
    return split.inner * shape_span(shape, split.axis + 1, shape.rank);
}

// Gives each element in the window of `whole` its value in x, which is [examples, window].
static Node *over_window(Decoder *d, Node *x, Shape whole, Factors f) {
    Builder *b = &d->r.b;
    int64_t size = shape_size(whole), time = stride_of(f.of[TIME], whole), length = d->window.length,
            example = f.of[EXAMPLES].over ? stride_of(f.of[EXAMPLES], whole) : size;
    Shape spread =
        example > time
            ? SHAPE(size / example / d->examples, d->examples, example / time / d->capacity, length, time)
            : SHAPE(size / time / d->capacity, length, time / example / d->examples, d->examples, example);
    x = ir_reshape(b, example > time ? x : ir_mt(b, x), SHAPE(1, spread.dims[1], 1, spread.dims[3], 1));
    return ir_reshape(b, ir_broadcast(b, x, spread), in_window(d, whole, f));
}

static Node *pick_window(Decoder *d, Node *x, Factors f) {
    Builder *b = &d->r.b;
    Split time = f.of[TIME];
    Node *index = over_window(d, d->positions, x->shape, f);
    if (x->shape.dims[time.axis] == d->capacity) return ir_gather(b, x, index, time.axis);
    int64_t after = stride_of(time, x->shape), before = node_size(x) / after / d->capacity;
    return ir_reshape(b,
                      ir_gather(b, ir_reshape(b, x, SHAPE(before, d->capacity, after)),
                                ir_reshape(b, index, SHAPE(before, d->window.length, after)), 1),
                      index->shape);
}

// Picking beneath a broadcast lets all heads and layers share the result.
static Node *window_of_constant(Decoder *d, Node *x, Factors f) {
    Builder *b = &d->r.b;
    Shape shape = in_window(d, x->shape, f);
    if (x->op->kind == KIND_FULL) return ir_full_scalar(b, shape, x->dtype, full_value(x));
    if (x->op != &op_expand) return pick_window(d, x, f);
    Node *small = x->in[0];
    int axis = f.of[EXAMPLES].axis;
    if (small->shape.dims[f.of[TIME].axis] == 1) return ir_broadcast(b, small, shape);
    if (f.of[EXAMPLES].over)
        small = ir_broadcast(b, small, shape_with(small->shape, axis, x->shape.dims[axis]));
    return ir_broadcast(b, pick_window(d, small, f), shape);
}

static Node *refuse(Decoder *d, int factor) {
    return reject(&d->r.b, "cannot generate from this model, because this node mixes %s",
                  factor == TIME ? "positions; only causal attention and retention may" : "examples");
}

static Node *operand_with(Decoder *d, const Node *old, Factors wanted) {
    Node *x = d->r.map[old->id];
    if (!has_time(d, old)) return wanted.of[TIME].over ? window_of_constant(d, x, wanted) : x;
    for (int factor = 0; factor < FACTORS; factor++)
        if (!split_equal(d->factors[old->id].of[factor], wanted.of[factor])) return refuse(d, factor);
    return x;
}

static Node *new_cache(Decoder *d, Shape shape, DType dtype) {
    Node *cache = ir_cache(&d->r.b, d->cache_bytes, shape, dtype);
    d->cache_bytes += round_up(node_bytes(cache), TENSOR_ALIGNMENT);
    return cache;
}

static void update_cache(Decoder *d, Node *cache, Node *next) {
    graph_add_root(d->r.b.graph, (Root){ROOT_UPDATE, "cache", next, cache});
}

// A cache starts as zeros, so adding to it is writing, and padding can add zeros anywhere.
static Node *append_to_cache(Decoder *d, const Node *old, DType dtype) {
    Builder *b = &d->r.b;
    Factors f = on_axes(d, 0, 1);
    Shape rows = SHAPE(d->examples, d->capacity, shape_span(old->shape, 2, 4));
    if (!dtype_is_half(dtype) || shape_last(rows) == 1) dtype = F32; // kernels add halves only by rows
    Node *cache = new_cache(d, rows, dtype),
         *fresh = ir_reshape(b, operand_with(d, old, f), in_window(d, rows, f));
    Node *next =
        ir_scatter_add(b, cache, over_window(d, d->positions, rows, f),
                       ir_cast(b, ir_keep_if(b, over_window(d, d->is_token, rows, f), fresh), dtype), 1);
    update_cache(d, cache, next);
    return ir_reshape(b, next, old->shape);
}

static Node *attend_to_cache(Decoder *d, const Node *old) {
    Builder *b = &d->r.b;
    const Node *q = old->in[FLASH_Q], *bias = old->in[FLASH_BIAS];
    if (!old->attrs[FLASH_CAUSAL].i || q->shape.dims[0] != d->examples || q->shape.dims[1] != d->capacity ||
        old->in[FLASH_K]->shape.dims[1] != d->capacity)
        return refuse(d, TIME);
    d->factors[old->id] = on_axes(d, 0, 1);
    Node *in[FLASH_START + 1] = {operand_with(d, q, on_axes(d, 0, 1))};
    DType dtype = old->origin.precision ? old->origin.precision : d->autocast;
    for (int i = FLASH_K; i <= FLASH_V; i++) in[i] = append_to_cache(d, old->in[i], dtype);
    in[FLASH_BIAS] = operand_with(d, bias, bias->shape.rank ? on_axes(d, 0, 2) : (Factors){0});
    in[FLASH_START] =
        ir_broadcast(b, ir_reshape(b, ir_slice(b, d->positions, 1, 0, 1), SHAPE(d->examples, 1, 1, 1)),
                     SHAPE(d->examples, 1, q->shape.dims[2], 1));
    return emit(b, (Call){&op_cached_attention, COUNT_OF(in), in,
                          ATTRS(old->attrs[FLASH_CAUSAL], old->attrs[FLASH_SCALE])});
}

static Node *retain_in_cache(Decoder *d, const Node *old, Node **in) {
    Builder *b = &d->r.b;
    if (old->shape.dims[0] != d->examples || old->shape.dims[2] != d->capacity) return refuse(d, TIME);
    d->factors[old->id] = on_axes(d, 0, 2);
    for (int i = 0; i < old->count; i++) in[i] = operand_with(d, old->in[i], on_axes(d, 0, 2));
    if (builder_failed(b)) return &b->placeholder;
    Node *cache = new_cache(d, shape_with(old->shape, 2, shape_last(in[0]->shape)), F32), *state = cache;
    Node *y = ir_resume_retention(b, old, in, ir_sum(b, ir_cast(b, d->is_token, F32), axis_bit(1)), &state);
    update_cache(d, cache, state);
    return y;
}

static Node *emit_in_window(Decoder *d, const Node *old, Node **in) {
    Builder *b = &d->r.b;
    Factors f = d->factors[old->id];
    Shape shape = in_window(d, old->shape, f);
    if (old->op->resize) return old->op->resize(b, old, in, shape);
    if (old->op == &op_check_index) return ir_check_index(b, in[1], old->attrs[CHECK_BOUND].i);
    if (old->op != &op_slice || node_axis(old) != f.of[TIME].axis) return emit_like(b, old, in);
    int64_t start = old->attrs[SLICE_START].i / d->capacity * d->window.length;
    return ir_slice(b, in[0], node_axis(old), start, start + shape.dims[node_axis(old)]);
}

static Node *narrow_to_window(Decoder *d, const Node *old, Node **in, int slot) {
    Division by[FACTORS] = {0};
    for (int factor = 0; factor < FACTORS; factor++) {
        Split split = d->factors[old->in[slot]->id].of[factor];
        if (split.over && !(divide(old, slot, split, &d->r.scratch, &by[factor]) && is_split(by[factor].out)))
            return refuse(d, factor);
        d->factors[old->id].of[factor] = by[factor].out.split;
    }
    for (int i = 0; i < old->count; i++)
        in[i] = operand_with(d, old->in[i],
                             (Factors){{spread_at(&by[TIME], i).split, spread_at(&by[EXAMPLES], i).split}});
    return builder_failed(&d->r.b) ? &d->r.b.placeholder : emit_in_window(d, old, in);
}

static Node *decode_node(Rewriter *r, const Node *old, Node **in) {
    Decoder *d = (Decoder *)r;
    if (builder_failed(&r->b)) return &r->b.placeholder;
    if (old->op == &op_input && old->attrs[SOURCE_VALUE].i != d->window.tokens)
        return reject(
            &r->b, "cannot generate from this model, because its logits need this input besides the tokens");
    if (old->op == &op_input) {
        d->factors[old->id] = on_axes(d, 0, 1);
        return ir_stored(&r->b, &op_input, d->window.tokens,
                         (TensorSpec){old->name, old->dtype, d->positions->shape});
    }
    if (old->op == &op_retention) return retain_in_cache(d, old, in);
    int slot = 0;
    while (slot < old->count && !has_time(d, old->in[slot])) slot++;
    if (slot == old->count) return emit_like(&r->b, old, in);
    return old->op == &op_flash_attention ? attend_to_cache(d, old) : narrow_to_window(d, old, in, slot);
}

// They become [examples, vocabulary].
static void add_logits(Decoder *d) {
    Builder *b = &d->r.b;
    const Node *old = d->r.from->roots.items[0].value;
    Root root = rewritten_root(&d->r, 0);
    int64_t vocabulary = shape_last(old->shape);
    b->origin = old->origin;
    if (!has_time(d, old) || node_size(old) != d->examples * d->capacity * vocabulary ||
        old->shape.rank < 2 || d->factors[old->id].of[TIME].axis == old->shape.rank - 1) {
        reject(b, "to generate, the logits must depend on the tokens, and be [batch, positions, vocabulary]");
    } else if (d->window.length == 1) {
        root.value = ir_reshape(b, ir_cast(b, root.value, F32), SHAPE(d->examples, vocabulary));
        graph_add_root(b->graph, root);
    }
}

Graph *decode(const Graph *whole, const PassContext *context) {
    Graph *graph = expand_mixing_ops(whole, context);
    if (!graph) return NULL;
    Window window = context->window;
    const InputSpec *inputs = context->signature->inputs.items;
    Shape tokens = inputs[window.tokens].tensor.shape;
    Decoder d = {rewriter_new(graph, context->error), window, context->autocast, .examples = tokens.dims[0],
                 .capacity = tokens.dims[1]};
    Builder *b = &d.r.b;
    d.factors = NEW_ARRAY(&d.r.scratch, Factors, graph->nodes.count);
    Node *given = ir_stored(b, &op_input, window.positions, inputs[window.positions].tensor);
    d.is_token = ir_from(b, 0, &op_le, given);
    d.positions = ir_with(b, &op_maximum, given, 0);
    rewrite_nodes(&d.r, decode_node);
    if (!builder_failed(b)) add_logits(&d);
    graph_free(graph);
    return rewriter_finish(&d.r);
}

bool check_constant_indices(const Graph *graph, Error *error) {
    Arena scratch = {0};
    Analysis a = analyse(graph, &scratch);
    Graph checks = {.names = graph->names, .nodes = graph->nodes};
    for (int id = 0; id < graph->nodes.count; id++)
        if (a.uses[id] && a.provenance[id] == FROM_CONSTANTS && graph->nodes.items[id]->op == &op_check_index)
            VEC_PUSH(&scratch, checks.roots, (Root){ROOT_RESULT, "index", graph->nodes.items[id]});
    bool ok = interpret(&checks, (Feed){0}, &scratch, error);
    arena_free(&scratch);
    return ok;
}

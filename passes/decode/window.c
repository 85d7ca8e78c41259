// A value at the positions of one step, and the caches that keep earlier ones.
#include "passes/decode/decoder.h"

Factors on_axes(const Decoder *d, int examples, int time) {
    return (Factors){{{PEERS_DATA, time, d->capacity, 1},
                      d->examples > 1 ? (Split){PEERS_DATA, examples, d->examples, 1} : (Split){0}}};
}

Shape in_window(const Decoder *d, Shape shape, Factors f) {
    int axis = f.of[TIME].axis;
    return shape_with(shape, axis, shape.dims[axis] / d->capacity * d->window.length);
}

int64_t stride_of(Split split, Shape shape) {
    return split.inner * shape_span(shape, split.axis + 1, shape.rank);
}

Node *over_window(Decoder *d, Node *x, Shape whole, Factors f) {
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

Node *refuse_mixing(Decoder *d, int factor) {
    return reject(&d->r.b, "cannot generate from this model, because this node mixes %s",
                  factor == TIME
                      ? "positions; only causal attention, causal_conv1d, retention and recurrent layers may"
                      : "examples");
}

Node *operand_with(Decoder *d, const Node *old, Factors wanted) {
    Node *x = d->r.map[old->id];
    if (!has_time(d, old)) return wanted.of[TIME].over ? window_of_constant(d, x, wanted) : x;
    for (int factor = 0; factor < FACTORS; factor++)
        if (!split_equal(d->factors[old->id].of[factor], wanted.of[factor])) return refuse_mixing(d, factor);
    return x;
}

Node *new_cache(Decoder *d, Shape shape, DType dtype) {
    Node *cache = ir_cache(&d->r.b, d->cache_bytes, shape, dtype);
    d->cache_bytes += round_up(node_bytes(cache), TENSOR_ALIGNMENT);
    return cache;
}

void update_cache(Decoder *d, Node *cache, Node *next) {
    graph_add_root(d->r.b.graph, (Root){ROOT_UPDATE, "cache", next, cache});
}

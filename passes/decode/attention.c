// Attention to a cache. Under a window the cache is a ring: position p is in slot p modulo its size.
#include <math.h>

#include "passes/decode/decoder.h"

// A gather from a table that depends on the tokens takes its window like any other node.
static bool *find_opaque(const Graph *graph, Arena *arena) {
    bool *has_tokens = NEW_ARRAY(arena, bool, graph->nodes.count),
         *opaque = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        has_tokens[id] = node->op == &op_input;
        for (int i = 0; i < node->count; i++) has_tokens[id] |= has_tokens[node->in[i]->id];
        opaque[id] = node->op->kind == KIND_GATHER && has_tokens[node->in[0]->id];
    }
    return opaque;
}

static void need_leaves(Decoder *d, const Mask *mask) {
    const bool *in_use = terms_in_use(mask, &d->r.scratch);
    for (int t = 0; t < mask->terms.count; t++)
        d->is_needed[mask->terms.items[t].node->id] |= in_use[t] && !is_step(&mask->terms.items[t]);
}

void read_masks(Decoder *d) {
    const Graph *graph = d->r.from;
    Arena *arena = &d->r.scratch;
    const bool *opaque = find_opaque(graph, arena);
    d->masks = NEW_ARRAY(arena, Mask, graph->nodes.count);
    d->is_needed = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int i = 0; i < graph->roots.count; i++) d->is_needed[graph->roots.items[i].value->id] = true;
    for (int id = graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        for (int i = 0; d->is_needed[id] && i < node->count; i++) {
            if (is_mask_operand(node, i) && !is_absent(node->in[i])) {
                d->masks[id] = read_mask(node->in[i], opaque, arena);
                need_leaves(d, &d->masks[id]);
            } else {
                d->is_needed[node->in[i]->id] = true;
            }
        }
    }
}

// For x from 0 to 2^24. The quotient may round up to the next whole number, but no further.
static Node *modulo(Builder *b, Node *x, int64_t size) {
    Node *quotient = ir_cast(b, ir_with(b, &op_div, ir_cast(b, x, F32), size), I32);
    Node *rest = ir_sub(b, x, ir_with(b, &op_mul, quotient, size));
    return ir_where(b, ir_with(b, &op_lt, rest, 0), ir_with(b, &op_add, rest, size), rest);
}

// One more slot takes what padding writes.
static Node *append_to_cache(Decoder *d, const Node *old, DType dtype, int64_t slots) {
    Builder *b = &d->r.b;
    Factors f = on_axes(d, 0, 1);
    Shape rows = SHAPE(d->examples, d->capacity, shape_span(old->shape, 2, 4));
    if (!dtype_is_half(dtype)) dtype = F32;
    Node **known = &d->cached[old->id];
    if (*known && (*known)->dtype == dtype && (*known)->shape.dims[1] == slots) return *known;
    Node *slot = slots < d->capacity ? modulo(b, d->positions, slots) : d->positions;
    Node *index = over_window(d, ir_where(b, d->is_token, slot, ir_like(b, slot, slots)), rows, f);
    Node *fresh = ir_cast(b, ir_reshape(b, operand_with(d, old, f), index->shape), dtype);
    Node *cache = new_cache(d, shape_with(rows, 1, slots + 1), dtype),
         *next = ir_write_cache(b, cache, index, fresh, 1);
    update_cache(d, cache, next);
    return *known = ir_reshape(b, ir_slice(b, next, 1, 0, slots), shape_with(old->shape, 1, slots));
}

// Each slot holds the latest position that falls in it. That is negative while the slot is empty.
static Node *positions_in_ring(Decoder *d, int64_t slots) {
    Builder *b = &d->r.b;
    Node *last =
        ir_reshape(b, ir_reduce(b, &op_amax, d->positions, axis_bit(1)), SHAPE(d->examples, 1, 1, 1));
    Node *age = ir_sub(b, modulo(b, last, slots), ir_positions(b, SHAPE(slots)));
    return ir_sub(b, last, ir_where(b, ir_with(b, &op_lt, age, 0), ir_with(b, &op_add, age, slots), age));
}

// The ring's keys are out of order, so its bias does the work of causality too.
static Node *bias_in_ring(Decoder *d, const Mask *mask, int64_t slots) {
    Builder *b = &d->r.b;
    Node *keys = positions_in_ring(d, slots);
    Node *queries = ir_reshape(b, d->positions, SHAPE(d->examples, 1, d->window.length, 1));
    Node *is_past = ir_binary(b, &op_and, ir_from(b, 0, &op_le, keys), ir_binary(b, &op_le, keys, queries));
    Node *bias = bias_in_window(d, mask, ir_with(b, &op_maximum, keys, 0));
    return ir_where(b, is_past, bias, ir_like(b, bias, -INFINITY));
}

static Node *bias_for_cache(Decoder *d, const Mask *mask, Band band, int64_t slots) {
    Builder *b = &d->r.b;
    if (band.is_all && !band.window) return ir_absent(b, F32);
    Node *bias = slots < d->capacity ? bias_in_ring(d, mask, slots)
                                     : bias_in_window(d, mask, ir_positions(b, SHAPE(1, 1, 1, slots)));
    return ir_broadcast(b, bias, SHAPE(d->examples, mask->scores.dims[BY_HEAD], d->window.length, slots));
}

Node *attend_to_cache(Decoder *d, const Node *old) {
    Builder *b = &d->r.b;
    const Node *q = old->in[FLASH_Q];
    const Mask *mask = &d->masks[old->id];
    if (q->shape.dims[0] != d->examples || q->shape.dims[1] != d->capacity ||
        old->in[FLASH_K]->shape.dims[1] != d->capacity)
        return refuse_mixing(d, TIME);
    bool causal = old->attrs[FLASH_CAUSAL].i;
    Band band = mask->terms.count ? find_band(mask, causal) : (Band){.causal = causal, .is_all = true};
    // Later keys do not exist yet, so a penalty on them is enough, whatever a query is left with.
    if (!band.causal && mask->terms.count) band.causal = penalises_later_keys(mask);
    if (!band.causal && mask->terms.count)
        return reject(b, "cannot generate from this model, because this node mixes positions: it is not "
                         "\"causal\", and tpcc cannot prove that its mask hides every later key; if it does, "
                         "say \"causal\": true");
    if (!band.causal) return refuse_mixing(d, TIME);

    // A step writes all its keys before its first query reads the oldest.
    int64_t slots = band.window ? min64(band.window - 1 + LONGEST_WINDOW, d->capacity) : d->capacity;
    d->factors[old->id] = on_axes(d, 0, 1);
    Node *in[FLASH_OPERANDS] = {operand_with(d, q, on_axes(d, 0, 1))};
    DType dtype = old->origin.precision ? old->origin.precision : d->autocast;
    for (int i = FLASH_K; i <= FLASH_V; i++) in[i] = append_to_cache(d, old->in[i], dtype, slots);
    in[FLASH_BIAS] = bias_for_cache(d, mask, band, slots);
    in[FLASH_START] =
        ir_broadcast(b, ir_reshape(b, ir_slice(b, d->positions, 1, 0, 1), SHAPE(d->examples, 1, 1, 1)),
                     SHAPE(d->examples, 1, q->shape.dims[2], 1));
    in[FLASH_SINKS] = operand_with(d, old->in[FLASH_SINKS], (Factors){0});
    in[FLASH_BLOCKS] = ir_absent(b, I32);
    Node cached = node_with_attr(old, FLASH_CAUSAL, int_attr(slots == d->capacity), &d->r.scratch);
    cached.op = &op_cached_attention;
    return emit_like(b, &cached, in);
}

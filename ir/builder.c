#include "ir/builder.h"

#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"
#include "ir/ops/rules.h"
#include "ir/sections.h"

Builder builder_new(Arena *names, Error *error) {
    static const Attr zeros[SOURCE_VALUE + 1];
    return (Builder){.graph = graph_new(names),
                     .error = error,
                     .placeholder = {.op = &op_full, .attrs = zeros, .dtype = F32}};
}

Graph *builder_finish(Builder *b) {
    if (builder_failed(b)) {
        graph_free(b->graph);
        return NULL;
    }
    sort_sections(b->graph);
    return b->graph;
}

void builder_follow(Builder *b, const Node *node) {
    b->origin = node->origin;
    b->phase = node->phase;
    b->section = node->section;
    b->in_chunk = node->in_chunk;
    b->recomputed = node->recomputed;
}

Node builder_place(const Builder *b) {
    return (Node){.origin = b->origin,
                  .phase = b->phase,
                  .section = b->section,
                  .in_chunk = b->in_chunk,
                  .recomputed = b->recomputed};
}

Node *reject(Builder *b, const char *format, ...) {
    char cause[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set_at(b->error, b->origin.pos, "%s%s%s", b->origin.label ? b->origin.label : "",
                 b->origin.label ? ": " : "", cause);
    return &b->placeholder;
}

Attr int_attr(int64_t value) { return (Attr){.given = true, .whole = true, .i = value, .f = (double)value}; }

Attr number_attr(long double value) {
    bool whole = value >= -0x1p63 && value < 0x1p63 && value == (long double)(int64_t)value;
    return (Attr){.given = true, .whole = whole, .i = whole ? (int64_t)value : 0, .f = (double)value};
}

Attr ints_attr(const int64_t *values, int count) {
    return (Attr){.given = true, .count = count, .ints = values};
}
Attr shape_attr(const Shape *shape) { return ints_attr(shape->dims, shape->rank); }

// The bytes that decide whether two attributes are the same. Comparing bits keeps 0 and -0 apart.
static Bytes attr_bytes(const Attr *attr, AttrKind kind) {
    switch (kind) {
    case ATTR_INTS: return (Bytes){(const char *)attr->ints, (size_t)attr->count * sizeof *attr->ints};
    case ATTR_NUMBERS:
        return (Bytes){(const char *)attr->numbers, (size_t)attr->count * sizeof *attr->numbers};
    case ATTR_NUMBER: return (Bytes){(const char *)&attr->f, sizeof attr->f};
    default: return (Bytes){(const char *)&attr->i, sizeof attr->i};
    }
}

static uint64_t hash_node(const Node *node) {
    uint64_t hash = (uintptr_t)node->op;
    for (int i = 0; i < node->count; i++) hash = hash_combine(hash, (uint64_t)node->in[i]->id);
    Digest attrs = {0};
    for (int i = 0; i < node->op->attr_count; i++)
        digest_add(&attrs, attr_bytes(&node->attrs[i], node->op->attrs[i].kind));
    return hash_combine(hash, attrs.low ^ attrs.high);
}

bool have_same_attrs(const Node *a, const Node *b) {
    for (int i = 0; i < a->op->attr_count; i++) {
        Bytes x = attr_bytes(&a->attrs[i], a->op->attrs[i].kind),
              y = attr_bytes(&b->attrs[i], a->op->attrs[i].kind);
        if (x.length != y.length || a->attrs[i].i != b->attrs[i].i ||
            (x.length && memcmp(x.data, y.data, x.length) != 0))
            return false;
    }
    return true;
}

static bool same_node(const Node *a, const Node *b) {
    if (a->op != b->op || a->count != b->count || !can_stand_for(a, b)) return false;
    if (a->op->narrow_operands && a->origin.precision != b->origin.precision) return false;
    for (int i = 0; i < a->count; i++)
        if (a->in[i] != b->in[i]) return false;
    return have_same_attrs(a, b);
}

typedef struct NodeSlot {
    uint32_t hash;
    int after_id; // 0 in an empty slot
} NodeSlot;

// Without a node, it finds a free slot.
static NodeSlot *find_slot(const Builder *b, uint32_t hash, const Node *node) {
    uint32_t mask = (uint32_t)b->table_capacity - 1;
    for (uint32_t i = hash & mask;; i = (i + 1) & mask) {
        NodeSlot *slot = &b->table[i];
        if (!slot->after_id ||
            (node && slot->hash == hash && same_node(b->graph->nodes.items[slot->after_id - 1], node)))
            return slot;
    }
}

static void grow_table(Builder *b) {
    const NodeSlot *old = b->table;
    int old_capacity = b->table_capacity;
    b->table_capacity = old_capacity ? 4 * old_capacity : 256;
    b->table = NEW_ARRAY(&b->graph->arena, NodeSlot, b->table_capacity);
    for (int i = 0; i < old_capacity; i++)
        if (old[i].after_id) *find_slot(b, old[i].hash, NULL) = old[i];
}

static Node *append(Graph *graph, const Node *prototype) {
    Arena *arena = &graph->arena;
    Node *node = arena_copy(arena, prototype, sizeof *node);
    node->in = arena_copy(arena, node->in, (size_t)node->count * sizeof(Node *));
    Attr *attrs = arena_copy(arena, node->attrs, (size_t)node->op->attr_count * sizeof *attrs);
    node->attrs = attrs;
    for (int i = 0; i < node->op->attr_count; i++) {
        Attr *attr = &attrs[i];
        if (attr->ints) attr->ints = arena_copy(arena, attr->ints, (size_t)attr->count * sizeof *attr->ints);
        if (attr->numbers)
            attr->numbers = arena_copy(arena, attr->numbers, (size_t)attr->count * sizeof *attr->numbers);
    }
    node->base = beneath_views(node);
    node->id = graph->nodes.count;
    VEC_PUSH(arena, graph->nodes, node);
    return node;
}

static Node *simpler(Builder *b, const Node *node) {
    OpKind kind = node->op->kind;
    if (kind == KIND_FULL || kind == KIND_STORED) return NULL;
    if (!node_size(node)) return ir_full(b, node->shape, node->dtype, 0);
    if (kind == KIND_VIEW && node->in[0]->op == &op_full)
        return ir_full_scalar(b, node->shape, node->dtype, full_value(node->in[0]));
    Node *folded = kind == KIND_POINTWISE ? fold_constants(b, node) : NULL;
    return folded || !node->op->simplify ? folded : node->op->simplify(b, node);
}

const Attr *call_attrs(const Call *call, Arena *arena) {
    if (call->attr_count >= call->op->attr_count) return call->attrs;
    Attr *attrs = op_default_attrs(call->op, arena);
    for (int i = 0; i < call->attr_count; i++) attrs[i] = call->attrs[i];
    return attrs;
}

Node *emit(Builder *b, Call call) {
    if (builder_failed(b)) return &b->placeholder;
    Node node = {.op = call.op,
                 .count = call.count,
                 .in = call.in,
                 .attrs = call_attrs(&call, &b->graph->arena),
                 .origin = b->origin,
                 .phase = b->phase,
                 .in_chunk = b->in_chunk,
                 .recomputed = b->recomputed};
    node.section = choose_section(b->graph, &node, b->section);
    if (!call.op->infer(b, &node)) return &b->placeholder;
    if (!shape_is_valid(node.shape))
        return reject(b, "a result of shape %s is too large", phrase_shape(node.shape).text);
    Node *replacement = b->simplifies ? simpler(b, &node) : NULL;
    if (replacement) return replacement;

    if (2 * b->graph->nodes.count >= b->table_capacity) grow_table(b);
    uint32_t hash = (uint32_t)hash_node(&node);
    NodeSlot *slot = find_slot(b, hash, &node);
    if (!slot->after_id || node.op->owns_memory) *slot = (NodeSlot){hash, append(b->graph, &node)->id + 1};
    return b->graph->nodes.items[slot->after_id - 1];
}

Node *emit_like(Builder *b, const Node *node, Node *const *in) {
    return emit(b, (Call){node->op, node->count, in, node->op->attr_count, node->attrs});
}

Node node_with_attr(const Node *node, int index, Attr attr, Arena *arena) {
    Attr *attrs = arena_copy(arena, node->attrs, (size_t)node->op->attr_count * sizeof *attrs);
    attrs[index] = attr;
    Node changed = *node;
    changed.attrs = attrs;
    return changed;
}

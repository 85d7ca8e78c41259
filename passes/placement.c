// Chooses between keeping a pointwise value and recomputing it. Arithmetic is cheap and memory traffic is
// not, so a value with several readers floats as long as recomputing it reads no more than loading it would.
#include "passes/fusion.h"

enum { MOST_FLOATING_OPS = 96, MOST_FLOATING_LOADS = 6 };
enum { FUNCTION_OPS = 8 }; // what exp or tanh counts as

// What recomputing a floating node takes. Broadcasts of small tensors are free.
typedef struct {
    int ops, load_count;
    const Node *loads[MOST_FLOATING_LOADS + 1];
} Cost;

bool operand_is_inline(const Node *node, int operand) {
    OpKind kind = node->op->kind;
    if (kind == KIND_GATHER || kind == KIND_SCATTER) return operand > 0;
    return kind == KIND_POINTWISE || kind == KIND_REDUCE || kind == KIND_SCAN ||
           is_mask_operand(node, operand);
}

static bool can_float(const Node *node) {
    return node->op->kind == KIND_POINTWISE || node->op->kind == KIND_GATHER;
}
static bool is_computed(const Node *node) { return node->count && node->op->kind != KIND_VIEW; }

static void add_load(Cost *cost, const Node *load) {
    for (int i = 0; i < cost->load_count; i++)
        if (cost->loads[i] == load) return;
    if (cost->load_count <= MOST_FLOATING_LOADS) cost->loads[cost->load_count++] = load;
}

static Cost recomputation_cost(Fusion *f, const Cost *costs, const Node *node) {
    Cost cost = {.ops = node->op->real ? FUNCTION_OPS : 1};
    if (node->op->kind == KIND_GATHER) add_load(&cost, node); // scattered reads count double
    for (int i = 0; i < node->count; i++) {
        const View *view = view_of(&f->views, node->in[i]);
        const Node *base = view->base;
        if (can_float(base) && !f->of[base->id].placed) {
            cost.ops += costs[base->id].ops;
            for (int k = 0; k < costs[base->id].load_count; k++) add_load(&cost, costs[base->id].loads[k]);
        } else if ((base->count || base->op->kind == KIND_STORED) &&
                   (4 * node_size(base) > node_size(node) || !operand_is_inline(node, i))) {
            add_load(&cost, view_is_whole(view) ? base : node->in[i]);
        }
    }
    return cost;
}

// By id: whether the backward pass reads the value, itself or through numbers that may float.
static bool *find_saved(Fusion *f, Arena *arena) {
    bool *saved = NEW_ARRAY(arena, bool, f->graph->nodes.count);
    for (int id = f->graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = f->graph->nodes.items[id];
        bool passes_on = saved[id] && !f->of[id].placed && node->dtype != BOOL;
        for (int i = 0; f->uses[id] && i < node->count; i++)
            saved[node->in[i]->id] |= passes_on || node->phase == PHASE_BACKWARD;
    }
    return saved;
}

// An activation's mask after a norm is one: the norm's own gradient loads all that it takes.
static bool compares_saved_values(const Node *node, const Cost *cost, const bool *saved) {
    bool compares = node->dtype == BOOL && node->phase == PHASE_FORWARD;
    for (int i = 0; i < cost->load_count; i++) compares &= saved[cost->loads[i]->id];
    return compares;
}

static bool worth_keeping(const Node *node, const Cost *cost, int readers, const bool *saved) {
    int64_t loaded = 0;
    for (int i = 0; i < cost->load_count; i++) loaded += dtype_bytes(cost->loads[i]->dtype);
    return cost->ops > MOST_FLOATING_OPS || cost->load_count > MOST_FLOATING_LOADS ||
           (readers > 1 && loaded > dtype_bytes(node->dtype) && !compares_saved_values(node, cost, saved));
}

static bool widens_a_param(const Node *node) { return node->op == &op_cast && node->in[0]->op == &op_param; }

// By id: whether the node is a step of a mask. The masks pass has chosen those, and they always float.
static bool *find_mask_steps(const Fusion *f, Arena *arena) {
    bool *in_mask = NEW_ARRAY(arena, bool, f->graph->nodes.count);
    for (int id = f->graph->nodes.count - 1; id >= 0; id--) {
        const Node *node = f->graph->nodes.items[id];
        for (int i = 0; f->uses[id] && i < node->count; i++)
            in_mask[node->in[i]->id] |= can_float(node->in[i]) && (in_mask[id] || is_mask_operand(node, i));
    }
    return in_mask;
}

// Places what must be in memory, and counts each node's readers.
static void place_required(Fusion *f, const bool *in_mask, int *readers) {
    const Graph *graph = f->graph;
    for (int i = 0; i < graph->roots.count; i++) {
        const Node *base = view_of(&f->views, graph->roots.items[i].value)->base;
        f->of[base->id].placed = f->of[base->id].stored = is_computed(base);
    }
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!f->uses[id] || !is_computed(node)) continue;
        // Whoever needs a narrowed value again should load it narrow, not recompute it from something wide.
        bool narrows =
            node->op == &op_cast && dtype_is_half(node->dtype) && !dtype_has_blocks(node->in[0]->dtype);
        f->of[id].placed |=
            !can_float(node) || node->op == &op_pin || has_effect(node) || (narrows && !in_mask[id]);
        f->of[id].placed |= is_lasting_copy(node);
        for (int i = 0; i < node->count; i++) {
            const View *view = view_of(&f->views, node->in[i]);
            readers[view->base->id] += !i || node->in[i] != node->in[i - 1];
            // An update must not recompute a gradient from parameters that are being overwritten.
            bool across_update = node->phase == PHASE_UPDATE && view->base->phase != PHASE_UPDATE &&
                                 !widens_a_param(view->base);
            bool feeds_mask = (in_mask[id] || is_mask_operand(node, i)) && !in_mask[node->in[i]->id];
            if (!operand_is_inline(node, i) || !view_is_whole(view) || across_update || feeds_mask)
                f->of[view->base->id].placed = is_computed(view->base);
        }
    }
}

void place_nodes(Fusion *f) {
    Arena scratch = {0};
    int *readers = NEW_ARRAY(&scratch, int, f->graph->nodes.count);
    Cost *costs = NEW_ARRAY(&scratch, Cost, f->graph->nodes.count);
    const bool *in_mask = find_mask_steps(f, &scratch);
    place_required(f, in_mask, readers);
    const bool *saved = find_saved(f, &scratch);
    for (int id = 0; id < f->graph->nodes.count; id++) {
        const Node *node = f->graph->nodes.items[id];
        if (!f->uses[id] || !is_computed(node)) continue;
        costs[id] = recomputation_cost(f, costs, node);
        f->of[id].ops = costs[id].ops;
        f->of[id].placed |= !in_mask[id] && worth_keeping(node, &costs[id], readers[id], saved);
    }
    arena_free(&scratch);
}

// For CUDA: has the copies of weights that a step would begin with last from one step to the next. They are
// narrowed parameters, and cats of parameters, narrowed parameters and padding.
//
// Their nodes move to PHASE_REFRESH, which runs only when something else has changed the weights. Where the
// step changes a weight itself, its update writes each copy too.
#include "ir/build.h"
#include "passes/cuda/operands.h"

typedef struct {
    Rewriter r;  // first, so that the rule can reach the rest
    bool *lasts; // this and the next are by old id
    Node **next; // a parameter's next value in the new graph, or NULL
} Keeper;

static bool is_plain_param(const Node *x) { return x->op == &op_param && !dtype_has_blocks(x->dtype); }

static bool narrows_param(const Node *x) {
    return x->op == &op_cast && dtype_is_half(x->dtype) && is_plain_param(beneath_reshapes(x->in[0]));
}

// Results lie in the arena, and what an update reads must not change under it.
static bool *find_temporaries(Keeper *k) {
    const Graph *graph = k->r.from;
    bool *temporary = NEW_ARRAY(&k->r.scratch, bool, graph->nodes.count);
    for (int i = 0; i < graph->roots.count; i++)
        temporary[beneath_views(graph->roots.items[i].value)->id] = true;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        temporary[id] |= node->phase >= PHASE_CLIP || is_loop(node->section);
        for (int i = 0; node->phase == PHASE_UPDATE && i < node->count; i++)
            temporary[beneath_views(node->in[i])->id] = true;
    }
    return temporary;
}

static bool could_last(const Keeper *k, const Node *node) {
    if (node->op == &op_copy) {
        const Node *source = beneath_reshapes(node->in[0]);
        return source->op == &op_full || is_plain_param(source) ||
               (narrows_param(source) && k->lasts[source->id]);
    }
    if (node->op != &op_cat) return narrows_param(node);
    for (int i = 0; i < node->count; i++)
        if (!k->lasts[beneath_reshapes(node->in[i])->id]) return false;
    return true;
}

// A part lies inside its cat, so it lasts just when that does. Other plain copies are there to be
// overwritten.
static void find_lasting(Keeper *k) {
    const Nodes nodes = k->r.from->nodes;
    const bool *temporary = find_temporaries(k);
    const Node **whole = NEW_ARRAY(&k->r.scratch, const Node *, nodes.count);
    for (int id = 0; id < nodes.count; id++)
        k->lasts[id] = k->r.uses[id] && !temporary[id] && could_last(k, nodes.items[id]);
    for (int id = nodes.count - 1; id >= 0; id--) {
        const Node *node = nodes.items[id];
        k->lasts[id] &= whole[id] ? k->lasts[whole[id]->id] : node->op != &op_copy;
        for (int i = 0; k->r.uses[id] && node->op == &op_cat && i < node->count; i++)
            whole[beneath_reshapes(node->in[i])->id] = node;
    }
}

// A narrowed parameter that only goes on into a cat has no memory of its own.
static bool *find_read_by_step(Keeper *k) {
    const Nodes nodes = k->r.from->nodes;
    bool *is_read = NEW_ARRAY(&k->r.scratch, bool, nodes.count);
    for (int id = 0; id < nodes.count; id++) {
        const Node *node = nodes.items[id];
        if (!k->r.uses[id] || k->lasts[id] || node->op->kind == KIND_VIEW) continue;
        for (int i = 0; i < node->count; i++) is_read[beneath_views(node->in[i])->id] = true;
    }
    return is_read;
}

static Node *move_to_refresh(Rewriter *r, const Node *old, Node **in) {
    if (((Keeper *)r)->lasts[old->id]) r->b.phase = PHASE_REFRESH;
    return emit_like(&r->b, old, in);
}

// The same value from the parameter's next one, or NULL if the step changes nothing that it comes from.
static Node *after_update(Keeper *k, const Node *old) {
    if (!old->count) return k->next[old->id];
    Node *operand = after_update(k, old->in[0]);
    return operand ? emit_like(&k->r.b, old, &operand) : NULL;
}

static void update_copy(Keeper *k, const Node *old) {
    Builder *b = &k->r.b;
    b->origin = old->origin;
    Node *value = after_update(k, old);
    if (!value) return;
    if (value->op != &op_copy) value = ir_unary(b, &op_copy, value); // so that no two share one place
    graph_add_root(b->graph, (Root){ROOT_UPDATE, "copy", value, k->r.map[old->id]});
}

static void update_copies(Keeper *k) {
    const Graph *graph = k->r.from;
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        if (root->kind == ROOT_UPDATE) k->next[root->target->id] = k->r.map[root->value->id];
    }
    k->r.b.phase = PHASE_UPDATE;
    k->r.b.in_chunk = k->r.b.recomputed = false;
    const bool *is_read = find_read_by_step(k);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (k->lasts[id] && (node->op == &op_copy || (narrows_param(node) && is_read[id])))
            update_copy(k, node);
    }
}

Graph *keep_copies(const Graph *graph, const PassContext *context) {
    Keeper k = {rewriter_new(graph, context->error)};
    k.lasts = NEW_ARRAY(&k.r.scratch, bool, graph->nodes.count);
    k.next = NEW_ARRAY(&k.r.scratch, Node *, graph->nodes.count);
    find_lasting(&k);
    rewrite_nodes(&k.r, move_to_refresh);
    rewrite_roots(&k.r);
    update_copies(&k);
    return rewriter_finish(&k.r);
}

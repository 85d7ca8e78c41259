// Trades time for memory. The forward pass is cut where it is narrowest, as between residual blocks. Only
// what crosses a cut is kept, and the backward pass computes the rest again from that.
#include "passes/shard/shard.h"

enum { FEWEST_PRODUCTS = 2, PRODUCTS_FOR_EACH_KEPT = 12 }; // between two cuts
enum { MOST_CUTS = 32 }; // past which another cut keeps more than its shorter stretches save

const char *const recompute_names[] = {"none", "1/4", "1/2", "3/4", "all", NULL};

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    Analysis a;
    bool *dropped; // this and the next are by old id
    Node **again;
} Recomputer;

static bool is_activation(const Analysis *a, const Node *node) {
    return a->uses[node->id] && node->phase == PHASE_FORWARD && a->provenance[node->id] == COMPUTED;
}

// By stage of the pipeline.
static int *count_products(const Analysis *a) {
    int *products = NEW_ARRAY(a->arena, int, MOST_STAGES);
    for (Node **node = a->graph->nodes.items; node < END_OF(a->graph->nodes); node++)
        products[(*node)->origin.stage] += is_activation(a, *node) && (*node)->op->narrow_operands;
    return products;
}

// A cut that several values cross is taken only when no better one has come for a while.
// Each stage spares its last stretches, whose activations would be kept for the shortest time.
static void choose_dropped(Recomputer *c, int quarters) {
    const Analysis *a = &c->a;
    int count = a->graph->nodes.count, live = 0, products = 0, last_cut = -1;
    const int *in_stage = count_products(a);
    int passed[MOST_STAGES] = {0}, spacing = 0;
    for (int stage = 0; stage < MOST_STAGES; stage++) spacing += in_stage[stage];
    spacing /= MOST_CUTS;
    int *last_read = NEW_ARRAY(a->arena, int, count), *dying = NEW_ARRAY(a->arena, int, count);
    for (int id = 0; id < count; id++)
        for (int i = 0; is_activation(a, a->graph->nodes.items[id]) && i < a->graph->nodes.items[id]->count;
             i++)
            last_read[a->graph->nodes.items[id]->in[i]->id] = id;
    for (int id = 0; id < count; id++) {
        const Node *node = a->graph->nodes.items[id];
        if (!is_activation(a, node)) continue;
        live += (last_read[id] > id) - dying[id];
        dying[last_read[id]] += last_read[id] > id;
        int stage = node->origin.stage;
        products += node->op->narrow_operands > 0;
        passed[stage] += node->op->narrow_operands > 0;
        if (products < max64(spacing, FEWEST_PRODUCTS) ||
            live > 1 + (products - spacing) / PRODUCTS_FOR_EACH_KEPT || last_read[id] <= id ||
            node->op->kind != KIND_POINTWISE)
            continue;
        bool is_spared = ALL_QUARTERS * (passed[stage] - products / 2) > quarters * in_stage[stage];
        while (++last_cut < id)
            c->dropped[last_cut] =
                !is_spared && is_activation(a, a->graph->nodes.items[last_cut]) && last_read[last_cut] <= id;
        products = 0;
    }
}

// The pin keeps the copy from merging with the original, or from being fused into the forward pass.
static Node *computed_again(Recomputer *c, const Node *old) {
    Builder *b = &c->r.b;
    if (c->again[old->id]) return c->again[old->id];
    if (!is_activation(&c->a, old)) return c->r.map[old->id];
    if (!c->dropped[old->id]) return c->again[old->id] = ir_pin(b, c->r.map[old->id], true);
    Node **in = NEW_ARRAY(&c->r.scratch, Node *, old->count);
    for (int i = 0; i < old->count; i++) in[i] = computed_again(c, old->in[i]);
    b->origin = old->origin;
    b->recomputed = true;
    return c->again[old->id] = node_name(emit_like(b, old, in), old->name);
}

static Node *recompute_operands(Rewriter *r, const Node *old, Node **in) {
    Recomputer *c = (Recomputer *)r;
    for (int i = 0; i < old->count && old->phase == PHASE_BACKWARD; i++)
        if (c->dropped[old->in[i]->id]) in[i] = computed_again(c, old->in[i]);
    builder_follow(&r->b, old);
    return emit_like(&r->b, old, in);
}

Graph *recompute(const Graph *graph, const PassContext *context) {
    Recomputer c = {rewriter_new(graph, context->error)};
    c.a = analyse(graph, &c.r.scratch);
    c.dropped = NEW_ARRAY(&c.r.scratch, bool, graph->nodes.count);
    c.again = NEW_ARRAY(&c.r.scratch, Node *, graph->nodes.count);
    choose_dropped(&c, recomputed_quarters(context->memory));
    rewrite_nodes(&c.r, recompute_operands);
    rewrite_roots(&c.r);
    return rewriter_finish(&c.r);
}

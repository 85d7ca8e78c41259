// Keeps logits from existing whole. The product that makes them, the loss, its gradient and the two products
// that read that gradient all run on one chunk of rows before they start on the next. Nothing is computed
// twice. No loss is recognised by name: any that treats rows alike will do, and any other is left whole.
#include <string.h>

#include "passes/shard/turns.h"

enum { WIDENING = 8 }; // logits are this many times as wide as what they are made from, or more

// Each chunk reads the weights and their gradient again, which this many rows pay for.
enum { FEWEST_ROWS = 512, FEWEST_ELEMENTS = 1 << 24 };

enum { WIDE = 1, FOLLOWS_WIDE = 2, PRECEDES_WIDE = 4, READS_WIDE = 8, PRECEDES_TURNS = 16 };

typedef struct {
    Turns turns;
    Nodes logits;
    uint8_t *marks; // by id
} Chunker;

static int count_chunks(const Node *node, const PassContext *context) {
    if (node->op->kind != KIND_MATMUL || node->shape.rank != 2 ||
        beneath_views(node->in[1])->phase != PHASE_FORWARD ||
        node->shape.dims[1] < WIDENING * node->in[0]->shape.dims[1])
        return 0;
    int64_t rows = node->shape.dims[0], most = traits_of(context)->most_chunks;
    return (int)min64(min64(most, rows / FEWEST_ROWS), ceil_div(node_size(node), FEWEST_ELEMENTS));
}

static void widen(Chunker *c, Nodes *wide, Node *node, int64_t least) {
    Provenance provenance = c->turns.p.a.provenance[node->id];
    if (c->marks[node->id] || node_size(node) < least || node->op->kind == KIND_MATMUL ||
        provenance == FROM_CONSTANTS || provenance == FROM_ONE_PARAM)
        return;
    c->marks[node->id] = WIDE;
    VEC_PUSH(c->turns.arena, *wide, node);
}

// The logits, and what is joined to them by values of about their size.
static void mark_wide(Chunker *c, Node *logits) {
    Nodes wide = {0};
    c->marks[logits->id] = WIDE;
    VEC_PUSH(c->turns.arena, wide, logits);
    for (int next = 0; next < wide.count; next++) {
        const Node *node = wide.items[next];
        Nodes users = c->turns.p.a.users[node->id];
        for (int i = 0; i < users.count; i++) widen(c, &wide, users.items[i], node_size(logits) / 2);
        for (int i = 0; next && i < node->count; i++) widen(c, &wide, node->in[i], node_size(logits) / 2);
    }
}

static bool is_in_region(uint8_t marks) {
    return marks & (WIDE | READS_WIDE) || (marks & FOLLOWS_WIDE && marks & PRECEDES_WIDE);
}

// False if more layers lie between the wide values and their gradients, so that they are no logits.
static bool mark_region(Chunker *c) {
    const Nodes nodes = c->turns.p.a.graph->nodes;
    for (int id = 0; id < nodes.count; id++)
        for (int i = 0; i < nodes.items[id]->count; i++) {
            uint8_t operand = c->marks[nodes.items[id]->in[i]->id];
            c->marks[id] |= operand & WIDE ? FOLLOWS_WIDE | READS_WIDE : operand & FOLLOWS_WIDE;
        }
    for (int id = nodes.count - 1; id >= 0; id--) {
        const Node *node = nodes.items[id];
        if (node->op->kind == KIND_MATMUL && c->marks[id] & FOLLOWS_WIDE && c->marks[id] & PRECEDES_WIDE)
            return false;
        for (int i = 0; i < node->count; i++) {
            if (c->marks[id] & (WIDE | PRECEDES_WIDE)) c->marks[node->in[i]->id] |= PRECEDES_WIDE;
            if (is_in_region(c->marks[id]) || c->marks[id] & PRECEDES_TURNS)
                c->marks[node->in[i]->id] |= PRECEDES_TURNS;
        }
    }
    return true;
}

static bool may_enter(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    return node->phase < PHASE_CLIP && is_in_region(((const uint8_t *)f->context)[node->id]);
}

static bool leaves_nothing_whole(const Chunker *c) {
    const Analysis *a = &c->turns.p.a;
    for (int id = 0; id < a->graph->nodes.count; id++)
        if (a->uses[id] && c->marks[id] & (WIDE | READS_WIDE) &&
            !is_on_demand(a, a->graph->nodes.items[id]) && c->turns.stage[id] != DURING)
            return false;
    for (int i = 0; i < a->graph->roots.count; i++)
        if (c->marks[a->graph->roots.items[i].value->id] & WIDE) return false;
    return true;
}

static bool try_factor(Chunker *c, Split rows) {
    Analysis *a = &c->turns.p.a;
    Flood f = {BY_DATA, may_enter, .context = c->marks};
    memset(a->by[BY_DATA], 0, (size_t)a->graph->nodes.count * sizeof(Division));
    for (int i = 0; i < c->logits.count; i++) flood(a, &f, (Seed){c->logits.items[i], rows});
    return !assign_stages(&c->turns) && leaves_nothing_whole(c);
}

// The rows as the loss sees them, such as [batch, positions].
static Shape row_axes(const Chunker *c) {
    const Nodes nodes = c->turns.p.a.graph->nodes;
    Shape logits = c->logits.items[0]->shape, finest = logits;
    for (int id = 0; id < nodes.count; id++) {
        Shape shape = nodes.items[id]->shape;
        if (c->marks[id] & WIDE && shape.rank > finest.rank && shape_size(shape) == shape_size(logits) &&
            shape_last(shape) == shape_last(logits))
            finest = shape;
    }
    return shape_remove(finest, finest.rank - 1);
}

// Tries the longest axis first. Ranks and micro-batches keep the first one for themselves, and --cp the outer
// factor of the others. Returns the length that is left, or 0.
static int64_t choose_factor(Chunker *c, const PassContext *context) {
    const Shape axes = row_axes(c);
    const int first = divides_step(context),
              cp = first && context->signature ? peers_count(context->signature->mesh, PEERS_CP) : 1;
    for (Axes tried = 0;;) {
        int best = -1;
        for (int axis = first; axis < axes.rank; axis++)
            if (!(tried & axis_bit(axis)) && (best < 0 || axes.dims[axis] > axes.dims[best])) best = axis;
        if (best < 0 || axes.dims[best] < 2) return 0;
        Split rows = {PEERS_DATA, 0, axes.dims[best] / cp, shape_span(axes, best + 1, axes.rank)};
        if (axes.dims[best] % cp == 0 && try_factor(c, rows)) return rows.units;
        tried |= axis_bit(best);
    }
}

// A teacher's logits do. An adapter's second product widens as much, but from far less than a hidden state.
static bool goes_with(const Node *node, const Node *largest) {
    bool is_shallow = WIDENING * node->in[0]->shape.dims[1] <= largest->in[0]->shape.dims[1];
    return node->shape.dims[0] == largest->shape.dims[0] &&
           (node_size(node) == node_size(largest) || !is_shallow);
}

// Returns how many chunks the largest logits want.
static int find_logits(const Graph *graph, const PassContext *context, Nodes *logits, Arena *arena) {
    const Node *largest = NULL;
    const int *uses = graph_count_uses(graph, arena);
    for (int pass = 0; pass < 2; pass++)
        for (int id = 0; id < graph->nodes.count; id++) {
            Node *node = graph->nodes.items[id];
            if (!uses[id] || count_chunks(node, context) < 2) continue;
            if (!largest || node_size(node) > node_size(largest)) largest = node;
            if (pass && goes_with(node, largest)) VEC_PUSH(arena, *logits, node);
        }
    return largest ? count_chunks(largest, context) : 0;
}

// NULL, with no error, if the logits must stay whole.
static Graph *in_chunks(Graph *graph, const PassContext *context, Arena *arena) {
    Chunker c = {.marks = NEW_ARRAY(arena, uint8_t, graph->nodes.count)};
    int chunks = find_logits(graph, context, &c.logits, arena);
    turns_start(&c.turns, graph, arena, context->error);
    for (int i = 0; i < c.logits.count; i++) mark_wide(&c, c.logits.items[i]);
    int64_t units = c.logits.count && mark_region(&c) ? choose_factor(&c, context) : 0;
    if (!units) {
        graph_free(rewriter_finish(&c.turns.p.r));
        return NULL;
    }
    for (int id = 0; id < graph->nodes.count; id++) {
        Node *node = graph->nodes.items[id];
        node->in_chunk = c.turns.stage[id] == DURING;
        // What the backward pass computes again must not move up to here.
        if (c.turns.stage[id] == BEFORE && node->phase != PHASE_FORWARD && !(c.marks[id] & PRECEDES_TURNS))
            c.turns.stage[id] = AFTER;
    }
    return take_turns(&c.turns, (int)min64(chunks, units), units);
}

Graph *chunk_logits(const Graph *graph, const PassContext *context) {
    Arena arena = {0};
    Nodes logits = {0};
    Graph *expanded = find_logits(graph, context, &logits, &arena) ? expand_mixing_ops(graph, context) : NULL;
    Graph *chunked = expanded ? in_chunks(expanded, context, &arena) : NULL;
    graph_free(expanded);
    arena_free(&arena);
    if (chunked || context->error->status) return chunked;
    Rewriter r = rewriter_new(graph, context->error);
    rewrite_nodes(&r, NULL);
    rewrite_roots(&r);
    return rewriter_finish(&r);
}

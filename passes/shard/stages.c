// Cuts a forward graph into the stages of a pipeline. A cut is a place in the list of nodes. Each is put
// where the stages' costs come out most even and little crosses it, which in a transformer is between
// residual blocks.
//
// A parameter lives in the stage that first reads it. That is settled once for a model, and then limits where
// each of its programs may cut.
#include <math.h>

#include "passes/shard/shard.h"

// In FLOPs of a product.
enum { COST_OF_ELEMENT = 16, COST_OF_CROSSING_BYTE = 64 };
enum { PASSES_WITH_GRADIENTS = 3 };

typedef struct {
    double *cost_before, *bytes_across; // by place, up to the number of nodes
    int *first_read;                    // by parameter; the number of nodes if it is never read
    int places, stages;
} Profile;

static double cost_of(const Node *node) {
    if (node->op->kind == KIND_VIEW) return 0;
    if (node->op->kind == KIND_LIBRARY) return (double)node->op->library.flops(node);
    if (node->op->kind == KIND_MATMUL)
        return 2 * (double)node_size(node) * (double)shape_last(node->in[0]->shape);
    return COST_OF_ELEMENT *
           (double)max64(node_size(node), node->count ? node_size(node->in[node->count - 1]) : 0);
}

static Profile profile_of(const Graph *graph, const Signature *signature, Arena *arena) {
    int count = graph->nodes.count;
    Analysis a = analyse(graph, arena);
    const bool *varies = find_varying(graph, signature, arena);
    Profile p = {NEW_ARRAY(arena, double, count + 1), NEW_ARRAY(arena, double, count + 1),
                 NEW_ARRAY(arena, int, signature->params.count), count + 1,
                 peers_count(signature->mesh, PEERS_PP)};
    for (int i = 0; i < signature->params.count; i++) p.first_read[i] = count;
    int *first_read = NEW_ARRAY(arena, int, count);
    for (int id = count - 1; id >= 0; id--) {
        const Node *node = graph->nodes.items[id];
        int last_read = id;
        first_read[id] = count;
        for (Node **user = a.users[id].items; user < END_OF(a.users[id]); user++) {
            bool is_computed = a.provenance[(*user)->id] == COMPUTED;
            first_read[id] = (int)min64(first_read[id], is_computed ? (*user)->id : first_read[(*user)->id]);
            last_read = (int)max64(last_read, (*user)->id);
        }
        if (node->op == &op_param) p.first_read[node->attrs[SOURCE_VALUE].i] = first_read[id];
        if (!a.uses[id] || a.provenance[id] != COMPUTED) continue;
        p.cost_before[id + 1] = cost_of(node) * (varies[id] ? PASSES_WITH_GRADIENTS : 1);
        p.bytes_across[id + 1] += (double)node_bytes(node);
        p.bytes_across[last_read + 1] -= (double)node_bytes(node);
    }
    for (int place = 1; place <= count; place++) {
        p.cost_before[place] += p.cost_before[place - 1];
        p.bytes_across[place] += p.bytes_across[place - 1];
    }
    return p;
}

// Where that stage should begin, from `first` to `last`. The stages that are left share the cost that is
// left.
static int best_cut(const Profile *p, int stage, int cut_before, int first, int last) {
    double done = p->cost_before[cut_before];
    double even = done + (p->cost_before[p->places - 1] - done) / (p->stages - stage + 1), least = INFINITY;
    int best = last;
    for (int place = first; place <= last; place++) {
        double loss = fabs(p->cost_before[place] - even) + COST_OF_CROSSING_BYTE * p->bytes_across[place];
        if (loss < least) least = loss, best = place;
    }
    return best;
}

void choose_param_stages(const Graph *forward, Signature *signature) {
    Arena arena = {0};
    Profile p = profile_of(forward, signature, &arena);
    for (int stage = 0, cut = 0; stage < p.stages; stage++) {
        if (stage) cut = best_cut(&p, stage, cut, cut, p.places - 1);
        for (int i = 0; i < signature->params.count; i++)
            if (p.first_read[i] >= cut) signature->params.items[i].stage = stage;
    }
    arena_free(&arena);
}

// By stage: the place where it begins.
static int *cuts_between_params(const Profile *p, const Variables *params, Arena *arena) {
    int *cuts = NEW_ARRAY(arena, int, p->stages), never = p->places - 1;
    for (int stage = 1; stage < p->stages; stage++) {
        int first = cuts[stage - 1], last = never;
        for (int i = 0; i < params->count; i++) {
            if (params->items[i].stage >= stage)
                last = (int)min64(last, p->first_read[i]);
            else if (p->first_read[i] != never)
                first = (int)max64(first, p->first_read[i] + 1);
        }
        cuts[stage] = best_cut(p, stage, cuts[stage - 1], first, last);
    }
    return cuts;
}

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    const Signature *signature;
    const int *cuts;
} Cutter;

static Node *mark_stage(Rewriter *r, const Node *old, Node **in) {
    const Cutter *c = (Cutter *)r;
    int stage = peers_count(c->signature->mesh, PEERS_PP) - 1;
    while (old->id < c->cuts[stage]) stage--;
    r->b.origin.stage = is_variable(old) ? variable_of(c->signature, old)->stage : stage;
    return emit_like(&r->b, old, in);
}

// A node's stage is a part of its origin, so its gradient and its recomputation inherit it.
Graph *cut_into_stages(const Graph *graph, const PassContext *context) {
    Cutter c = {rewriter_new(graph, context->error), context->signature};
    Profile p = profile_of(graph, c.signature, &c.r.scratch);
    c.cuts = cuts_between_params(&p, &c.signature->params, &c.r.scratch);
    rewrite_nodes(&c.r, mark_stage);
    rewrite_roots(&c.r);
    return rewriter_finish(&c.r);
}

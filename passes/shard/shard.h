// What the passes that divide a graph share: among ranks, into micro-batches, and into chunks.
//
// Analysis looks only at the whole graph, so every rank reaches the same decisions and the same collectives.
// It follows one factor, such as the batch or the heads, from node to node through each op's rule. Whatever
// it decides, the result is right: an operand that is not spread as its reader wants is converted.
#pragma once

#include "ir/build.h"
#include "passes/pipeline.h"

// How a value lies along one mesh axis: whole, split, or pending, which means that each peer has one term of
// it.
typedef struct {
    Split split;       // of a pending value, only `over` counts
    const Op *pending; // the reduction that joins the terms
} Spread;

typedef struct {
    Spread by[MESH_AXES];
} Spreads;

// How a node is computed along one mesh axis. Without `in`, everything is whole.
typedef struct {
    Spread out, *in;
} Division;

static inline Spread spread_at(const Division *d, int slot) {
    return !d->in ? (Spread){0} : slot == RESULT ? d->out : d->in[slot];
}
static inline bool is_split(Spread spread) { return spread.split.over && !spread.pending; }
bool spread_equal(Spread a, Spread b);
bool splits_overlap(Spread a, Spread b);
// Whether it would share elements' factors with how they lie along any mesh axis but that one.
bool overlaps_others(Spread spread, Spreads spreads, int axis);

// rules.c: how the node divides if that operand, or its result, is split so. False if it cannot.
bool divide(const Node *node, int slot, Split split, Arena *arena, Division *division);

// Values that are cheap and need no communication are made on demand, spread as each reader wants.
typedef enum {
    FROM_CONSTANTS,
    FROM_INPUTS,
    FROM_ONE_PARAM, // a parameter or optimizer state, viewed or converted
    COMPUTED,
} Provenance;

// analysis.c
typedef struct {
    const Graph *graph;
    Arena *arena;
    const int *uses;
    Nodes *users; // this and the rest are by id
    Provenance *provenance;
    Division *by[MESH_AXES];
} Analysis;

typedef struct {
    const Node *node;
    Split split;
} Seed;

typedef VEC(Seed) Seeds;

typedef struct Flood {
    int axis; // of the mesh
    bool (*may_enter)(const Analysis *a, const struct Flood *f, const Node *node,
                      bool from_reader); // optional
    bool strict;                         // so it ends at the first obstacle
    const Node *obstacle;                // a node that cannot divide so, or does otherwise already
    Nodes divided;
    const void *context; // for may_enter
    bool finds_segments; // so it takes unequal parts of an axis for its segments
} Flood;

Analysis analyse(const Graph *graph, Arena *arena);
static inline bool is_on_demand(const Analysis *a, const Node *node) {
    return a->provenance[node->id] != COMPUTED || node->op == &op_expand;
}
// Divides every node that the seed's factor reaches, along operands and readers alike.
void flood(Analysis *a, Flood *f, Seed seed);
// From the nodes that it has divided, starting with the one in that place.
void flood_onwards(Analysis *a, Flood *f, int next);
Seeds batch_seeds(const Analysis *a, const Signature *signature);
bool may_hold_examples(const Analysis *a, const Flood *f, const Node *node, bool from_reader);
void follow_batch(Analysis *a, Seeds seeds);
// Lets sums of terms stay pending through linear ops, so that they are joined once.
void defer_sums(Analysis *a, int axis);
// Spreads each carry as its next value is, since they share their memory.
void settle_carries(Analysis *a, int axis);

// segments.c
// Whether it is a slice or a cat along that axis.
bool cuts_or_joins(const Node *node, int axis);
// How such a node divides, given the split of the whole or that of one part. The second is false unless the
// parts differ in size.
bool divide_into_segments(const Node *node, int slot, Split split, Division *d);
bool divide_from_segment(const Analysis *a, const Node *node, int slot, Split split, Division *d);
// To an order in which each unit's elements are neighbours, and back. They take the whole or a share, and do
// nothing for a split without segments.
Node *order_by_units(Builder *b, Node *x, Split split);
Node *order_by_segments(Builder *b, Node *x, Split split);

// positions.c: for --cp, and for the parts of a tensor-parallel step that lie between its split products. The
// splits by --tp must have been followed.
bool follow_context(Analysis *a, Mesh mesh); // false if it finds no positions
void follow_sequence(Analysis *a, Mesh mesh);

// experts.c: how --ep stores a weight of that many experts, and the parameter, perhaps narrowed, that a
// routed product's weights show. That is NULL if they are computed.
Split split_of_experts(Mesh mesh, int64_t count);
const Node *stored_experts(const Node *weights);

// local.c: builds one peer's graph.
typedef struct Partitioner {
    Rewriter r;
    Analysis a;
    Mesh mesh;
    struct Version **versions; // by old id: the node as it has been made so far
    // A computed or stored value, spread as wanted.
    Node *(*supply)(struct Partitioner *p, const Node *old, Spreads wanted);
    void (*on_input)(struct Partitioner *p, const Node *part, Split split); // optional
    // Optional: this peer's share of a value straight from an input, or NULL if that cannot be had.
    Node *(*own_rows)(struct Partitioner *p, const Node *old, Split split);
    bool among_ranks;
    bool in_loop; // so it stands for the first peer in the first turn, the second in the next, and so on
} Partitioner;

typedef struct Version {
    Spreads spreads;
    Node *value;
    struct Version *next;
} Version;

Partitioner partitioner_new(const Graph *graph, Mesh mesh, Error *error);
// Such a value is gathered in the parameter's place. Blocks are smaller than anything that is made of them.
static inline bool narrows_a_param(const Node *node) {
    return node->op == &op_convert && node->in[0]->op == &op_param && !dtype_has_blocks(node->in[0]->dtype);
}

Spreads spreads_at(const Analysis *a, const Node *node, int slot);
bool spreads_equal(Spreads a, Spreads b);
static inline Spreads whole_along(Spreads spreads, int axis) {
    spreads.by[axis] = (Spread){0};
    return spreads;
}
Shape local_shape(Shape whole, Spreads spreads, Mesh mesh);
Version *find_version(const Partitioner *p, const Node *old, Spreads spreads);
Node *remember(Partitioner *p, const Node *old, Spreads spreads, Node *value);
Node *value_of_node(Partitioner *p, const Node *old, Spreads wanted);
// Divides the node as its reader wants where its rule allows, and otherwise takes a share of the whole.
Node *make_on_demand(Partitioner *p, const Node *old, Spreads wanted);
// The nodes to come stand for that one.
void follow_divided(Partitioner *p, const Node *old);
// Emits this peer's part of a node, as the analysis divided it. Sets how the result is spread.
Node *emit_divided(Partitioner *p, const Node *old, Spreads *spreads);
Spreads spreads_as_emitted(Partitioner *p, const Node *old);
// The value as [before, units, after], where the other mesh axes have made it `shape` already.
Shape around_factor(Shape shape, Spreads spreads, int axis, Mesh mesh);
// From whole along every axis where `from` differs, to `to`.
Node *take_share(Partitioner *p, Node *x, Spreads from, Spreads to);

// stages.c
void choose_param_stages(const Graph *forward, Signature *signature);

// Where the micro-batches lie in the graph that takes them in turns.
typedef struct {
    Seeds seeds;   // the parts of the inputs that carry a batch
    Counts starts; // unless they are a loop: the id of each one's first node, and then of the first after all
} MicroBatches;

// A step in micro-batches, and how the ranks divide it, which is the same for all of them. Zeroed, it is
// empty.
typedef struct DividedStep {
    Arena arena;
    Graph *graph;
    MicroBatches turns;
    Analysis analysis;
    const Node **routing;
} DividedStep;

void divided_step_free(DividedStep *step);

// The passes. `turns` is NULL if the batch is whole.
Graph *split_into_micro_batches(const Graph *graph, const PassContext *context, MicroBatches *turns,
                                Arena *arena);
Graph *split_among_ranks(const Graph *graph, const PassContext *context, const MicroBatches *turns);

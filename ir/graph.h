// The IR: a list of typed tensor values in SSA form, each defined before its uses.
//
// The list is divided into sections. Every second one is a counted loop, so section 0 comes before the first
// loop, section 1 is that loop, section 2 comes after it, and so on. A loop reads anything from before it.
// Values pass between its turns through `carry` and `next`, and leave it only through `next` and `stack`.
#pragma once

#include "base/error.h"
#include "model/shape.h"

// The op's AttrSpec says which fields apply.
typedef struct {
    bool given;
    bool single; // a list that was written as one number
    bool whole;  // a number that `i` holds exactly
    int count;
    int64_t i;
    double f;
    const int64_t *ints;
    const double *numbers;
} Attr;

// PHASE_CLIP finds the gradients' norm, before anything is updated. PHASE_REFRESH is no part of a step: it
// makes the copies of weights that last between steps, and only the last graph pass sets it.
typedef enum { PHASE_FORWARD, PHASE_BACKWARD, PHASE_CLIP, PHASE_UPDATE, PHASE_REFRESH } Phase;

// The model's node that a value comes from.
typedef struct {
    SourcePos pos;
    const char *label;   // for people to read
    DType precision;     // that the node asks for, or NO_DTYPE
    const char *module;  // the prefix of the innermost call that has a name; may be NULL
    const char *assigns; // the full name of the node's first result; may be NULL
    int stage;           // of the pipeline
} Origin;

typedef struct Op Op;

typedef struct Node {
    const Op *op;
    int count; // of operands
    struct Node *const *in;
    const Attr *attrs; // one for each of the op's
    struct Node *base; // what a view shows, however long its chain of views; any other node is its own
    DType dtype;
    Shape shape;
    int id;                       // the place in its graph
    const char *name, *placement; // for reading only; each may be NULL
    Origin origin;
    Phase phase;
    int section;
    bool in_chunk;   // one of a few like runs of nodes, which read the same weights and add to the same
                     // gradients
    bool recomputed; // a forward value that the backward pass computes again
} Node;

typedef VEC(Node *) Nodes;

typedef enum {
    ROOT_RESULT,
    ROOT_GRADIENT, // a result too: the loss's gradient for the parameter `target`, or their norm
    ROOT_UPDATE,   // the next value of `target`, a parameter, optimizer state, a cache or a lasting copy
} RootKind;

typedef struct {
    RootKind kind;
    const char *name;
    Node *value, *target;
} Root;

// An op that the model called; see ir/calls.h.
typedef struct {
    const void *source;
    Origin origin;
    uint64_t numbers; // a hash of its constants, and of its attributes that are not sizes
    bool reshapes;
    int count; // of operands
    Node *const *in;
    const Node *result;
    int first_made, end_made; // the ids of the nodes that it added
} ModelCall;

// A cross-entropy against class ids, and which of those it counts.
typedef struct {
    Node *logits, *labels, *counted;
} LabelLoss;

typedef struct {
    Arena arena;
    Arena *names; // holds names and origins, and outlives every graph made from this one
    Nodes nodes;
    VEC(Root) roots;
    int random_keys;
    bool scales_loss;     // so a step that overflows is repeated, by every stage of a pipeline
    VEC(ModelCall) calls; // this and the next are only in the graph that the front end made
    VEC(LabelLoss) label_losses;
    Counts loop_turns; // by loop
} Graph;

static inline bool is_loop(int section) { return section % 2; }
static inline int last_section(const Graph *graph) { return 2 * graph->loop_turns.count; }
// How many times the section runs.
static inline int64_t section_turns(const Graph *graph, int section) {
    return is_loop(section) ? graph->loop_turns.items[section / 2] : 1;
}

Graph *graph_new(Arena *names);
void graph_free(Graph *graph);
void graph_add_root(Graph *graph, Root root);
// By node id: how many roots, and operands of nodes that are needed, refer to it. A node with an effect
// counts one more, as does the `next` of a carry that is needed. Zero means dead.
int *graph_count_uses(const Graph *graph, Arena *arena);

static inline int64_t node_size(const Node *node) { return shape_size(node->shape); }
static inline int64_t node_bytes(const Node *node) { return dtype_size(node->dtype, node_size(node)); }
// Names a node unless it has a name already.
Node *node_name(Node *node, const char *name);

MUST_USE bool graph_verify(const Graph *graph, Error *error);

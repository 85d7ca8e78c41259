// The IR: a list of typed tensor values in SSA form, each defined before its uses.
#pragma once

#include "base/error.h"
#include "model/shape.h"

enum { MAX_ATTRS = 4 };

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

// PHASE_CLIP finds the gradients' norm, before anything is updated.
typedef enum { PHASE_FORWARD, PHASE_BACKWARD, PHASE_CLIP, PHASE_UPDATE } Phase;

// The model's node that a value comes from.
typedef struct {
    SourcePos pos;
    const char *label;
    DType precision;    // that the node asks for, or NO_DTYPE
    const char *module; // the prefix of the innermost call that has a name; may be NULL
    bool in_chunk;      // of logits, so its neighbours read the same weights and add to the same gradients
} Origin;

typedef struct Op Op;

typedef struct Node {
    const Op *op;
    int count; // of operands
    struct Node *const *in;
    Attr attrs[MAX_ATTRS];
    DType dtype;
    Shape shape;
    int id;                       // the place in its graph
    const char *name, *placement; // for reading only; each may be NULL
    Origin origin;
    Phase phase;
} Node;

typedef VEC(Node *) Nodes;

typedef enum {
    ROOT_RESULT,
    ROOT_GRADIENT, // a result too: the loss's gradient for the parameter `target`, or their norm
    ROOT_UPDATE,   // the next value of `target`, a parameter or optimizer state
} RootKind;

typedef struct {
    RootKind kind;
    const char *name;
    Node *value, *target;
} Root;

typedef struct {
    Arena arena;
    Arena *names; // holds names and origins, and outlives every graph made from this one
    Nodes nodes;
    VEC(Root) roots;
    int random_keys;
} Graph;

Graph *graph_new(Arena *names);
void graph_free(Graph *graph);
void graph_add_root(Graph *graph, Root root);
// By node id: how many roots, and operands of nodes that are needed, refer to it. A node with an effect
// counts one more. Zero means dead.
int *graph_count_uses(const Graph *graph, Arena *arena);

static inline int64_t node_size(const Node *node) { return shape_size(node->shape); }
static inline int64_t node_bytes(const Node *node) { return node_size(node) * dtype_bytes(node->dtype); }
// Names a node unless it has a name already.
Node *node_name(Node *node, const char *name);

MUST_USE bool graph_verify(const Graph *graph, Error *error);

// The reference meaning of a graph: plain loops in f64 that share nothing with code generation.
#pragma once

#include "ir/graph.h"
#include "model/mesh.h"

// Supplies the dense values of an input, a parameter, optimizer state or a setting.
typedef struct {
    const Scalar *(*values)(void *context, const Node *source);
    void *context;
} Feed;

// The dense values of each root, in `arena`; or NULL.
Scalar **interpret(const Graph *graph, Feed feed, Arena *arena, Error *error);

typedef struct {
    const Graph *graph;
    Feed feed;        // of this rank's parts
    Scalar **results; // set by interpret_ranks
} SimulatedRank;

// Runs the graph of each rank of the mesh, in this process. It fails where real ranks would hang or exchange
// the wrong amounts.
MUST_USE bool interpret_ranks(SimulatedRank *ranks, Mesh mesh, Arena *arena, Error *error);

// The reference meaning of a graph: plain loops in f64 that share nothing with code generation.
#pragma once

#include "ir/graph.h"

// Supplies the dense values of an input, a parameter, optimizer state or a setting.
typedef struct {
    const Scalar *(*values)(void *context, const Node *source);
    void *context;
} Feed;

// The dense values of each root, in `arena`; or NULL.
Scalar **interpret(const Graph *graph, Feed feed, Arena *arena, Error *error);

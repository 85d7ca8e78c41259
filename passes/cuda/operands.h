// What the passes that match patterns around products share.
#pragma once

#include "ir/builder.h"
#include "passes/pipeline.h"

// The live nodes that read each node of the graph that is being rewritten.
typedef struct {
    const int *uses; // these are by id
    Nodes *readers;
} Readers;

Readers find_readers(Rewriter *r);
static inline Nodes readers_of(const Readers *readers, const Node *node) {
    return readers->readers[node->id];
}
// Moves past reshapes for as long as nothing else needs the value.
const Node *last_shape_of(const Readers *readers, const Node *node);
// The one node that needs the value, past such reshapes, if it has that op; or NULL.
const Node *only_reader(const Readers *readers, const Node *node, const Op *op);
// The node that sums down the columns of what autocast rounded this matrix from, as a bias's gradient does;
// or NULL.
const Node *find_column_sums(const Readers *readers, const Node *matrix);

Node *beneath_reshapes(const Node *x);
// Whether the term is one row, repeated for each of the product's.
bool is_bias(const Node *term, const Node *product);

// The only way to make nodes. It checks each one and merges duplicates.
//
// The first error sticks: from then on every call returns a harmless placeholder, so rules need no checks
// between steps and can read like the maths.
#pragma once

#include "ir/op.h"

struct Builder {
    Graph *graph;
    Error *error;
    Origin origin; // this and the next four are of the nodes to come
    Phase phase;
    int section;
    bool in_chunk, recomputed;
    bool training;          // dropout is active
    bool differentiating;   // so batch norm uses the batch's statistics
    bool generating;        // so ops take the forms that the decode pass knows
    bool simplifies;        // apply each op's simplify rule
    struct NodeSlot *table; // every node, by content
    int table_capacity;
    Node placeholder;
};

// Starts a new graph.
Builder builder_new(Arena *names, Error *error);
static inline bool builder_failed(const Builder *b) { return b->error->status != STATUS_OK; }
// Returns the graph, or frees it and returns NULL after an error.
Graph *builder_finish(Builder *b);

// The nodes to come stand for that one, of this graph or an earlier.
void builder_follow(Builder *b, const Node *node);
// A node that only serves to come back here, through builder_follow.
Node builder_place(const Builder *b);

// Reports an error at the current origin, and returns the placeholder.
PRINTF_LIKE(2) __attribute__((returns_nonnull)) Node *reject(Builder *b, const char *format, ...);
#define REJECT(b, ...) (reject(b, __VA_ARGS__), false)

#define OPERANDS(...)                                                                                        \
    .count = COUNT_OF(((Node *[]){__VA_ARGS__})), .in = (Node *[]) { __VA_ARGS__ }
#define ATTRS(...)                                                                                           \
    .attr_count = COUNT_OF(((Attr[]){__VA_ARGS__})), .attrs = (Attr[]) { __VA_ARGS__ }
__attribute__((returns_nonnull)) Node *emit(Builder *b, Call call);
// All of its op's, with defaults for those that it leaves out.
const Attr *call_attrs(const Call *call, Arena *arena);
// The same op and attributes as `node`, on other operands.
Node *emit_like(Builder *b, const Node *node, Node *const *in);
// A copy to give `emit_like`, with one attribute changed.
Node node_with_attr(const Node *node, int index, Attr attr, Arena *arena);

// Of two nodes with one op.
bool have_same_attrs(const Node *a, const Node *b);

Attr int_attr(int64_t value);
// It keeps every 64-bit integer exactly.
Attr number_attr(long double value);
static inline long double attr_number(const Attr *attr) {
    return attr->whole && attr->i ? (long double)attr->i : attr->f;
}
Attr ints_attr(const int64_t *values, int count);
Attr shape_attr(const Shape *shape);

typedef struct Rewriter Rewriter;

// Given an old node and its operands in the new graph, returns its replacement.
typedef Node *RewriteRule(Rewriter *r, const Node *old, Node **in);

// A pass that makes one graph from another, node by node. Dead nodes are dropped.
struct Rewriter {
    Builder b;
    const Graph *from;
    int *uses;  // by old id
    Node **map; // the new node, by old id
    Arena scratch;
    RewriteRule *rule; // while rewrite_nodes runs
};

Rewriter rewriter_new(const Graph *from, Error *error);
// Rewrites every live node, or copies it when `rule` is NULL.
void rewrite_nodes(Rewriter *r, RewriteRule *rule);
// For a rule that needs a later node. Collectives keep their order, which all ranks share.
Node *rewrite_early(Rewriter *r, const Node *old);
// Whether the rule for `now` may do so at little cost: `old` is near, and needs nothing from `now` on that is
// `now` itself, a product, a collective or in another section.
bool can_rewrite_early(const Rewriter *r, const Node *old, const Node *now);
Root rewritten_root(const Rewriter *r, int index);
void rewrite_roots(Rewriter *r);
Graph *rewriter_finish(Rewriter *r);
// Replaces every composite by primitives.
Graph *graph_decompose(const Graph *graph, Error *error);

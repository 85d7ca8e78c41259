// A legal graph divided into groups, each of which becomes one kernel; then their order and their memory.
//
// A node is either *placed* in exactly one group, or it *floats*: it is recomputed inside every group that
// needs it. A placed node is *stored* only if something outside its group reads it.
#pragma once

#include "passes/layout.h"

// Memory for one or more values.
typedef struct Buffer {
    const Node *owner; // a stored source, or the value that the buffer was made for
    bool in_arena;
    int64_t bytes, offset;
    int first, last;     // the times between which it is live
    struct Buffer *host; // whose memory it takes over, in place
} Buffer;

// A placed node or stored source that a group's code refers to.
typedef struct {
    const View *view;
    bool aligned; // read element by element along the reader's own loop
} Read;

typedef VEC(Read) Reads;
typedef VEC(struct Group *) Groups;

typedef struct Group {
    Nodes members; // in graph order; the first one's kind says what sort of kernel this is
    Reads reads;   // from outside
    Groups needs, users;
    int index;       // in order of creation
    int depth;       // greater than that of every group it needs
    int64_t size;    // of the loop's domain
    int64_t columns; // the length of a row; 0 while any would do
    int64_t block;   // rows that one worker must visit in order; 0 for no such need
    int ops;         // with the floating nodes that it computes
    bool reduces_rows;
    int last_stage; // a row is swept once for each reduction that the next sweep needs
    int visited;    // scratch, for searches
    int time;       // its launch's place in the schedule
    int awaited;    // of a collective: the time before which it must have finished
    bool batched;   // other groups run in the same launch
} Group;

typedef struct {
    bool placed, stored;
    bool per_row; // one value for each row of its group
    int stage;    // row reductions that must finish before it
    int ops;      // with the floating nodes that it reads
    Group *group;
    Buffer *buffer;
    Layout home; // within the buffer
} Placement;

typedef struct {
    Arena arena;
    Graph *graph;
    Views views;
    const int *uses;
    Placement *of; // by node id
    Groups groups; // in order of execution, once scheduled
    VEC(Buffer *) buffers;
    const Mesh *padded_for; // if its collectives need full shares
    int64_t arena_bytes, copy_bytes;
    int searches; // so far, which groups note as they are visited
} Fusion;

// Rows of a scan or scatter, past which CUDA may take several launches over it, so that it cannot be in a
// batch.
enum { LONGEST_WALK = 128 };

// Takes ownership of the graph. Each variable is written only after all else has read it; where no order of
// the kernels would do, its next value waits in the arena, and is copied.
Fusion *fuse(Graph *legal);
// The same, with no regard to that.
Fusion *group_nodes(Graph *graph);
// Has one run before the other, unless it may need the other.
bool order_groups_if_possible(Fusion *fusion, Group *first, Group *then);
void fusion_free(Fusion *fusion);
// Decides which nodes are placed.
void place_nodes(Fusion *fusion);
void schedule(Fusion *fusion);
void batch_light_groups(Fusion *fusion);
void prefetch_gathers(Fusion *fusion);
void place_waits(Fusion *fusion);
void plan_memory(Fusion *fusion, bool reuses);
// Why the placed node `reader` is not in that group.
const char *explain_apart(Fusion *fusion, const Group *group, const Node *reader);
void fusion_print(const Fusion *fusion, Text *out);
void memory_print(const Fusion *fusion, Text *out);

static inline const Node *group_anchor(const Group *group) { return group->members.items[0]; }
static inline int group_section(const Group *group) { return group_anchor(group)->section; }
static inline bool is_lasting_copy(const Node *node) { return node->phase == PHASE_REFRESH; }
static inline bool group_refreshes(const Group *group) { return is_lasting_copy(group_anchor(group)); }
static inline bool reduces_a_row(const Node *node) {
    return node->op->kind == KIND_REDUCE && !node->attrs[REDUCE_BLOCK].i;
}
static inline bool reduces_columns(const Node *node) {
    return node->op->kind == KIND_REDUCE && node->attrs[REDUCE_BLOCK].i;
}
// Whether the node reads that operand element by element, so that it can be computed on the spot.
bool operand_is_inline(const Node *node, int operand);

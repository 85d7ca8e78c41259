// What micro-batches and chunks share: divide the nodes along the data axis, assign stages, and take turns.
#pragma once

#include "passes/shard/shard.h"

typedef enum { BEFORE, DURING, AFTER } Stage;

typedef struct {
    Partitioner p;      // first, so that the callbacks can reach the rest
    Stage *stage;       // this and the next two are by old id
    const Node **mixer; // the node at which a value's parts were joined
    Nodes *parts;       // each turn's part of a value, or the sum so far
    Arena *arena;
    Counts starts; // in the new graph: of each turn that is emitted, and of what follows them
    bool are_micro_batches;
    bool may_loop; // so the turns of full size are emitted once, as a loop
    int loop;      // its section, or 0
} Turns;

void turns_start(Turns *m, const Graph *graph, Arena *arena, Error *error);
// Returns a divided node that needs something from every turn, which cannot be; or NULL.
const Node *assign_stages(Turns *m);
// The factor that was divided has that many units.
Graph *take_turns(Turns *m, int turns, int64_t units);

// The passes, and the order that they run in.
#pragma once

#include "base/signature.h"
#include "passes/fusion.h"

typedef enum { GOAL_FORWARD, GOAL_GRADIENTS, GOAL_TRAIN } Goal;

// The flags that trade time for memory.
typedef struct {
    int micro_batches;
    bool recomputes, keeps_gathered;
} MemoryChoices;

// The positions that a step of generation takes. A step of one gives the logits; a longer one only fills the
// cache.
typedef struct {
    int64_t length;        // 0 when not generating
    int tokens, positions; // their places among the inputs. A negative position marks padding.
} Window;

typedef struct {
    const Signature *signature;
    Goal goal;
    int loss_root;    // which root autodiff starts from
    const char *dump; // the name of a pass, "all" or NULL
    Sink dumps, warnings;
    Error *error;
    DType autocast; // or NO_DTYPE
    bool cuda, tf32;
    MemoryChoices memory;
    Window window;
    bool only_sizes; // so kernels are not compiled
} PassContext;

// Each makes a new graph, or returns NULL after an error.
Graph *decode(const Graph *whole, const PassContext *context);
Graph *autocast(const Graph *graph, const PassContext *context);
Graph *autodiff(const Graph *graph, const PassContext *context);
Graph *add_optimizer(const Graph *graph, const PassContext *context);
Graph *expand_mixing_ops(const Graph *graph, const PassContext *context);
Graph *recompute(const Graph *graph, const PassContext *context);
Graph *shard(const Graph *graph, const PassContext *context);
Graph *add_epilogues(const Graph *graph, const PassContext *context);
Graph *simplify(const Graph *graph, const PassContext *context);
Graph *move_casts(const Graph *graph, const PassContext *context);
Graph *legalize(const Graph *graph, const PassContext *context);

// Fails if an index that depends on no input or parameter is out of range, as a position may be.
MUST_USE bool check_constant_indices(const Graph *graph, Error *error);
// Sets each parameter's splits for the signature's mesh.
MUST_USE bool choose_param_splits(const Graph *forward, Signature *signature, Error *error);

// Every name that can be dumped, NULL-terminated.
extern const char *const pass_names[];

// Takes a forward graph to kernels, in order, with their memory. It is the next two in a row.
Fusion *run_pipeline(const Graph *lowered, const PassContext *context);
// The passes that decide what the step computes.
Graph *build_step(const Graph *lowered, const PassContext *context);
// The passes that decide how.
Fusion *plan_step(const Graph *step, const PassContext *context);
// Whether this goal or target has no use for the pass.
bool skips_pass(const PassContext *context, const char *name);
bool wants_dump(const PassContext *context, const char *pass);
// Sends `body` under a heading, and frees it.
void send_dump(const PassContext *context, const char *pass, Text *body);

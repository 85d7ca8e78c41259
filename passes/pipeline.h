// The passes, and the order that they run in.
#pragma once

#include "ir/variables.h"
#include "model/attention.h"
#include "model/target.h"
#include "passes/fusion.h"

typedef enum { GOAL_FORWARD, GOAL_GRADIENTS, GOAL_TRAIN } Goal;

// What becomes of linear layers under --autocast fp8.
typedef enum { NO_FP8, FP8_EMULATED, FP8_NATIVE } Fp8Use;

// The flags that trade time for memory.
typedef struct {
    int micro_batches;
    bool recomputes, keeps_gathered;
    int spared_quarters; // of the forward pass, at its end, which are not recomputed
} MemoryChoices;

// --recompute's words, by the quarters of the forward pass that are repeated.
enum { ALL_QUARTERS = 4 };
extern const char *const recompute_names[];

static inline int recomputed_quarters(MemoryChoices choices) {
    return choices.recomputes ? ALL_QUARTERS - choices.spared_quarters : 0;
}
static inline MemoryChoices recomputing(MemoryChoices choices, int quarters) {
    choices.recomputes = quarters > 0;
    choices.spared_quarters = quarters > 0 ? ALL_QUARTERS - quarters : 0;
    return choices;
}

// The positions that a step of generation takes. A step of one gives the logits; a longer one only fills the
// cache.
typedef struct {
    int64_t length;        // 0 when not generating
    int tokens, positions; // their places among the inputs. A negative position marks padding.
} Window;

enum { LONGEST_WINDOW = 128 };
enum { MOST_MICRO_BATCHES = 1024 };

typedef struct {
    void (*write)(void *context, const char *pass, const char *text);
    void *context;
} DumpSink;

// Sees the graph after each pass.
typedef struct {
    void (*see)(void *context, const char *pass, const Graph *graph);
    void *context;
} Observer;

// What emit_program knows, and a Program does not keep. It lives as long as the fusion.
typedef struct {
    Strings sources; // by kernel; empty for a collective
    VEC(int) times;  // by launch: that of its groups
} EmitNotes;

typedef struct {
    const Signature *signature;
    Goal goal;
    int loss_root;    // which root autodiff starts from
    const char *dump; // the name of a pass, "all" or NULL
    DumpSink dumps;
    Sink warnings;
    Error *error;
    DType autocast; // or NO_DTYPE
    TargetKind target;
    bool tf32;
    MemoryChoices memory;
    Window window;
    AttentionPolicy attention;
    bool only_sizes;   // so kernels are not compiled
    bool keeps_values; // so no memory is reused
    Observer observer;
    EmitNotes *notes;            // optional
    struct DividedStep *divided; // optional: kept from one rank's planning for the next's, of the same step
    Fp8Use fp8;
} PassContext;

static inline const TargetTraits *traits_of(const PassContext *context) {
    return &target_traits[context->target];
}

// Each makes a new graph, or returns NULL after an error.
Graph *cut_into_stages(const Graph *graph, const PassContext *context);
Graph *decode(const Graph *whole, const PassContext *context);
Graph *repeat_key_heads(const Graph *graph, const PassContext *context);
Graph *autocast(const Graph *graph, const PassContext *context);
Graph *autodiff(const Graph *graph, const PassContext *context);
Graph *add_optimizer(const Graph *graph, const PassContext *context);
Graph *expand_mixing_ops(const Graph *graph, const PassContext *context);
Graph *recompute(const Graph *graph, const PassContext *context);
Graph *chunk_logits(const Graph *graph, const PassContext *context);
Graph *shard(const Graph *graph, const PassContext *context);
Graph *separate_heads(const Graph *graph, const PassContext *context);
Graph *make_thin_products(const Graph *graph, const PassContext *context);
Graph *emulate_fp8(const Graph *graph, const PassContext *context);
Graph *fuse_products(const Graph *graph, const PassContext *context);
Graph *join_siblings(const Graph *graph, const PassContext *context);
Graph *add_epilogues(const Graph *graph, const PassContext *context);
Graph *plan_convolutions(const Graph *graph, const PassContext *context);
Graph *choose_memory_order(const Graph *graph, const PassContext *context);
Graph *simplify(const Graph *graph, const PassContext *context);
Graph *move_casts(const Graph *graph, const PassContext *context);
Graph *fuse_masks(const Graph *graph, const PassContext *context);
Graph *legalize(const Graph *graph, const PassContext *context);
Graph *keep_copies(const Graph *graph, const PassContext *context);

// Whether rows added to the smaller model's batch, to make the larger's, would leave the results of the rest
// alone.
bool may_pad_batch(const Graph *smaller, const Graph *larger, const Signature *of_larger);
// By id: whether the value moves with a trainable parameter. Nothing else needs a gradient.
bool *find_varying(const Graph *graph, const Signature *signature, Arena *arena);
// Fails if an index that depends on no input or parameter is out of range, as a position may be.
MUST_USE bool check_constant_indices(const Graph *graph, Error *error);
// Sets each parameter's splits and stage for the signature's mesh.
MUST_USE bool choose_param_splits(const Graph *forward, Signature *signature, Error *error);

// Every name that can be dumped, NULL-terminated.
extern const char *const pass_names[];

// Takes a forward graph to kernels, in order, with their memory. It is the next two in a row.
Fusion *run_pipeline(const Graph *lowered, const PassContext *context);
// The passes that decide what the step computes.
Graph *build_step(const Graph *lowered, const PassContext *context);
// The passes that decide how.
Fusion *plan_step(const Graph *step, const PassContext *context);
// Its last part, which takes ownership of a legal graph.
Fusion *plan_kernels(Graph *legal, const PassContext *context);
// One of the passes before fuse, by name.
Graph *run_pass(const char *name, const Graph *graph, const PassContext *context);
// Among ranks, or into micro-batches.
static inline bool divides_step(const PassContext *context) {
    return context->memory.micro_batches > 1 ||
           (context->signature && mesh_size(context->signature->mesh) > 1);
}
// Whether this goal or target has no use for the pass.
bool skips_pass(const PassContext *context, const char *name);

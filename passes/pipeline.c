#include "passes/pipeline.h"

#include <string.h>

#include "ir/builder.h"
#include "ir/ops/recurrence.h"
#include "passes/dump.h"

static Graph *decompose(const Graph *graph, const PassContext *context) {
    return graph_decompose(graph, context->error);
}

// The passes of each stage decide what the step computes, then how, and then its kernels.
typedef enum { BUILDS, PLANS, MAKES_KERNELS } PassStage;

typedef struct {
    const char *name;
    PassStage stage;
    Graph *(*run)(const Graph *, const PassContext *); // of a pass that makes a new graph
    Goal least_goal;
    bool (*is_wanted)(const PassContext *);      // optional
    void (*plan)(Fusion *, const PassContext *); // of a pass that works on the groups
    void (*describe)(const Fusion *, Text *);    // the notes of its dump
} Pass;

static bool generates(const PassContext *context) { return context->window.length; }
static bool takes_whole_sequences(const PassContext *context) { return !generates(context); }
static bool has_stages(const PassContext *context) {
    return context->signature && context->signature->mesh.pp > 1;
}
static bool divides_positions(const PassContext *context) {
    return context->signature && context->signature->mesh.cp > 1 && !generates(context);
}
static bool uses_blas(const PassContext *context) { return traits_of(context)->multiplies_by_library; }
static bool infers_by_blas(const PassContext *context) {
    return uses_blas(context) && context->goal == GOAL_FORWARD;
}
static bool packs_operands(const PassContext *context) { return !uses_blas(context); }
static bool runs_on_threads(const PassContext *context) { return !traits_of(context)->is_accelerator; }
static bool emulates_fp8(const PassContext *context) { return context->fp8 == FP8_EMULATED; }
static bool recomputes(const PassContext *context) {
    return context->memory.recomputes && context->goal != GOAL_FORWARD;
}
static bool divides_or_recomputes(const PassContext *context) {
    return divides_step(context) || recomputes(context);
}

static Graph *make_loops(const Graph *graph, const PassContext *context) {
    return graph_with_recurrent_loops(graph, packs_operands(context), context->error);
}

static void order_groups(Fusion *fusion, const PassContext *context) {
    schedule(fusion);
    prefetch_gathers(fusion);
    if (traits_of(context)->batches_launches) batch_light_groups(fusion);
    place_waits(fusion);
}

static void place_values(Fusion *fusion, const PassContext *context) {
    if (context->signature && traits_of(context)->is_accelerator)
        fusion->padded_for = &context->signature->mesh;
    plan_memory(fusion, !context->keeps_values);
}

// Every pass, in order. The first is the front end's work and the last is codegen's, so they have only dumps.
// clang-format off
#define PASSES(PASS)                                                                           \
    PASS("lower",     BUILDS,        .run = NULL)                                              \
    PASS("stages",    BUILDS,        .run = cut_into_stages, .is_wanted = has_stages)          \
    PASS("decode",    BUILDS,        .run = decode, .is_wanted = generates)                    \
    PASS("keys",      BUILDS,        .run = repeat_key_heads, .is_wanted = divides_positions)  \
    PASS("autocast",  BUILDS,        .run = autocast)                                          \
    PASS("autodiff",  BUILDS,        .run = autodiff, .least_goal = GOAL_GRADIENTS)            \
    PASS("optimizer", BUILDS,        .run = add_optimizer, .least_goal = GOAL_TRAIN)           \
    PASS("expand",    PLANS,         .run = expand_mixing_ops, .is_wanted = divides_or_recomputes) \
    PASS("recompute", PLANS,         .run = recompute, .is_wanted = recomputes)                \
    PASS("chunk",     PLANS,         .run = chunk_logits, .is_wanted = takes_whole_sequences)  \
    PASS("shard",     PLANS,         .run = shard, .is_wanted = divides_step)                  \
    PASS("loops",     PLANS,         .run = make_loops)                                        \
    PASS("heads",     PLANS,         .run = separate_heads, .is_wanted = runs_on_threads)      \
    PASS("fp8",       PLANS,         .run = emulate_fp8, .is_wanted = emulates_fp8)            \
    PASS("convolve",  PLANS,         .run = plan_convolutions)                                 \
    PASS("products",  PLANS,         .run = fuse_products, .is_wanted = packs_operands)        \
    PASS("thin",      PLANS,         .run = make_thin_products, .is_wanted = infers_by_blas)   \
    PASS("siblings",  PLANS,         .run = join_siblings, .is_wanted = uses_blas)             \
    PASS("epilogues", PLANS,         .run = add_epilogues, .is_wanted = uses_blas)             \
    PASS("decompose", PLANS,         .run = decompose)                                         \
    PASS("order",     PLANS,         .run = choose_memory_order)                               \
    PASS("simplify",  PLANS,         .run = simplify)                                          \
    PASS("casts",     PLANS,         .run = move_casts, .is_wanted = uses_blas)                \
    PASS("masks",     PLANS,         .run = fuse_masks)                                        \
    PASS("legalize",  PLANS,         .run = legalize)                                          \
    PASS("copies",    PLANS,         .run = keep_copies, .is_wanted = uses_blas)               \
    PASS("fuse",      MAKES_KERNELS, .describe = fusion_print)                                 \
    PASS("schedule",  MAKES_KERNELS, .plan = order_groups, .describe = fusion_print)           \
    PASS("memory",    MAKES_KERNELS, .plan = place_values, .describe = memory_print)           \
    PASS("emit",      MAKES_KERNELS, .plan = NULL)
// clang-format on

#define AS_PASS(pass_name, its_stage, ...) {.name = (pass_name), .stage = (its_stage), __VA_ARGS__},
#define AS_NAME(pass_name, ...) pass_name,

static const Pass passes[] = {PASSES(AS_PASS)};
const char *const pass_names[] = {PASSES(AS_NAME) NULL};

static bool applies(const Pass *pass, const PassContext *context) {
    return context->goal >= pass->least_goal && (!pass->is_wanted || pass->is_wanted(context));
}

static const Pass *find_pass(const char *name) {
    int index = word_index(pass_names, name);
    return index < 0 ? NULL : &passes[index];
}

bool skips_pass(const PassContext *context, const char *name) {
    const Pass *pass = find_pass(name);
    return pass && !applies(pass, context);
}

static void check_graph(const Graph *graph, const PassContext *context, const char *pass) {
    Error fault = {0};
    if (!graph_verify(graph, &fault)) invariant_broken(pass, 0, fault.message);
    if (wants_dump(context, pass)) send_dump(context, pass, graph, NULL);
    if (context->observer.see) context->observer.see(context->observer.context, pass, graph);
}

static void dump_fusion(const Fusion *fusion, const PassContext *context, const char *pass,
                        void (*print)(const Fusion *, Text *)) {
    if (!wants_dump(context, pass)) return;
    Text notes = {0};
    print(fusion, &notes);
    send_dump(context, pass, fusion->graph, &notes);
}

static Graph *apply_pass(const Pass *pass, const Graph *graph, const PassContext *context) {
    Graph *next = pass->run(graph, context);
    if (next) check_graph(next, context, pass->name);
    return next;
}

Graph *run_pass(const char *name, const Graph *graph, const PassContext *context) {
    const Pass *pass = find_pass(name);
    INVARIANT(pass && pass->run);
    return apply_pass(pass, graph, context);
}

// It starts from `graph`, which it frees, or failing that from one that it leaves alone.
static Graph *run_passes(Graph *graph, const Graph *from, PassStage stage, const PassContext *context) {
    for (const Pass *pass = passes; pass < passes + COUNT_OF(passes); pass++) {
        if (pass->stage != stage || !pass->run || !applies(pass, context)) continue;
        Graph *next = apply_pass(pass, graph ? graph : from, context);
        graph_free(graph);
        graph = next;
        if (!graph) return NULL;
    }
    return graph;
}

Graph *build_step(const Graph *lowered, const PassContext *context) {
    check_graph(lowered, context, "lower");
    return run_passes(NULL, lowered, BUILDS, context);
}

Fusion *plan_step(const Graph *step, const PassContext *context) {
    Graph *graph = run_passes(NULL, step, PLANS, context);
    return graph ? plan_kernels(graph, context) : NULL;
}

Fusion *plan_kernels(Graph *legal, const PassContext *context) {
    Fusion *fusion = fuse(legal);
    for (const Pass *pass = passes; pass < passes + COUNT_OF(passes); pass++) {
        if (pass->plan) pass->plan(fusion, context);
        if (pass->describe) dump_fusion(fusion, context, pass->name, pass->describe);
    }
    return fusion;
}

Fusion *run_pipeline(const Graph *lowered, const PassContext *context) {
    Graph *step = build_step(lowered, context), *legal = step ? run_passes(step, NULL, PLANS, context) : NULL;
    return legal ? plan_kernels(legal, context) : NULL;
}

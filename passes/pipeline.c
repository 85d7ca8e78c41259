#include "passes/pipeline.h"

#include <string.h>

#include "ir/builder.h"
#include "passes/dump.h"

static Graph *decompose(const Graph *graph, const PassContext *context) {
    return graph_decompose(graph, context->error);
}

typedef struct {
    const char *name;
    Graph *(*run)(const Graph *, const PassContext *);
    Goal least_goal;
    bool (*is_wanted)(const PassContext *); // optional
} Pass;

static bool generates(const PassContext *context) { return context->window.length; }
static bool takes_whole_sequences(const PassContext *context) { return !generates(context); }
static bool on_cuda(const PassContext *context) { return context->cuda; }
static bool recomputes(const PassContext *context) {
    return context->memory.recomputes && context->goal != GOAL_FORWARD;
}
bool divides_step(const PassContext *context) {
    return context->memory.micro_batches > 1 ||
           (context->signature && mesh_size(context->signature->mesh) > 1);
}
static bool divides_or_recomputes(const PassContext *context) {
    return divides_step(context) || recomputes(context);
}

static const Pass building[] = {
    {"decode", decode, .is_wanted = generates},
    {"autocast", autocast},
    {"autodiff", autodiff, GOAL_GRADIENTS},
    {"optimizer", add_optimizer, GOAL_TRAIN},
    {0},
};

static const Pass planning[] = {
    {"expand", expand_mixing_ops, .is_wanted = divides_or_recomputes},
    {"recompute", recompute, .is_wanted = recomputes},
    {"chunk", chunk_logits, .is_wanted = takes_whole_sequences},
    {"shard", shard, .is_wanted = divides_step},
    {"epilogues", add_epilogues, .is_wanted = on_cuda},
    {"decompose", decompose},
    {"simplify", simplify},
    {"casts", move_casts, .is_wanted = on_cuda},
    {"legalize", legalize},
    {0},
};

const char *const pass_names[] = {"lower",     "decode",    "autocast", "autodiff", "optimizer",
                                  "expand",    "recompute", "chunk",    "shard",    "epilogues",
                                  "decompose", "simplify",  "casts",    "legalize", "fuse",
                                  "schedule",  "memory",    "emit",     NULL};

static bool applies(const Pass *pass, const PassContext *context) {
    return context->goal >= pass->least_goal && (!pass->is_wanted || pass->is_wanted(context));
}

static const Pass *find_pass(const char *name) {
    const Pass *const lists[] = {building, planning};
    for (int i = 0; i < COUNT_OF(lists); i++)
        for (const Pass *pass = lists[i]; pass->name; pass++)
            if (!strcmp(pass->name, name)) return pass;
    return NULL;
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
    INVARIANT(pass);
    return apply_pass(pass, graph, context);
}

// It starts from `graph`, which it frees, or failing that from one that it leaves alone.
static Graph *run_passes(Graph *graph, const Graph *from, const Pass *passes, const PassContext *context) {
    for (const Pass *pass = passes; pass->name; pass++) {
        if (!applies(pass, context)) continue;
        Graph *next = apply_pass(pass, graph ? graph : from, context);
        graph_free(graph);
        graph = next;
        if (!graph) return NULL;
    }
    return graph;
}

Graph *build_step(const Graph *lowered, const PassContext *context) {
    check_graph(lowered, context, "lower");
    return run_passes(NULL, lowered, building, context);
}

Fusion *plan_step(const Graph *step, const PassContext *context) {
    Graph *graph = run_passes(NULL, step, planning, context);
    return graph ? plan_kernels(graph, context) : NULL;
}

Fusion *plan_kernels(Graph *legal, const PassContext *context) {
    Fusion *fusion = fuse(legal);
    dump_fusion(fusion, context, "fuse", fusion_print);
    schedule(fusion);
    prefetch_gathers(fusion);
    if (context->cuda) batch_light_groups(fusion);
    place_waits(fusion);
    dump_fusion(fusion, context, "schedule", fusion_print);
    plan_memory(fusion, !context->keeps_values);
    dump_fusion(fusion, context, "memory", memory_print);
    return fusion;
}

Fusion *run_pipeline(const Graph *lowered, const PassContext *context) {
    Graph *step = build_step(lowered, context),
          *legal = step ? run_passes(step, NULL, planning, context) : NULL;
    return legal ? plan_kernels(legal, context) : NULL;
}

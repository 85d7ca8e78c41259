#include "passes/pipeline.h"

#include <string.h>

#include "ir/builder.h"

static Graph *decompose(const Graph *graph, const PassContext *context) {
    return graph_decompose(graph, context->error);
}

static const struct {
    const char *name;
    Graph *(*run)(const Graph *, const PassContext *);
    Goal least_goal;
} graph_passes[] = {
    {"autodiff", autodiff, GOAL_GRADIENTS},
    {"optimizer", add_optimizer, GOAL_TRAIN},
    {"decompose", decompose},
    {"simplify", simplify},
    {"legalize", legalize},
};

const char *const pass_names[] = {"lower", "autodiff", "optimizer", "decompose", "simplify", "legalize",
                                  "fuse",  "schedule", "memory",    "emit",      NULL};

Goal first_goal_with_pass(const char *pass) {
    for (int i = 0; i < COUNT_OF(graph_passes); i++)
        if (!strcmp(graph_passes[i].name, pass)) return graph_passes[i].least_goal;
    return GOAL_FORWARD;
}

bool wants_dump(const PassContext *context, const char *pass) {
    return context->dump && (!strcmp(context->dump, "all") || !strcmp(context->dump, pass));
}

void send_dump(const PassContext *context, const char *pass, Text *body) {
    sink_printf(context->dumps, "; ---- after %s ----\n", pass);
    if (context->dumps.write) context->dumps.write(context->dumps.context, text_string(body));
    text_free(body);
}

static void check_graph(const Graph *graph, const PassContext *context, const char *pass) {
    Error fault = {0};
    if (!graph_verify(graph, &fault)) invariant_broken(pass, 0, fault.message);
    if (!wants_dump(context, pass)) return;
    Text text = {0};
    graph_print(graph, &text);
    send_dump(context, pass, &text);
}

static void dump_fusion(const Fusion *fusion, const PassContext *context, const char *pass,
                        void (*print)(const Fusion *, Text *)) {
    if (!wants_dump(context, pass)) return;
    Text text = {0};
    print(fusion, &text);
    send_dump(context, pass, &text);
}

Fusion *run_pipeline(const Graph *lowered, const PassContext *context) {
    check_graph(lowered, context, "lower");
    Graph *graph = NULL;
    for (int i = 0; i < COUNT_OF(graph_passes); i++) {
        if (context->goal < graph_passes[i].least_goal) continue;
        Graph *next = graph_passes[i].run(graph ? graph : lowered, context);
        graph_free(graph);
        graph = next;
        if (!graph) return NULL;
        check_graph(graph, context, graph_passes[i].name);
    }
    Fusion *fusion = fuse(graph);
    dump_fusion(fusion, context, "fuse", fusion_print);
    schedule(fusion);
    dump_fusion(fusion, context, "schedule", fusion_print);
    plan_memory(fusion);
    dump_fusion(fusion, context, "memory", memory_print);
    return fusion;
}

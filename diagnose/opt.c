#include "diagnose/opt.h"

#include <string.h>

#include "codegen/emit.h"
#include "engine/engine.h"
#include "passes/dump.h"

static bool has_node(const Graph *graph, bool (*test)(const Node *)) {
    for (int id = 0; id < graph->nodes.count; id++)
        if (test(graph->nodes.items[id])) return true;
    return false;
}

static bool is_past_forward(const Node *node) { return node->phase != PHASE_FORWARD && node->count; }
static bool is_update(const Node *node) { return node->op == &op_state || node->phase == PHASE_UPDATE; }
static bool is_divided(const Node *node) { return node->op->kind == KIND_COLLECTIVE || node->section; }
static bool mixes(const Node *node) { return node->op->mixes_elements; }
static bool is_composite(const Node *node) { return node->op->kind == KIND_COMPOSITE; }

// What the pipeline's order would have seen to.
static bool check_ready(const Dump *dump, const char *pass, Error *error) {
    static const struct {
        const char *pass;
        bool (*obstacle)(const Node *);
        const char *need;
    } needs[] = {{"decode", is_past_forward, "a forward pass"},
                 {"autodiff", is_past_forward, "a forward pass"},
                 {"autodiff", is_divided, "a graph with no collectives or loops"},
                 {"optimizer", is_update, "a graph with no optimizer"},
                 {"recompute", mixes, "expand to have run"},
                 {"decode", is_divided, "a graph with no collectives or loops"},
                 {"recompute", is_divided, "a graph with no collectives or loops"},
                 {"chunk", is_divided, "a graph with no collectives or loops"},
                 {"shard", mixes, "expand to have run"},
                 {"shard", is_divided, "a graph with no collectives or loops"},
                 {"legalize", is_composite, "decompose to have run"}};
    const Graph *graph = dump->graph;
    for (int i = 0; i < COUNT_OF(needs); i++)
        if (!strcmp(needs[i].pass, pass) && has_node(graph, needs[i].obstacle))
            return FAIL(error, "%s needs %s", pass, needs[i].need);
    int loss = dump->context.loss_root;
    if (strcmp(pass, "autodiff") != 0 && strcmp(pass, "optimizer") != 0) return true;
    return (loss < graph->roots.count && node_size(graph->roots.items[loss].value) == 1 &&
            graph->roots.items[loss].value->dtype == F32) ||
           FAIL(error, "%s needs a loss: result %d, which loss= on the step's line chooses, must be one f32",
                pass, loss);
}

static bool prepare_to_decode(Dump *dump, Error *error) {
    Signature *signature = &dump->signature;
    Window *window = &dump->context.window;
    window->tokens = signature_find_input(signature, TOKENS_INPUT);
    window->positions = signature->inputs.count;
    if (!window->length || window->tokens < 0 || dump->graph->roots.count != 1 ||
        signature->inputs.items[window->tokens].tensor.shape.rank != 2 ||
        !shape_size(signature->inputs.items[window->tokens].tensor.shape))
        return FAIL(error, "decode needs window= on the step's line, the input " TOKENS_INPUT
                           " of [batch, positions], and one result");
    add_positions_input(signature, window->length, &dump->arena);
    return true;
}

// As in the engine, the splits come from the forward pass.
static bool prepare_to_shard(Dump *dump, Error *error) {
    Graph forward = {.names = dump->graph->names, .nodes = dump->graph->nodes};
    for (int i = 0; i < dump->graph->roots.count; i++)
        if (dump->graph->roots.items[i].kind == ROOT_RESULT)
            VEC_PUSH(&dump->arena, forward.roots, dump->graph->roots.items[i]);
    if (!choose_param_splits(&forward, &dump->signature, error)) return false;
    signature_lay_out(&dump->signature);
    return true;
}

// The parameters get their rules and state from train= on the step's line. `trainer` then owns those.
static bool prepare_to_update(Dump *dump, Model **trainer, Error *error) {
    for (const Root *root = dump->graph->roots.items; root < END_OF(dump->graph->roots); root++)
        if (root->kind == ROOT_GRADIENT && !(root->target && root->target->op == &op_param &&
                                             is_trained(variable_of(&dump->signature, root->target))))
            return FAIL(error, "optimizer needs each gradient to be of a trained parameter");
    if (*trainer) return FAIL(error, "optimizer runs only once");
    if (!(*trainer = model_of_signature(&dump->signature, error))) return false;
    dump->signature = (*trainer)->signature;
    return true;
}

static bool apply(Dump *dump, const char *pass, Model **trainer, Error *error) {
    int index = 0, legalize = word_index(pass_names, "legalize");
    if (!json_expect_word(&(Json){JSON_STRING, .string = pass}, pass_names + 1, "a pass", &index, error))
        return false;
    if (++index > legalize && dump->after < legalize)
        return FAIL(error, "%s needs legalize to have run last", pass);
    if (index >= word_index(pass_names, "fuse")) {
        dump->after = index;
        return true;
    }
    if (!check_ready(dump, pass, error) || (!strcmp(pass, "decode") && !prepare_to_decode(dump, error)) ||
        (!strcmp(pass, "optimizer") && !prepare_to_update(dump, trainer, error)) ||
        ((!strcmp(pass, "shard") || !strcmp(pass, "stages")) && !prepare_to_shard(dump, error)))
        return false;
    Graph *next = run_pass(pass, dump->graph, &dump->context);
    graph_free(dump->graph);
    dump->graph = next;
    dump->after = index;
    return next;
}

// From `fuse` on, the graph no longer changes, and the notes are worked out from it afresh.
static bool send_result(Dump *dump) {
    PassContext *context = &dump->context;
    context->dump = pass_names[dump->after];
    if (dump->after < word_index(pass_names, "fuse")) {
        send_dump(context, context->dump, dump->graph, NULL);
        return true;
    }
    Target target;
    if (!check_ready(dump, "legalize", context->error) ||
        !target_parse(context->target == TARGET_CUDA ? "cuda:sm_80" : NULL, &target, context->error))
        return false;
    Fusion *fusion = plan_kernels(dump->graph, context);
    dump->graph = NULL;
    Program *program = program_new();
    bool ok = strcmp(context->dump, "emit") != 0 || emit_program(fusion, target, context, program);
    program_free(program);
    fusion_free(fusion);
    return ok;
}

bool run_passes_on_text(const char *file, const char *text, const Strings *passes, DumpSink dumps,
                        Sink warnings, Error *error) {
    Dump dump;
    bool ok = dump_parse(&dump, file, text, error);
    dump.context.dumps = dumps;
    dump.context.warnings = warnings;
    if (strings_find(passes, "autodiff") >= 0 && dump.context.goal == GOAL_FORWARD)
        dump.context.goal = GOAL_GRADIENTS;
    if (strings_find(passes, "optimizer") >= 0) dump.context.goal = GOAL_TRAIN;
    Model *trainer = NULL;
    for (int i = 0; ok && i < passes->count; i++) ok = apply(&dump, passes->items[i], &trainer, error);
    ok = ok && send_result(&dump);
    dump_free(&dump);
    model_free(trainer);
    return ok;
}

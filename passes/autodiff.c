// Reverse-mode differentiation: appends the backward pass, and a root for each parameter's gradient.
#include "ir/build.h"
#include "passes/pipeline.h"

bool *find_varying(const Graph *graph, const Signature *signature, Arena *arena) {
    bool *varies = NEW_ARRAY(arena, bool, graph->nodes.count);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        varies[id] = is_variable(node) && is_trained(variable_of(signature, node));
        for (int i = 0; i < node->count && passes_gradients(node); i++) varies[id] |= varies[node->in[i]->id];
    }
    return varies;
}

static const char *gradient_name(const Builder *b, const char *name) {
    return name ? arena_format(b->graph->names, "grad.%s", name) : NULL;
}

static Node *gradient_of_operand(Builder *b, Node *node, Node *g, int operand) {
    Node *part = node->op->gradient ? node->op->gradient(b, node, g, operand) : NULL;
    return part ? part
                : reject(b, "a gradient must pass through %s, which has no rule for its operand %d",
                         node->op->name, operand + 1);
}

// By id: the gradient of the loss, or NULL where none flows.
static Node **backpropagate(Builder *b, Node *loss, Node *scale, const bool *varies, Arena *arena) {
    int count = b->graph->nodes.count;
    Node **gradients = NEW_ARRAY(arena, Node *, count);
    if (varies[loss->id]) gradients[loss->id] = ir_broadcast(b, scale, loss->shape);
    for (int id = count - 1; id >= 0 && !builder_failed(b); id--) {
        Node *node = b->graph->nodes.items[id], *g = gradients[id];
        if (!g) continue;
        b->origin = node->origin;
        if (g->op != &op_full) node_name(g, gradient_name(b, node->name));
        for (int i = 0; i < node->count; i++) {
            if (!varies[node->in[i]->id]) continue;
            Node *part = gradient_of_operand(b, node, g, i), **total = &gradients[node->in[i]->id];
            *total = *total ? ir_add(b, *total, part) : part;
        }
    }
    return gradients;
}

// f16 has so little range that small gradients would vanish, so with any f16 product the loss is scaled up.
static Node *loss_scale(Builder *b) {
    for (int id = 0; id < b->graph->nodes.count; id++) {
        const Node *node = b->graph->nodes.items[id];
        b->graph->scales_loss |= node->op->narrow_operands && node->in[0]->dtype == F16;
    }
    return b->graph->scales_loss
               ? ir_stored(b, &op_setting, SETTING_LOSS_SCALE, (TensorSpec){"loss_scale", F32})
               : ir_full(b, SCALAR_SHAPE, F32, 1);
}

Graph *autodiff(const Graph *graph, const PassContext *context) {
    const Signature *signature = context->signature;
    Rewriter r = rewriter_new(graph, context->error);
    Builder *b = &r.b;
    rewrite_nodes(&r, NULL);
    rewrite_roots(&r);
    Node **params = NEW_ARRAY(&r.scratch, Node *, signature->params.count);
    for (int i = 0; i < signature->params.count; i++)
        params[i] = ir_stored(b, &op_param, i, signature->params.items[i].tensor);

    b->phase = PHASE_BACKWARD;
    Node *loss = b->graph->roots.items[context->loss_root].value;
    b->origin = loss->origin;
    Node *scale = loss_scale(b), *unscale = ir_from(b, 1, &op_div, scale);
    Node **gradients =
        backpropagate(b, loss, scale, find_varying(b->graph, signature, &r.scratch), &r.scratch);
    for (int i = 0; i < signature->params.count && !builder_failed(b); i++) {
        const Variable *param = &signature->params.items[i];
        if (!is_trained(param)) continue;
        Node *gradient = gradients[params[i]->id];
        if (!gradient)
            sink_printf(context->warnings,
                        "the loss does not depend on the parameter '%s', so its gradient is zero and it will "
                        "not train",
                        param->tensor.name);
        if (!gradient && context->goal == GOAL_TRAIN) continue;
        b->origin = params[i]->origin;
        if (gradient && scale->op != &op_full) gradient = ir_mul(b, gradient, unscale);
        graph_add_root(b->graph,
                       (Root){ROOT_GRADIENT, gradient_name(b, param->tensor.name),
                              gradient ? gradient : ir_full(b, param->tensor.shape, F32, 0), params[i]});
    }
    return rewriter_finish(&r);
}

// Turns gradient roots into updates: the global norm, clipping, each parameter's rule and its average.
#include <math.h>

#include "passes/apply_rule.h"
#include "passes/pipeline.h"

static Node *setting(Builder *b, Setting which, const char *name) {
    DType dtype = which == SETTING_LR || which == SETTING_WEIGHT_DECAY ? F32 : I32;
    return ir_cast(b, ir_stored(b, &op_setting, (int)which, (TensorSpec){name, dtype}), F32);
}

// By root of that kind. The gradient of sum(p * q) is q itself, and the model's updates may read any
// parameter. Those must be read before anything is updated; hence the copy.
static Node **settle(Rewriter *r, RootKind kind) {
    Node **values = NEW_ARRAY(&r->scratch, Node *, r->from->roots.count);
    for (int i = 0; i < r->from->roots.count; i++) {
        Root root = rewritten_root(r, i);
        if (root.kind != kind) continue;
        r->b.origin = root.target->origin;
        values[i] = ir_unary(&r->b, &op_copy, root.value);
    }
    return values;
}

static Node *global_norm(Rewriter *r, Node *const *gradients) {
    Builder *b = &r->b;
    Nodes squares = {0};
    for (int i = 0; i < r->from->roots.count; i++) {
        if (!gradients[i]) continue;
        b->origin = gradients[i]->origin;
        VEC_PUSH(&r->scratch, squares, ir_reshape(b, ir_total(b, ir_square(b, gradients[i])), SHAPE(1)));
    }
    b->origin = (Origin){0};
    return squares.count ? ir_sqrt(b, ir_total(b, ir_cat(b, squares.items, squares.count, 0)))
                         : ir_full(b, SCALAR_SHAPE, F32, 0);
}

static Node *is_finite(Builder *b, Node *x) { return ir_with(b, &op_lt, ir_unary(b, &op_abs, x), INFINITY); }

static Step shared_scalars(Rewriter *r, const Signature *signature, Node *loss, Node *norm) {
    Builder *b = &r->b;
    const TrainSpec *train = &signature->train;
    Step step = {b, signature, &r->scratch, setting(b, SETTING_LR, "lr")};
    step.weight_decay = setting(b, SETTING_WEIGHT_DECAY, "weight_decay");
    step.healthy =
        node_name(ir_binary(b, &op_and, is_finite(b, ir_total(b, loss)), is_finite(b, norm)), "healthy");
    step.gradient_scale = ir_like(b, norm, 1);
    if (isfinite(train->clip_norm))
        step.gradient_scale = node_name(
            ir_with(b, &op_minimum, ir_from(b, train->clip_norm, &op_div, ir_shift(b, norm, 1e-6)), 1),
            "clip");
    step.number = setting(b, SETTING_STEP, "step");
    return step;
}

// As in PyTorch's AveragedModel, it starts from the weights after the first step.
static void update_average(const Step *step, const Variable *param, Node *weight) {
    Builder *b = step->b;
    b->phase = PHASE_CLIP;
    Node *is_first = ir_with(b, &op_eq, step->number, 1);
    b->phase = PHASE_UPDATE;
    Node *average =
        ir_stored(b, &op_state, param->average, step->signature->states.items[param->average].tensor);
    Node *move = ir_scale(b, ir_sub(b, weight, average), 1 - step->signature->train.average_decay);
    update_variable(step, average, ir_where(b, is_first, weight, ir_add(b, average, move)));
}

// A parameter that the loss does not depend on has an average too.
static void update_averages(const Step *step, const ParamUpdate *updates, int count) {
    const Variables *params = &step->signature->params;
    Node **next = NEW_ARRAY(step->scratch, Node *, params->count);
    for (int i = 0; i < count; i++) next[updates[i].weight->attrs[SOURCE_VALUE].i] = updates[i].next_weight;
    for (int i = 0; i < params->count; i++) {
        if (!is_trained(&params->items[i])) continue;
        Node *weight = ir_stored(step->b, &op_param, i, params->items[i].tensor);
        step->b->origin = weight->origin;
        step->b->origin.stage = params->items[i].stage; // which a node that is new here does not know
        step->b->phase = PHASE_UPDATE;
        update_average(step, &params->items[i], next[i] ? next[i] : ir_cast(step->b, weight, F32));
    }
}

static void update_params(Rewriter *r, const Step *step, Node *const *gradients) {
    VEC(ParamUpdate) updates = {0};
    for (int i = 0; i < r->from->roots.count; i++)
        if (gradients[i])
            VEC_PUSH(&r->scratch, updates, (ParamUpdate){rewritten_root(r, i).target, gradients[i]});
    apply_rules(step, updates.items, updates.count);
    if (step->signature->train.averages) update_averages(step, updates.items, updates.count);
}

static void apply_models_updates(Rewriter *r, const Step *step, Node *const *values) {
    r->b.phase = PHASE_UPDATE;
    for (int i = 0; i < r->from->roots.count; i++) {
        if (!values[i]) continue;
        Root root = rewritten_root(r, i);
        r->b.origin = root.target->origin;
        Node *next =
            ir_where(&r->b, step->healthy, ir_cast(&r->b, values[i], F32), ir_cast(&r->b, root.target, F32));
        root.value = ir_cast(&r->b, next, root.target->dtype);
        graph_add_root(r->b.graph, root);
    }
}

Graph *add_optimizer(const Graph *graph, const PassContext *context) {
    Rewriter r = rewriter_new(graph, context->error);
    Builder *b = &r.b;
    rewrite_nodes(&r, NULL);

    b->phase = PHASE_CLIP;
    Node **gradients = settle(&r, ROOT_GRADIENT);
    Node **next_values = settle(&r, ROOT_UPDATE);
    Root loss = rewritten_root(&r, context->loss_root);
    Node *norm = node_name(global_norm(&r, gradients), "grad_norm");
    Step step = shared_scalars(&r, context->signature, loss.value, norm);
    graph_add_root(b->graph, loss);
    graph_add_root(b->graph, (Root){ROOT_GRADIENT, "grad_norm", norm});
    graph_add_root(b->graph, (Root){ROOT_RESULT, "lr", step.lr});
    for (int i = 0; i < graph->roots.count; i++)
        if (graph->roots.items[i].kind == ROOT_RESULT && i != context->loss_root)
            graph_add_root(b->graph, rewritten_root(&r, i));

    update_params(&r, &step, gradients);
    apply_models_updates(&r, &step, next_values);
    return rewriter_finish(&r);
}

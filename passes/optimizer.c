// Turns gradient roots into updates: the global norm, clipping and the rule.
#include <math.h>

#include "ir/build.h"
#include "passes/pipeline.h"

// The scalars that all parameters share.
typedef struct {
    const TrainSpec *train;
    Node *lr, *weight_decay;
    Node *healthy; // false when the loss or the norm is not finite; the step then changes nothing
    Node *gradient_scale;
    Node *step_size, *spread_correction; // Adam's, with the bias corrections in them
} Step;

static Node *setting(Builder *b, Setting which, const char *name) {
    DType dtype = which == SETTING_LR || which == SETTING_WEIGHT_DECAY ? F32 : I32;
    return ir_cast(b, ir_stored(b, &op_setting, (int)which, (TensorSpec){name, dtype}), F32);
}

// 1 - beta^step, through tanh: subtracting from 1 would lose most of f32's digits in the first steps.
static Node *bias_correction(Builder *b, double beta) {
    Node *t = ir_unary(b, &op_tanh, ir_scale(b, setting(b, SETTING_STEP, "step"), -log(beta) / 2));
    return ir_div(b, ir_scale(b, t, 2), ir_shift(b, t, 1));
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

static Step shared_scalars(Builder *b, const TrainSpec *train, Node *loss, Node *norm) {
    Step step = {train, setting(b, SETTING_LR, "lr"), setting(b, SETTING_WEIGHT_DECAY, "weight_decay")};
    step.healthy =
        node_name(ir_binary(b, &op_and, is_finite(b, ir_total(b, loss)), is_finite(b, norm)), "healthy");
    step.gradient_scale = ir_like(b, norm, 1);
    if (isfinite(train->clip_norm))
        step.gradient_scale = node_name(
            ir_with(b, &op_minimum, ir_from(b, train->clip_norm, &op_div, ir_shift(b, norm, 1e-6)), 1),
            "clip");
    if (train->optimizer == OPTIMIZER_SGD) return step;
    step.step_size = ir_div(b, step.lr, bias_correction(b, train->betas[0]));
    step.spread_correction = ir_from(b, 1, &op_div, ir_sqrt(b, bias_correction(b, train->betas[1])));
    if (!train->eps_first) return step;
    step.step_size = ir_div(b, step.step_size, step.spread_correction);
    step.spread_correction = ir_like(b, norm, 1);
    return step;
}

// Returns the new value. Whatever uses it runs after it, which is what makes updating in place safe.
static Node *update(Builder *b, const Step *step, Node *target, Node *value) {
    Node *next =
        ir_round_for_storage(b, ir_where(b, step->healthy, value, ir_cast(b, target, F32)), target->dtype);
    graph_add_root(b->graph, (Root){ROOT_UPDATE, target->name, next, target});
    return ir_cast(b, next, F32);
}

static Node *blend(Builder *b, Node *average, Node *sample, double beta) {
    return ir_add(b, ir_scale(b, ir_cast(b, average, F32), beta), ir_scale(b, sample, 1 - beta));
}

// What to subtract from the parameter.
static Node *descent(Builder *b, const Step *step, Node *g, Node *const *state) {
    const TrainSpec *train = step->train;
    if (train->optimizer == OPTIMIZER_SGD) {
        if (train->momentum != 0)
            g = update(b, step, state[0],
                       ir_add(b, ir_scale(b, ir_cast(b, state[0], F32), train->momentum), g));
        return ir_mul(b, step->lr, g);
    }
    Node *mean = update(b, step, state[0], blend(b, state[0], g, train->betas[0]));
    Node *square = update(b, step, state[1], blend(b, state[1], ir_square(b, g), train->betas[1]));
    return ir_div(b, ir_mul(b, step->step_size, mean),
                  ir_shift(b, ir_mul(b, ir_sqrt(b, square), step->spread_correction), train->eps));
}

static void update_param(Builder *b, const Step *step, Root gradient, bool decays, Node *const *state) {
    bool decoupled = step->train->optimizer == OPTIMIZER_ADAMW;
    b->phase = PHASE_UPDATE;
    Node *weight = ir_cast(b, gradient.target, F32);
    Node *g = ir_mul(b, gradient.value, step->gradient_scale);
    if (decays && !decoupled) g = ir_add(b, g, ir_mul(b, weight, step->weight_decay));
    Node *change = descent(b, step, g, state);
    if (decays && decoupled)
        change = ir_add(b, change, ir_mul(b, weight, ir_mul(b, step->lr, step->weight_decay)));
    update(b, step, gradient.target, ir_sub(b, weight, change));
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
    const Signature *signature = context->signature;
    Rewriter r = rewriter_new(graph, context->error);
    Builder *b = &r.b;
    rewrite_nodes(&r, NULL);

    b->phase = PHASE_CLIP;
    Node **gradients = settle(&r, ROOT_GRADIENT);
    Node **next_values = settle(&r, ROOT_UPDATE);
    Root loss = rewritten_root(&r, context->loss_root);
    Node *norm = node_name(global_norm(&r, gradients), "grad_norm");
    Step step = shared_scalars(b, &signature->train, loss.value, norm);
    graph_add_root(b->graph, loss);
    graph_add_root(b->graph, (Root){ROOT_GRADIENT, "grad_norm", norm});
    graph_add_root(b->graph, (Root){ROOT_RESULT, "lr", step.lr});
    for (int i = 0; i < graph->roots.count; i++)
        if (graph->roots.items[i].kind == ROOT_RESULT && i != context->loss_root)
            graph_add_root(b->graph, rewritten_root(&r, i));

    for (int i = 0, next_state = 0; i < graph->roots.count; i++) {
        Root root = rewritten_root(&r, i);
        if (root.kind != ROOT_GRADIENT) continue;
        int param = (int)root.target->attrs[SOURCE_VALUE].i, states = 0;
        b->origin = root.target->origin;
        Node *state[2] = {&b->placeholder, &b->placeholder};
        for (; next_state < signature->states.count && signature->states.items[next_state].follows <= param;
             next_state++)
            if (signature->states.items[next_state].follows == param)
                state[states++] =
                    ir_stored(b, &op_state, next_state, signature->states.items[next_state].tensor);
        root.value = gradients[i];
        update_param(b, &step, root, signature->params.items[param].decays, state);
    }
    apply_models_updates(&r, &step, next_values);
    return rewriter_finish(&r);
}

#include "frontend/adapt.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "frontend/params.h"
#include "ir/ops/experts.h"

// A pattern names a parameter, or a module that holds it. With `anywhere` it may leave out the enclosing
// modules.
static bool matches(Arena *arena, const char *pattern, const char *name, bool anywhere) {
    if (!strpbrk(pattern, "*?[\\") && !strstr(name, pattern)) return false; // there may be one for each layer
    return !fnmatch(pattern, name, 0) || !fnmatch(arena_format(arena, "%s.*", pattern), name, 0) ||
           (anywhere && matches(arena, arena_format(arena, "*.%s", pattern), name, false));
}

// Files, and so users, know the halves of the experts' first matrices by names of their own.
static bool matches_a_half(Arena *arena, const char *pattern, const char *name) {
    if (!ends_with(name, "experts.gate_up_proj")) return false;
    int stem = (int)(strlen(name) - strlen("gate_up_proj"));
    return matches(arena, pattern, arena_format(arena, "%.*sgate_proj", stem, name), true) ||
           matches(arena, pattern, arena_format(arena, "%.*sup_proj", stem, name), true);
}

// As in peft, all-linear leaves out a language model's head, and a classifier's.
static bool asks_for_adapter(Arena *arena, const char *pattern, const char *name) {
    if (strcmp(pattern, "all-linear") != 0)
        return matches(arena, pattern, name, true) || matches_a_half(arena, pattern, name);
    return !matches(arena, "lm_head", name, true) && !matches(arena, "score", name, false);
}

static Node *declare_adapter(Lowering *l, const Value *weight, char letter, Shape shape, Variable spec) {
    const Variable *base = &l->model->signature.params.items[weight->param - 1];
    spec.tensor = (TensorSpec){adapter_name(l->arena, base->tensor.name, letter), weight->dtype, shape};
    spec.role = VARIABLE_TRAINED;
    spec.decays = spec.adapter = true;
    spec.of_experts = base->of_experts;
    const Value *known = map_get(&l->params, spec.tensor.name);
    if (known && !l->model->signature.params.items[known->param - 1].adapter)
        return reject(l->b, "--lora would add '%s', which the model has already", spec.tensor.name);
    return (known ? known : add_param(l, spec, l->model->signature.precision.params))->node;
}

static bool is_of_experts(const Call *call) {
    return call->op == &op_expert_linear || call->op == &op_mix_experts;
}

// One of an adapter's matrices in the layer's place. Only the second mixes the experts' results.
static Node *apply_matrix(Builder *b, const Call *layer, Node *x, Node *matrix, bool is_last) {
    const Op *op = !is_of_experts(layer) ? op_find("linear") : is_last ? layer->op : &op_expert_linear;
    Node *in[MIX_SHARES + 1] = {x, matrix};
    int count = op == &op_mix_experts ? MIX_SHARES + 1 : ROUTED_EXPERTS + is_of_experts(layer);
    for (int i = ROUTED_EXPERTS; i < count; i++) in[i] = layer->in[i];
    return op->lower(b, &(Call){op, count, in, op->attr_count, op_default_attrs(op, &b->graph->arena)});
}

// B starts at zero, so the model starts as it was. Each expert has its own A and B.
static Node *low_rank_product(Lowering *l, const Call *layer, Node *x, const Value *weight, Lora lora) {
    Shape shape = weight->node->shape;
    int rows = shape.rank - 2, columns = shape.rank - 1;
    int64_t rank = l->options->adaptation.rank, in = shape.dims[lora.transposed ? rows : columns],
            out = shape.dims[lora.transposed ? columns : rows];
    Node *down =
             declare_adapter(l, weight, 'A', shape_with(shape_with(shape, rows, rank), columns, in),
                             (Variable){.init = INIT_UNIFORM, .init_value = 1 / sqrt((double)max64(in, 1))}),
         *up = declare_adapter(l, weight, 'B', shape_with(shape_with(shape, rows, out), columns, rank),
                               (Variable){.init = INIT_CONSTANT});
    Node *narrow = ir_scale(l->b, apply_matrix(l->b, layer, ir_cast(l->b, x, F32), down, false), lora.scale);
    return apply_matrix(l->b, layer, narrow, up, true);
}

static void mark_experts(Lowering *l, const Call *call, Values operands) {
    int bias = call->op == &op_mix_experts ? MIX_SHARES + 1 : ROUTED_EXPERTS + 1;
    for (int i = 0; i < operands.count; i++)
        if (operands.items[i].param && (i == ROUTED_WEIGHTS || i == bias))
            l->model->signature.params.items[operands.items[i].param - 1].of_experts = true;
}

static bool wants_adapter(Lowering *l, const char *name) {
    const Strings *patterns = &l->options->adaptation.lora;
    for (int i = 0; i < patterns->count; i++)
        if (asks_for_adapter(l->arena, patterns->items[i], name)) return true;
    return false;
}

// Merging would change a weight's other uses too. So one that has had another, as a tied head has, gets no
// adapter.
bool adapt_node(Lowering *l, const Call *call, Values operands, Value *result) {
    const Op *op = call->op;
    if (is_of_experts(call)) mark_experts(l, call, operands);
    const Adaptation *adaptation = &l->options->adaptation;
    for (int i = 0; i < operands.count && adaptation->lora.count; i++) {
        const Value *weight = &operands.items[i];
        if (!weight->param) continue;
        Variable *param = &l->model->signature.params.items[weight->param - 1];
        Lora lora = {adaptation->alpha / (double)adaptation->rank,
                     is_of_experts(call) ? call->attrs[EXPERTS_TRANSPOSED].i : op == &op_matmul};
        bool is_linear = weight->node->shape.rank == 2 && (op == &op_matmul || op == op_find("linear"));
        bool is_layer = i == 1 && (is_linear || is_of_experts(call));
        if (param->lora.scale != 0 && (!is_layer || param->lora.transposed != lora.transposed))
            return REJECT(l->b, "--lora cannot adapt '%s', which has another use here", param->tensor.name);
        if (!is_layer) map_put(l->arena, &l->unadaptable, param->tensor.name, l);
        if (map_get(&l->unadaptable, param->tensor.name) || !wants_adapter(l, param->tensor.name)) continue;
        param->lora = lora;
        result->node =
            ir_add(l->b, result->node, low_rank_product(l, call, operands.items[0].node, weight, lora));
    }
    return !builder_failed(l->b);
}

// No flag changes a parameter that the model itself updates.
static void set_trained(Variable *param, bool trains) {
    if (param->role != VARIABLE_UPDATED) param->role = trains ? VARIABLE_TRAINED : VARIABLE_FROZEN;
}

static bool check_lora_patterns(Lowering *l, const Strings *patterns) {
    const Variables *params = &l->model->signature.params;
    for (int i = 0; i < patterns->count; i++) {
        bool matched = l->options->adaptation.inherited;
        for (const Variable *param = params->items; !matched && param < END_OF(*params); param++)
            matched =
                param->lora.scale != 0 && asks_for_adapter(l->arena, patterns->items[i], param->tensor.name);
        if (!matched)
            return FAIL(l->error, "--lora '%s' matches no linear layer with a weight of its own",
                        patterns->items[i]);
    }
    return true;
}

static bool mark_matches(Lowering *l, const Strings *patterns, bool trains) {
    Signature *signature = &l->model->signature;
    for (int i = 0; i < patterns->count; i++) {
        bool matched = l->options->adaptation.inherited;
        Suggestion near = {.wanted = patterns->items[i]};
        for (Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
            if (!matched) suggest(&near, param->tensor.name);
            if (!matches(l->arena, patterns->items[i], param->tensor.name, false)) continue;
            matched = true;
            set_trained(param, trains);
        }
        if (!matched)
            return FAIL(l->error, "%s '%s' matches no parameter%s", trains ? "--unfreeze" : "--freeze",
                        patterns->items[i], did_you_mean(&near).text);
    }
    return true;
}

bool choose_trainable(Lowering *l) {
    const Adaptation *adaptation = &l->options->adaptation;
    Signature *signature = &l->model->signature;
    for (int i = 0; i < signature->params.count && adaptation->lora.count; i++)
        set_trained(&signature->params.items[i], signature->params.items[i].adapter);
    if (!check_lora_patterns(l, &adaptation->lora) || !mark_matches(l, &adaptation->freeze, false) ||
        !mark_matches(l, &adaptation->unfreeze, true))
        return false;
    for (int i = 0; l->quantized && i < signature->params.count; i++)
        signature->params.items[i].role = l->quantized->items[i].role;
    return true;
}

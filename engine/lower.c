// From a request to the model that it asks for, and to the passes' settings.
#include <string.h>

#include "engine/engine.h"
#include "engine/pooling.h"
#include "ir/ops/generation.h"

// The place of the loss among the roots, or -1.
static int loss_root(const Model *model) {
    const Graph *graph = model->builder.graph;
    for (int i = 0; model->loss && i < graph->roots.count; i++)
        if (!strcmp(graph->roots.items[i].name, model->loss)) return i;
    return -1;
}

// Every rank takes all the examples, because each keeps the whole cache.
void add_positions_input(Signature *signature, int64_t window, Arena *arena) {
    int64_t batch =
        signature->inputs.items[signature_find_input(signature, TOKENS_INPUT)].tensor.shape.dims[0];
    for (int i = 0; i < signature->inputs.count; i++) signature->inputs.items[i].batched = false;
    VEC_PUSH(arena, signature->inputs, (InputSpec){{"tpcc.positions", I32, SHAPE(batch, window)}});
}

// The decode pass has the step sample if it finds these.
static void add_sampling_inputs(Model *model, bool penalises) {
    Signature *signature = &model->signature;
    int64_t batch =
        signature->inputs.items[signature_find_input(signature, TOKENS_INPUT)].tensor.shape.dims[0];
    int64_t words = ceil_div(shape_last(model->builder.graph->roots.items[0].value->shape), SEEN_BITS);
    VEC_PUSH(&model->arena, signature->inputs, (InputSpec){{RATES_INPUT, F32, SHAPE(SAMPLE_RATES)}});
    VEC_PUSH(&model->arena, signature->inputs, (InputSpec){{DRAWS_INPUT, I64, SHAPE(batch, SAMPLE_DRAWS)}});
    if (penalises)
        VEC_PUSH(&model->arena, signature->inputs, (InputSpec){{SEEN_INPUT, I32, SHAPE(batch, words)}});
}

static bool add_results(Model *model, const Request *request, Error *error) {
    if (request->window) {
        if (!model_add_result(model, "logits", true)) return false;
        if (request->samples) add_sampling_inputs(model, request->penalises);
        add_positions_input(&model->signature, request->window, &model->arena);
        return true;
    }
    bool summary = is_summary(request), needs_loss = summary || request->goal != GOAL_FORWARD;
    if (needs_loss && !model->loss)
        return FAIL(error, "the model has no \"loss\", so there is nothing to differentiate or train");
    if (request->goal != GOAL_FORWARD && model->quantizes_all)
        return FAIL(error, "--quantize holds every matrix of this model frozen; to train it, say what trains "
                           "with --lora or --freeze");
    const Strings *names = summary                  ? &model->metrics
                           : request->outputs.count ? &request->outputs
                                                    : &model->outputs;
    if (summary && !model_add_result(model, model->loss, true)) return false;
    for (int i = 0; i < names->count; i++)
        if (!(summary && !strcmp(names->items[i], model->loss)) &&
            !model_add_result(model, names->items[i], summary))
            return false;
    return !model->loss || loss_root(model) >= 0 || (request->outputs.count && !needs_loss) ||
           model_add_result(model, model->loss, false);
}

static Adaptation adaptation_of(const Engine *engine) {
    const How *how = &engine->how;
    return (Adaptation){.freeze = how->freeze,
                        .unfreeze = how->unfreeze,
                        .lora = how->lora,
                        .rank = how->lora_rank,
                        .alpha = how->lora_alpha,
                        .inherited = engine->inherits_patterns};
}

static Model *lower(Engine *engine, const Request *request, Error *error) {
    Arena scratch = {0};
    DimSettings dims = {0};
    for (int i = 0; i < engine->dims.count; i++) VEC_PUSH(&scratch, dims, engine->dims.items[i]);
    for (int i = 0; i < request->bound.count; i++) VEC_PUSH(&scratch, dims, request->bound.items[i]);
    const char *batch_dim =
        request->batch ? json_get_string(sources_main(&engine->sources, error), "batch") : NULL;
    if (batch_dim)
        VEC_PUSH(&scratch, dims, (DimSetting){batch_dim, arena_format(&scratch, "%" PRId64, request->batch)});
    LowerOptions options = {.dims = dims,
                            .precision = precision_of(&engine->how),
                            .adaptation = adaptation_of(engine),
                            .intent = engine->intent,
                            .training = request->goal == GOAL_TRAIN,
                            .differentiating = request->goal != GOAL_FORWARD,
                            .generating = request->window};
    Signature averages;
    if (request->averaged) {
        averages = signature_of_averages(&engine->resident->signature, &scratch);
        options.held = &averages.params;
    }
    Model *model = model_lower(&engine->sources, &options, error);
    arena_free(&scratch);
    if (!model || !add_results(model, request, error)) {
        model_free(model);
        return NULL;
    }
    for (int i = 0; i < model->warnings.count; i++) engine_warn(engine, model->warnings.items[i]);
    if (request->goal == GOAL_TRAIN) model_add_updates(model);
    return model;
}

static bool add_pooling(Engine *engine, Model *model, const Request *request, Error *error) {
    Request doubled = {.goal = GOAL_FORWARD, .summary = true, .bound = request->bound, .batch = 2};
    Error fixed_size = {0};
    Model *larger = model->signature.batch_size == 1 ? lower(engine, &doubled, &fixed_size) : NULL;
    add_ratio_results(model, larger);
    model_free(larger);
    if (request->counts_tokens) add_token_results(model);
    return !error->status;
}

bool has_same_params(const Signature *a, const Signature *b) {
    bool same = a->params.count == b->params.count;
    for (int i = 0; same && i < a->params.count; i++)
        same = shape_equal(a->params.items[i].tensor.shape, b->params.items[i].tensor.shape);
    return same;
}

// The splits come from the model's own forward pass, whatever is asked for, so that all its programs agree.
static bool split_params(Engine *engine, Model *model, const Request *request, Error *error) {
    Signature *signature = &model->signature;
    if (mesh_size(signature->mesh) == 1) return true;
    const Model *settled = engine->resident && has_same_params(&engine->resident->signature, signature)
                               ? engine->resident
                               : NULL;
    if (!settled && (!engine->partitioned || !has_same_params(&engine->partitioned->signature, signature))) {
        Model *forward = lower(engine, &(Request){GOAL_FORWARD, .bound = request->bound}, error);
        if (!forward) return false;
        if (!has_same_params(&forward->signature, signature)) {
            model_free(forward);
            if (!(forward = lower(engine,
                                  &(Request){GOAL_FORWARD, .bound = request->bound, .batch = request->batch},
                                  error)))
                return false;
        }
        model_free(engine->partitioned);
        engine->partitioned = forward;
        forward->signature.mesh = signature->mesh;
        if (!choose_param_splits(forward->builder.graph, &forward->signature, error)) return false;
    }
    for (int i = 0; i < signature->params.count; i++) {
        const Variable *chosen = &(settled ? settled : engine->partitioned)->signature.params.items[i];
        variable_place_like(&signature->params.items[i], chosen);
        if (chosen->why_whole)
            signature->params.items[i].why_whole = arena_string(&model->arena, chosen->why_whole);
    }
    signature_lay_out(signature);
    return true;
}

static bool borrow_params(Signature *signature, const Signature *lender, Goal goal, Error *error) {
    for (Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
        const TensorSpec *own = &param->tensor;
        int index = signature_find_param(lender, own->name);
        if (index < 0)
            return FAIL(
                error,
                "the first plan has no parameter '%s' to share; compile the plan that has them all first",
                own->name);
        const Variable *lent = &lender->params.items[index];
        if (own->dtype != lent->tensor.dtype || !shape_equal(own->shape, lent->tensor.shape))
            return FAIL(error, "the parameter '%s' is %s%s here, but %s%s in the first plan", own->name,
                        dtype_names[own->dtype], phrase_shape(own->shape).text,
                        dtype_names[lent->tensor.dtype], phrase_shape(lent->tensor.shape).text);
        variable_place_like(param, lent);
    }
    for (int i = 0; goal == GOAL_TRAIN && i < signature->states.count; i++) {
        const TensorSpec *own = &signature->states.items[i].tensor;
        int index = variables_find(&lender->states, own->name);
        if (index < 0 || lender->states.items[index].tensor.dtype != own->dtype)
            return FAIL(error,
                        "the first plan's optimizer has no %s '%s'; compile the plan that trains first",
                        dtype_names[own->dtype], own->name);
    }
    signature->lender = lender;
    signature_lay_out(signature);
    return true;
}

// The averages lie where the training step keeps them.
static void borrow_averages(Model *model, const Signature *trained) {
    Signature averages = signature_of_averages(trained, &model->arena);
    for (int i = 0; i < averages.params.count; i++) {
        Variable *param = &model->signature.params.items[i];
        param->offset = averages.params.items[i].offset;
        variable_place_like(param, &averages.params.items[i]);
    }
    model->signature.weight_bytes = trained->weight_bytes;
    model->signature.state_bytes = trained->state_bytes;
}

Model *engine_lower(Engine *engine, const Request *request, Error *error) {
    Model *model = lower(engine, request, error);
    if (!model || (request->pooled && !add_pooling(engine, model, request, error))) {
        model_free(model);
        return NULL;
    }
    model->signature.mesh = engine->device->mesh;
    if (request->averaged) {
        borrow_averages(model, &engine->resident->signature);
        return model;
    }
    if (engine->owner
            ? borrow_params(&model->signature, &engine->owner->resident->signature, request->goal, error)
            : split_params(engine, model, request, error))
        return model;
    model_free(model);
    return NULL;
}

static Fp8Use fp8_use(const Engine *engine) {
    if (!precision_of(&engine->how).fp8) return NO_FP8;
    return multiplies_fp8(engine->target) ? FP8_NATIVE : FP8_EMULATED;
}

PassContext engine_pass_context(const Engine *engine, const Model *model, Goal goal, Error *error) {
    const How *how = &engine->how;
    MemoryChoices memory = {.micro_batches = (int)how->micro_batches, .keeps_gathered = how->keep_gathered};
    if (how->recompute) memory = recomputing(memory, word_index(recompute_names, how->recompute));
    return (PassContext){.signature = &model->signature,
                         .goal = goal,
                         .loss_root = loss_root(model),
                         .error = error,
                         .autocast = model->signature.precision.autocast,
                         .target = engine->target.kind,
                         .tf32 = how->tf32,
                         .fp8 = fp8_use(engine),
                         .attention = how->attention
                                          ? (AttentionPolicy)word_index(attention_policies, how->attention)
                                          : ATTENTION_REPEATABLE,
                         .memory = memory};
}

void engine_warn(Engine *engine, const char *text) {
    if (strings_find(&engine->warned, text) >= 0) return;
    VEC_PUSH(&engine->plan.arena, engine->warned, arena_string(&engine->plan.arena, text));
    sink_printf(engine->warnings, "%s", text);
}

bool engine_sets_dim(const Engine *engine, const char *name) {
    for (int i = 0; i < engine->dims.count; i++)
        if (!strcmp(engine->dims.items[i].name, name)) return true;
    return false;
}

bool engine_main_request(Engine *engine, Request *request, Error *error) {
    const Json *file = sources_main(&engine->sources, error);
    *request = (Request){json_get(file, "loss") && !engine->plan.inference ? GOAL_TRAIN : GOAL_FORWARD};
    return file;
}

#include "support/oracle.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "ir/interpret.h"

static void describe_source(const char *source, Text *inputs, Text *params) {
    const char *type = strchr(source, ':') + 1, *shape = strrchr(source, ':') + 1;
    Text *list = type == shape ? params : inputs;
    text_printf(list, "%s'%.*s': {'shape': [%s]", list->length ? ", " : "", (int)strcspn(source, ":"), source,
                shape);
    if (type != shape) text_printf(list, ", 'dtype': '%.*s'", (int)strcspn(type, "<:"), type);
    text_put(list, "}");
}

static const char *write_model(const char *sources, const char *nodes, bool with_loss) {
    Text inputs = {0}, params = {0};
    for (char *rest = arena_string(&test_arena, sources), *source; (source = strtok_r(rest, " ", &rest));)
        describe_source(source, &inputs, &params);
    const char *loss_nodes =
        ", {'out': 'wave', 'op': 'sin', 'in': ['y']}, {'out': 'loss', 'op': 'sum', 'in': ['wave']}";
    const char *model = FORMAT(
        "{'tpcc': 1, 'comment': '%s', 'inputs': {%s}, 'params': {%s}, 'nodes': [%s%s], 'outputs': ['y']%s}",
        sources, text_string(&inputs), text_string(&params), nodes, with_loss ? loss_nodes : "",
        with_loss ? ", 'loss': 'loss', 'train': {'lr': 0.1, 'eps': 0.01, 'clip_norm': 1}" : "");
    text_free(&inputs);
    text_free(&params);
    return write_json("model.json", model);
}

const char *small_model(const char *sources, const char *nodes) {
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &(EngineOptions){write_model(sources, nodes, false)}, &error), &error);
    Model *model = engine_lower(&engine, &(Request){GOAL_FORWARD}, &error);
    EXPECT(model, &error);
    bool floating = dtype_is_float(model->builder.graph->roots.items[0].value->dtype);
    model_free(model);
    engine_close(&engine);
    return write_model(sources, nodes, floating);
}

typedef struct {
    Engine engine;
    Error error;
    Model *model;
    Executable *executable;
    Scalar **inputs, **params, **states;
} Trial;

// The bound that the model's comment gives the input, or 2.
static int64_t bound_of(Engine *engine, const char *name) {
    const char *sources = json_get_string(sources_main(&engine->sources, &(Error){0}), "comment");
    const char *source = sources ? strstr(FORMAT(" %s", sources), FORMAT(" %s:i", name)) : NULL;
    return source ? strtoll(strchr(source, '<') + 1, NULL, 10) : 2;
}

Scalar *seeded_values(Engine *engine, const TensorSpec *tensor, bool positive) {
    DType dtype = tensor->dtype;
    int64_t size = shape_size(tensor->shape),
            bound = dtype_is_float(dtype) ? 0 : bound_of(engine, tensor->name);
    const double *random = random_values(size, bound, hash_string(tensor->name));
    Scalar *values = NEW_ARRAY(&test_arena, Scalar, size);
    positive |= starts_with(tensor->name, "pos") && !bound;
    for (int64_t i = 0; i < size; i++) {
        Scalar number = {.f = positive ? 0.5 + fabs(random[i]) : random[i]}, stored;
        scalar_store(dtype, &stored, 0, scalar_cast(number, F32, dtype));
        values[i] = scalar_load(dtype, &stored, 0);
    }
    return values;
}

// Fills `memory`, if there is any, and returns the same values for the interpreter.
static Scalar *fill(Trial *t, const TensorSpec *tensor, bool positive, void *memory) {
    Scalar *values = seeded_values(&t->engine, tensor, positive);
    for (int64_t i = 0; memory && i < shape_size(tensor->shape); i++)
        scalar_store(tensor->dtype, memory, i, values[i]);
    return values;
}

static void poison(Trial *t, Space space, int64_t bytes) {
    char *memory = device_write(t->engine.device, space, 0, bytes, &t->error);
    EXPECT(memory && memset(memory, 0xff, (size_t)bytes) && device_write_back(t->engine.device, &t->error),
           &t->error);
}

static Scalar *fill_stored(Trial *t, Space space, int64_t offset, const TensorSpec *tensor, bool positive) {
    Scalar *values = fill(t, tensor, positive,
                          device_write(t->engine.device, space, offset, tensor_bytes(tensor), &t->error));
    EXPECT(device_write_back(t->engine.device, &t->error), &t->error);
    return values;
}

static void fill_everything(Trial *t, bool training) {
    const Signature *s = &t->model->signature;
    const Program *program = t->executable->program;
    Device *device = t->engine.device;
    Footprint sizes = program_footprint(program, device->threads);
    poison(t, SPACE_ARENA, program->arena_bytes);
    poison(t, SPACE_SCRATCH, t->engine.target.cpu ? sizes.scratch : 0);
    t->inputs = NEW_ARRAY(&test_arena, Scalar *, s->inputs.count);
    t->params = NEW_ARRAY(&test_arena, Scalar *, s->params.count);
    t->states = NEW_ARRAY(&test_arena, Scalar *, s->states.count);
    for (int i = 0; i < s->inputs.count; i++) {
        const TensorSpec *tensor = &s->inputs.items[i].tensor;
        void *memory = NULL;
        for (int p = 0; p < program->inputs.count; p++)
            if (!strcmp(program->inputs.items[p].tensor.name, tensor->name))
                memory = executable_input(t->executable, p);
        t->inputs[i] = fill(t, tensor, false, memory);
    }
    for (int i = 0; i < s->params.count; i++)
        t->params[i] =
            fill_stored(t, SPACE_WEIGHTS, s->params.items[i].offset, &s->params.items[i].tensor, false);
    for (int i = 0; training && i < s->states.count; i++)
        t->states[i] =
            fill_stored(t, SPACE_STATE, s->states.items[i].offset, &s->states.items[i].tensor, true);
}

static const Scalar *feed(void *context, const Node *source) {
    const Trial *t = context;
    int64_t index = source->attrs[SOURCE_VALUE].i;
    if (source->op != &op_setting)
        return (source->op == &op_input ? t->inputs : source->op == &op_param ? t->params : t->states)[index];
    Scalar value = scalar_load(source->dtype, t->executable->settings, index);
    return arena_copy(&test_arena, &value, sizeof value);
}

static Scalar **interpreted(Trial *t, const Graph *graph) {
    Scalar **results = interpret(graph, (Feed){feed, t}, &test_arena, &t->error);
    EXPECT(results, &t->error);
    return results;
}

static const void *compiled_value(Trial *t, const Root *root, int *next_result) {
    if (root->kind != ROOT_UPDATE) return t->executable->results[(*next_result)++];
    int64_t index = root->target->attrs[SOURCE_VALUE].i;
    const Signature *s = &t->model->signature;
    bool param = root->target->op == &op_param;
    const char *values = device_read(t->engine.device, param ? SPACE_WEIGHTS : SPACE_STATE,
                                     param ? s->params.items[index].offset : s->states.items[index].offset,
                                     node_bytes(root->target), &t->error);
    EXPECT(values, &t->error);
    return values;
}

static void expect_same_roots(Trial *t, const Graph *graph, Scalar *const *expected, double tolerance) {
    for (int i = 0, next_result = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        const void *memory = compiled_value(t, root, &next_result);
        int64_t size = node_size(root->value);
        DType dtype = root->value->dtype;
        double *got = NEW_ARRAY(&test_arena, double, size), *want = NEW_ARRAY(&test_arena, double, size);
        for (int64_t j = 0; j < size; j++) {
            got[j] = scalar_number(scalar_load(dtype, memory, j), dtype);
            want[j] = scalar_number(expected[i][j], dtype);
        }
        // A sum of sines may cancel to nothing, so the loss is judged on the scale of its terms.
        double error = relative_error(got, want, size, size == 1 ? 1 : 1e-2),
               allowed = dtype == F32           ? tolerance
                         : dtype_is_half(dtype) ? 1e-3
                                                : 0;
        if (error > allowed)
            fail_test(FORMAT("'%s' is off by %g in %s", root->name, error, read_text("model.json")));
    }
}

static double loss_after_moving(Trial *t, int loss_root, int param, const double *direction,
                                double distance) {
    Scalar *original = t->params[param];
    int64_t size = shape_size(t->model->signature.params.items[param].tensor.shape);
    t->params[param] = NEW_ARRAY(&test_arena, Scalar, size);
    for (int64_t i = 0; i < size; i++) t->params[param][i].f = original[i].f + distance * direction[i];
    double loss = interpreted(t, t->model->builder.graph)[loss_root]->f;
    t->params[param] = original;
    return loss;
}

// Along one random direction for each parameter.
static void expect_slopes(Trial *t, int loss_root, const Graph *graph, Scalar *const *expected) {
    const double step = 1e-6;
    for (int i = 0; i < graph->roots.count; i++) {
        const Root *root = &graph->roots.items[i];
        if (root->kind != ROOT_GRADIENT) continue;
        int param = (int)root->target->attrs[SOURCE_VALUE].i;
        const double *direction = random_values(node_size(root->target), 0, 1);
        double claimed = 0;
        for (int64_t j = 0; j < node_size(root->target); j++) claimed += expected[i][j].f * direction[j];
        double slope = (loss_after_moving(t, loss_root, param, direction, step) -
                        loss_after_moving(t, loss_root, param, direction, -step)) /
                       (2 * step);
        if (!(fabs(slope - claimed) <= 1e-4 * (1 + fabs(slope))))
            fail_test(FORMAT("'%s' gives the slope %g, not %g, in %s", root->name, claimed, slope,
                             read_text("model.json")));
    }
}

void expect_agreement(const char *model_path, OracleOptions options) {
    Trial t = {0};
    Request request;
    EXPECT(
        engine_open(&t.engine,
                    &(EngineOptions){model_path,
                                     .how = {.autocast = options.autocast,
                                             .attention = options.attention,
                                             .param_dtype = options.storage,
                                             .state_dtype = options.storage},
                                     .target = options.target, .threads = options.threads, .will_run = true},
                    &t.error) &&
            engine_main_request(&t.engine, &request, &t.error),
        &t.error);
    if (request.goal == GOAL_TRAIN && !options.training) request.goal = GOAL_GRADIENTS;
    t.executable = engine_load(&t.engine, &request, &t.error);
    EXPECT(t.executable, &t.error);
    t.model = t.engine.resident;
    fill_everything(&t, options.training);
    StepSettings settings = {
        .step = 3, .total_steps = 10, .seed = 5, .rates = t.model->signature.train.rates};
    EXPECT(engine_step(&t.engine, t.executable, &settings, &t.error), &t.error);

    PassContext context = engine_pass_context(&t.engine, t.model, request.goal, &t.error);
    Graph *step = build_step(t.model->builder.graph, &context);
    EXPECT(step, &t.error);
    // Where low precision rounds a value, f32 and f64 now and then fall on opposite sides of a midpoint.
    expect_same_roots(&t, step, interpreted(&t, step),
                      options.tolerance > 0 ? options.tolerance
                      : options.autocast    ? 2e-3
                                            : 5e-5);
    graph_free(step);
    if (request.goal != GOAL_FORWARD && !options.skip_slopes) {
        context.goal = GOAL_GRADIENTS;
        step = build_step(t.model->builder.graph, &context);
        expect_slopes(&t, context.loss_root, step, interpreted(&t, step));
        graph_free(step);
    }
    engine_close(&t.engine);
}

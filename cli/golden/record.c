// --record: what tpcc computes now becomes what a case expects.
#include "base/files.h"
#include "cli/golden/case.h"
#include "engine/feeder.h"

// Pinning the weights keeps the case the same if a later version draws other initial ones.
static bool settle_weights(Case *c, Strings *metrics, bool *has_loss) {
    const char *path = in_case(c, "weights.safetensors");
    Engine engine;
    Feeder feeder = {0};
    bool ok =
        engine_open(&engine, &c->options, &c->error) &&
        feeder_open(&feeder, &engine, in_case(c, "inputs.safetensors"), (Request){GOAL_FORWARD}, &c->error);
    if (ok) {
        const Model *model = engine.resident;
        *has_loss = model->loss && !engine.plan.inference;
        for (int i = 0; i < model->metrics.count; i++)
            VEC_PUSH(&c->arena, *metrics, arena_string(&c->arena, model->metrics.items[i]));
        ok = path_exists(path) ||
             (weights_load(&model->signature, &(WeightSource){0}, engine.device, (Sink){0}, &c->error) &&
              weights_save(&model->signature, engine.device, path, &c->error));
    }
    feeder_close(&feeder);
    engine_close(&engine);
    return ok;
}

static bool is_free_of_nan(Case *c, const char *name, Elements values, int64_t count) {
    if (distance_between(values, values, NULL, count, 0, false).error == 0) return true;
    text_printf(&c->faults, "%s: it has a NaN, so nothing was recorded\n", name);
    return false;
}

static DType type_to_keep(const StoredTensor *tensor) {
    return tensor->kind == STORED_BOOL    ? BOOL
           : tensor->kind >= STORED_FLOAT ? F32
           : tensor->width == 8           ? I64
                                          : I32;
}

static bool write_expected(Case *c, const char *from, const Strings *log_keys, const char *name) {
    TensorFile file;
    TensorWriter writer = {0};
    VEC(void *) data = {0};
    bool ok = tensor_file_open(&file, in_scratch(c, from), AS_TENSORS, &c->error);
    for (int i = 0; ok && i < file.tensors.count; i++) {
        const StoredTensor *tensor = file.tensors.items[i];
        TensorSpec spec = {tensor->name, type_to_keep(tensor), tensor->shape};
        VEC_PUSH(&writer.arena, data, arena_alloc(&writer.arena, (size_t)tensor_bytes(&spec)));
        ok = is_free_of_nan(c, spec.name, (Elements){tensor}, shape_size(spec.shape)) &&
             tensor_read(tensor, 0, shape_size(spec.shape), spec.dtype, data.items[i], &c->error);
        writer_declare(&writer, spec);
    }
    for (int i = 0; ok && i < log_keys->count; i++) {
        int64_t steps;
        Elements values = logged(c, log_keys->items[i], &steps);
        float *column = NEW_ARRAY(&writer.arena, float, steps);
        for (int64_t step = 0; step < steps; step++) column[step] = (float)values.scalars[step].f;
        ok = is_free_of_nan(c, log_keys->items[i], values, steps);
        VEC_PUSH(&writer.arena, data, column);
        writer_declare(&writer, (TensorSpec){arena_format(&writer.arena, "log.%s", log_keys->items[i]), F32,
                                             SHAPE(steps)});
    }
    ok = ok && writer_begin(&writer, in_case(c, name), &c->error);
    for (int i = 0; ok && i < data.count; i++)
        ok = writer_put(&writer, i, 0, data.items[i], tensor_bytes(&writer.tensors.items[i].tensor),
                        &c->error);
    ok = writer_finish(&writer, ok, &c->error);
    tensor_file_close(&file);
    return ok;
}

void record_case(Case *c) {
    Strings keys = {0};
    bool has_loss = false, trains = path_exists(in_case(c, "data.safetensors"));
    if (!settle_weights(c, &keys, &has_loss)) return;
    for (const char *const *key = (const char *const[]){"loss", "grad_norm", NULL}; *key; key++)
        if (strings_find(&keys, *key) < 0) VEC_PUSH(&c->arena, keys, *key);
    if (run_inputs(c, has_loss) && (!trains || run_training(c)) &&
        write_expected(c, "out.safetensors", &(Strings){0}, "expected.safetensors") && trains)
        write_expected(c, "run", &keys, "expected-train.safetensors");
}

#include "engine/run.h"

#include "engine/feeder.h"
#include "runtime/files/safetensors.h"

// By result: whether its first axis grows with the batch. Lowering for twice the batch tells.
static bool *find_per_example(Feeder *feeder, Arena *arena) {
    const Program *program = feeder->full->program;
    bool *per_example = NEW_ARRAY(arena, bool, program->results.count);
    Request doubled = feeder->request;
    doubled.batch = 2 * feeder->batch;
    Error fixed_size = {0};
    Model *larger = engine_lower(feeder->engine, &doubled, &fixed_size);
    for (int i = 0; i < feeder->model->builder.graph->roots.count; i++) {
        Shape shape = program->results.items[i].tensor.shape;
        if (!shape.rank) continue;
        per_example[i] = larger ? larger->builder.graph->roots.items[i].value->shape.dims[0] != shape.dims[0]
                                : shape.dims[0] == feeder->batch;
    }
    model_free(larger);
    return per_example;
}

static bool joined_shape(Shape full, Shape last, int64_t batches, bool per_example, Shape *joined) {
    if (!per_example) {
        *joined = shape_insert(full, 0, batches);
        return shape_equal(full, last);
    }
    *joined = shape_with(full, 0, (batches - 1) * full.dims[0] + last.dims[0]);
    return shape_equal(shape_with(last, 0, full.dims[0]), full);
}

// Fills `numbers` with each result's place in the file, or -1 for a loss that only the gradients needed.
static bool declare_results(Feeder *feeder, TensorWriter *writer, int *numbers, Error *error) {
    if (!feeder_program(feeder, feeder_last_count(feeder), error)) return false;
    const Program *program = feeder->full->program;
    int64_t batches = feeder_batches(feeder);
    const bool *per_example = batches > 1 ? find_per_example(feeder, &writer->arena) : NULL;
    int asked = feeder->request.outputs.count, roots = feeder->model->builder.graph->roots.count;
    for (int i = 0; i < program->results.count; i++) {
        TensorSpec tensor = program->results.items[i].tensor;
        Shape full = tensor.shape = feeder_result_shape(feeder, feeder->batch, i),
              short_shape = feeder_result_shape(feeder, feeder_last_count(feeder), i);
        if (per_example && !joined_shape(full, short_shape, batches, per_example[i], &tensor.shape))
            return FAIL(
                error,
                "cannot join the batches' values of '%s', which is %s for a full batch and %s for the last; "
                "put the batch on its first axis, or take all rows at once with -D %s=%" PRId64,
                tensor.name, phrase_shape(full).text, phrase_shape(short_shape).text,
                feeder->model->signature.batch_dim, feeder->data.rows);
        numbers[i] = asked && i >= asked && i < roots ? -1 : writer_declare(writer, tensor);
    }
    return true;
}

static bool write_results(Feeder *feeder, TensorWriter *writer, const RunOptions *options, Error *error) {
    const Program *full = feeder->full->program;
    bool leads = engine_leads(feeder->engine);
    int *numbers = NEW_ARRAY(&writer->arena, int, full->results.count);
    if (!full->results.count)
        return FAIL(error, "the model has no \"outputs\" and no \"loss\"; choose values with --outputs");
    if (!declare_results(feeder, writer, numbers, error) ||
        (leads && !writer_begin(writer, options->output, error)))
        return false;
    for (int64_t batch = 0, count; batch < feeder_batches(feeder); batch++) {
        const Executable *ran = feeder_run_in_order(feeder, batch, options->weights.seed, &count, error);
        if (!ran) return false;
        for (int i = 0; i < full->results.count; i++) {
            TensorSpec own = {NULL, full->results.items[i].tensor.dtype,
                              feeder_result_shape(feeder, count, i)};
            int64_t offset = batch * tensor_bytes(&full->results.items[i].tensor);
            if (leads && numbers[i] >= 0 &&
                !writer_put(writer, numbers[i], offset, ran->results[i], tensor_bytes(&own), error))
                return false;
        }
    }
    return true;
}

bool run_file(Engine *engine, const RunOptions *options, Error *error) {
    Feeder feeder;
    TensorWriter writer = {0};
    Request request = {options->gradients ? GOAL_GRADIENTS : GOAL_FORWARD, .outputs = options->outputs};
    bool ok = feeder_open(&feeder, engine, options->inputs, request, error) &&
              weights_load(&engine->resident->signature, &options->weights, engine->device, engine->warnings,
                           error) &&
              write_results(&feeder, &writer, options, error);
    feeder_close(&feeder);
    return writer_finish(&writer, ok, error);
}

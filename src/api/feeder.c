#include "api/feeder.h"

#include <string.h>

static bool *find_needed_inputs(Model *model) {
    const Graph *graph = model->builder.graph;
    const int *uses = graph_count_uses(graph, &model->arena);
    bool *needed = NEW_ARRAY(&model->arena, bool, model->signature.inputs.count);
    for (int id = 0; id < graph->nodes.count; id++)
        if (uses[id] && graph->nodes.items[id]->op == &op_input)
            needed[graph->nodes.items[id]->attrs[SOURCE_VALUE].i] = true;
    return needed;
}

// A second tensor that disagrees about a dim is caught when the shapes are checked.
static bool bind_dim(Feeder *feeder, const InputSpec *input, int axis, int64_t size, Error *error) {
    const char *dim = input->axis_dims[axis], *batch_dim = feeder->model->signature.batch_dim;
    Arena *arena = &feeder->data.file.arena;
    if (!dim || (batch_dim && !strcmp(dim, batch_dim))) return true;
    if (engine_fixes_dim(feeder->engine, dim))
        return size == input->tensor.shape.dims[axis] ||
               FAIL(error, "%s: the shape of '%s' makes %s %" PRId64 ", which contradicts -D %s=%" PRId64,
                    feeder->data.file.path, input->tensor.name, dim, size, dim,
                    input->tensor.shape.dims[axis]);
    for (int i = 0; i < feeder->request.bound.count; i++)
        if (!strcmp(feeder->request.bound.items[i].name, dim)) return true;
    VEC_PUSH(arena, feeder->request.bound, (DimSetting){dim, arena_format(arena, "%" PRId64, size)});
    return true;
}

static bool bind_dims(Feeder *feeder, Error *error) {
    const Signature *signature = &feeder->model->signature;
    for (int i = 0; i < signature->inputs.count && !feeder->data.stream; i++) {
        const StoredTensor *stored = feeder->data.columns[i].tensor;
        const InputSpec *input = &signature->inputs.items[i];
        for (int axis = 0;
             stored && stored->shape.rank == input->tensor.shape.rank && axis < stored->shape.rank; axis++)
            if (!bind_dim(feeder, input, axis, stored->shape.dims[axis], error)) return false;
    }
    if (!feeder->request.bound.count) return true;
    model_free(feeder->model);
    feeder->model = engine_lower(feeder->engine, &feeder->request, error);
    if (!feeder->model)
        error_append(error, "\nnote: with the dims that the shapes in %s give", feeder->data.file.path);
    return feeder->model;
}

bool feeder_open(Feeder *feeder, Engine *engine, const char *path, Request request, Error *error) {
    *feeder = (Feeder){engine, request, engine_lower(engine, &request, error)};
    if (!feeder->model ||
        !dataset_open(&feeder->data, path, &feeder->model->signature, find_needed_inputs(feeder->model),
                      error) ||
        !bind_dims(feeder, error) || !dataset_fit(&feeder->data, &feeder->model->signature, error))
        return false;
    feeder->batch = feeder->data.batched ? min64(feeder->model->signature.batch_size, feeder->data.rows) : 1;
    feeder->rows = NEW_ARRAY(&feeder->data.file.arena, int64_t, feeder->batch);
    return feeder_program(feeder, feeder->batch, error);
}

void feeder_close(Feeder *feeder) {
    dataset_close(&feeder->data);
    model_free(feeder->model);
}

Executable *feeder_program(Feeder *feeder, int64_t count, Error *error) {
    Executable **slot = count == feeder->batch ? &feeder->full : &feeder->short_one;
    if (*slot && (count == feeder->batch || count == feeder->short_count)) return *slot;
    if (count != feeder->batch) feeder->short_count = count;
    Request request = feeder->request;
    request.batch = feeder->data.batched ? count : 0;
    *slot = engine_load(feeder->engine, &request, error);
    if (!*slot && request.batch && request.batch != feeder->model->signature.batch_size)
        error_append(error, "\nnote: while compiling for the last batch of %s, which has %" PRId64 " row%s",
                     feeder->data.file.path, count, plural(count));
    return *slot;
}

const Program *feeder_run(Feeder *feeder, int64_t count, StepSettings *settings, Error *error) {
    Executable *executable = feeder_program(feeder, count, error);
    if (!executable) return NULL;
    const Program *program = executable->program;
    for (const Port *port = program->inputs.items; port < program->inputs.items + program->inputs.count;
         port++) {
        int input = signature_find_input(&feeder->model->signature, port->tensor.name);
        const Column *column = &feeder->data.columns[input];
        if (shape_size(port->tensor.shape) != column->row_size * (column->batched ? count : 1)) {
            error_set(error, STATUS_BAD_INPUT,
                      "the input '%s' depends on the batch size beyond its first axis, so the rows must fill "
                      "whole batches",
                      port->tensor.name);
            return NULL;
        }
        if (!dataset_read(&feeder->data, input, port->tensor.dtype, feeder->rows, count,
                          device_port(&feeder->engine->device, port), error))
            return NULL;
    }
    return engine_step(feeder->engine, executable, settings, feeder->data.batched ? feeder->rows : NULL,
                       count, error)
               ? program
               : NULL;
}

const Program *feeder_run_in_order(Feeder *feeder, int64_t index, int64_t *count, Error *error) {
    enum { BATCHES_PER_RELEASE = 16 };
    int64_t first = index * feeder->batch, span = BATCHES_PER_RELEASE * feeder->batch;
    *count = min64(feeder->batch, feeder->data.rows - first);
    for (int64_t i = 0; i < *count; i++) feeder->rows[i] = first + i;
    if (first && first % span == 0)
        dataset_release(&feeder->data, &feeder->model->signature, first - span, span);
    return feeder_run(feeder, *count, &(StepSettings){0}, error);
}

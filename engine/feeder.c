#include "engine/feeder.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "ir/calls.h"

#include "engine/text_data.h"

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
    Arena *arena = &feeder->data.arena;
    if (!dim || (batch_dim && !strcmp(dim, batch_dim))) return true;
    // As with any tensor that a caller binds, the shapes of those in memory have the last word.
    if (!feeder->data.in_memory && engine_sets_dim(feeder->engine, dim))
        return size == input->tensor.shape.dims[axis] ||
               FAIL(error, "%s: the shape of '%s' makes %s %" PRId64 ", which contradicts -D %s=%" PRId64,
                    feeder->data.path, input->tensor.name, dim, size, dim, input->tensor.shape.dims[axis]);
    for (int i = 0; i < feeder->request.bound.count; i++)
        if (!strcmp(feeder->request.bound.items[i].name, dim)) return true;
    VEC_PUSH(arena, feeder->request.bound, (DimSetting){dim, arena_format(arena, "%" PRId64, size)});
    return true;
}

// At the dims that have been bound so far.
static bool lower_again(Feeder *feeder, Error *error) {
    model_free(feeder->model);
    feeder->model = engine_lower(feeder->engine, &feeder->request, error);
    if (!feeder->model)
        error_append(error, "\nnote: with the dims that the shapes in %s give", feeder->data.path);
    return feeder->model;
}

static bool has_tensor(const Dataset *data, const char *name) {
    for (const Shard *shard = data->shards.items; shard < END_OF(data->shards); shard++)
        if (!shard->file.unnamed && tensor_find(&shard->file, name)) return true;
    return false;
}

static void warn_of_misspelling(const Feeder *feeder, const char *optional) {
    const TensorFile *file = &feeder->data.shards.items[0].file;
    Suggestion near = {optional};
    suggest_keys(&near, &file->by_name);
    if (*did_you_mean(&near).text && signature_find_input(&feeder->model->signature, near.best) < 0)
        sink_printf(feeder->engine->warnings, "%s has '%s', which is not used; did you mean '%s'?",
                    file->path, near.best, optional);
}

static bool take_optional_inputs(Feeder *feeder, Error *error) {
    const Signature *signature = &feeder->model->signature;
    Arena *arena = &feeder->data.arena;
    int known = feeder->request.bound.count;
    for (const InputSpec *input = signature->inputs.items; input < END_OF(signature->inputs); input++) {
        double value;
        if (input->sets_dim && !has_tensor(&feeder->data, input->tensor.name))
            warn_of_misspelling(feeder, input->tensor.name);
        if (!input->sets_dim || !has_tensor(&feeder->data, input->tensor.name) ||
            !dims_get(&feeder->model->dims, input->sets_dim, &value) || value != 0)
            continue;
        if (!feeder->data.in_memory && engine_sets_dim(feeder->engine, input->sets_dim))
            return FAIL(error, "%s has '%s', which contradicts -D %s=0", feeder->data.path,
                        input->tensor.name, input->sets_dim);
        VEC_PUSH(arena, feeder->request.bound, (DimSetting){arena_string(arena, input->sets_dim), "1"});
    }
    return feeder->request.bound.count == known || lower_again(feeder, error);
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
    return !feeder->request.bound.count || lower_again(feeder, error);
}

static bool open_buckets(Feeder *feeder, Error *error) {
    if (!buckets_open(&feeder->buckets, &feeder->data, &feeder->model->signature, error)) return false;
    if (!feeder->buckets.dim) return true;
    const char *dim = feeder->buckets.dim;
    Request longest = feeder_request(feeder, feeder->batch);
    feeder->length = bucket_for(&feeder->buckets, NULL, 0);
    Request shortest = feeder_request(feeder, feeder->batch);
    feeder->length = 0;
    Error cause = {0};
    Model *whole = engine_lower(feeder->engine, &longest, &cause);
    Model *model = whole ? engine_lower(feeder->engine, &shortest, &cause) : NULL;
    if (!model || !has_same_params(&model->signature, &feeder->model->signature)) {
        sink_printf(feeder->engine->warnings,
                    "the model's shapes depend on %s, so short rows keep their padding", dim);
        feeder->buckets.dim = NULL;
    } else if (!check_same_model(whole->builder.graph, model->builder.graph, dim, ANY_AXES, &cause)) {
        sink_printf(feeder->engine->warnings, "%s, so short rows keep their padding", cause.message);
        feeder->buckets.dim = NULL;
    }
    model_free(whole);
    model_free(model);
    return true;
}

static bool check_text(const Feeder *feeder, Error *error) {
    const Engine *engine = feeder->engine;
    for (const Shard *shard = feeder->data.shards.items; shard < END_OF(feeder->data.shards); shard++)
        if (shard->file.text)
            return check_text_suits(feeder->model, shard->file.path, &engine->weights, engine->warnings,
                                    error);
    return true;
}

static DataUse use_for(const Request *request) {
    if (request->goal == GOAL_TRAIN) return TRAINING_DATA;
    return request->summary ? EVALUATION_DATA : ALL_DATA;
}

static bool prepare_for_data(Feeder *feeder, Error *error) {
    if (!take_optional_inputs(feeder, error) ||
        !dataset_match(&feeder->data, &feeder->model->signature, find_needed_inputs(feeder->model), error) ||
        !check_text(feeder, error) || !bind_dims(feeder, error) ||
        !dataset_fit(&feeder->data, &feeder->model->signature, error))
        return false;
    feeder->batch = feeder->data.batched ? min64(feeder->model->signature.batch_size, feeder->data.rows) : 1;
    feeder->rows = NEW_ARRAY(&feeder->data.arena, int64_t, max64(feeder->model->signature.batch_size, 1));
    feeder->early_rows = NEW_ARRAY(&feeder->data.arena, int64_t, feeder->batch);
    if (feeder->data.use != ALL_DATA && !open_buckets(feeder, error)) return false;
    feeder->full = feeder_program(feeder, feeder->batch, error);
    return feeder->full;
}

bool feeder_open(Feeder *feeder, Engine *engine, const char *path, Request request, Error *error) {
    *feeder = (Feeder){engine, request, engine_lower(engine, &request, error)};
    return feeder->model && dataset_open(&feeder->data, path, use_for(&request), engine->warnings, error) &&
           prepare_for_data(feeder, error);
}

bool feeder_open_tensors(Feeder *feeder, Engine *engine, const char *name, const StoredTensors *tensors,
                         Request request, Error *error) {
    *feeder = (Feeder){engine, request, engine_lower(engine, &request, error)};
    return feeder->model && dataset_of_tensors(&feeder->data, name, tensors, use_for(&request), error) &&
           prepare_for_data(feeder, error);
}

void feeder_close(Feeder *feeder) {
    dataset_close(&feeder->data);
    model_free(feeder->model);
}

Request feeder_request(Feeder *feeder, int64_t count) {
    Arena *arena = &feeder->data.arena;
    Request request = feeder->request;
    request.batch = feeder->data.batched ? count : 0;
    request.bound.capacity = request.bound.count; // so that adding to it makes a copy
    if (feeder->length)
        VEC_PUSH(arena, request.bound,
                 (DimSetting){feeder->buckets.dim, arena_format(arena, "%" PRId64, feeder->length)});
    return request;
}

static const Variant *find_variant(const Feeder *feeder, int64_t count) {
    for (const Variant *v = feeder->variants.items; v < END_OF(feeder->variants); v++)
        if (v->count == count && v->length == feeder->length) return v;
    return NULL;
}

// Where kernels cannot be compiled, a plan's own batch size may serve for a smaller one.
static Executable *load_padded(Feeder *feeder, const Request *request) {
    Error ignored = {0};
    Model *smaller = request->goal == GOAL_FORWARD && !request->summary && request->batch &&
                             request->batch < feeder->model->signature.batch_size
                         ? engine_lower(feeder->engine, request, &ignored)
                         : NULL;
    bool may = smaller &&
               may_pad_batch(smaller->builder.graph, feeder->model->builder.graph, &feeder->model->signature);
    model_free(smaller);
    return may ? engine_load(feeder->engine, &feeder->request, &ignored) : NULL;
}

Executable *feeder_program(Feeder *feeder, int64_t count, Error *error) {
    if (find_variant(feeder, count)) return find_variant(feeder, count)->executable;
    Request request = feeder_request(feeder, count);
    Error cause = {0};
    Variant variant = {count, feeder->length, count, engine_load(feeder->engine, &request, &cause)};
    if (cause.status == STATUS_ENVIRONMENT)
        variant = (Variant){count, 0, feeder->model->signature.batch_size, load_padded(feeder, &request)};
    if (variant.executable) {
        VEC_PUSH(&feeder->data.arena, feeder->variants, variant);
        return variant.executable;
    }
    *error = cause;
    if (request.batch && request.batch != feeder->model->signature.batch_size)
        error_append(error,
                     "\nnote: while compiling for the last batch of %s, which has %" PRId64
                     " row%s; `tpcc compile --also-batch %" PRId64 "` does that ahead",
                     feeder->data.path, count, plural(count), count);
    return NULL;
}

Shape feeder_result_shape(const Feeder *feeder, int64_t count, int result) {
    const Variant *variant = find_variant(feeder, count);
    Shape shape = variant->executable->program->results.items[result].tensor.shape;
    return variant->padded == count ? shape : shape_with(shape, 0, shape.dims[0] / variant->padded * count);
}

// A batch that cannot be read now is read again in its turn, and reported then.
static void read_early(void *context) {
    Feeder *feeder = context;
    Error later = {0};
    feeder->has_early = feeder->look_ahead(feeder->context, feeder->early_rows) &&
                        feeder_read(feeder, feeder->full, feeder->early_rows, feeder->batch, &later);
}

static bool row_holds(Feeder *feeder, int64_t row, int64_t wanted) {
    const Signature *signature = &feeder->model->signature;
    bool found = false;
    for (int i = 0; i < signature->inputs.count && !found; i++) {
        const Column *column = &feeder->data.columns[i];
        if (!column->batched || !dtype_is_integer(signature->inputs.items[i].tensor.dtype)) continue;
        int64_t *values = must_realloc(NULL, (size_t)column->row_size * sizeof *values);
        bool read =
            dataset_read(&feeder->data, i, I64, &row, 1, column->row_size, (char *)values, &(Error){0});
        for (int64_t j = 0; read && j < column->row_size; j++) found |= values[j] == wanted;
        free(values);
    }
    return found;
}

// By the index's position, if the indices still have the batch's rows, and otherwise by its value.
static void name_the_row(Feeder *feeder, const IndexCheck *check, Fault fault, int64_t count, Error *error) {
    bool has_rows = check->shape.rank && check->shape.dims[0] == count && fault.position >= 0;
    int64_t place = has_rows ? fault.position / (shape_size(check->shape) / count) : 0;
    while (!has_rows && place < count && !row_holds(feeder, feeder->rows[place], fault.value)) place++;
    if (place == count || !feeder->data.batched) return;
    const Shard *shard = shard_of_row(&feeder->data, feeder->rows[place]);
    error_append(error, " (row %" PRId64 " of %s, counting from 0)", feeder->rows[place] - shard->first_row,
                 shard->file.path);
}

const Executable *feeder_run(Feeder *feeder, int64_t count, StepSettings *settings, Error *error) {
    if (feeder->buckets.dim) feeder->length = bucket_for(&feeder->buckets, feeder->rows, count);
    Executable *executable = feeder_program(feeder, count, error);
    if (!executable) return NULL;
    int64_t padded = find_variant(feeder, count)->padded;
    for (int64_t i = count; i < padded; i++) feeder->rows[i] = feeder->rows[count - 1];
    bool full = count == feeder->batch && padded == count && !feeder->buckets.dim,
         early = full && feeder->has_early &&
                 !memcmp(feeder->rows, feeder->early_rows, (size_t)count * sizeof(int64_t));
    feeder->has_early = false;
    if (!early && !feeder_read(feeder, executable, feeder->rows, padded, error)) return NULL;
    if (full && feeder->look_ahead) feeder->engine->device->errand = (Errand){read_early, feeder};
    if (engine_step(feeder->engine, executable, settings, error)) return executable;
    int fault = executable_fault(executable);
    if (fault >= 0)
        name_the_row(feeder, &executable->program->checks.items[fault], executable->faults[fault], padded,
                     error);
    return NULL;
}

static bool following_rows(void *context, int64_t *rows) {
    const Feeder *feeder = context;
    for (int64_t i = 0; i < feeder->batch; i++) rows[i] = feeder->rows[i] + feeder->batch;
    return rows[feeder->batch - 1] < feeder->data.rows;
}

const Executable *feeder_run_in_order(Feeder *feeder, int64_t index, uint64_t seed, int64_t *count,
                                      Error *error) {
    int64_t first = index * feeder->batch;
    *count = min64(feeder->batch, feeder->data.rows - first);
    for (int64_t i = 0; i < *count; i++) feeder->rows[i] = first + i;
    feeder->look_ahead = following_rows;
    feeder->context = feeder;
    return feeder_run(feeder, *count, &(StepSettings){.seed = hash_combine(seed, (uint64_t)index)}, error);
}

#include "train/batches.h"

#include <string.h>

#include "runtime/random.h"

static bool open_maker(Batches *batches, Error *error) {
    Model *model = engine_lower(batches->engine, &(Request){batches->request.goal}, error);
    if (!model) return false;
    int64_t wanted = batches->request.batch ? batches->request.batch : max64(model->signature.batch_size, 1);
    model_free(model);
    batches->request.batch = 0; // the batch dim is the maker's to choose, since it may pack rows together
    batches->rows = batches->maker.rows;
    batches->batch = min64(wanted, batches->rows);
    batches->chosen = NEW_ARRAY(&batches->arena, int64_t, batches->batch);
    return true;
}

static bool open_feeder(Batches *batches, const DataSource *source, Error *error) {
    Feeder *feeder = &batches->feeder;
    bool ok = source->path ? feeder_open(feeder, batches->engine, source->path, batches->request, error)
                           : feeder_open_tensors(feeder, batches->engine, source->name, &source->tensors,
                                                 batches->request, error);
    batches->rows = feeder->data.rows;
    batches->batch = feeder->batch;
    batches->chosen = feeder->rows;
    return ok;
}

bool batches_open(Batches *batches, Engine *engine, const DataSource *source, Request request, Error *error) {
    *batches = (Batches){.engine = engine, .request = request, .maker = source->maker};
    batches->request.batch = source->batch;
    return source->maker.make ? open_maker(batches, error) : open_feeder(batches, source, error);
}

void batches_close(Batches *batches) {
    feeder_close(&batches->feeder);
    arena_free(&batches->arena);
}

bool batches_load_last(Batches *batches, int64_t row, Error *error) {
    int64_t last_count = (batches->rows - row - 1) % batches->batch + 1;
    return batches->maker.make || feeder_program(&batches->feeder, last_count, error);
}

static uint64_t order_of_epoch(uint64_t seed, int64_t epoch) {
    return hash_combine(random_stream(seed, "shuffle"), (uint64_t)epoch);
}

int64_t shuffled_row(uint64_t seed, int64_t epoch, int64_t place, int64_t rows) {
    return shuffled_index(place, rows, order_of_epoch(seed, epoch));
}

static void choose_rows(const Batches *batches, Place place, int64_t count, int64_t *rows) {
    const Buckets *buckets = &batches->feeder.buckets;
    uint64_t order = order_of_epoch(place.seed, place.epoch);
    if (place.shuffled && buckets->dim) {
        shuffle_by_length(buckets, batches->batch, order, place.row, count, rows);
        return;
    }
    for (int64_t i = 0; i < count; i++)
        rows[i] = place.shuffled ? shuffled_index(place.row + i, batches->rows, order) : place.row + i;
}

static bool look_ahead(void *context, int64_t *rows) {
    const Batches *batches = context;
    bool is_full = batches->next.row + batches->batch <= batches->rows;
    if (is_full) choose_rows(batches, batches->next, batches->batch, rows);
    return is_full;
}

static int64_t tokens_fed(const Feeder *feeder, int64_t count) {
    int ids = signature_find_input(&feeder->model->signature, TOKENS_INPUT);
    if (ids < 0) return 0;
    return count * (feeder->length ? feeder->length : feeder->data.columns[ids].row_size);
}

static bool run_fed(Batches *batches, bool more, StepSettings *settings, Batch *batch, Error *error) {
    Feeder *feeder = &batches->feeder;
    feeder->look_ahead = more ? look_ahead : NULL;
    feeder->context = batches;
    if (!feeder_run(feeder, batch->rows, settings, error)) return false;
    batch->executable = feeder_program(feeder, batch->rows, error);
    batch->tokens = tokens_fed(feeder, batch->rows);
    return true;
}

static int64_t tokens_taken(const Program *program) {
    for (const Port *input = program->inputs.items; input < END_OF(program->inputs); input++)
        if (!strcmp(input->tensor.name, TOKENS_INPUT)) return shape_size(whole_shape(input));
    return 0;
}

static bool run_made(Batches *batches, int64_t epoch, StepSettings *settings, Batch *batch, Error *error) {
    const BatchMaker *maker = &batches->maker;
    batches->made = batches->request;
    batch->executable = maker->make(maker->context, batches->chosen, batch->rows, epoch, &batches->made);
    if (!all_ranks_succeed(batches->engine->device->ranks, batch->executable, error) || !batch->executable)
        return false;
    batch->tokens = tokens_taken(batch->executable->program);
    return engine_step(batches->engine, batch->executable, settings, error);
}

bool batches_run(Batches *batches, Place place, bool more, StepSettings *settings, Batch *batch,
                 Error *error) {
    *batch = (Batch){.rows = min64(batches->batch, batches->rows - place.row)};
    choose_rows(batches, place, batch->rows, batches->chosen);
    batches->next = place;
    batches->next.row += batch->rows;
    if (batches->next.row == batches->rows) {
        batches->next.epoch++;
        batches->next.row = 0;
    }
    return batches->maker.make ? run_made(batches, place.epoch, settings, batch, error)
                               : run_fed(batches, more, settings, batch, error);
}

Request batches_latest_request(Batches *batches, const Batch *batch) {
    return batches->maker.make ? batches->made : feeder_request(&batches->feeder, batch->rows);
}

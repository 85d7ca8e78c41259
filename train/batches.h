// The rows of a run or an evaluation, batch by batch, wherever they come from.
#pragma once

#include "engine/feeder.h"

// A caller's own way to make batches.
typedef struct {
    // Adds the batch's dims to the request, and returns that program with its inputs written, or NULL.
    Executable *(*make)(void *context, const int64_t *rows, int64_t count, int64_t epoch, Request *request);
    void *context;
    int64_t rows;
} BatchMaker;

// One of a path, tensors and a maker.
typedef struct {
    const char *path;
    StoredTensors tensors;
    BatchMaker maker;
    const char *name; // in messages, if there is no path
    int64_t batch;    // in rows; 0 for the model's
} DataSource;

static inline bool has_data(const DataSource *source) {
    return source->path || source->tensors.count || source->maker.make;
}

// Where a batch begins. Its rows follow from this alone, which is what lets a run resume.
typedef struct {
    int64_t epoch, row;
    bool shuffled;
    uint64_t seed;
} Place;

// The row at that place of a shuffled epoch, unless rows are sorted by length.
int64_t shuffled_row(uint64_t seed, int64_t epoch, int64_t place, int64_t rows);

typedef struct {
    Arena arena;
    Engine *engine;
    Request request;
    int64_t rows, batch; // the last batch may be smaller
    int64_t *chosen;     // the rows of the batch in hand
    Place next;
    Feeder feeder; // unless there is a maker
    BatchMaker maker;
    Request made; // for the maker's latest batch
} Batches;

// One that has run.
typedef struct {
    Executable *executable; // whose results stay until anything else runs or loads
    int64_t rows, tokens;
} Batch;

// Close it after a failure too.
MUST_USE bool batches_open(Batches *batches, Engine *engine, const DataSource *source, Request request,
                           Error *error);
void batches_close(Batches *batches);
// Compiles ahead for the last batch of an epoch that goes on from `row`.
MUST_USE bool batches_load_last(Batches *batches, int64_t row, Error *error);
// `more` says that the next batch will follow, so that a GPU may get it early.
MUST_USE bool batches_run(Batches *batches, Place place, bool more, StepSettings *settings, Batch *batch,
                          Error *error);
Request batches_latest_request(Batches *batches, const Batch *batch);

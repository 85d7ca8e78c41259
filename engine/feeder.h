// Takes a data file through one kind of program, batch by batch.
#pragma once

#include "engine/engine.h"
#include "runtime/buckets.h"

typedef struct {
    int64_t count, length;
    int64_t padded; // the rows that it takes, the last of `count` being repeated
    Executable *executable;
} Variant;

typedef struct {
    Engine *engine;
    Request request; // with the dims that the file binds
    Model *model;    // at those dims
    Dataset data;
    int64_t batch;   // rows in every batch but perhaps the last
    Buckets buckets; // only where the results are a loss and metrics
    int64_t length;  // that the last batch was cut to, or 0
    Executable *full;
    VEC(Variant) variants;
    int64_t *rows; // the caller puts the next batch's row numbers here
    // Optional. Writes the rows of the batch after that one, if it will be a full one, so that a GPU can get
    // it early.
    bool (*look_ahead)(void *context, int64_t *rows);
    void *context;
    int64_t *early_rows; // those that `full` has been given already, if `has_early`
    bool has_early;
} Feeder;

// Loads the program for full batches. Close it after a failure too.
MUST_USE bool feeder_open(Feeder *feeder, Engine *engine, const char *path, Request request, Error *error);
// The same for tensors in memory. `name` stands for a path in messages.
MUST_USE bool feeder_open_tensors(Feeder *feeder, Engine *engine, const char *name,
                                  const StoredTensors *tensors, Request request, Error *error);
void feeder_close(Feeder *feeder);
static inline int64_t feeder_batches(const Feeder *feeder) {
    return ceil_div(feeder->data.rows, feeder->batch);
}
static inline int64_t feeder_last_count(const Feeder *feeder) {
    return (feeder->data.rows - 1) % feeder->batch + 1;
}
// The request and the program for a batch of `count` rows, cut as the last one was.
Request feeder_request(Feeder *feeder, int64_t count);
Executable *feeder_program(Feeder *feeder, int64_t count, Error *error);
// The shape of that result's part which is not padding.
Shape feeder_result_shape(const Feeder *feeder, int64_t count, int result);
// read_batch.c: fills the program's inputs from those rows of the data. It fails on all ranks or on none.
MUST_USE bool feeder_read(Feeder *feeder, Executable *executable, const int64_t *rows, int64_t count,
                          Error *error);
// Runs the first `count` of `feeder->rows`. Returns the executable, whose results stay until anything else
// runs or loads.
const Executable *feeder_run(Feeder *feeder, int64_t count, StepSettings *settings, Error *error);
// Runs batch `index` of the file, in its own order. Its random draws follow from that index and the seed.
const Executable *feeder_run_in_order(Feeder *feeder, int64_t index, uint64_t seed, int64_t *count,
                                      Error *error);

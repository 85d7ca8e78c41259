// A training run's whole state in one safetensors file. Tensors are whole and named, so the file does not
// depend on how the run was compiled. docs/files.md has the format.
#pragma once

#include "model/signature.h"
#include "runtime/base_weights.h"
#include "runtime/curve.h"
#include "runtime/loss_scale.h"

enum { CHECKPOINT_FORMAT_VERSION = 2 };

#define PARAM_PREFIX "param/"

// Something about the model or the data that must be the same when the run resumes.
typedef struct {
    const char *key, *value;
    const char *what;       // for a message; NULL if the value is worth showing
    const char *former_key; // under which earlier releases saved it; may be NULL
} Fact;

// A VEC of them, and one thing more.
typedef struct {
    Fact *items;
    int count, capacity;
    Strings base_weights; // as --weights gives them; not saved, but held against the frozen parameters
} Facts;

// With the seed, this fixes the rest of the run: every random number is a function of seed and position.
typedef struct {
    int64_t step;  // steps done
    int64_t epoch; // from 0
    int64_t row;   // rows of this epoch done
    int64_t data_rows;
    int64_t first_step, first_epoch; // those done before the run began, which only a library's caller has
    int64_t seed, shuffle;
    LossScaler *scaler;
    Strings sum_names; // the loss and the metrics,
    double *sums;      // each summed over this epoch's rows so far
    Curve curve;
    double best_loss; // the lowest that an evaluation has given, if `best_step` is not 0
    int64_t best_step;
    Facts facts;
    Base *base; // optional: what a save leaves out. Loading adds what the checkpoint left out.
} Progress;

MUST_USE bool checkpoint_save(const char *path, const Signature *signature, Device *device,
                              const Progress *progress, Error *error);
// `progress->sum_names` says which sums to read. What has changed since the save is listed in `changes`, for
// the caller to judge. If that is NULL, rescaled adapters are refused, and the rest draws a warning. Unless
// the device itself fails, a failure changes neither it nor `progress`.
MUST_USE bool checkpoint_load(const char *path, const Signature *signature, Device *device,
                              Progress *progress, Text *changes, Error *error);

// Sees the saved progress, once the changes are listed and before anything is loaded. It sets the error if
// it refuses.
typedef struct {
    bool (*accepts)(void *context, const Progress *saved, const Text *changes);
    void *context;
} CheckpointJudge;

MUST_USE bool checkpoint_load_if(const char *path, const Signature *signature, Device *device,
                                 Progress *progress, Text *changes, CheckpointJudge judge, Error *error);

bool is_checkpoint(const TensorFile *file);
// Checks an open checkpoint, and leaves only its parameters in view, under their own names.
MUST_USE bool checkpoint_as_weights(TensorFile *file, Error *error);

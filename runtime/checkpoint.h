// A training run's whole state in one safetensors file. Tensors are whole and named, so the file does not
// depend on how the run was compiled. docs/files.md has the format.
#pragma once

#include "model/signature.h"
#include "runtime/curve.h"
#include "runtime/loss_scale.h"

enum { CHECKPOINT_FORMAT_VERSION = 2 };

// Something about the model or the data that must be the same when the run resumes.
typedef struct {
    const char *key, *value;
    const char *what; // for a message; NULL if the value is worth showing
} Fact;

typedef VEC(Fact) Facts;

// With the seed, this fixes the rest of the run: every random number is a function of seed and position.
typedef struct {
    int64_t step;  // steps done
    int64_t epoch; // from 0
    int64_t row;   // rows of this epoch done
    int64_t data_rows;
    int64_t seed, shuffle;
    LossScaler *scaler;
    Strings sum_names; // the loss and the metrics,
    double *sums;      // each summed over this epoch's rows so far
    Curve curve;
    double best_loss; // the lowest that an evaluation has given, if `best_step` is not 0
    int64_t best_step;
    Facts facts;
} Progress;

MUST_USE bool checkpoint_save(const char *path, const Signature *signature, Device *device,
                              const Progress *progress, Error *error);
// `progress->sum_names` says which sums to read. Facts that differ from the file's are listed in `changes`.
MUST_USE bool checkpoint_load(const char *path, const Signature *signature, Device *device,
                              Progress *progress, Text *changes, Error *error);

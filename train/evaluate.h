// The loss and the metrics of any number of batches, as if they were one.
#pragma once

#include "train/batches.h"

// With `counts_tokens`, a language model also gets its perplexity and token accuracy, which take more work.
Request evaluation_request(bool counts_tokens);

// Sums over the batches so far. A zeroed one is empty and ready.
typedef struct {
    Arena arena;
    Strings names; // of the loss and the metrics, as the model has them
    Map sums;      // by the name of a program's result
    int64_t batches, rows;
} Tally;

// `ran` has just run an evaluation_request on `rows` rows.
void tally_add(Tally *tally, const Executable *ran, int64_t rows);
void tally_free(Tally *tally);

typedef struct {
    Strings names;  // "loss", and then the metrics
    double *values; // one for each
    int64_t rows;
    bool has_tokens; // the rest is of a language model, if the request counted its tokens
    int64_t tokens;
    double perplexity, token_accuracy; // NaN if there are no tokens
} Scores;

// After at least one batch. The result lives in `arena`.
Scores tally_scores(Tally *tally, Arena *arena);

// Runs, in order, all the batches of data that was opened with an evaluation_request.
MUST_USE bool evaluate_batches(Batches *batches, Arena *arena, Scores *scores, Error *error);

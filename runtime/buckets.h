// Rows of uneven length, padded at the end. A batch is cut to one of a few lengths, so that few programs
// serve.
#pragma once

#include "runtime/dataset.h"

// A file that has this tensor says that the loss does not depend on what follows each row's length.
#define LENGTHS_TENSOR "tpcc.lengths"

typedef struct {
    const char *dim; // that the rows' second axis has; NULL if they are not to be cut
    int64_t longest, rows;
    int32_t *lengths;
} Buckets;

// The data must have been fitted to the signature.
MUST_USE bool buckets_open(Buckets *buckets, Dataset *data, const Signature *signature, Error *error);
int64_t bucket_for(const Buckets *buckets, const int64_t *rows, int64_t count);
// Places [first, first + count) of a shuffled order in which each batch has rows of similar length.
void shuffle_by_length(const Buckets *buckets, int64_t batch, uint64_t order, int64_t first, int64_t count,
                       int64_t *rows);

// Weights that transformers puts together as it loads them: experts that are stored one by one, MXFP4 blocks,
// and FP8 with a scale for each square. docs/experts.md has the layouts.
#pragma once

#include "runtime/files/tensor_file.h"

typedef struct Assembly {
    enum { STACKED, FROM_MXFP4, FROM_SCALED_FP8 } kind;
    VEC(const StoredTensor *) parts; // end to end, or the values and then their scales
} Assembly;

// The tensor that a model knows by that name, however the file has it. NULL if it is absent, or its parts do
// not fit each other.
const StoredTensor *weight_find(TensorFile *file, const char *name);

// As tensor_read and tensor_release, for a tensor that has an assembly.
MUST_USE bool read_assembled(const StoredTensor *tensor, int64_t first, int64_t count, DType dtype, char *to,
                             Error *error);
void release_assembled(const StoredTensor *tensor, int64_t first, int64_t count);

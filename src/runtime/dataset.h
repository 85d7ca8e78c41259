// A file of inputs seen as rows: named tensors, one unnamed array, or a token stream cut into windows.
#pragma once

#include "base/signature.h"
#include "runtime/files/tensor_file.h"

// Where one input comes from.
typedef struct {
    const StoredTensor *tensor; // NULL for an input that is not needed
    bool batched;
    int64_t row_size; // elements
    int64_t shift;    // `targets` is the stream one token later
} Column;

typedef struct {
    TensorFile file;
    bool stream;
    int64_t rows;    // 1 when no needed input is batched
    bool batched;    // some needed input is
    Column *columns; // one for each of the model's inputs
} Dataset;

// Finds a tensor for each input that is `needed`. Close it after a failure too.
MUST_USE bool dataset_open(Dataset *data, const char *path, const Signature *signature, const bool *needed,
                           Error *error);
// Checks the shapes against the signature, once the file has bound the dims, and counts the rows.
MUST_USE bool dataset_fit(Dataset *data, const Signature *signature, Error *error);
// The first `size` elements of each row.
MUST_USE bool dataset_read(const Dataset *data, int input, DType dtype, const int64_t *rows, int64_t count,
                           int64_t size, char *to, Error *error);
// Says that rows [first, first + count) will not be read again soon.
void dataset_release(const Dataset *data, const Signature *signature, int64_t first, int64_t count);
void dataset_close(Dataset *data);

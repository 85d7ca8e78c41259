// A file of inputs, a folder of them, or tensors in memory, seen as rows: named tensors, one unnamed array,
// or a token stream cut into windows.
#pragma once

#include "model/signature.h"
#include "runtime/files/tensor_file.h"
#include "runtime/shards.h"

// How one input is read.
typedef struct {
    const StoredTensor *tensor; // in the first shard; NULL for an input that is not needed
    bool batched;
    int64_t row_size; // elements
    int64_t shift;    // `targets` is the stream one token later
} Column;

typedef struct {
    TensorFile file;
    const StoredTensor **tensors; // one for each of the model's inputs
    int64_t first_row, rows;
} Shard;

typedef struct {
    Arena arena;
    const char *path;
    DataUse use;
    VEC(Shard) shards;
    bool stream, in_memory;
    int64_t rows;    // 1 when no needed input is batched
    bool batched;    // some needed input is
    Column *columns; // one for each of the model's inputs
} Dataset;

// Close it after a failure too.
MUST_USE bool dataset_open(Dataset *data, const char *path, DataUse use, Sink warnings, Error *error);
// The same for tensors whose values outlive it. `name` stands for a path in messages.
MUST_USE bool dataset_of_tensors(Dataset *data, const char *name, const StoredTensors *tensors, DataUse use,
                                 Error *error);
// Finds a tensor for each input that is `needed`.
MUST_USE bool dataset_match(Dataset *data, const Signature *signature, const bool *needed, Error *error);
// Checks the shapes against the signature, once the file has bound the dims, and counts the rows.
MUST_USE bool dataset_fit(Dataset *data, const Signature *signature, Error *error);
const Shard *shard_of_row(const Dataset *data, int64_t row);
// The first `size` elements of each row.
MUST_USE bool dataset_read(const Dataset *data, int input, DType dtype, const int64_t *rows, int64_t count,
                           int64_t size, char *to, Error *error);
// Of one input's values, however they are stored. Large data is sampled.
MUST_USE bool dataset_checksum(const Dataset *data, int input, uint32_t *sum, Error *error);
void dataset_close(Dataset *data);

// Writing safetensors files. Declare every tensor, begin, and then write the pieces in any order.
#pragma once

#include "base/files.h"
#include "model/shape.h"

typedef struct {
    TensorSpec tensor;
    int64_t offset;
} DeclaredTensor;

typedef struct {
    const char *key, *value;
} HeaderNote;

// A zeroed writer is ready.
typedef struct {
    Arena arena;
    VEC(DeclaredTensor) tensors;
    VEC(HeaderNote) notes;
    NewFile file;
} TensorWriter;

// Returns the tensor's number.
int writer_declare(TensorWriter *writer, TensorSpec tensor);
PRINTF_LIKE(3) void writer_note(TensorWriter *writer, const char *key, const char *format, ...);
void writer_long_note(TensorWriter *writer, const char *key, const char *value);
// Adds a checksum of the header, for check_seal.
void writer_seal(TensorWriter *writer);
MUST_USE bool writer_begin(TensorWriter *writer, const char *path, Error *error);
// Gives the file its full size at once. Hosts that share a file may otherwise zero each other's ends of a
// page.
MUST_USE bool writer_set_size(TensorWriter *writer, Error *error);
MUST_USE bool writer_put(TensorWriter *writer, int tensor, int64_t byte_offset, const void *data,
                         int64_t bytes, Error *error);
// Publishes the file if `complete`, and frees the writer either way.
MUST_USE bool writer_finish(TensorWriter *writer, bool complete, Error *error);

typedef enum { SEAL_ABSENT, SEAL_BROKEN, SEAL_INTACT } Seal;
Seal check_seal(Bytes header);
// Fills in the checksum, if the header has a place for one.
void seal_header(char *header, size_t length);

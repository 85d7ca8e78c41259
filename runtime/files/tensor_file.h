// Reading tensors from safetensors files and folders, .npy and .npz, converting them on the way.
#pragma once

#include "base/files.h"
#include "base/json.h"
#include "base/map.h"
#include "model/shape.h"

#define INDEX_NAME "model.safetensors.index.json"

typedef enum {
    STORED_UNSUPPORTED,
    STORED_BOOL,
    STORED_INT,
    STORED_UINT,
    STORED_FLOAT,
    STORED_BF16
} StoredKind;

typedef struct {
    const char *name, *file;
    Shape shape;
    const char *type_name; // as the file spells it
    StoredKind kind;
    int width; // bytes
    bool big_endian, column_major;
    bool mapped;      // `data` points into a mapped file
    const char *data; // NULL if it is read from its file each time, by the next two
    int64_t offset;
    FileStamp stamp;
    const char *name_in_file;        // if it is shown under another
    bool is_of_base;                 // its file is the base of the one that shows it
    const struct Assembly *assembly; // of one that has no data, and is made of others
} StoredTensor;

typedef VEC(StoredTensor) StoredTensors;

typedef struct TensorFile {
    Arena arena;
    const char *path;
    VEC(StoredTensor *) tensors;
    Map by_name;
    bool unnamed;         // one array, or plain bytes
    bool tokens;          // so it can only be a stream
    bool text;            // whose tokens are its bytes
    const Json *metadata; // this and the next are of a safetensors file
    Bytes header;
    VEC(Bytes) mappings;
    VEC(struct TensorFile *) others; // whose tensors it shows; they close with it
    const char *why_unassembled;     // set by weight_find, where a weight's parts do not fit each other
} TensorFile;

// Data may also be text or a .bin of tokens. Large data, and any shard, takes no memory until it is read.
typedef enum { AS_TENSORS, AS_DATA, AS_SHARD } Opening;

// Close it after a failure too.
MUST_USE bool tensor_file_open(TensorFile *file, const char *path, Opening as, Error *error);
void tensor_file_close(TensorFile *file);
// The PATH of a --weights [PREFIX=]PATH.
const char *weights_path(const char *given);
static inline const StoredTensor *tensor_find(const TensorFile *file, const char *name) {
    return map_get(&file->by_name, name);
}

// Elements [first, first + count) in row-major order. Floats round; a value that an integer type cannot hold
// fails.
MUST_USE bool tensor_read(const StoredTensor *tensor, int64_t first, int64_t count, DType dtype, void *to,
                          Error *error);

// Elements from `first` on, and where they go.
typedef struct {
    int64_t first;
    char *to;
} Run;

// The same for several runs of `size` elements, in ascending order, with few reads of the file.
MUST_USE bool tensor_read_runs(const StoredTensor *tensor, const Run *runs, int64_t count, int64_t size,
                               DType dtype, Error *error);
// One element, of a type that tensor_read takes, from a file opened AS_TENSORS.
double tensor_number(const StoredTensor *tensor, int64_t index);
// Says that those elements will not be read again soon, so that they stop counting as this process's memory.
void tensor_release(const StoredTensor *tensor, int64_t first, int64_t count);

static inline uint64_t little_endian(const char *bytes, int count) {
    uint64_t value = 0;
    for (int i = count - 1; i >= 0; i--) value = value << 8 | (unsigned char)bytes[i];
    return value;
}

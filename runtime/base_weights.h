// The base of a run with --adapters-only: the frozen tensors that its files leave out. Their metadata says
// where each one lies, with a checksum. docs/files.md has the format.
#pragma once

#include "runtime/files/safetensors.h"
#include "runtime/files/tensor_file.h"

typedef struct {
    const char *name;               // in the run
    const char *file, *stored_name; // in the base
    uint32_t sum;                   // of its bytes there
} BaseTensor;

// A zeroed one is empty and ready.
typedef struct {
    Arena arena;
    VEC(BaseTensor) tensors;
    Map names;
} Base;

void base_add(Base *base, const char *name, const StoredTensor *tensor);
// These two accept NULL, for no base.
bool base_has(const Base *base, const char *name);
void note_base(TensorWriter *writer, const Base *base);

bool has_base(const TensorFile *file);
// Brings the base's tensors into view, each under `prefix` and its name, and checks them. A base that has
// moved is looked for among `sources`, which are as --weights gives them.
MUST_USE bool attach_base(TensorFile *file, const char *prefix, const Strings *sources, Error *error);
// The same unchecked, and for as many of them as are still in place.
void peek_at_base(TensorFile *file);

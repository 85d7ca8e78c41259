// Filling and saving the store of weights.
#pragma once

#include "runtime/device.h"
#include "runtime/files/tensor_file.h"

typedef struct {
    const char *path;     // NULL to initialise every parameter
    Strings init_missing; // patterns for the parameters that the file may lack
    uint64_t seed;
    bool lenient; // a parameter that has no "init" is drawn from a normal of deviation 0.02
} WeightSource;
MUST_USE bool weights_load(const Signature *signature, const WeightSource *source, Device *device,
                           Sink warnings, Error *error);
MUST_USE bool weights_save(const Signature *signature, Device *device, const char *path, Error *error);
// Reads a whole tensor without leaving the file in memory.
MUST_USE bool read_whole_tensor(const StoredTensor *tensor, DType dtype, char *to, Error *error);
// If `source` is a Hugging Face folder, copies its config and tokenizer files to `folder`.
MUST_USE bool copy_hugging_face_files(const char *source, const char *folder, Error *error);

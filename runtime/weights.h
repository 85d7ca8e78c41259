// Filling and saving the store of weights.
#pragma once

#include "runtime/files/safetensors.h"
#include "runtime/files/tensor_file.h"
#include "runtime/stores.h"

typedef struct {
    Strings paths;        // each PATH or PREFIX=PATH, the later winning; none to initialise every parameter
    Strings init_missing; // patterns for the parameters that the files may lack
    uint64_t seed;
    bool lenient; // a parameter that has no "init" is drawn from a normal of deviation 0.02
} WeightSource;
MUST_USE bool weights_load(const Signature *signature, const WeightSource *source, Device *device,
                           Sink warnings, Error *error);
MUST_USE bool weights_save(const Signature *signature, Device *device, const char *path, Error *error);
// A PieceHandler that reads from a StoredTensor, without leaving the file in memory.
MUST_USE bool read_piece(void *stored_tensor, const StoreEntry *entry, Piece piece, Error *error);
// Every rank must call it. The first writes the file, after any notes that `writer` has, and all free their
// writers.
MUST_USE bool write_entries(Device *device, const StoreEntry *entries, int count, TensorWriter *writer,
                            const char *path, Error *error);
// The adapter that a saved weight has, going by the file's metadata.
Lora noted_lora(TensorFile *file, const char *weight);
// Copies the config and tokenizer files of the first Hugging Face folder among `sources`, if any.
MUST_USE bool copy_hugging_face_files(const Strings *sources, const char *folder, Error *error);

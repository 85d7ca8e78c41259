// Filling and saving the store of weights.
#pragma once

#include "runtime/base_weights.h"
#include "runtime/hugging_face_files.h"
#include "runtime/stores.h"

#define WEIGHTS_NAME "model.safetensors"
#define CHECKPOINT_NAME "checkpoint.safetensors"

typedef struct {
    Strings paths;        // each PATH or PREFIX=PATH, the later winning; none to initialise every parameter
    Strings init_missing; // patterns for the parameters that the files may lack
    uint64_t seed;
    bool lenient; // a parameter that has no "init" is drawn from a normal of deviation 0.02
} WeightSource;

// Unless the device itself fails, a failure leaves it as it was.
MUST_USE bool weights_load(const Signature *signature, const WeightSource *source, Device *device,
                           Sink warnings, Error *error);
MUST_USE bool weights_save(const Signature *signature, Device *device, const char *path, Error *error);
// The same, after any notes that `writer` has. It frees the writer. If `sources`, which are as --weights
// gives them, have a multimodal model, its other towers are saved too. Whatever is in `base`, unless that is
// NULL, is left out.
MUST_USE bool weights_write(const Signature *signature, Device *device, const Strings *sources,
                            const Base *base, TensorWriter *writer, const char *path, Error *error);
// Opens a file or a folder of weights with its base, or a checkpoint or peft's adapters as if they were one.
// Close it after a failure too.
MUST_USE bool weights_open(TensorFile *file, const char *path, Error *error);
// The same, but only if it needs a base, and without that.
bool open_if_adapters_alone(TensorFile *file, const char *path);
// Adds the frozen parameters that are on the device as `sources` have them, and the other towers there. Files
// in `run_folder` will be replaced, and so are no base. Every rank must call it.
MUST_USE bool find_base(const Signature *signature, Device *device, const Strings *sources,
                        const char *run_folder, Base *base, Error *error);
// The CRC-32 of each variable's values. Every rank must call it.
MUST_USE bool checksum_variables(Device *device, const Variable *variables, int count, uint32_t *sums,
                                 Error *error);
// Every rank must call it before it overwrites anything, so that either all load or none does.
MUST_USE bool all_ranks_can_load(Device *device, bool this_one_can, Error *error);
// The CRC-32 of the tensor's values in that type.
MUST_USE bool checksum_tensor(const StoredTensor *tensor, DType dtype, uint32_t *sum, Error *error);
// That of each parameter as `paths` would load it; -1 for one that is not frozen, or that they lack.
MUST_USE bool checksum_frozen_weights(const Signature *signature, const Strings *paths, int64_t *sums,
                                      Error *error);
// A PieceHandler that reads from a StoredTensor, without leaving the file in memory.
MUST_USE bool read_piece(void *stored_tensor, const Variable *variable, Piece piece, Error *error);
// Every rank must call it. The file has any notes of the first one's `writer`, and all free their writers.
MUST_USE bool write_variables(Device *device, const Variable *variables, int count, TensorWriter *writer,
                              const char *path, Error *error);
// The adapter that a saved weight has, going by the file's metadata.
Lora noted_lora(TensorFile *file, const char *weight);
void note_adapters(TensorWriter *writer, const Signature *signature);

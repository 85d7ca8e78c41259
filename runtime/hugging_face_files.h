// The config and the tokenizer, which travel with the weights of a Hugging Face model.
#pragma once

#include "base/files.h"
#include "model/signature.h"
#include "runtime/files/tensor_file.h"

typedef struct {
    const char *name, *path;
    Bytes contents;
} HuggingFaceFile;

typedef VEC(HuggingFaceFile) HuggingFaceFiles;

// Those of the first of `sources` that is a Hugging Face folder, or a checkpoint in one. There may be none.
MUST_USE bool read_hugging_face_files(const Strings *sources, Arena *arena, HuggingFaceFiles *files,
                                      Error *error);
// The folder must have its model.safetensors already, since the config is made to suit it.
MUST_USE bool write_hugging_face_files(const HuggingFaceFiles *files, const char *folder, Error *error);
// Does both.
MUST_USE bool copy_hugging_face_files(const Strings *sources, const char *folder, Error *error);
// Those that a data file carries in its metadata: the chat template that made it, and the stop tokens that go
// with that.
HuggingFaceFiles files_noted_in(const char *data_path, Arena *arena);
// If that folder has a multimodal config: its tensors that are not the model's, such as a vision tower's.
// transformers would otherwise load the saved folder with those at random. Close `file` afterwards.
StoredTensors find_other_towers(const Strings *sources, const Signature *signature, TensorFile *file);

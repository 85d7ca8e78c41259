// The readers of each format, which tensor_file_open chooses among.
#pragma once

#include "runtime/files/tensor_file.h"

MUST_USE bool tensor_file_add(TensorFile *file, StoredTensor tensor, size_t available, Error *error);
bool refuse_pickle(const char *path, Error *error);
MUST_USE bool read_safetensors(TensorFile *file, const char *path, Bytes contents, Error *error);
MUST_USE bool read_npy(TensorFile *file, const char *name, Bytes contents, bool mapped, Error *error);
MUST_USE bool read_npz(TensorFile *file, Bytes contents, Error *error);
MUST_USE bool read_token_bin(TensorFile *file, Bytes contents, Error *error);

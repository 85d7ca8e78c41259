// The files that a command reads and writes, gathered so that it never writes over what it reads.
#pragma once

#include "base/files.h"
#include "frontend/sources.h"
#include "runtime/files/tensor_file.h"

typedef struct {
    const char *path;
    const char *role; // for a message, as in "the data"
} UsedFile;

// A zeroed one is empty and ready. Each function that adds to it accepts a NULL path.
typedef struct {
    Arena arena;
    VEC(UsedFile) read, written;
} FileUses;

void will_read(FileUses *uses, const char *path, const char *role);
// A model's file and all that it includes.
void will_read_sources(FileUses *uses, Sources *sources);
// A file of tensors, or a folder with its shards, config and tokenizer.
void will_read_weights(FileUses *uses, const char *path, const char *role);
// A file, or a folder of shards.
void will_read_data(FileUses *uses, const char *path, const char *role);
void will_write(FileUses *uses, const char *path, const char *role);
// What a folder of weights gets: the tensors, and perhaps a config and a tokenizer.
void will_write_weights(FileUses *uses, const char *folder, bool with_config, const char *role);

// Refuses a file that would be written and is also read, or would be written twice. It frees `uses`.
MUST_USE bool check_file_uses(FileUses *uses, Error *error);

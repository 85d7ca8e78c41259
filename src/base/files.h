// Reading, mapping and atomically replacing files.
#pragma once

#include "base/error.h"
#include "base/text.h"

bool path_exists(const char *path);
bool path_is_folder(const char *path);
const char *path_join(Arena *arena, const char *folder, const char *name);
const char *path_folder(Arena *arena, const char *path);
const char *path_name(const char *path);
MUST_USE bool make_folders(const char *path, unsigned mode, Error *error);
// Removes a folder that holds only plain files.
void remove_folder(const char *path);

// The contents are followed by a NUL.
MUST_USE bool read_file(Arena *arena, const char *path, Bytes *contents, Error *error);
MUST_USE bool map_file(const char *path, Bytes *contents, Error *error);
void unmap_file(Bytes contents);
// Lets the pages behind part of a mapped file leave this process's memory.
void release_mapped(Bytes part);

// A file that appears under its name only once it is complete.
typedef struct {
    int descriptor;
    Text path, temporary;
} NewFile;

MUST_USE bool new_file_open(NewFile *file, const char *path, Error *error);
MUST_USE bool new_file_write(NewFile *file, int64_t offset, const void *data, size_t length, Error *error);
// Publishes the file if `complete`, and otherwise discards it. Returns whether it was published.
bool new_file_close(NewFile *file, bool complete, Error *error);
// Makes what was written survive a power cut; call it before new_file_close.
MUST_USE bool new_file_sync(NewFile *file, Error *error);
MUST_USE bool write_file(const char *path, Bytes contents, Error *error);

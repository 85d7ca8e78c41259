// Paths, and reading and mapping files.
#pragma once

#include "base/error.h"
#include "base/new_file.h"

bool path_exists(const char *path);
bool path_is_folder(const char *path);
const char *path_join(Arena *arena, const char *folder, const char *name);
const char *path_folder(Arena *arena, const char *path);
const char *path_name(const char *path);
// Absolute and free of links and dots, even where its end does not exist yet.
const char *path_resolve(Arena *arena, const char *path);
// Whether writing one would change the other, however they are spelled. Devices and pipes never do.
bool is_same_file(const char *a, const char *b);
MUST_USE bool make_folders(const char *path, unsigned mode, Error *error);
// Removes a folder that holds only plain files.
void remove_folder(const char *path);

// In byte order, without hidden ones.
MUST_USE bool list_folder(Arena *arena, const char *path, Strings *names, Error *error);
// Reports errno. A wrong path is the user's to fix; anything else is the environment's fault.
bool fail_io(Error *error, const char *action, const char *path);

// The contents are followed by a NUL. The first takes up to LARGEST_TEXT bytes.
MUST_USE bool read_file(Arena *arena, const char *path, Bytes *contents, Error *error);
MUST_USE bool read_file_up_to(Arena *arena, const char *path, int64_t limit, Bytes *contents, Error *error);

// Enough to tell that a file has been replaced or rewritten.
typedef struct {
    int64_t bytes, modified;
} FileStamp;

MUST_USE bool map_file(const char *path, Bytes *contents, Error *error);
MUST_USE bool map_file_start(const char *path, int64_t most, Bytes *start, FileStamp *stamp, Error *error);
void unmap_file(Bytes contents);
// Lets the pages behind part of a mapped file leave this process's memory.
void release_mapped(Bytes part);

// A file that is read in parts.
typedef struct {
    const char *path;
    int descriptor;
} OpenFile;

// Fails if the file is no longer as it was. Close it after a failure too.
MUST_USE bool reopen_file(OpenFile *file, const char *path, FileStamp stamp, Error *error);
MUST_USE bool read_file_part(const OpenFile *file, int64_t offset, int64_t bytes, void *to, Error *error);
void close_file(OpenFile *file);

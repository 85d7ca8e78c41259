// A file that appears under its name only once it is complete.
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef struct {
    int descriptor;
    Text path, temporary;
    bool durable;
    bool joined; // so another process publishes it
} NewFile;

MUST_USE bool new_file_open(NewFile *file, const char *path, Error *error);
// Opens the one that another process is writing for `path`, under that temporary name, if it is there.
MUST_USE bool new_file_join(NewFile *file, const char *path, const char *temporary_name);
MUST_USE bool new_file_set_size(NewFile *file, int64_t bytes, Error *error);
MUST_USE bool new_file_write(NewFile *file, int64_t offset, const void *data, size_t length, Error *error);
// Makes the file, and then its name, survive a power cut; call it before new_file_close.
MUST_USE bool new_file_sync(NewFile *file, Error *error);
// Publishes the file if `complete`, and otherwise discards it. Returns whether it was published.
bool new_file_close(NewFile *file, bool complete, Error *error);
MUST_USE bool write_file(const char *path, Bytes contents, Error *error);
// Whether it is the name of a file that is being written, or was when its process was killed.
bool is_partial_name(const char *name);

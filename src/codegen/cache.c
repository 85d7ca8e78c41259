#include "codegen/cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/embedded.h"
#include "base/files.h"

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

const char *cache_folder(Arena *arena, Error *error) {
    const char *folder = variable("TPCC_CACHE_DIR");
    if (!folder && variable("XDG_CACHE_HOME")) folder = path_join(arena, variable("XDG_CACHE_HOME"), "tpcc");
    if (!folder && variable("HOME")) folder = path_join(arena, variable("HOME"), ".cache/tpcc");
    Error cause = {.message = "HOME is not set"};
    // The entries are native code that tpcc will load, so others must not be able to write them.
    if (folder && make_folders(folder, 0700, &cause)) return folder;
    error_set(error, STATUS_ENVIRONMENT,
              "no place for the kernel cache: %s; set TPCC_CACHE_DIR to a folder that you can write",
              cause.message);
    return NULL;
}

// An entry is its contents and then their checksum.
bool cache_get(const char *folder, Digest key, Arena *arena, Bytes *contents) {
    Error missing = {0};
    uint32_t stored;
    if (!read_file(arena, path_join(arena, folder, digest_hex(key).text), contents, &missing) ||
        contents->length <= sizeof stored)
        return false;
    contents->length -= sizeof stored;
    memcpy(&stored, contents->data + contents->length, sizeof stored);
    return stored == checksum(0, contents->data, contents->length);
}

bool cache_put(const char *folder, Digest key, Bytes contents, Error *error) {
    Arena scratch = {0};
    uint32_t sum = checksum(0, contents.data, contents.length);
    NewFile file;
    bool ok = new_file_open(&file, path_join(&scratch, folder, digest_hex(key).text), error) &&
              new_file_write(&file, 0, contents.data, contents.length, error) &&
              new_file_write(&file, (int64_t)contents.length, &sum, sizeof sum, error);
    arena_free(&scratch);
    return new_file_close(&file, ok, error);
}

Digest digest_templates(const char *prefix) {
    Digest digest = {0};
    for (const EmbeddedFile *file = embedded_files; file->name; file++)
        if (starts_with(file->name, prefix) || starts_with(file->name, "shared/"))
            digest_add(&digest, file->contents);
    return digest;
}

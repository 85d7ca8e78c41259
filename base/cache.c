#include "base/cache.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/embedded.h"
#include "base/files.h"

static const char *variable(const char *name) {
    const char *value = getenv(name);
    return value && *value ? value : NULL;
}

static bool is_trusted(uid_t owner) { return owner == geteuid() || !owner; }

// The entries are native code that tpcc will load, so others must not be able to replace them.
static bool is_private(const char *folder, Error *error) {
    struct stat facts;
    return (!stat(folder, &facts) && is_trusted(facts.st_uid) &&
            (!(facts.st_mode & S_IWOTH) || facts.st_mode & S_ISVTX)) ||
           FAIL(error, "%s belongs to another user, or anyone can change it", folder);
}

static bool size_limit(int64_t *bytes, Error *error) {
    enum { DEFAULT_MEBIBYTES = 1024 };
    const char *given = variable("TPCC_CACHE_MB");
    char *end = "";
    int64_t mebibytes = given ? strtoll(given, &end, 10) : DEFAULT_MEBIBYTES;
    *bytes = min64(max64(mebibytes, 0), INT32_MAX) << 20;
    return (!*end && mebibytes >= 0) || FAIL(error, "TPCC_CACHE_MB must be a whole number, not '%s'", given);
}

const char *cache_folder(Arena *arena, Error *error) {
    const char *folder = variable("TPCC_CACHE_DIR");
    if (!folder && variable("XDG_CACHE_HOME")) folder = path_join(arena, variable("XDG_CACHE_HOME"), "tpcc");
    if (!folder && variable("HOME")) folder = path_join(arena, variable("HOME"), ".cache/tpcc");
    Error cause = {.message = "HOME is not set"};
    if (!size_limit(&(int64_t){0}, error)) return NULL;
    if (folder && make_folders(folder, 0700, &cause) && is_private(folder, &cause)) return folder;
    error_set(error, STATUS_ENVIRONMENT,
              "no place for the kernel cache: %s; set TPCC_CACHE_DIR to a folder of your own", cause.message);
    return NULL;
}

// An entry is its contents and then this.
static uint32_t seal(Digest key, Bytes contents) {
    return checksum(checksum(0, &key, sizeof key), contents.data, contents.length);
}

bool cache_get(const char *folder, Digest key, Arena *arena, Bytes *contents) {
    const char *path = path_join(arena, folder, digest_hex(key).text);
    struct stat facts;
    uint32_t stored;
    if (lstat(path, &facts) || !S_ISREG(facts.st_mode) || !is_trusted(facts.st_uid) ||
        facts.st_mode & (S_IWGRP | S_IWOTH) || !read_file(arena, path, contents, &(Error){0}) ||
        contents->length <= sizeof stored)
        return false;
    utimensat(AT_FDCWD, path, NULL, 0); // so that it is the last to be trimmed
    contents->length -= sizeof stored;
    memcpy(&stored, contents->data + contents->length, sizeof stored);
    return stored == seal(key, *contents);
}

bool cache_put(const char *folder, Digest key, Bytes contents, Error *error) {
    Arena scratch = {0};
    uint32_t sum = seal(key, contents);
    NewFile file;
    bool ok = new_file_open(&file, path_join(&scratch, folder, digest_hex(key).text), error);
    if (ok) fchmod(file.descriptor, 0600);
    ok = ok && new_file_write(&file, 0, contents.data, contents.length, error) &&
         new_file_write(&file, (int64_t)contents.length, &sum, sizeof sum, error);
    arena_free(&scratch);
    return new_file_close(&file, ok, error);
}

typedef struct {
    const char *path;
    int64_t bytes;
    double used;
} Entry;

static int latest_first(const void *left, const void *right) {
    double a = ((const Entry *)left)->used, b = ((const Entry *)right)->used;
    return (a < b) - (a > b);
}

// Files of any other name are not ours, and stay.
void cache_trim(const char *folder) {
    enum { KEY_DIGITS = 32, ABANDONED_AFTER_SECONDS = 24 * 3600 };
    Arena scratch = {0};
    Strings names;
    VEC(Entry) entries = {0};
    int64_t room;
    bool listed = list_folder(&scratch, folder, &names, &(Error){0}) && size_limit(&room, &(Error){0});
    for (int i = 0; listed && i < names.count; i++) {
        const char *name = names.items[i], *path = path_join(&scratch, folder, name);
        struct stat facts;
        if (lstat(path, &facts)) continue;
        bool abandoned = time(NULL) - facts.st_mtime > ABANDONED_AFTER_SECONDS;
        if (abandoned && S_ISDIR(facts.st_mode) && starts_with(name, CACHE_WORK_PREFIX)) remove_folder(path);
        if (abandoned && is_partial_name(name)) unlink(path);
        if (strlen(name) == KEY_DIGITS && strspn(name, "0123456789abcdef") == KEY_DIGITS)
            VEC_PUSH(&scratch, entries,
                     (Entry){path, facts.st_size,
                             (double)facts.st_mtim.tv_sec + 1e-9 * (double)facts.st_mtim.tv_nsec});
    }
    if (entries.items) qsort(entries.items, (size_t)entries.count, sizeof(Entry), latest_first);
    for (int i = 0; i < entries.count; i++)
        if ((room -= entries.items[i].bytes) < 0) unlink(entries.items[i].path);
    arena_free(&scratch);
}

Digest digest_templates(const char *prefix) {
    Digest digest = {0};
    for (const EmbeddedFile *file = embedded_files; file->name; file++)
        if (starts_with(file->name, prefix) || starts_with(file->name, "shared/"))
            digest_add(&digest, file->contents);
    return digest;
}

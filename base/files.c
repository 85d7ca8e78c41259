#include "base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/bounds.h"

bool path_exists(const char *path) { return !access(path, F_OK); }

bool path_is_folder(const char *path) {
    struct stat facts;
    return !stat(path, &facts) && S_ISDIR(facts.st_mode);
}

const char *path_join(Arena *arena, const char *folder, const char *name) {
    if (name[0] == '/' || !strcmp(folder, ".")) return arena_string(arena, name);
    return arena_format(arena, "%s%s%s", folder, ends_with(folder, "/") ? "" : "/", name);
}

const char *path_folder(Arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? arena_substring(arena, path, slash == path ? 1 : (size_t)(slash - path)) : ".";
}

const char *path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static const char *resolve(Arena *arena, const char *path, int links_left) {
    char *existing = realpath(path, NULL);
    const char *resolved = existing ? arena_string(arena, existing) : NULL;
    free(existing);
    if (resolved || !strcmp(path, ".")) return resolved ? resolved : path;

    const char *folder = resolve(arena, path_folder(arena, path), links_left), *name = path_name(path);
    if (!*name || !strcmp(name, ".")) return folder;
    if (!strcmp(name, "..")) return path_folder(arena, folder);
    resolved = path_join(arena, folder, name);
    char *target = arena_alloc(arena, PATH_MAX + 1);
    bool is_link = links_left && readlink(resolved, target, PATH_MAX) > 0;
    return is_link ? resolve(arena, path_join(arena, folder, target), links_left - 1) : resolved;
}

const char *path_resolve(Arena *arena, const char *path) {
    enum { MOST_LINKS = 8 };
    return strlen(path) < PATH_MAX ? resolve(arena, path, MOST_LINKS) : path;
}

bool is_same_file(const char *a, const char *b) {
    Arena scratch = {0};
    struct stat of_a, of_b;
    if (!path_exists(a)) a = path_resolve(&scratch, a);
    if (!path_exists(b)) b = path_resolve(&scratch, b);
    bool same = !stat(a, &of_a) && !stat(b, &of_b)
                    ? of_a.st_dev == of_b.st_dev && of_a.st_ino == of_b.st_ino &&
                          (S_ISREG(of_a.st_mode) || S_ISDIR(of_a.st_mode))
                    : !strcmp(a, b);
    arena_free(&scratch);
    return same;
}

bool fail_io(Error *error, const char *action, const char *path) {
    bool wrong_path = errno == ENOENT || errno == ENOTDIR || errno == EISDIR || errno == EEXIST ||
                      errno == ENAMETOOLONG || errno == ELOOP;
    error_set(error, wrong_path ? STATUS_BAD_INPUT : STATUS_ENVIRONMENT, "cannot %s %s: %s", action, path,
              strerror(errno));
    return false;
}

bool make_folders(const char *path, unsigned mode, Error *error) {
    if (path_is_folder(path)) return true;
    Arena scratch = {0};
    const char *parent = path_folder(&scratch, path);
    bool ok = (path_exists(parent) || make_folders(parent, mode, error)) &&
              (!mkdir(path, mode) || path_is_folder(path) || fail_io(error, "create the folder", path));
    arena_free(&scratch);
    return ok;
}

void remove_folder(const char *path) {
    DIR *folder = opendir(path);
    if (!folder) return;
    for (const struct dirent *entry; (entry = readdir(folder));) unlinkat(dirfd(folder), entry->d_name, 0);
    closedir(folder);
    rmdir(path);
}

static int by_name(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

bool list_folder(Arena *arena, const char *path, Strings *names, Error *error) {
    *names = (Strings){0};
    DIR *folder = opendir(path);
    if (!folder) return fail_io(error, "read the folder", path);
    for (const struct dirent *entry; (entry = readdir(folder));)
        if (entry->d_name[0] != '.') VEC_PUSH(arena, *names, arena_string(arena, entry->d_name));
    closedir(folder);
    if (names->items) qsort(names->items, (size_t)names->count, sizeof *names->items, by_name);
    return true;
}

bool read_file_up_to(Arena *arena, const char *path, int64_t limit, Bytes *contents, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail_io(error, "read", path);
    struct stat facts;
    bool fits = fstat(descriptor, &facts) || facts.st_size <= limit;
    Text text = {0};
    char chunk[1 << 14];
    ssize_t got = 0;
    while (fits && (got = read(descriptor, chunk, sizeof chunk)) > 0)
        if ((fits = (int64_t)text.length + got <= limit)) text_append(&text, chunk, (size_t)got);
    bool ok =
        fits ? !got || fail_io(error, "read", path)
             : FAIL(error, "%s is larger than %s, the limit for such a file", path, phrase_bytes(limit).text);
    close(descriptor);
    if (!ok) text_free(&text);
    *contents = text_finish(&text, arena);
    return ok;
}

bool read_file(Arena *arena, const char *path, Bytes *contents, Error *error) {
    return read_file_up_to(arena, path, LARGEST_TEXT, contents, error);
}

// Returns the descriptor, or -1.
static int open_regular(const char *path, FileStamp *stamp, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    struct stat facts;
    if (descriptor < 0) {
        fail_io(error, "read", path);
    } else if (fstat(descriptor, &facts) || !S_ISREG(facts.st_mode)) {
        error_set(error, STATUS_BAD_INPUT, "%s is not a regular file", path);
        close(descriptor);
    } else {
        *stamp = (FileStamp){facts.st_size, facts.st_mtime};
        return descriptor;
    }
    return -1;
}

bool map_file_start(const char *path, int64_t most, Bytes *start, FileStamp *stamp, Error *error) {
    *start = (Bytes){"", 0};
    int descriptor = open_regular(path, stamp, error);
    if (descriptor < 0) return false;
    size_t length = (size_t)min64(most, stamp->bytes);
    void *data = length ? mmap(NULL, length, PROT_READ, MAP_PRIVATE, descriptor, 0) : NULL;
    bool ok = data != MAP_FAILED || fail_io(error, "map", path);
    if (ok && length) *start = (Bytes){data, length};
    close(descriptor);
    return ok;
}

bool map_file(const char *path, Bytes *contents, Error *error) {
    return map_file_start(path, INT64_MAX, contents, &(FileStamp){0}, error);
}

static bool fail_changed(const char *path, Error *error) {
    return FAIL(error, "%s changed while it was in use", path);
}

bool reopen_file(OpenFile *file, const char *path, FileStamp stamp, Error *error) {
    FileStamp now = {0};
    *file = (OpenFile){path, open_regular(path, &now, error)};
    if (file->descriptor < 0) return false;
    return (now.bytes == stamp.bytes && now.modified == stamp.modified) || fail_changed(path, error);
}

bool read_file_part(const OpenFile *file, int64_t offset, int64_t bytes, void *to, Error *error) {
    int64_t got = pread(file->descriptor, to, (size_t)bytes, offset);
    if (got < 0) return fail_io(error, "read", file->path);
    return got == bytes || fail_changed(file->path, error);
}

void close_file(OpenFile *file) {
    if (file->descriptor >= 0) close(file->descriptor);
}

void unmap_file(Bytes contents) {
    if (contents.length) munmap((void *)contents.data, contents.length);
}

void release_mapped(Bytes part) {
    size_t into_page = (uintptr_t)part.data % (size_t)sysconf(_SC_PAGESIZE);
    if (part.length) madvise((void *)(part.data - into_page), part.length + into_page, MADV_DONTNEED);
}

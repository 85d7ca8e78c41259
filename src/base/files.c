#include "base/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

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

// A wrong path is the user's to fix; anything else is the environment's fault.
static bool fail_io(Error *error, const char *action, const char *path) {
    bool wrong_path = errno == ENOENT || errno == ENOTDIR || errno == EISDIR || errno == EEXIST;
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

bool read_file(Arena *arena, const char *path, Bytes *contents, Error *error) {
    int descriptor = open(path, O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return fail_io(error, "read", path);
    Text text = {0};
    char chunk[1 << 14];
    ssize_t got;
    while ((got = read(descriptor, chunk, sizeof chunk)) > 0) text_append(&text, chunk, (size_t)got);
    bool ok = !got || fail_io(error, "read", path);
    close(descriptor);
    *contents = text_finish(&text, arena);
    return ok;
}

bool map_file(const char *path, Bytes *contents, Error *error) {
    *contents = (Bytes){"", 0};
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) return fail_io(error, "read", path);
    struct stat facts;
    bool ok = (!fstat(descriptor, &facts) && S_ISREG(facts.st_mode)) ||
              FAIL(error, "%s is not a regular file", path);
    if (ok && facts.st_size) {
        void *data = mmap(NULL, (size_t)facts.st_size, PROT_READ, MAP_PRIVATE, descriptor, 0);
        if (data == MAP_FAILED)
            ok = fail_io(error, "map", path);
        else
            *contents = (Bytes){data, (size_t)facts.st_size};
    }
    close(descriptor);
    return ok;
}

void unmap_file(Bytes contents) {
    if (contents.length) munmap((void *)contents.data, contents.length);
}

void release_mapped(Bytes part) {
    size_t into_page = (uintptr_t)part.data % (size_t)sysconf(_SC_PAGESIZE);
    if (part.length) madvise((void *)(part.data - into_page), part.length + into_page, MADV_DONTNEED);
}

bool new_file_open(NewFile *file, const char *path, Error *error) {
    *file = (NewFile){0};
    text_put(&file->path, path);
    // Renaming over a device such as /dev/null would replace the device.
    struct stat facts;
    if (!stat(path, &facts) && !S_ISREG(facts.st_mode)) {
        file->descriptor = open(path, O_WRONLY | O_CLOEXEC);
    } else {
        text_printf(&file->temporary, "%s.%ld.partial", path, (long)getpid());
        file->descriptor = open(file->temporary.data, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    }
    return file->descriptor >= 0 || fail_io(error, "write", path);
}

bool new_file_write(NewFile *file, int64_t offset, const void *data, size_t length, Error *error) {
    for (size_t done = 0; done < length;) {
        const char *rest = (const char *)data + done;
        ssize_t wrote = pwrite(file->descriptor, rest, length - done, offset + (int64_t)done);
        if (wrote < 0 && errno == ESPIPE && !offset) wrote = write(file->descriptor, rest, length - done);
        if (wrote < 0 && errno != EINTR) return fail_io(error, "write", file->path.data);
        if (wrote > 0) done += (size_t)wrote;
    }
    return true;
}

bool new_file_sync(NewFile *file, Error *error) {
    return !file->temporary.length || !fsync(file->descriptor) || fail_io(error, "write", file->path.data);
}

bool new_file_close(NewFile *file, bool complete, Error *error) {
    const char *path = text_string(&file->path);
    if (file->path.length && file->descriptor >= 0 && close(file->descriptor))
        complete = fail_io(error, "write", path);
    if (file->temporary.length) {
        if (complete && rename(file->temporary.data, path)) complete = fail_io(error, "write", path);
        if (!complete) unlink(file->temporary.data);
    }
    text_free(&file->path);
    text_free(&file->temporary);
    return complete;
}

bool write_file(const char *path, Bytes contents, Error *error) {
    NewFile file;
    bool ok =
        new_file_open(&file, path, error) && new_file_write(&file, 0, contents.data, contents.length, error);
    return new_file_close(&file, ok, error);
}

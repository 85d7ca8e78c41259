#include "base/new_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"
#include "base/hash.h"

static const char PARTIAL[] = ".tpcc-partial";

bool is_partial_name(const char *name) { return ends_with(name, PARTIAL); }

// Processes on several hosts may share a folder, so a process's number is not name enough.
static void open_temporary(NewFile *file, const char *path) {
    enum { LONGEST_STEM = 200 }; // so that the name stays within what file systems allow
    const char *name = path_name(path);
    do {
        file->temporary.length = 0;
        text_printf(&file->temporary, "%.*s%.*s.%016" PRIx64 "%s", (int)(name - path), path, LONGEST_STEM,
                    name, hash_combine(hash_mix((uint64_t)getpid()), (uint64_t)(seconds_now() * 1e9)),
                    PARTIAL);
        file->descriptor = open(file->temporary.data, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    } while (file->descriptor < 0 && errno == EEXIST);
}

bool new_file_open(NewFile *file, const char *path, Error *error) {
    *file = (NewFile){0};
    text_put(&file->path, path);
    // Renaming over a device such as /dev/null would replace the device.
    struct stat facts;
    if (!stat(path, &facts) && !S_ISREG(facts.st_mode))
        file->descriptor = open(path, O_WRONLY | O_CLOEXEC);
    else
        open_temporary(file, path);
    return file->descriptor >= 0 || fail_io(error, "write", path);
}

bool new_file_join(NewFile *file, const char *path, const char *temporary_name) {
    Arena scratch = {0};
    int descriptor =
        open(path_join(&scratch, path_folder(&scratch, path), temporary_name), O_WRONLY | O_CLOEXEC);
    arena_free(&scratch);
    if (descriptor < 0) return false;
    *file = (NewFile){descriptor, .joined = true};
    text_put(&file->path, path);
    return true;
}

bool new_file_set_size(NewFile *file, int64_t bytes, Error *error) {
    return !file->temporary.length || !ftruncate(file->descriptor, bytes) ||
           fail_io(error, "write", file->path.data);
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

// Some file systems cannot do this, and need not.
static bool sync_folder_of(const char *path) {
    Arena scratch = {0};
    int folder = open(path_folder(&scratch, path), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    arena_free(&scratch);
    if (folder < 0) return errno == EACCES;
    bool synced = !fsync(folder) || errno == EINVAL;
    close(folder);
    return synced;
}

bool new_file_sync(NewFile *file, Error *error) {
    file->durable = true;
    bool is_regular = file->temporary.length || file->joined;
    return !is_regular || !fsync(file->descriptor) || fail_io(error, "write", file->path.data);
}

bool new_file_close(NewFile *file, bool complete, Error *error) {
    const char *path = text_string(&file->path);
    if (file->path.length && file->descriptor >= 0 && close(file->descriptor))
        complete = fail_io(error, "write", path);
    if (file->temporary.length) {
        if (complete && (rename(file->temporary.data, path) || (file->durable && !sync_folder_of(path))))
            complete = fail_io(error, "write", path);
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

#include "train/run_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

static const char KEPT_PREFIX[] = "checkpoint-";

// A killed process takes a moment to let go, and the ranks of a killed launcher take a few seconds.
static const double PATIENCE_SECONDS = 1.5, PATIENCE_WITH_ORPHANS = 30;

typedef struct {
    char host[256];
    long process;
} Owner;

static Owner this_owner(void) {
    const char *launcher = getenv(LAUNCHER_VARIABLE);
    Owner owner = {.process = launcher ? strtol(launcher, NULL, 10) : getpid()};
    gethostname(owner.host, sizeof owner.host - 1);
    return owner;
}

static Owner noted_owner(int lock) {
    Owner owner = {0};
    char note[sizeof owner.host] = "", *host;
    if (pread(lock, note, sizeof note - 1, 0) <= 0) return owner;
    owner.process = strtol(note, &host, 10);
    snprintf(owner.host, sizeof owner.host, "%s", host + (*host == ' '));
    return owner;
}

static bool has_died(Owner owner) {
    char program[64];
    snprintf(program, sizeof program, "/proc/%ld/exe", owner.process);
    return !strcmp(owner.host, this_owner().host) && access(program, F_OK) && errno == ENOENT;
}

// The kernel drops the lock when its process ends, however it ends.
static bool wait_for_lock(const RunFolder *folder, int lock, Sink warnings, Error *error) {
    for (double start = seconds_now(); flock(lock, LOCK_EX | LOCK_NB); usleep(20000)) {
        if (errno != EWOULDBLOCK) {
            sink_printf(warnings, "cannot lock %s (%s), so nothing keeps a second run out of it",
                        folder->path, strerror(errno));
            break;
        }
        Owner owner = noted_owner(lock);
        if (seconds_now() - start > (has_died(owner) ? PATIENCE_WITH_ORPHANS : PATIENCE_SECONDS))
            return FAIL(
                error, "%s is in use by another run (process %ld on %s); stop that, or choose another folder",
                folder->path, owner.process, owner.host);
    }
    return true;
}

// An owner removes the file as it leaves, so the one that we waited for may no longer be the one that counts.
static bool take_lock(RunFolder *folder, Sink warnings, Error *error) {
    const char *path = path_join(&folder->arena, folder->path, ".tpcc-lock");
    while (!folder->lock_path) {
        struct stat held, named;
        int lock = folder->lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
        if (lock < 0) return fail_io(error, "write to the folder", folder->path);
        bool locked = wait_for_lock(folder, lock, warnings, error);
        if (locked && !fstat(lock, &held) && !stat(path, &named) && held.st_ino == named.st_ino)
            folder->lock_path = path;
        else
            close(lock);
        if (!locked) return false;
    }
    Owner owner = this_owner();
    return (!ftruncate(folder->lock, 0) && dprintf(folder->lock, "%ld %s", owner.process, owner.host) > 0 &&
            !access(folder->path, W_OK)) ||
           fail_io(error, "write to the folder", folder->path);
}

static void remove_partial_files(const char *path, Arena *scratch) {
    Strings names;
    if (!list_folder(scratch, path, &names, &(Error){0})) return;
    for (int i = 0; i < names.count; i++)
        if (is_partial_name(names.items[i])) unlink(path_join(scratch, path, names.items[i]));
}

bool run_folder_claim(RunFolder *folder, const char *path, Sink warnings, Error *error) {
    *folder = (RunFolder){.path = path, .created = !path_exists(path)};
    if (!make_folders(path, 0777, error) || !take_lock(folder, warnings, error)) return false;
    remove_partial_files(path, &folder->arena);
    remove_partial_files(path_join(&folder->arena, path, BEST_FOLDER), &folder->arena);
    remove_partial_files(path_join(&folder->arena, path, AVERAGE_FOLDER), &folder->arena);
    return true;
}

// A run that failed before it wrote anything leaves no folder.
void run_folder_release(RunFolder *folder) {
    if (folder->lock_path) {
        unlink(folder->lock_path);
        close(folder->lock);
        if (folder->created) rmdir(folder->path);
    }
    arena_free(&folder->arena);
    *folder = (RunFolder){0};
}

static const char *kept_name(Arena *arena, int64_t step) {
    return arena_format(arena, "%s%010" PRId64 ".safetensors", KEPT_PREFIX, step);
}

// Or -1 if it is no kept checkpoint.
static int64_t step_of_kept(const char *name, Arena *scratch) {
    int64_t step = starts_with(name, KEPT_PREFIX) ? strtoll(name + strlen(KEPT_PREFIX), NULL, 10) : -1;
    return step >= 0 && !strcmp(name, kept_name(scratch, step)) ? step : -1;
}

// Their paths, oldest first.
static Strings list_kept_checkpoints(const char *folder, Arena *arena) {
    Strings names, kept = {0};
    if (!list_folder(arena, folder, &names, &(Error){0})) return kept;
    for (int i = 0; i < names.count; i++)
        if (step_of_kept(names.items[i], arena) >= 0)
            VEC_PUSH(arena, kept, path_join(arena, folder, names.items[i]));
    return kept;
}

void will_write_run(FileUses *uses, const char *folder, bool with_config) {
    static const char role[] = "the run in -o";
    Arena *arena = &uses->arena;
    will_write_weights(uses, folder, with_config, role);
    will_write_weights(uses, path_join(arena, folder, BEST_FOLDER), with_config, role);
    will_write_weights(uses, path_join(arena, folder, AVERAGE_FOLDER), with_config, role);
    will_write(uses, path_join(arena, folder, CHECKPOINT_NAME), role);
    will_write(uses, path_join(arena, folder, PLOT_NAME), role);
    Strings kept = list_kept_checkpoints(folder, arena);
    for (int i = 0; i < kept.count; i++) will_write(uses, kept.items[i], role);
}

static void prune_kept(const RunFolder *folder, int64_t last_step, int64_t count, Arena *scratch) {
    Strings kept = list_kept_checkpoints(folder->path, scratch);
    for (int i = kept.count - 1; i >= 0; i--)
        if (step_of_kept(path_name(kept.items[i]), scratch) <= last_step && count-- <= 0)
            unlink(kept.items[i]);
}

static bool copy_durably(const char *from, const char *to, Error *error) {
    enum { PIECE = 1 << 24 };
    Bytes contents;
    NewFile file = {0};
    bool ok = map_file(from, &contents, error) && new_file_open(&file, to, error);
    for (size_t done = 0; ok && done < contents.length; done += PIECE) {
        Bytes piece = {contents.data + done, (size_t)min64((int64_t)(contents.length - done), PIECE)};
        ok = new_file_write(&file, (int64_t)done, piece.data, piece.length, error);
        release_mapped(piece);
    }
    unmap_file(contents);
    return new_file_close(&file, ok && new_file_sync(&file, error), error);
}

// A link takes no room, but not every file system has them.
bool keep_checkpoint(const RunFolder *folder, int64_t step, int64_t count, Error *error) {
    Arena scratch = {0};
    const char *latest = path_join(&scratch, folder->path, CHECKPOINT_NAME),
               *kept = path_join(&scratch, folder->path, kept_name(&scratch, step));
    unlink(kept);
    bool ok = !link(latest, kept) || copy_durably(latest, kept, error);
    if (ok) prune_kept(folder, step, count, &scratch);
    arena_free(&scratch);
    return ok;
}

static bool move_files(const char *from, const char *to, Arena *scratch, Error *error) {
    Strings names;
    if (!list_folder(scratch, from, &names, error) || !make_folders(to, 0777, error)) return false;
    for (int i = 0; i < names.count; i++)
        if (rename(path_join(scratch, from, names.items[i]), path_join(scratch, to, names.items[i])))
            return fail_io(error, "write to the folder", to);
    rmdir(from);
    return true;
}

bool replace_earlier_run(const RunFolder *folder, Error *error) {
    Arena scratch = {0};
    const char *best = path_join(&scratch, folder->path, BEST_FOLDER),
               *new_best = path_join(&scratch, folder->path, BEST_FOLDER UNSAVED);
    prune_kept(folder, INT64_MAX, 0, &scratch);
    unlink(path_join(&scratch, best, WEIGHTS_NAME));
    unlink(path_join(&scratch, folder->path, AVERAGE_FOLDER "/" WEIGHTS_NAME));
    bool ok = !path_exists(new_best) || move_files(new_best, best, &scratch, error);
    arena_free(&scratch);
    return ok;
}

#include "train/train_log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/json_writer.h"
#include "train/run_folder.h"

static const char LINE_START[] = "{\"step\": ";

static bool fail_to_write(const TrainLog *log, Error *error) {
    return FAIL_ENVIRONMENT(error, "cannot write %s: %s", log->path, strerror(errno));
}

// Those are steps that ran after the checkpoint, and perhaps half a line.
static bool drop_later_lines(const TrainLog *log, int64_t steps_done, Error *error) {
    struct stat facts;
    Bytes old;
    if (stat(log->path, &facts) || !S_ISREG(facts.st_mode)) return true;
    if (!map_file(log->path, &old, error)) return false;
    size_t kept = 0;
    for (const char *end; (end = memchr(old.data + kept, '\n', old.length - kept));
         kept = (size_t)(end + 1 - old.data)) {
        const char *line = old.data + kept;
        if (starts_with(line, LINE_START) && strtoll(line + strlen(LINE_START), NULL, 10) > steps_done) break;
    }
    unmap_file(old);
    return !truncate(log->path, (off_t)kept) || fail_to_write(log, error);
}

bool train_log_open(TrainLog *log, const char *path, int64_t steps_done, Error *error) {
    log->path = path;
    if (!path) return true;
    Arena scratch = {0};
    bool ok = make_folders(path_folder(&scratch, path), 0777, error) &&
              (!steps_done || drop_later_lines(log, steps_done, error));
    arena_free(&scratch);
    if (ok) log->file = fopen(path, steps_done ? "ae" : "we");
    return ok && (log->file || fail_to_write(log, error));
}

bool train_log_open_beside(TrainLog *log, const char *path, Error *error) {
    struct stat facts;
    // Standard output may have been sent to a file, which is no earlier log.
    bool has_earlier = path && !starts_with(path, "/dev/") && !starts_with(path, "/proc/") &&
                       !stat(path, &facts) && S_ISREG(facts.st_mode) && facts.st_size;
    if (!has_earlier) return train_log_open(log, path, 0, error);
    log->final_path = path_resolve(&log->arena, path);
    return train_log_open(log, arena_format(&log->arena, "%s" UNSAVED, log->final_path), 0, error);
}

bool train_log_take_place(TrainLog *log, Error *error) {
    if (!log->final_path) return true;
    const char *beside = log->path;
    log->path = log->final_path;
    log->final_path = NULL;
    return !rename(beside, log->path) || fail_to_write(log, error);
}

static void add_values(JsonTree *record, const char *prefix, Strings names, const double *values) {
    static const char *const taken[] = {"step", "epoch", "loss", "grad_norm", "lr", "loss_scale", NULL};
    Arena scratch = {0};
    for (int i = 0; i < names.count; i++) {
        bool clashes = i > 0 && word_index(taken, names.items[i]) >= 0;
        const char *key = arena_format(&scratch, "%s%s%s", prefix, clashes ? "metric_" : "", names.items[i]);
        json_add_f32(record, key, values[i]);
    }
    arena_free(&scratch);
}

static void print_step(const StepReport *report, Text *line) {
    JsonTree *record = json_new_object();
    json_add_integer(record, "step", report->step);
    json_add_integer(record, "epoch", report->epoch);
    json_add_f32(record, "lr", report->lr);
    json_add_f32(record, "grad_norm", report->grad_norm);
    if (report->loss_scale > 0) json_add_double(record, "loss_scale", report->loss_scale);
    add_values(record, "", report->names, report->values);
    if (report->ends_epoch) add_values(record, "epoch_", report->names, report->epoch_means);
    if (report->baseline) add_values(record, "initial_", report->names, report->baseline->values);
    if (report->evaluation) add_values(record, "eval_", report->names, report->evaluation->values);
    json_print_line(line, record);
    json_free(record);
}

bool train_log_write(TrainLog *log, const StepReport *report, Error *error) {
    if (!log->file) return true;
    Text *line = &log->line;
    line->length = 0;
    print_step(report, line);
    return (fputs(line->data, log->file) >= 0 && !fflush(log->file)) || fail_to_write(log, error);
}

// A pipe or a terminal has nothing to make durable.
bool train_log_sync(TrainLog *log, Error *error) {
    return !log->file || !fsync(fileno(log->file)) || errno == EINVAL || errno == EROFS ||
           fail_to_write(log, error);
}

void train_log_close(TrainLog *log) {
    if (log->file) fclose(log->file);
    text_free(&log->line);
    arena_free(&log->arena);
}

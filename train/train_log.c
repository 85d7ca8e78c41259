#include "train/train_log.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/files.h"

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

static void put_values(Text *line, const char *prefix, Strings names, const double *values) {
    static const char *const taken[] = {"step", "epoch", "loss", "grad_norm", "lr", "loss_scale", NULL};
    for (int i = 0; values && i < names.count; i++) {
        text_printf(line, ", \"%s%s", prefix, i && word_index(taken, names.items[i]) >= 0 ? "metric_" : "");
        text_json_escaped(line, names.items[i]);
        text_put(line, "\": ");
        text_json_float(line, (float)values[i]);
    }
}

bool train_log_write(TrainLog *log, const StepReport *report, Error *error) {
    if (!log->file) return true;
    Text *line = &log->line;
    line->length = 0;
    text_printf(line, "%s%" PRId64 ", \"epoch\": %" PRId64 ", \"lr\": ", LINE_START, report->step,
                report->epoch);
    text_json_float(line, (float)report->lr);
    text_put(line, ", \"grad_norm\": ");
    text_json_float(line, (float)report->grad_norm);
    if (report->loss_scale > 0) text_printf(line, ", \"loss_scale\": %.17g", report->loss_scale);
    put_values(line, "", report->names, report->values);
    put_values(line, "epoch_", report->names, report->epoch_means);
    put_values(line, "eval_", report->names, report->eval_means);
    text_put(line, "}\n");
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
}

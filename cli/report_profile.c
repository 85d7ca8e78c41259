// A profile as a table, as JSON, and as a trace for Perfetto.
#include <stdlib.h>

#include "base/files.h"
#include "cli/cli.h"

typedef struct {
    int64_t number, launches;
    const char *label; // of its first launch
    double seconds;
} KernelTime;

static int slowest_first(const void *left, const void *right) {
    double a = ((const KernelTime *)left)->seconds, b = ((const KernelTime *)right)->seconds;
    return (a < b) - (a > b);
}

// One for each kernel, the slowest first.
static KernelTime *time_kernels(const Profile *profile, Arena *arena) {
    const Program *program = profile->program;
    KernelTime *times = NEW_ARRAY(arena, KernelTime, program->kernels.count);
    for (int i = 0; i < program->launches.count; i++) {
        const Launch *launch = &program->launches.items[i];
        KernelTime *time = &times[launch->kernel];
        if (!time->launches) time->label = launch->label;
        time->number = launch->kernel;
        time->launches += launch->turns;
        time->seconds += profile->seconds[i];
    }
    qsort(times, (size_t)program->kernels.count, sizeof *times, slowest_first);
    return times;
}

typedef struct {
    double flops, bytes; // in a second
    double share;        // of the nearer ceiling
} Speed;

static Speed speed_of(const Profile *profile, const KernelTime *time) {
    const KernelInfo *kernel = &profile->program->kernels.items[time->number];
    double launches_a_second = (double)time->launches / time->seconds;
    double flops = (double)kernel->flops * launches_a_second;
    double bytes = (double)kernel->bytes * launches_a_second;
    return (Speed){flops, bytes, fmax(flops / profile->ceilings.flops, bytes / profile->ceilings.bytes)};
}

void report_profile(const Profile *profile, Text *out) {
    const Program *program = profile->program;
    Arena scratch = {0};
    const KernelTime *times = time_kernels(profile, &scratch);
    double total = 0;
    for (int i = 0; i < program->kernels.count; i++) total += times[i].seconds;
    text_printf(out,
                "\nThe ceilings, measured just now, are %.1f GFLOP/s and %.1f GB/s. A kernel that works "
                "in cache can pass the second.\n"
                "\n        ms  share launches  GFLOP/s   GB/s ceiling kernel\n",
                1e-9 * profile->ceilings.flops, 1e-9 * profile->ceilings.bytes);
    for (const KernelTime *time = times; time < times + program->kernels.count; time++) {
        Speed speed = speed_of(profile, time);
        text_printf(out, "%10.4f %5.1f%% %8" PRId64 " %8.1f %6.1f %6.0f%% %6" PRId64 "  %s  (%s)\n",
                    1e3 * time->seconds, 100 * time->seconds / total, time->launches, 1e-9 * speed.flops,
                    1e-9 * speed.bytes, 100 * speed.share, time->number,
                    program->kernels.items[time->number].summary, time->label);
    }
    arena_free(&scratch);
}

void profile_as_json(const Profile *profile, JsonTree *object) {
    const Program *program = profile->program;
    Arena scratch = {0};
    const KernelTime *times = time_kernels(profile, &scratch);
    json_add_f32(object, "peak_gflop_per_s", 1e-9 * profile->ceilings.flops);
    json_add_f32(object, "peak_gb_per_s", 1e-9 * profile->ceilings.bytes);
    double updating = 0;
    for (int i = 0; i < program->launches.count; i++)
        if (program->launches.items[i].updates) updating += profile->seconds[i];
    json_add_f32(object, "update_ms", 1e3 * updating);
    JsonTree *list = json_add_list(object, "kernels");
    for (const KernelTime *time = times; time < times + program->kernels.count; time++) {
        const KernelInfo *kernel = &program->kernels.items[time->number];
        Speed speed = speed_of(profile, time);
        JsonTree *entry = json_add_object(list, NULL);
        json_add_string(entry, "kernel", kernel->summary);
        json_add_integer(entry, "launches", time->launches);
        json_add_integer(entry, "pieces", kernel->pieces);
        json_add_f32(entry, "ms", 1e3 * time->seconds);
        json_add_f32(entry, "gflop_per_s", 1e-9 * speed.flops);
        json_add_f32(entry, "gb_per_s", 1e-9 * speed.bytes);
        json_add_f32(entry, "share_of_ceiling", speed.share);
    }
    arena_free(&scratch);
}

static JsonTree *add_event(JsonTree *events, const char *type) {
    JsonTree *event = json_add_object(events, NULL);
    json_add_string(event, "ph", type);
    json_add_integer(event, "pid", 1);
    json_add_integer(event, "tid", 1);
    return event;
}

static void name_thread(JsonTree *events, const char *name) {
    JsonTree *event = add_event(events, "M");
    json_add_string(event, "name", "thread_name");
    json_add_string(json_add_object(event, "args"), "name", name);
}

// The times are given in nanoseconds, and written in microseconds.
static void add_launch(JsonTree *events, const Program *program, int index, double start, double length) {
    const Launch *launch = &program->launches.items[index];
    const KernelInfo *kernel = launch_kernel(program, index);
    JsonTree *event = add_event(events, "X");
    json_add_double(event, "ts", start / 1e3);
    json_add_double(event, "dur", length / 1e3);
    json_add_string(event, "name", kernel->summary);
    json_add_string(event, "cat", is_collective(kernel) ? "collective" : "kernel");
    JsonTree *details = json_add_object(event, "args");
    json_add_string(details, "value", launch->label);
    json_add_integer(details, "launch", index);
    json_add_integer(details, "turns", launch->turns);
    json_add_integer(details, "flops", kernel->flops);
    json_add_integer(details, "bytes", kernel->bytes);
}

// In Chrome's trace event format: one step, with each launch as long as its mean. A loop is
// shown once, with the time of all its turns.
bool write_trace(const Profile *profile, const char *path, Error *error) {
    JsonTree *trace = json_new_object();
    JsonTree *events = json_add_list(trace, "traceEvents");
    name_thread(events, "the mean step");
    double now = 0;
    for (int i = 0; i < profile->program->launches.count; i++) {
        double nanoseconds = floor(1e9 * profile->seconds[i]);
        add_launch(events, profile->program, i, now, nanoseconds);
        now += nanoseconds + 1; // so that no two touch
    }
    Text text = {0};
    json_print_indented(&text, trace, 2);
    json_free(trace);
    bool ok = write_file(path, text_bytes(&text), error);
    text_free(&text);
    return ok;
}

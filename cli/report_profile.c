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

static void put_kernel_time(const Profile *profile, const KernelTime *time, double total, bool json,
                            Text *out) {
    const KernelInfo *kernel = &profile->program->kernels.items[time->number];
    double often = (double)time->launches / time->seconds, flops = (double)kernel->flops * often,
           bytes = (double)kernel->bytes * often,
           share = fmax(flops / profile->ceilings.flops, bytes / profile->ceilings.bytes);
    if (!json) {
        text_printf(out, "%10.4f %5.1f%% %8" PRId64 " %8.1f %6.1f %6.0f%% %6" PRId64 "  %s  (%s)\n",
                    1e3 * time->seconds, 100 * time->seconds / total, time->launches, 1e-9 * flops,
                    1e-9 * bytes, 100 * share, time->number, kernel->summary, time->label);
        return;
    }
    put_string(out, "{", "kernel", kernel->summary);
    put_count(out, "launches", time->launches);
    put_count(out, "pieces", kernel->pieces);
    put_number(out, "ms", 1e3 * time->seconds);
    put_number(out, "gflop_per_s", 1e-9 * flops);
    put_number(out, "gb_per_s", 1e-9 * bytes);
    put_number(out, "share_of_ceiling", share);
    text_put(out, "}");
}

void report_profile(const Profile *profile, bool json, Text *out) {
    const Program *program = profile->program;
    Arena scratch = {0};
    KernelTime *times = NEW_ARRAY(&scratch, KernelTime, program->kernels.count);
    double total = 0;
    for (int i = program->launches.count - 1; i >= 0; i--) {
        const Launch *launch = &program->launches.items[i];
        KernelTime *time = &times[launch->kernel];
        *time = (KernelTime){launch->kernel, time->launches + 1, launch->label,
                             time->seconds + profile->seconds[i]};
        total += profile->seconds[i];
    }
    qsort(times, (size_t)program->kernels.count, sizeof *times, slowest_first);
    if (json) {
        put_number(out, "peak_gflop_per_s", 1e-9 * profile->ceilings.flops);
        put_number(out, "peak_gb_per_s", 1e-9 * profile->ceilings.bytes);
        text_put(out, ", \"kernels\": [");
    } else {
        text_printf(out,
                    "\nThe ceilings, measured just now, are %.1f GFLOP/s and %.1f GB/s. A kernel that works "
                    "in cache can pass the second.\n"
                    "\n        ms  share launches  GFLOP/s   GB/s ceiling kernel\n",
                    1e-9 * profile->ceilings.flops, 1e-9 * profile->ceilings.bytes);
    }
    for (int i = 0; i < program->kernels.count; i++) {
        text_put(out, json && i ? ", " : "");
        put_kernel_time(profile, &times[i], total, json, out);
    }
    if (json) text_put(out, "]");
    arena_free(&scratch);
}

// In Chrome's trace event format: one step, with each launch as long as its mean.
bool write_trace(const Profile *profile, const char *path, Error *error) {
    const Program *program = profile->program;
    Text trace = {0};
    double now = 0;
    text_put(&trace, "{\"traceEvents\": [\n{\"ph\": \"M\", \"pid\": 1, \"tid\": 1, \"name\": "
                     "\"thread_name\", \"args\": {\"name\": \"the mean step\"}}");
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        double microseconds = floor(1e9 * profile->seconds[i]) / 1e3;
        text_printf(&trace, ",\n{\"ph\": \"X\", \"pid\": 1, \"tid\": 1, \"ts\": %.3f, \"dur\": %.3f", now,
                    microseconds);
        put_string(&trace, ", ", "name", kernel->summary);
        put_string(&trace, ", ", "cat", is_collective(kernel) ? "collective" : "kernel");
        put_string(&trace, ", \"args\": {", "value", program->launches.items[i].label);
        put_count(&trace, "launch", i);
        put_count(&trace, "flops", kernel->flops);
        put_count(&trace, "bytes", kernel->bytes);
        text_put(&trace, "}}");
        now += microseconds + 1e-3;
    }
    text_put(&trace, "\n]}\n");
    bool ok = write_file(path, text_bytes(&trace), error);
    text_free(&trace);
    return ok;
}

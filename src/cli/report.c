// The output of `inspect` and `bench`, for people and as JSON.
#include <stdlib.h>

#include "cli/cli.h"

static int64_t total_flops(const Program *program) {
    int64_t flops = 0;
    for (int i = 0; i < program->launches.count; i++)
        flops += program->kernels.items[program->launches.items[i].kernel].flops;
    return flops;
}

static int64_t trainable_count(const Signature *signature) {
    int64_t count = 0;
    for (int i = 0; i < signature->params.count; i++)
        if (signature->params.items[i].trainable)
            count += shape_size(signature->params.items[i].tensor.shape);
    return count;
}

void put_string(Text *out, const char *before, const char *key, const char *value) {
    text_printf(out, "%s\"%s\": ", before, key);
    text_json_string(out, value);
}

void put_count(Text *out, const char *key, int64_t value) {
    text_printf(out, ", \"%s\": %" PRId64, key, value);
}

void put_number(Text *out, const char *key, double value) {
    text_printf(out, ", \"%s\": ", key);
    text_json_float(out, (float)value);
}

static void plan_as_json(const Signature *signature, const Program *program, Footprint memory, bool trains,
                         Text *out) {
    put_string(out, "{", "name", signature->name);
    put_string(out, ", ", "target", program->target);
    put_string(out, ", ", "step", trains ? "train" : "forward");
    put_string(out, ", ", "autocast",
               signature->precision.autocast ? dtype_names[signature->precision.autocast] : "none");
    put_count(out, "parameters", signature_parameter_count(signature));
    put_count(out, "trainable_parameters", trainable_count(signature));
    put_count(out, "peak_bytes", memory.total);
    put_count(out, "weight_bytes", memory.weights);
    put_count(out, "optimizer_bytes", memory.state);
    put_count(out, "arena_bytes", memory.arena);
    put_count(out, "scratch_bytes", memory.scratch);
    put_count(out, "launches", program->launches.count);
    put_count(out, "unique_kernels", program->kernels.count);
    put_count(out, "flops", total_flops(program));
    put_count(out, "code_bytes", (int64_t)program->image.length);
    // A plan runs on one device, so it has no collectives.
    text_put(out, ", \"collectives\": {\"all_gather\": 0, \"reduce_scatter\": 0, \"all_reduce\": 0}}\n");
}

void report_plan(const Engine *engine, const Model *model, const Program *program, bool trains, bool json,
                 Text *out) {
    const Signature *signature = &model->signature;
    Footprint memory = program_footprint(program, engine->device.threads);
    if (json) {
        plan_as_json(signature, program, memory, trains, out);
        return;
    }
    text_printf(out, "%s: one %s on %s\n\n", signature->name, trains ? "training step" : "forward pass",
                program->target);
    for (int i = 0; i < program->inputs.count; i++) {
        const TensorSpec *input = &program->inputs.items[i].tensor;
        text_printf(out, "%-13s%s: %s%s\n", i ? "" : "inputs", input->name, dtype_names[input->dtype],
                    phrase_shape(input->shape).text);
    }
    text_printf(out, "parameters   %s in %d tensor%s, %s trainable\n",
                phrase_count(signature_parameter_count(signature)).text, signature->params.count,
                plural(signature->params.count), phrase_count(trainable_count(signature)).text);
    if (trains)
        text_printf(out, "optimizer    %s, lr %g, weight decay %g\n",
                    optimizer_names[signature->train.optimizer], signature->train.rates.lr,
                    signature->train.rates.weight_decay);
    if (signature->precision.autocast)
        text_printf(out, "autocast     %s%s\n", dtype_names[signature->precision.autocast],
                    program->scales_loss ? ", with loss scaling" : "");
    text_printf(out, "work         %.4g GFLOP in %d launches of %d unique kernels\n",
                1e-9 * (double)total_flops(program), program->launches.count, program->kernels.count);
    text_printf(out, "code         %s %s\n", phrase_bytes((int64_t)program->image.length).text,
                engine->target.cpu ? "of machine code" : "cubin, with its PTX");
    text_printf(out, "peak memory  %s\n", phrase_bytes(memory.total).text);
    text_printf(out,
                "  %10s  weights\n  %10s  optimizer state\n  %10s  activations and gradients\n  %10s  "
                "scratch for the threads\n",
                phrase_bytes(memory.weights).text, phrase_bytes(memory.state).text,
                phrase_bytes(memory.arena).text, phrase_bytes(memory.scratch).text);
}

typedef struct {
    const KernelInfo *kernel;
    const char *label; // of its first launch
    int64_t launches;
    double seconds;
} KernelTime;

static int slowest_first(const void *left, const void *right) {
    double a = ((const KernelTime *)left)->seconds, b = ((const KernelTime *)right)->seconds;
    return (a < b) - (a > b);
}

static void put_kernel_time(const KernelTime *time, double total, bool json, bool first, Text *out) {
    double per_nanosecond = 1e-9 * (double)time->launches / time->seconds;
    double gflops = (double)time->kernel->flops * per_nanosecond,
           gigabytes = (double)time->kernel->bytes * per_nanosecond;
    if (!json) {
        text_printf(out, "%10.4f %5.1f%% %8" PRId64 " %8.1f %6.1f  %s  (%s)\n", 1e3 * time->seconds,
                    100 * time->seconds / total, time->launches, gflops, gigabytes, time->kernel->summary,
                    time->label);
        return;
    }
    put_string(out, first ? "{" : ", {", "kernel", time->kernel->summary);
    put_count(out, "launches", time->launches);
    put_number(out, "ms", 1e3 * time->seconds);
    put_number(out, "gflop_per_s", gflops);
    put_number(out, "gb_per_s", gigabytes);
    text_put(out, "}");
}

static void put_profile(const BenchResult *result, bool json, Text *out) {
    const Program *program = result->program;
    Arena scratch = {0};
    KernelTime *times = NEW_ARRAY(&scratch, KernelTime, program->kernels.count);
    double total = 0;
    for (int i = program->launches.count - 1; i >= 0; i--) {
        const Launch *launch = &program->launches.items[i];
        KernelTime *time = &times[launch->kernel];
        *time = (KernelTime){&program->kernels.items[launch->kernel], launch->label, time->launches + 1,
                             time->seconds + result->launch_seconds[i]};
        total += result->launch_seconds[i];
    }
    qsort(times, (size_t)program->kernels.count, sizeof *times, slowest_first);
    text_put(out, json ? ", \"kernels\": [" : "\n        ms  share launches  GFLOP/s   GB/s  kernel\n");
    for (int i = 0; i < program->kernels.count; i++) put_kernel_time(&times[i], total, json, !i, out);
    if (json) text_put(out, "]");
    arena_free(&scratch);
}

void report_bench(const Engine *engine, const BenchResult *result, bool json, Text *out) {
    const char *name = engine->resident->signature.name;
    double gflops = 1e-6 * (double)total_flops(result->program) / result->step_ms;
    int64_t planned = program_footprint(result->program, engine->device.threads).total;
    if (json) {
        put_string(out, "{", "name", name);
        put_string(out, ", ", "step", result->trains ? "train" : "forward");
        put_number(out, "step_ms", result->step_ms);
        text_printf(out, ", \"step_ms_quartiles\": [%.7g, %.7g]", result->quartiles_ms[0],
                    result->quartiles_ms[1]);
        put_count(out, "steps", result->steps);
        put_count(out, "threads", engine->device.threads);
        put_number(out, "gflop_per_s", gflops);
        put_number(out, "peak_rss_mb", (double)peak_resident_bytes() / (1 << 20));
        put_count(out, "peak_bytes", planned);
        if (result->trains) put_number(out, "first_loss", result->first_loss);
        if (result->trains) put_number(out, "last_loss", result->last_loss);
    } else {
        text_printf(out, "%s: %.4g ms a %s (median of %" PRId64 "; quartiles %.4g and %.4g)\n", name,
                    result->step_ms, result->trains ? "training step" : "forward pass", result->steps,
                    result->quartiles_ms[0], result->quartiles_ms[1]);
        text_printf(out, "%.1f GFLOP/s on %d thread%s; peak RSS %s, of which %s planned\n", gflops,
                    engine->device.threads, plural(engine->device.threads),
                    phrase_bytes(peak_resident_bytes()).text, phrase_bytes(planned).text);
    }
    if (result->launch_seconds) put_profile(result, json, out);
    if (json) text_put(out, "}\n");
}

// The output of `inspect` and `bench`, for people and as JSON.
#include <stdlib.h>

#include "cli/cli.h"

typedef struct {
    int64_t flops, bytes, other_bytes; // the last is outside matmuls and attention
    int64_t nanoseconds, most_registers, spilled_bytes;
} Totals;

static Totals add_up(const Program *program) {
    Totals t = {0};
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        t.flops += kernel->flops;
        t.bytes += kernel->bytes;
        if (!is_collective(kernel) && !starts_with(kernel->summary, "matmul") &&
            !starts_with(kernel->summary, "attention"))
            t.other_bytes += kernel->bytes;
        t.nanoseconds += kernel->nanoseconds;
        t.most_registers = max64(t.most_registers, kernel->cuda.registers);
        t.spilled_bytes += kernel->cuda.spilled_bytes;
    }
    return t;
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

static void launch_as_json(const Program *program, int index, Text *out) {
    const KernelInfo *kernel = launch_kernel(program, index);
    put_string(out, index ? ", {" : "{", "kernel", kernel->summary);
    put_string(out, ", ", "label", program->launches.items[index].label);
    put_count(out, "bytes", kernel->bytes);
    put_count(out, "flops", kernel->flops);
    if (kernel->cuda.registers) {
        put_count(out, "registers", kernel->cuda.registers);
        put_count(out, "spilled_bytes", kernel->cuda.spilled_bytes);
        put_count(out, "shared_bytes", kernel->cuda.shared_bytes);
        put_count(out, "blocks", kernel->pieces);
        put_count(out, "threads", kernel->cuda.block_threads);
    }
    if (program->toolkit) put_number(out, "modelled_h100_us", 1e-3 * (double)kernel->nanoseconds);
    text_put(out, "}");
}

static void list_launches(const Program *program, Text *out) {
    text_printf(out, "\n launch         MB      GFLOP%s  kernel\n",
                program->toolkit ? "  registers  modelled us" : "");
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        text_printf(out, "%7d %10.3f %10.4f", i, 1e-6 * (double)kernel->bytes, 1e-9 * (double)kernel->flops);
        if (program->toolkit)
            text_printf(out, " %10s %12.1f",
                        is_gemm(kernel)         ? "cuBLASLt"
                        : is_collective(kernel) ? "NCCL"
                                                : phrase_count(kernel->cuda.registers).text,
                        1e-3 * (double)kernel->nanoseconds);
        text_printf(out, "  %s  (%s)\n", kernel->summary, program->launches.items[i].label);
    }
}

static void describe_work(const Program *program, Text *out) {
    Totals totals = add_up(program);
    text_printf(out, "work         %.6g GFLOP in %d launches of %d unique kernels\n",
                1e-9 * (double)totals.flops, program->launches.count, program->kernels.count);
    text_printf(out, "traffic      %s, of which %s outside matmuls and attention\n",
                phrase_bytes(totals.bytes).text, phrase_bytes(totals.other_bytes).text);
    text_printf(out, "code         %s %s\n", phrase_bytes((int64_t)program->image.length).text,
                program->toolkit ? "cubin, with its PTX" : "of machine code");
    if (!program->toolkit) return;
    text_printf(out, "registers    at most %" PRId64 " a thread; %s spilled\n", totals.most_registers,
                totals.spilled_bytes ? phrase_bytes(totals.spilled_bytes).text : "none");
    text_printf(
        out,
        "modelled     %.4g ms at an H100's peak rates, not a measurement; --launches lists each launch\n",
        1e-6 * (double)totals.nanoseconds);
}

static void plan_as_json(const Signature *signature, const Program *program, Footprint memory, bool trains,
                         bool launches, Text *out) {
    Totals totals = add_up(program);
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
    put_count(out, "flops", totals.flops);
    put_count(out, "traffic_bytes", totals.bytes);
    put_count(out, "other_traffic_bytes", totals.other_bytes);
    if (program->toolkit) {
        put_count(out, "registers", totals.most_registers);
        put_count(out, "spilled_bytes", totals.spilled_bytes);
        put_number(out, "modelled_h100_ms", 1e-6 * (double)totals.nanoseconds);
    }
    if (launches) text_put(out, ", \"schedule\": [");
    for (int i = 0; launches && i < program->launches.count; i++) launch_as_json(program, i, out);
    if (launches) text_put(out, "]");
    put_count(out, "code_bytes", (int64_t)program->image.length);
    mesh_as_json(&(MeshFacts){signature, program, memory, trains}, out);
    text_put(out, "}\n");
}

void report_plan(const Engine *engine, const Model *model, const Program *program, bool trains,
                 const Arguments *arguments, Text *out) {
    const Signature *signature = &model->signature;
    Footprint memory = program_footprint(program, engine->device->threads);
    if (arguments->json) {
        plan_as_json(signature, program, memory, trains, arguments->launches, out);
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
    describe_work(program, out);
    text_printf(out, "peak memory  %s\n", phrase_bytes(memory.total).text);
    text_printf(out,
                "  %10s  weights\n  %10s  optimizer state\n  %10s  activations and gradients\n  %10s  "
                "%s\n",
                phrase_bytes(memory.weights).text, phrase_bytes(memory.state).text,
                phrase_bytes(memory.arena).text, phrase_bytes(memory.scratch).text,
                program->toolkit ? "workspace" : "scratch for threads and collectives");
    describe_mesh(&(MeshFacts){signature, program, memory, trains}, out);
    if (arguments->launches) list_launches(program, out);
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
    double gflops = 1e-6 * (double)add_up(result->program).flops / result->step_ms;
    int64_t planned = program_footprint(result->program, engine->device->threads).total;
    if (json) {
        put_string(out, "{", "name", name);
        put_string(out, ", ", "step", result->trains ? "train" : "forward");
        put_string(out, ", ", "target", result->program->target);
        put_number(out, "step_ms", result->step_ms);
        text_printf(out, ", \"step_ms_quartiles\": [%.7g, %.7g]", result->quartiles_ms[0],
                    result->quartiles_ms[1]);
        put_count(out, "steps", result->steps);
        put_count(out, "ranks", mesh_size(engine->device->mesh));
        put_count(out, "threads", engine->device->threads);
        put_number(out, "gflop_per_s", gflops);
        put_number(out, "peak_rss_mb", (double)result->peak_resident / (1 << 20));
        put_count(out, "peak_bytes", planned);
        if (result->trains) put_number(out, "first_loss", result->first_loss);
        if (result->trains) put_number(out, "last_loss", result->last_loss);
    } else {
        text_printf(out, "%s: %.4g ms a %s (median of %" PRId64 "; quartiles %.4g and %.4g)\n", name,
                    result->step_ms, result->trains ? "training step" : "forward pass", result->steps,
                    result->quartiles_ms[0], result->quartiles_ms[1]);
        if (result->program->toolkit)
            text_printf(out, "%.1f GFLOP/s on %s, in %s of its memory\n", gflops, result->program->target,
                        phrase_bytes(planned).text);
        else
            text_printf(out, "%.1f GFLOP/s on %d thread%s; peak RSS %s, of which %s planned\n", gflops,
                        engine->device->threads, plural(engine->device->threads),
                        phrase_bytes(result->peak_resident).text, phrase_bytes(planned).text);
    }
    if (result->launch_seconds) put_profile(result, json, out);
    if (json) text_put(out, "}\n");
}

// A plan on one screen, its schedule, and both as JSON.
#include "cli/inspect/inspect.h"

typedef struct {
    int64_t flops, bytes, other_bytes; // the last is outside matmuls and attention
    int64_t nanoseconds, most_registers, spilled_bytes;
} Totals;

static Totals add_up(const Program *program) {
    Totals t = {0};
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        t.flops = capped((double)t.flops + (double)kernel->flops);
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

void list_launches(const Program *program, Text *out) {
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

static const char *needs_of(const Inspection *in, Arena *arena) {
    Target target = in->engine->target;
    const char *machine =
        target_parse(in->program->target, &target, &(Error){0}) && target.cpu
            ? target.cpu->needs
            : arena_format(arena, "a GPU of sm_%d or later, with a driver and cuBLASLt for CUDA %" PRId64,
                           target.sm, in->program->toolkit);
    return mesh_size(in->signature->mesh) == 1
               ? machine
               : arena_format(arena, "%s; Open MPI%s", machine, target.cpu ? "" : " and NCCL");
}

// Whatever else is asked of a plan needs a compiler.
static void describe_needs(const Inspection *in, Text *out) {
    enum { MOST_NAMES = 4 };
    const Plan *plan = &in->engine->plan;
    Arena scratch = {0};
    Strings seen = {0};
    text_printf(out, "needs        %s\n", needs_of(in, &scratch));
    for (int p = 0; p < in->engine->programs_read; p++) {
        const Program *program = plan->programs.items[p];
        Text line = {0};
        for (int i = 0; i < program->results.count && i <= MOST_NAMES; i++)
            text_printf(&line, "%s%s", i ? ", " : "",
                        i < MOST_NAMES ? program->results.items[i].tensor.name : "...");
        if (program->inputs.count)
            text_printf(&line, " from %s%s", program->inputs.items[0].tensor.name,
                        phrase_shape(program->inputs.items[0].tensor.shape).text);
        const char *entry = text_finish(&line, &scratch).data;
        if (strings_find(&seen, entry) >= 0) continue;
        text_printf(out, "%-13s%s\n", seen.count ? "" : "compiled in", entry);
        VEC_PUSH(&scratch, seen, entry);
    }
    if (seen.count)
        text_printf(out, "             anything else needs %s\n",
                    in->program->toolkit ? "NVRTC" : "a C compiler");
    arena_free(&scratch);
}

void summary_as_json(const Inspection *in, bool launches, Text *out) {
    const Signature *signature = in->signature;
    const Program *program = in->program;
    Footprint memory = in->memory;
    bool trains = in->anatomy.trains;
    Arena scratch = {0};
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
    put_string(out, ", ", "needs", needs_of(in, &scratch));
    mesh_as_json(in, out);
    arena_free(&scratch);
}

void describe_summary(const Inspection *in, Text *out) {
    const Signature *signature = in->signature;
    const Program *program = in->program;
    Footprint memory = in->memory;
    bool trains = in->anatomy.trains;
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
    describe_needs(in, out);
    describe_mesh(in, out);
}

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
        double turns = (double)program->launches.items[i].turns;
        t.flops = capped((double)t.flops + turns * (double)kernel->flops);
        t.bytes = capped((double)t.bytes + turns * (double)kernel->bytes);
        if (!is_collective(kernel) && !kernel->multiplies)
            t.other_bytes = capped((double)t.other_bytes + turns * (double)kernel->bytes);
        t.nanoseconds = capped((double)t.nanoseconds + turns * (double)kernel->nanoseconds);
        t.most_registers = max64(t.most_registers, kernel->cuda.registers);
        t.spilled_bytes += kernel->cuda.spilled_bytes;
    }
    return t;
}

static int64_t trainable_count(const Signature *signature) {
    int64_t count = 0;
    for (int i = 0; i < signature->params.count; i++)
        if (is_trained(&signature->params.items[i]))
            count += shape_size(signature->params.items[i].tensor.shape);
    return count;
}

static void launch_as_json(const Program *program, int index, JsonTree *object) {
    const KernelInfo *kernel = launch_kernel(program, index);
    json_add_string(object, "kernel", kernel->summary);
    json_add_string(object, "label", program->launches.items[index].label);
    json_add_integer(object, "turns", program->launches.items[index].turns);
    json_add_integer(object, "bytes", kernel->bytes);
    json_add_integer(object, "flops", kernel->flops);
    if (kernel->cuda.registers) {
        json_add_integer(object, "registers", kernel->cuda.registers);
        json_add_integer(object, "spilled_bytes", kernel->cuda.spilled_bytes);
        json_add_integer(object, "shared_bytes", kernel->cuda.shared_bytes);
        json_add_integer(object, "blocks", kernel->pieces);
        json_add_integer(object, "threads", kernel->cuda.block_threads);
    }
    if (on_accelerator(program)) json_add_f32(object, "modelled_h100_us", 1e-3 * (double)kernel->nanoseconds);
}

static Phrase registers_or_library(const KernelInfo *kernel) {
    if (is_gemm(kernel)) return (Phrase){"cuBLASLt"};
    if (is_offered_to_cudnn(kernel)) return (Phrase){"cuDNN"};
    if (is_collective(kernel)) return (Phrase){"NCCL"};
    return phrase_count(kernel->cuda.registers);
}

// A library chooses its own grid.
static Phrase blocks_or_none(const KernelInfo *kernel) {
    return kernel->pieces ? phrase_count(kernel->pieces) : (Phrase){"-"};
}

void list_launches(const Program *program, Text *out) {
    text_printf(out, "\n launch         MB      GFLOP%s  kernel\n",
                on_accelerator(program) ? "     blocks  registers  modelled us" : "");
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        const Launch *launch = &program->launches.items[i];
        text_printf(out, "%7d %10.3f %10.4f", i, 1e-6 * (double)kernel->bytes, 1e-9 * (double)kernel->flops);
        if (on_accelerator(program))
            text_printf(out, " %10s %10s %12.1f", blocks_or_none(kernel).text,
                        registers_or_library(kernel).text, 1e-3 * (double)kernel->nanoseconds);
        text_printf(out, "  %s  (%s)\n", kernel->summary, launch->label);
        if (launch->closes)
            text_printf(out, "        launches %" PRId64 " to %d are a loop of %" PRId64 " turns\n",
                        i + 1 - launch->closes, i, launch->turns);
    }
}

static void describe_work(const Program *program, Text *out) {
    Totals totals = add_up(program);
    text_printf(out, "work         %.6g GFLOP in %" PRId64 " launches of %d unique kernels\n",
                1e-9 * (double)totals.flops, program_launches_run(program), program->kernels.count);
    text_printf(out, "traffic      %s, of which %s outside matmuls and attention\n",
                phrase_bytes(totals.bytes).text, phrase_bytes(totals.other_bytes).text);
    text_printf(out, "code         %s %s\n", phrase_bytes((int64_t)program->image.length).text,
                on_accelerator(program) ? "cubin, with its PTX" : "of machine code");
    if (!on_accelerator(program)) return;
    if (!totals.most_registers)
        text_put(out, "registers    not reported by NVRTC\n");
    else
        text_printf(out, "registers    at most %" PRId64 " a thread; %s spilled\n", totals.most_registers,
                    totals.spilled_bytes ? phrase_bytes(totals.spilled_bytes).text : "none");
    text_printf(
        out,
        "modelled     %.4g ms at an H100's peak rates, not a measurement; --launches lists each launch\n",
        1e-6 * (double)totals.nanoseconds);
}

static const char *needs_of(const Inspection *in, Arena *arena) {
    Target target = in->engine->target;
    bool on_cpu = target_parse(in->program->target, &target, &(Error){0}) && target.cpu;
    const char *machine =
        on_cpu ? target.cpu->needs
               : arena_format(arena, "a GPU of sm_%d or later, with a driver and cuBLASLt for CUDA %" PRId64,
                              target.sm, in->program->toolkit);
    if (mesh_size(in->signature->mesh) == 1) return machine;
    return arena_format(arena, "%s; MPI%s", machine, target.cpu ? "" : " and NCCL");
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
                        phrase_shape(whole_shape(program->inputs.items)).text);
        const char *entry = text_finish(&line, &scratch).data;
        if (strings_find(&seen, entry) >= 0) continue;
        text_printf(out, "%-13s%s\n", seen.count ? "" : "compiled in", entry);
        VEC_PUSH(&scratch, seen, entry);
    }
    if (seen.count)
        text_printf(out, "             anything else needs %s\n",
                    on_accelerator(in->program) ? "NVRTC" : "a C compiler");
    arena_free(&scratch);
}

void summary_as_json(const Inspection *in, bool launches, JsonTree *object) {
    const Signature *signature = in->signature;
    const Program *program = in->program;
    Footprint memory = in->memory;
    bool trains = in->anatomy.trains;
    Arena scratch = {0};
    Totals totals = add_up(program);
    json_add_string(object, "name", signature->name);
    json_add_string(object, "target", program->target);
    json_add_string(object, "step", trains ? "train" : "forward");
    json_add_string(object, "autocast", autocast_name(signature->precision));
    json_add_string(object, "quantize",
                    signature->precision.frozen ? dtype_names[signature->precision.frozen] : "none");
    json_add_integer(object, "parameters", signature_parameter_count(signature));
    json_add_integer(object, "trainable_parameters", trainable_count(signature));
    json_add_integer(object, "peak_bytes", memory.total);
    json_add_integer(object, "weight_bytes", memory.weights);
    json_add_integer(object, "weight_copy_bytes", memory.copies);
    json_add_integer(object, "optimizer_bytes", memory.state);
    json_add_integer(object, "arena_bytes", memory.arena);
    json_add_integer(object, "scratch_bytes", memory.scratch);
    json_add_integer(object, "launches", program_launches_run(program));
    json_add_integer(object, "planned_launches", program->launches.count);
    json_add_integer(object, "unique_kernels", program->kernels.count);
    json_add_integer(object, "flops", totals.flops);
    json_add_integer(object, "traffic_bytes", totals.bytes);
    json_add_integer(object, "other_traffic_bytes", totals.other_bytes);
    if (totals.most_registers) {
        json_add_integer(object, "registers", totals.most_registers);
        json_add_integer(object, "spilled_bytes", totals.spilled_bytes);
    }
    if (on_accelerator(program)) json_add_f32(object, "modelled_h100_ms", 1e-6 * (double)totals.nanoseconds);
    if (launches) {
        JsonTree *schedule = json_add_list(object, "schedule");
        for (int i = 0; i < program->launches.count; i++)
            launch_as_json(program, i, json_add_object(schedule, NULL));
    }
    json_add_integer(object, "code_bytes", (int64_t)program->image.length);
    json_add_string(object, "needs", needs_of(in, &scratch));
    masks_as_json(in, object);
    attention_as_json(in, object);
    mesh_as_json(in, object);
    arena_free(&scratch);
}

static void print_optimizers(const TrainSpec *train, Text *out) {
    text_printf(out, "optimizer    %s, lr %g, weight decay %g\n", train->optimizer.name,
                train->rates.lr * train->optimizer.lr_scale, train->rates.weight_decay);
    for (const OptimizerSpec *group = train->groups.items; group < END_OF(train->groups); group++) {
        text_printf(out, "  group      %s, lr %g, for", group->name, train->rates.lr * group->lr_scale);
        for (int i = 0; i < group->patterns.count; i++) text_printf(out, " %s", group->patterns.items[i]);
        text_put(out, "\n");
    }
}

static void print_inputs(const Signature *signature, const Program *program, Text *out) {
    const char *heading = "inputs";
    for (const InputSpec *input = signature->inputs.items; input < END_OF(signature->inputs); input++) {
        const Port *last = NULL;
        int64_t own_rows = 0;
        bool is_whole = false;
        for (const Port *port = program->inputs.items; port < END_OF(program->inputs); port++) {
            if (strcmp(port->tensor.name, input->tensor.name) != 0) continue;
            last = port;
            is_whole |= !port->rows.batch;
            if (port->rows.batch) own_rows += port->tensor.shape.dims[0];
        }
        if (!last) continue;
        text_printf(out, "%-13s%s: %s%s", heading, last->tensor.name, dtype_names[last->tensor.dtype],
                    phrase_shape(whole_shape(last)).text);
        if (!is_whole)
            text_printf(out, ", of which rank 0 holds %" PRId64 " row%s", own_rows, plural(own_rows));
        text_put(out, "\n");
        heading = "";
    }
}

void describe_summary(const Inspection *in, Text *out) {
    const Signature *signature = in->signature;
    const Program *program = in->program;
    Footprint memory = in->memory;
    bool trains = in->anatomy.trains;
    text_printf(out, "%s: one %s on %s\n\n", signature->name, trains ? "training step" : "forward pass",
                program->target);
    print_inputs(signature, program, out);
    text_printf(out, "parameters   %s in %d tensor%s, %s trainable\n",
                phrase_count(signature_parameter_count(signature)).text, signature->params.count,
                plural(signature->params.count), phrase_count(trainable_count(signature)).text);
    if (trains) print_optimizers(&signature->train, out);
    if (signature->precision.autocast)
        text_printf(out, "autocast     %s%s\n", autocast_name(signature->precision),
                    program->scales_loss ? ", with loss scaling" : "");
    if (signature->precision.frozen)
        text_printf(out, "quantize     %s\n", dtype_names[signature->precision.frozen]);
    describe_masks(in, out);
    describe_attention(in, out);
    describe_work(program, out);
    text_printf(out, "peak memory  %s\n", phrase_bytes(memory.total).text);
    text_printf(out, "  %10s  weights", phrase_bytes(memory.weights).text);
    if (memory.copies) text_printf(out, ", with %s of copies for products", phrase_bytes(memory.copies).text);
    text_printf(out,
                "\n  %10s  optimizer state\n  %10s  activations and gradients\n  %10s  "
                "%s\n",
                phrase_bytes(memory.state).text, phrase_bytes(memory.arena).text,
                phrase_bytes(memory.scratch).text,
                on_accelerator(program) ? "workspace" : "scratch for threads and collectives");
    describe_needs(in, out);
    describe_mesh(in, out);
}

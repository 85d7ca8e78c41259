// Which attention cuDNN computes, and why the rest is left to tpcc's own kernels.
#include "cli/inspect/inspect.h"
#include "runtime/cuda/cudnn.h"

// 0 for a kernel that is not the first of some attention's.
static int64_t calls_of(const Program *program, int kernel) {
    const AttentionLaunch *attention = &program->kernels.items[kernel].cuda.attention;
    int64_t calls = 0;
    for (int i = 0; attention->launches && !attention->place && i < program->launches.count; i++)
        if (program->launches.items[i].kernel == kernel) calls += program->launches.items[i].turns;
    return calls;
}

static bool offers_any(const Program *program) {
    for (int k = 0; k < program->kernels.count; k++)
        if (is_offered_to_cudnn(&program->kernels.items[k])) return true;
    return false;
}

// The plan may run on another machine, so what this one has is told apart.
static void describe_library(Text *out) {
    Cudnn cudnn = {0};
    Error cause = {0};
    if (cudnn_load(&cudnn, &cause))
        text_printf(out, "%13sthis machine has %s, which the first run checks against tpcc's kernels\n", "",
                    cudnn_version_name(cudnn.version).text);
    else
        text_printf(out, "%13son this machine tpcc's kernels would run, because %s\n", "", cause.message);
}

void describe_attention(const Inspection *in, Text *out) {
    const Program *program = in->program;
    const char *heading = "attention";
    for (int k = 0; k < program->kernels.count; k++) {
        const KernelInfo *kernel = &program->kernels.items[k];
        const AttentionLaunch *attention = &kernel->cuda.attention;
        int64_t calls = calls_of(program, k);
        if (!calls) continue;
        text_printf(out, "%-13s%" PRId64 " of %s: ", heading, calls, kernel->summary);
        if (attention->obstacle)
            text_printf(out, "tpcc's own, because %s\n", obstacle_reasons[attention->obstacle]);
        else
            text_printf(out, "cuDNN, %srepeatable, in %s of workspace\n",
                        attention->problem.repeatable ? "" : "not ",
                        phrase_bytes(attention_workspace(&attention->problem)).text);
        heading = "";
    }
    if (offers_any(program)) describe_library(out);
}

static void kernel_as_json(const KernelInfo *kernel, int64_t calls, JsonTree *entry) {
    const AttentionLaunch *attention = &kernel->cuda.attention;
    json_add_string(entry, "kernel", kernel->summary);
    json_add_integer(entry, "calls", calls);
    json_add_string(entry, "runs_in", attention->obstacle ? "tpcc" : "cudnn");
    json_add_bool(entry, "repeatable", attention->obstacle || attention->problem.repeatable);
    if (attention->obstacle)
        json_add_string(entry, "why_not", obstacle_reasons[attention->obstacle]);
    else
        json_add_integer(entry, "workspace_bytes", attention_workspace(&attention->problem));
}

void attention_as_json(const Inspection *in, JsonTree *object) {
    const Program *program = in->program;
    if (!on_accelerator(program)) return;
    JsonTree *list = json_add_list(object, "attention");
    for (int k = 0; k < program->kernels.count; k++) {
        int64_t calls = calls_of(program, k);
        if (calls) kernel_as_json(&program->kernels.items[k], calls, json_add_object(list, NULL));
    }
    if (!offers_any(program)) return;
    Cudnn cudnn = {0};
    Error cause = {0};
    if (cudnn_load(&cudnn, &cause))
        json_add_integer(object, "cudnn_version", cudnn.version);
    else
        json_add_string(object, "cudnn_unusable", cause.message);
}

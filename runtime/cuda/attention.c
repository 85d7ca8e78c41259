#include "runtime/cuda/attention.h"

#include <stdlib.h>

#include "base/hash.h"

// As a choice. The first is not held against the library in later runs, since its cause may pass.
typedef enum { COULD_NOT_RUN, FAILED_CHECK, PASSED_CHECK } Verdict;

// One problem, which many launches may share.
typedef struct {
    AttentionProblem problem;
    ChoiceKey key;
    Verdict verdict;
    DnnGraph graph;
} Candidate;

struct AttentionLibrary {
    Arena arena;
    Cudnn cudnn;
    bool usable;
    VEC(Candidate *) candidates;
};

static void open_library(Gpu *gpu) {
    AttentionLibrary *library = gpu->attention = must_realloc(NULL, sizeof *library);
    Error cause = {0};
    *library = (AttentionLibrary){0};
    library->usable = cudnn_load(&library->cudnn, &cause) && cudnn_start(&library->cudnn, gpu->work, &cause);
    if (!library->usable)
        sink_printf(gpu->warnings,
                    "attention runs in tpcc's own, slower kernels, as --attention own would ask, because %s",
                    cause.message);
}

static void warn(const Gpu *gpu, const KernelInfo *kernel, const char *what, const char *cause) {
    sink_printf(gpu->warnings, "%s runs in tpcc's own kernels, because %s %s: %s", kernel->summary,
                cudnn_version_name(gpu->attention->cudnn.version).text, what, cause);
}

// The workspace is the launch's last argument.
bool attention_execute(const DnnGraph *graph, const Executable *executable, int index, Error *error) {
    const GpuProgram *own = executable->own;
    const GpuAddress *args = own->launches[index].args;
    return dnn_execute(graph, args, args[executable->program->launches.items[index].args.count - 1], error);
}

// Into a capture that is thrown away, so that a failure cannot spoil the step's. It fills `cause`.
static bool try_launching(Gpu *gpu, const DnnGraph *graph, const Executable *executable, int index,
                          Error *cause) {
    GpuGraph captured = NULL;
    if (!CALL(gpu, begin_capture, gpu->work, GPU_RELAXED_CAPTURE)) return false;
    bool launched = attention_execute(graph, executable, index, cause);
    unsigned ended = gpu->driver.api.end_capture(gpu->work, &captured);
    if (captured) gpu->driver.api.destroy_graph(captured);
    if (launched && ended) error_set(cause, STATUS_ENVIRONMENT, "it cannot be captured (error %u)", ended);
    return true;
}

static bool check(Gpu *gpu, Candidate *c, const Executable *executable, int index) {
    Error fault = {0};
    bool gpu_works = attention_check(gpu, &c->graph, executable, index, &fault);
    if (!gpu_works && !fault.status) return false;
    c->verdict = fault.status ? FAILED_CHECK : PASSED_CHECK;
    choices_cache(gpu->choices, &c->key, c->verdict, gpu->warnings);
    if (!gpu_works)
        error_append(gpu->driver.error, ", in cuDNN's attention; the next run will use tpcc's own");
    else if (fault.status)
        warn(gpu, launch_kernel(executable->program, index), "failed its check", fault.message);
    return gpu_works;
}

// Sets the verdict, and warns unless it is good. Fails only if the GPU does.
static bool judge(Gpu *gpu, Candidate *c, const Executable *executable, int index) {
    const KernelInfo *kernel = launch_kernel(executable->program, index);
    int64_t earlier = choice_in_cache(&c->key);
    if (earlier == FAILED_CHECK) {
        c->verdict = FAILED_CHECK;
        warn(gpu, kernel, "failed its check", "that was in an earlier run, which tpcc's cache remembers");
        return true;
    }
    Error cause = {0};
    c->graph = (DnnGraph){&gpu->attention->cudnn, &cause};
    bool planned = plan_attention(&c->graph, &c->problem);
    c->graph.error = NULL;
    if (planned && !try_launching(gpu, &c->graph, executable, index, &cause)) return false;
    if (cause.status) {
        warn(gpu, kernel, planned ? "failed to launch it" : "has no plan for it", cause.message);
        return true;
    }
    c->verdict = PASSED_CHECK;
    return earlier == PASSED_CHECK || check(gpu, c, executable, index);
}

static Candidate *candidate_for(Gpu *gpu, const Executable *executable, int index) {
    AttentionLibrary *library = gpu->attention;
    const KernelInfo *kernel = launch_kernel(executable->program, index);
    const AttentionProblem *problem = &kernel->cuda.attention.problem;
    Digest digest = {0};
    digest_add(&digest, (Bytes){(const char *)problem, sizeof *problem});
    ChoiceKey key = gpu_choice_key(gpu, cudnn_version_name(library->cudnn.version).text, "%s %s",
                                   kernel->summary, digest_hex(digest).text);
    for (int i = 0; i < library->candidates.count; i++)
        if (!strcmp(library->candidates.items[i]->key.text, key.text)) return library->candidates.items[i];
    Candidate *c = arena_copy(&library->arena, &(Candidate){*problem, key}, sizeof *c);
    VEC_PUSH(&library->arena, library->candidates, c);
    return judge(gpu, c, executable, index) ? c : NULL;
}

// Another rank or a checkpoint can rule the library out, but never back in.
static void follow_the_run(Gpu *gpu, Candidate *c, const KernelInfo *kernel) {
    Verdict agreed = (Verdict)choices_at_most(gpu->choices, &c->key, c->verdict);
    if (c->verdict == PASSED_CHECK && agreed != PASSED_CHECK)
        warn(gpu, kernel, agreed == FAILED_CHECK ? "failed its check" : "could not run it",
             "that was on another rank, or before the checkpoint");
    c->verdict = agreed;
}

bool attention_prepare(Gpu *gpu, Executable *executable) {
    const Program *program = executable->program;
    GpuProgram *own = executable->own;
    for (int i = 0; i < program->launches.count; i++) {
        const KernelInfo *kernel = launch_kernel(program, i);
        if (!is_offered_to_cudnn(kernel) || kernel->cuda.attention.place) continue;
        if (!gpu->attention) open_library(gpu);
        if (!gpu->attention->usable) return true;
        Candidate *c = candidate_for(gpu, executable, i);
        if (!c) return false;
        follow_the_run(gpu, c, kernel);
        for (int place = 0; place < kernel->cuda.attention.launches; place++)
            own->launches[i + place].cudnn = c->verdict == PASSED_CHECK ? &c->graph : NULL;
    }
    return true;
}

bool attention_launch(Gpu *gpu, const Executable *executable, int index) {
    const GpuProgram *own = executable->own;
    if (launch_kernel(executable->program, index)->cuda.attention.place) return true;
    return attention_execute(own->launches[index].cudnn, executable, index, gpu->driver.error);
}

void attention_close(Gpu *gpu) {
    AttentionLibrary *library = gpu->attention;
    if (!library) return;
    for (int i = 0; i < library->candidates.count; i++) dnn_free(&library->candidates.items[i]->graph);
    if (library->cudnn.handle) library->cudnn.api.destroy(library->cudnn.handle);
    arena_free(&library->arena);
    free(library);
}

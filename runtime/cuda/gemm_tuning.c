// Finds which way of computing a product is fastest on this card: one of cuBLASLt's first few algorithms,
// with its epilogue or with ours. The ways differ in their last bits, so the winner is kept as a choice.
#include <math.h>
#include <stdio.h>

#include "runtime/cuda/gpu.h"

enum {
    FEWEST_FLOPS = 1 << 24, // a smaller product takes as long as its launch, whichever way
    PLACES_TRIED = 4,       // of the heuristic's list
    MOST_WAYS = 2 * PLACES_TRIED,
    MOST_ROUNDS = 7,
    LEAST_ROUNDS = 2, // the first also loads the kernels
};

static const double ENOUGH_MILLISECONDS = 200; // for one product's rounds
static const double WORTH_SWITCHING = 1.03;    // less could be noise

// A choice's value is that of a way. 0 is no way, but says to keep the first algorithm that launches.
typedef struct {
    bool apart; // our kernel does the activation, or the bias's gradient
    int place;
} Way;

static Way way_of(int64_t value) { return (Way){value >= PLACES_TRIED, (int)(value % PLACES_TRIED)}; }

// The product as one way would compute it.
typedef struct {
    int64_t value;
    GpuLaunch launch;
    GpuReplay replay;
    double milliseconds; // the least seen
} Contender;

// Sets `found` if the launch now goes that way.
static bool take_way(Gpu *gpu, const Gemm *g, GpuLaunch *launch, Way way, bool *found) {
    GemmCall *call = &launch->gemm;
    *found = false;
    if (way.apart && !g->activation && !g->sums) return true;
    if (!gemm_describe(gpu, g, call)) return false;
    call->share = call->wanted = way.apart ? LT_ADDS_BIAS : LT_DOES_ALL;
    return gemm_choose(gpu, g, launch, way.place, way.place + 1, found);
}

// As a graph, as in a step, so that the time is not the library's on the host.
static bool capture_contender(Gpu *gpu, const KernelInfo *kernel, Contender *c) {
    GpuGraph graph = NULL;
    if (!CALL(gpu, begin_capture, gpu->work, GPU_RELAXED_CAPTURE)) return false;
    bool ok = gemm_launch(gpu, kernel, &c->launch, NULL);
    ok = CALL(gpu, end_capture, gpu->work, &graph) && ok && CALL(gpu, instantiate, &c->replay, graph, 0);
    if (graph) gpu->driver.api.destroy_graph(graph);
    return ok;
}

typedef struct {
    Contender contenders[MOST_WAYS]; // the usual way comes first
    int count;
    GpuEvent began, ended;
} Race;

static bool enter_contenders(Gpu *gpu, const KernelInfo *kernel, const GpuLaunch *usual, Race *race) {
    for (int64_t value = usual->gemm.place; value < MOST_WAYS; value++) {
        Contender *c = &race->contenders[race->count++];
        *c = (Contender){value, {usual->function, usual->args}, .milliseconds = INFINITY};
        bool found;
        if (!take_way(gpu, &kernel->cuda.gemm, &c->launch, way_of(value), &found)) return false;
        if (found && !capture_contender(gpu, kernel, c)) return false;
    }
    return true;
}

// The contenders take turns, so that a card that is warming up or slowing down treats them alike.
static bool run_rounds(Gpu *gpu, Race *race) {
    double spent = 0;
    for (int round = 0; round < LEAST_ROUNDS || (round < MOST_ROUNDS && spent < ENOUGH_MILLISECONDS); round++)
        for (Contender *c = race->contenders; c < race->contenders + race->count; c++) {
            float milliseconds;
            if (!c->replay) continue;
            if (!CALL(gpu, record, race->began, gpu->work) || !CALL(gpu, replay, c->replay, gpu->work) ||
                !CALL(gpu, record, race->ended, gpu->work) || !CALL(gpu, synchronize, gpu->work) ||
                !CALL(gpu, elapsed_time, &milliseconds, race->began, race->ended))
                return false;
            c->milliseconds = fmin(c->milliseconds, milliseconds);
            spent += milliseconds;
        }
    return true;
}

static int64_t winner_of(const Race *race) {
    const Contender *usual = race->contenders, *fastest = usual;
    for (const Contender *c = usual; c < usual + race->count; c++)
        if (c->milliseconds < fastest->milliseconds) fastest = c;
    return usual->milliseconds > WORTH_SWITCHING * fastest->milliseconds ? fastest->value : 0;
}

static void end_race(const Gpu *gpu, Race *race) {
    for (Contender *c = race->contenders; c < race->contenders + race->count; c++) {
        if (c->replay) gpu->driver.api.destroy_replay(c->replay);
        gemm_release(gpu, &c->launch.gemm);
    }
    if (race->began) gpu->driver.api.destroy_event(race->began);
    if (race->ended) gpu->driver.api.destroy_event(race->ended);
}

// It needs no memory of its own: it multiplies whatever lies where the step's tensors will, into the arena.
static bool find_fastest(Gpu *gpu, const KernelInfo *kernel, const GpuLaunch *usual, int64_t *value) {
    Race race = {0};
    nvtx_push(&gpu->nvtx, "timing trial");
    bool ok = CALL(gpu, create_event, &race.began, 0) && CALL(gpu, create_event, &race.ended, 0) &&
              enter_contenders(gpu, kernel, usual, &race) && run_rounds(gpu, &race);
    nvtx_pop(&gpu->nvtx);
    *value = winner_of(&race);
    end_race(gpu, &race);
    return ok;
}

// The heuristic's list also depends on how the tensors are aligned.
static ChoiceKey key_of(const Gpu *gpu, const KernelInfo *kernel, const GpuLaunch *launch) {
    const Gemm *g = &kernel->cuda.gemm;
    char library[64], offsets[2 * GEMM_ARGS + 1];
    snprintf(library, sizeof library, "cuBLASLt %d.%d.%d", gpu->lt_version[0], gpu->lt_version[1],
             gpu->lt_version[2]);
    for (size_t i = 0; i < GEMM_ARGS; i++)
        snprintf(offsets + 2 * i, 3, launch->args[i] ? "%02x" : "--",
                 (unsigned)(launch->args[i] % TENSOR_ALIGNMENT));
    return gpu_choice_key(gpu, library, "%s, into %d; strides %ld %ld and %ld %ld; offsets %s",
                          kernel->summary, g->result_type, g->operands[0].leading, g->operands[0].next,
                          g->operands[1].leading, g->operands[1].next, offsets);
}

bool gemm_tune(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch) {
    const GemmCall *usual = &launch->gemm;
    if (kernel->flops < FEWEST_FLOPS || usual->share != LT_DOES_ALL || usual->place >= PLACES_TRIED)
        return true;
    ChoiceKey key = key_of(gpu, kernel, launch);
    int64_t value = choices_find(gpu->choices, &key);
    if (value < 0 || value >= MOST_WAYS) {
        if (!find_fastest(gpu, kernel, launch, &value)) return false;
        choices_keep(gpu->choices, &key, value, gpu->warnings);
    }
    if (!value) return true;
    bool found;
    if (!take_way(gpu, &kernel->cuda.gemm, launch, way_of(value), &found)) return false;
    if (found) return true;
    sink_printf(
        gpu->warnings,
        "the algorithm that was chosen for %s no longer launches, so results may differ in their last bits",
        kernel->summary);
    return gemm_prepare(gpu, kernel, launch);
}

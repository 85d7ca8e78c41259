#include "diagnose/profile.h"

#include "codegen/backend.h"
#include "codegen/cpu/templates/blocking.h"

static double measure_fma_peak(const Engine *engine, Error *error) {
#define PEAK_KERNEL(by)                                                                                      \
    "KERNEL peak(void *const *args, int part, int parts, float *scratch) { run_peak_" by "(scratch); }\n"
    bool in_bf16 = precision_of(&engine->how).autocast == BF16;
    bool by_amx = in_bf16 && engine->target.cpu->multiplies_tiles,
         by_pairs = in_bf16 && engine->target.cpu->multiplies_pairs;
    const char *source = by_amx     ? PEAK_KERNEL("amx")
                         : by_pairs ? PEAK_KERNEL("pairs")
                                    : PEAK_KERNEL("floats");
    int threads = engine->device->threads;
    Program *program = program_new();
    VEC_PUSH(&program->arena, program->kernels,
             (KernelInfo){"peak", .pieces = threads, .parts_each = 1, .scratch_bytes = TENSOR_ALIGNMENT,
                          .nanoseconds = INT32_MAX, .template = "peak"});
    VEC_PUSH(&program->arena, program->launches, (Launch){0});
    bool ok = cpu_backend.build(&(Strings){&source, 1}, engine->target, program, error);
    return (double)PEAK_FLOPS * (by_amx ? AMX_PEAK_TIMES : 1) * threads /
           best_seconds(engine, program, error) * ok;
}

bool finish_profile(Engine *engine, Profile *profile, Error *error) {
    const Executable *longest = NULL;
    double most = 0;
    for (int e = 0; e < engine->device->loaded.count; e++) {
        const Executable *executable = engine->device->loaded.items[e];
        double total = 0;
        for (int i = 0; executable->timed_runs && i < executable->program->launches.count; i++)
            total += executable->seconds[i];
        if (total > most) longest = executable;
        most = fmax(most, total);
    }
    if (!longest) return true;
    *profile =
        (Profile){longest->program, NEW_ARRAY(&engine->plan.arena, double, longest->program->launches.count)};
    for (int i = 0; i < longest->program->launches.count; i++)
        profile->seconds[i] = longest->seconds[i] / (double)longest->timed_runs;
    profile->ceilings.flops = engine->target.kind == TARGET_CPU ? measure_fma_peak(engine, error)
                                                                : exercise_fully(engine, MULTIPLYING, error);
    for (Exercise kind = READING; kind <= UPDATING && !error->status; kind++)
        profile->ceilings.bytes = fmax(profile->ceilings.bytes, exercise_fully(engine, kind, error));
    return !error->status;
}

#include "diagnose/bench.h"

#include <math.h>
#include <stdlib.h>

#include "diagnose/random_batch.h"
#include "runtime/weights.h"

enum { WARM_UP_STEPS = 2, FEWEST_STEPS = 5, MOST_DEFAULT_STEPS = 20000, DEFAULT_SECONDS = 3 };

static int by_value(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

static double quantile(const double *sorted, int64_t count, double share) {
    double place = share * (double)(count - 1);
    return (sorted[(int64_t)floor(place)] + sorted[(int64_t)ceil(place)]) / 2;
}

static bool timed_step(Engine *engine, Executable *executable, StepSettings *settings, BenchResult *result,
                       double *milliseconds, Error *error) {
    settings->step++;
    double start = seconds_now();
    if (!engine_step(engine, executable, settings, error)) return false;
    *milliseconds = 1e3 * (seconds_now() - start);
    if (result->trains) result->last_loss = executable_scalar(executable, STEP_LOSS);
    if (settings->step == 1) result->first_loss = result->last_loss;
    return true;
}

bool bench(Engine *engine, int64_t steps, bool profile, BenchResult *result, Error *error) {
    Request request;
    Executable *executable =
        engine_main_request(engine, &request, error) ? engine_load(engine, &request, error) : NULL;
    if (!executable) return false;
    const Program *program = executable->program;
    *result = (BenchResult){program, request.goal == GOAL_TRAIN};
    if (!weights_load(&engine->resident->signature, &(WeightSource){.lenient = true}, engine->device,
                      engine->warnings, error))
        return false;
    fill_random_batch(executable);

    int64_t most = steps ? steps : MOST_DEFAULT_STEPS;
    double *times = NEW_ARRAY(&executable->arena, double, most);
    StepSettings settings = {.total_steps = most + WARM_UP_STEPS,
                             .rates = engine->resident->signature.train.rates};
    while (settings.step < WARM_UP_STEPS)
        if (!timed_step(engine, executable, &settings, result, times, error)) return false;
    if (profile) executable_start_timing(executable);
    double deadline = seconds_now() + DEFAULT_SECONDS;
    for (int64_t over = false; !over;) {
        if (!timed_step(engine, executable, &settings, result, &times[result->steps++], error)) return false;
        over = result->steps == most || (!steps && result->steps >= FEWEST_STEPS && seconds_now() > deadline);
        if (!ranks_largest(engine->device->ranks, &over, error)) return false;
    }
    result->peak_resident = peak_resident_bytes();
    if (!ranks_largest(engine->device->ranks, &result->peak_resident, error)) return false;

    if (profile && !finish_profile(engine, &result->profile, error)) return false;
    qsort(times, (size_t)result->steps, sizeof *times, by_value);
    result->step_ms = quantile(times, result->steps, 0.5);
    result->quartiles_ms[0] = quantile(times, result->steps, 0.25);
    result->quartiles_ms[1] = quantile(times, result->steps, 0.75);
    if (!isfinite(result->last_loss))
        sink_printf(engine->warnings,
                    "the loss on random data is not finite, so real steps may take a different time");
    return true;
}

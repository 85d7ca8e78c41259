#include "engine/choose_target.h"

#include <string.h>

#include "codegen/cuda/nvrtc.h"
#include "runtime/cuda/driver.h"

bool cpu_runs(const char *target_text) {
    Target target;
    Error foreign = {0};
    return target_parse(target_text, &target, &foreign) && target.cpu && target.cpu->supported();
}

static bool or_cpu(Error *error) {
    error_append(error, "\nto use the processor instead, add --target cpu");
    return false;
}

static const char *name_of_gpu(const Driver *driver, Arena *arena) {
    return arena_format(arena, "cuda:sm_%d", driver->sm);
}

// Passing over a GPU that is there is never silent.
static const char *default_target(Arena *arena, Sink warnings) {
    Driver driver;
    Nvrtc nvrtc;
    Error cause = {0};
    if (driver_open(&driver, &cause) && nvrtc_open(&nvrtc, &cause) &&
        driver_supports(&driver, nvrtc.major, &cause))
        return name_of_gpu(&driver, arena);
    if (driver.has_gpu) sink_printf(warnings, "using the processor, because %s", cause.message);
    return "cpu";
}

// A newer card runs an older one's PTX. A plan for a newer card is rebuilt, unless --target insists.
static bool fit_to_gpu(Plan *plan, const TargetWish *wish, Error *error) {
    Driver driver;
    Target target = {0};
    bool named = strcmp(plan->target, "cuda") != 0;
    if (named && !target_parse(plan->target, &target, error)) return false;
    if (named && !wish->will_run) return true;
    if (!driver_open(&driver, error)) {
        if (!wish->will_run)
            error_append(error,
                         "\nto compile without a GPU, name an architecture, as in --target cuda:sm_90");
        return or_cpu(error);
    }
    if (wish->will_run && wish->ranks_to_start > driver.gpus) {
        error_set(error, STATUS_ENVIRONMENT, "%d ranks need a GPU each, but this host has %d",
                  wish->ranks_to_start, driver.gpus);
        return or_cpu(error);
    }
    if (target.sm > driver.sm && wish->target)
        return FAIL_ENVIRONMENT(error, "%s is sm_%d, and cannot run code for %s", driver.name, driver.sm,
                                plan->target);
    if (target.sm > driver.sm)
        sink_printf(wish->warnings, "%s is for %s, but %s is sm_%d; rebuilding its kernels", wish->path,
                    plan->target, driver.name, driver.sm);
    if (!named || target.sm > driver.sm) plan->target = name_of_gpu(&driver, &plan->arena);
    return true;
}

static bool fit_to_cpu(Plan *plan, const TargetWish *wish, Error *error) {
    if (!wish->will_run || cpu_runs(plan->target)) return true;
    if (wish->target)
        return target_parse(plan->target, &(Target){0}, error) &&
               FAIL_ENVIRONMENT(error, "this processor cannot run code for %s", plan->target);
    sink_printf(wish->warnings, "%s is for %s, which this processor lacks; rebuilding its kernels",
                wish->path, plan->target);
    plan->target = "cpu";
    return true;
}

bool choose_target(Plan *plan, const TargetWish *wish, Target *target, Error *error) {
    if (wish->target) plan->target = arena_string(&plan->arena, wish->target);
    if (!plan->target) plan->target = default_target(&plan->arena, wish->warnings);
    return (starts_with(plan->target, "cuda") ? fit_to_gpu : fit_to_cpu)(plan, wish, error) &&
           target_parse(plan->target, target, error);
}

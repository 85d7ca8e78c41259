// What a step would cost and what the machine has, for a caller that chooses its own shapes and flags.
#include "api/library.h"
#include "diagnose/profile.h"
#include "engine/plan_cost.h"

static bool estimate(tpcc_plan *plan, tpcc_cost *cost) {
    Request request = request_for(plan, GOAL_TRAIN);
    StepCost own;
    if (!given(plan->context, cost, "the place for the cost") ||
        !estimate_step(&plan->engine, &request, &own, &plan->context->error))
        return false;
    *cost = (tpcc_cost){own.bytes, own.flops, own.moved_bytes};
    return true;
}

tpcc_status tpcc_estimate(tpcc_plan *plan, tpcc_cost *cost) {
    RETURN_STATUS(context_of(plan), estimate(plan, cost));
}

static bool least_of_ranks(Device *device, int64_t *value, Error *error) {
    int64_t negated = -*value;
    bool ok = ranks_largest(device->ranks, &negated, error);
    *value = -negated;
    return ok;
}

static bool survey(tpcc_plan *plan, tpcc_machine *machine) {
    Error *error = &plan->context->error;
    Device *device = plan->engine.device;
    Target target = plan->engine.target;
    bool is_accelerator = target_traits[target.kind].is_accelerator;
    int64_t room, gains = is_accelerator || target.cpu->multiplies_pairs || target.cpu->multiplies_tiles;
    if (!given(plan->context, machine, "the place for the machine") ||
        !device->kind->room(device, &room, error) || !least_of_ranks(device, &room, error) ||
        !least_of_ranks(device, &gains, error))
        return false;
    *machine = (tpcc_machine){.free_bytes = room, .is_gpu = is_accelerator, .bf16_is_faster = (int)gains};
    return true;
}

tpcc_status tpcc_survey(tpcc_plan *plan, tpcc_machine *machine) {
    RETURN_STATUS(context_of(plan), survey(plan, machine));
}

static bool measure_rates(tpcc_plan *plan, double *flops, double *bytes) {
    if (!given(plan->context, flops, "the place for FLOPs") ||
        !given(plan->context, bytes, "the place for bytes"))
        return false;
    Ceilings rates = measure_plain_rates(&plan->engine, &plan->context->error);
    *flops = rates.flops;
    *bytes = rates.bytes;
    return !plan->context->error.status;
}

tpcc_status tpcc_measure_rates(tpcc_plan *plan, double *flops_a_second, double *bytes_a_second) {
    RETURN_STATUS(context_of(plan), measure_rates(plan, flops_a_second, bytes_a_second));
}

static bool read_dim(tpcc_plan *plan, const char *name, double *value) {
    return given(plan->context, name, "the dim's name") &&
           given(plan->context, value, "the place for its value") &&
           (dims_get(&plan->engine.resident->dims, name, value) ||
            FAIL(&plan->context->error, "the model has no dim '%s'", name));
}

tpcc_status tpcc_dim(tpcc_plan *plan, const char *name, double *value) {
    RETURN_STATUS(context_of(plan), read_dim(plan, name, value));
}

int64_t tpcc_shuffled_row(uint64_t seed, int64_t epoch, int64_t place, int64_t rows) {
    return place >= 0 && place < rows ? shuffled_row(seed, epoch, place, rows) : -1;
}

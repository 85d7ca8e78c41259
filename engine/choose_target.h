// From --target, a plan's own target and the machine, to the target to compile for.
#pragma once

#include "model/target.h"
#include "runtime/plan.h"

typedef struct {
    const char *target; // NULL for the plan's; failing that the GPU if there is one, or else the processor
    bool will_run;      // so this machine must be able to run it
    const char *path;   // of the plan, for messages
    Sink warnings;
    int ranks_to_start; // on this host
} TargetWish;

// Sets the plan's target too.
MUST_USE bool choose_target(Plan *plan, const TargetWish *wish, Target *target, Error *error);
// Whether that is a CPU target that this processor has.
bool cpu_runs(const char *target_text);

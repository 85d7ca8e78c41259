// The table of flags, as a binding needs it.
#include "api/tpcc.h"
#include "engine/flags.h"

static unsigned public_traits(const Flag *flag) {
    unsigned traits = 0;
    if (flag->kind == FLAG_SWITCH) traits |= TPCC_FLAG_SWITCH;
    if (flag->kind == FLAG_TEXTS || flag->kind == FLAG_POSITIVES || flag->kind == FLAG_DIMS)
        traits |= TPCC_FLAG_REPEATS;
    if (flag->is_how) traits |= TPCC_FLAG_IN_PLAN;
    if (flag->traits & OF_MODEL) traits |= TPCC_FLAG_OF_MODEL;
    if (flag->traits & OF_WEIGHTS) traits |= TPCC_FLAG_OF_WEIGHTS;
    if (flag->traits & MULTIPLIES_RANKS) traits |= TPCC_FLAG_MULTIPLIES_RANKS;
    if (command_takes(LIBRARY_COMPILE, flag)) traits |= TPCC_FLAG_OF_COMPILE;
    if (command_takes(LIBRARY_TRAIN, flag)) traits |= TPCC_FLAG_OF_TRAIN;
    return traits;
}

tpcc_flag_info tpcc_known_flag(int index) {
    for (const Flag *flag = all_flags; flag->name; flag++) {
        bool is_public = command_takes(LIBRARY_COMPILE, flag) || command_takes(LIBRARY_TRAIN, flag);
        if (is_public && index-- == 0) return (tpcc_flag_info){flag->name, public_traits(flag)};
    }
    return (tpcc_flag_info){0};
}

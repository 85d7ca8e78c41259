// What a launch would take on an H100 SXM: the data sheet's peaks, which real kernels fall short of, and
// guesses at what a launch and a trip to memory cost.
#include "codegen/cuda/cuda.h"

enum { LAUNCH_NANOSECONDS = 2000, ROUND_TRIP_NANOSECONDS = 500 };

static void take_at_least(KernelInfo *info, int64_t nanoseconds) {
    info->nanoseconds = max64(info->nanoseconds, LAUNCH_NANOSECONDS + nanoseconds);
}

// A block gets one multiprocessor's share of the peaks. A library's grid is unknown, and taken to fill the
// card.
void model_time(KernelInfo *info, int64_t teraflops) {
    int64_t at_peak = max64(info->bytes / H100_BYTES_PER_NANOSECOND, info->flops / (1000 * teraflops)),
            busy = info->pieces ? min64(info->pieces, H100_MULTIPROCESSORS) : H100_MULTIPROCESSORS;
    take_at_least(info, capped((double)at_peak * H100_MULTIPROCESSORS / (double)busy));
}

void model_round_trips(KernelInfo *info, int64_t count) {
    take_at_least(info, count * ROUND_TRIP_NANOSECONDS);
}

void model_longest_block(KernelInfo *info, int64_t flops, int64_t teraflops) {
    take_at_least(info, flops / (1000 * teraflops) * H100_MULTIPROCESSORS);
}

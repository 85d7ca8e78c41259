// Nothing but independent FMAs, to measure the most that this processor can do.
#include "kernel.h"

void run_peak(void *const *args, int part, int parts, float *scratch) {
    enum { CHAINS = 12 };
    vf32 sums[CHAINS], total = splat_f32(0), factor = splat_f32(scratch[0] * 0);
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) sums[i] = splat_f32((float)i);
    for (i64 turn = PEAK_FLOPS / (2 * LANES * CHAINS); turn; turn--) {
#pragma GCC unroll 12
        for (int i = 0; i < CHAINS; i++) sums[i] = multiply_add(sums[i], factor, sums[i]);
    }
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; i++) total += sums[i];
    store_vector(scratch, total);
}

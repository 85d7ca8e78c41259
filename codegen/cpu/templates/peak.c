// Nothing but independent multiplications, to measure the most that this processor can do.
#include "amx.h"
#include "dots.h"

INLINE void multiply_flat_out(float *scratch, const int terms) {
    enum { CHAINS = LANES == 16 ? 16 : 12 };
    vf32 sums[CHAINS], total = splat_f32(0), factor = splat_f32(scratch[0] * 0);
    UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] = splat_f32((float)i);
    for (i64 turn = PEAK_FLOPS / (2 * terms * LANES * CHAINS); turn; turn--) {
        UNROLLED for (int i = 0; i < CHAINS; i++) sums[i] =
            terms == 1 ? multiply_add(factor, factor, sums[i]) : add_pair_products(factor, factor, sums[i]);
    }
    UNROLLED for (int i = 0; i < CHAINS; i++) total += sums[i];
    store_vector(scratch, total);
}

void run_peak_floats(float *scratch) { multiply_flat_out(scratch, 1); }
void run_peak_pairs(float *scratch) { multiply_flat_out(scratch, 2); }

void run_peak_amx(float *scratch) {
#if HAS_AMX
    claim_unit();
    for (i64 turn = (i64)AMX_PEAK_TIMES * PEAK_FLOPS / (4LL * AMX_SIDE * AMX_SIDE * AMX_WORDS); turn; turn--)
        multiply_in_place();
    release_unit();
#else
    for (int i = 0; i < AMX_PEAK_TIMES; i++) multiply_flat_out(scratch, 2);
#endif
}

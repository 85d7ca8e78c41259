#include "runtime/schedule.h"

#include <math.h>

// Rounded up, though not for the error in a product such as 0.07 * 100.
static int64_t share_of_run(double share, int64_t total_steps) {
    return (int64_t)ceil(share * (double)total_steps * (1 - 1e-12));
}

// Warm-up reaches the full rate at its last step. Decay would reach the floor one step after the run's last.
double scheduled_lr(Rates rates, int64_t step, int64_t total_steps) {
    int64_t warmup = rates.warmup_share > 0 ? share_of_run(rates.warmup_share, total_steps) : rates.warmup;
    if (warmup > 0 && step <= warmup) return rates.lr * (double)step / (double)warmup;
    if (rates.schedule == SCHEDULE_CONSTANT) return rates.lr;

    int64_t decay_start = warmup;
    if (rates.schedule == SCHEDULE_WSD)
        decay_start = max64(warmup, total_steps - share_of_run(rates.decay_share, total_steps));
    double progress = (double)(step - 1 - decay_start) / (double)max64(total_steps - decay_start, 1);
    progress = fmin(fmax(progress, 0), 1);
    double left = rates.schedule == SCHEDULE_COSINE ? (1 + cos(M_PI * progress)) / 2 : 1 - progress;
    return rates.lr * (rates.floor + (1 - rates.floor) * left);
}

#include "runtime/sampling.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

// A vocabulary takes as long to go through one number at a time as a small model takes to run.
enum { LANES = 4 };
typedef float Floats __attribute__((vector_size(LANES * sizeof(float))));
typedef int32_t Integers __attribute__((vector_size(LANES * sizeof(int32_t))));

// Lanes past the end are -inf.
static Floats load_logits(const float *logits, int32_t first, int32_t count) {
    Floats x = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    if (first + LANES <= count)
        memcpy(&x, logits + first, sizeof x);
    else
        for (int32_t i = first; i < count; i++) x[i - first] = logits[i];
    return x;
}

// The first of the largest.
static int32_t likeliest(const float *logits, int32_t count) {
    enum { STRETCH = 16 * LANES };
    int32_t token = 0;
    for (int32_t first = 0; first < count; first += STRETCH) {
        int32_t end = (int32_t)min64(first + STRETCH, count);
        Integers larger = {0};
        for (int32_t i = first; i < end; i += LANES) larger |= load_logits(logits, i, count) > logits[token];
        for (int32_t i = first; (larger[0] | larger[1] | larger[2] | larger[3]) && i < end; i++)
            if (logits[i] > logits[token]) token = i;
    }
    return token;
}

// For x up to 0. Weights under e^-40 cannot change a sum that has a 1 in it, and become 0.
static Floats exponentials(Floats x) {
    const float rounder = 0x1.8p23F + 127; // leaves a float's exponent field in the low bits
    Integers negligible = x < -40;
    x = (Floats)((Integers)x & ~negligible);
    Floats shifted = x * (float)M_LOG2E + rounder, n = shifted - rounder;
    Floats r = x - n * 0x1.62e4p-1F - n * 1.42860677e-6F; // ln 2, in two parts
    Floats series =
        1 +
        r * (0.999999705F + r * (0.499991496F + r * (0.166676362F + r * (0.04189793F + r * 0.00829031475F))));
    Floats power = (Floats)(((Integers)shifted & 0xff) << 23);
    return (Floats)((Integers)(series * power) & ~negligible);
}

// Returns the sum of the weights, of which the largest is 1. `all` may be NULL.
static double weigh(const float *logits, int32_t count, float peak, double temperature, Candidate *all) {
    float sharpness = (float)fmax(fmin(1 / temperature, FLT_MAX), FLT_MIN);
    double total = 0;
    for (int32_t first = 0; first < count; first += LANES) {
        Floats weights = exponentials((load_logits(logits, first, count) - peak) * sharpness);
        total += (weights[0] + weights[1]) + (weights[2] + weights[3]);
        for (int32_t i = first; all && i < min64(first + LANES, count); i++)
            all[i] = (Candidate){weights[i - first], i, logits[i]};
    }
    return total;
}

static int likeliest_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit) - (a->logit > b->logit) : a->token - b->token;
}

// Sorts at least the `wanted` heaviest, or enough to have `mass`, to the front. Sorting all would take longer
// than a step.
static int32_t sort_front(Candidate *all, int32_t count, int64_t wanted, double mass) {
    int32_t front = 0;
    float least = 1;
    while (front < wanted && mass > 0 && least > 0) {
        least /= 16;
        for (int32_t i = front; i < count; i++) {
            if (all[i].weight <= least) continue;
            Candidate heavy = all[i];
            all[i] = all[front];
            all[front++] = heavy;
            mass -= heavy.weight;
        }
    }
    qsort(all, (size_t)front, sizeof *all, likeliest_first);
    return front;
}

// Keeps the first ones until they reach `mass`, and returns what they weigh.
static double keep_up_to(const Candidate *sorted, int32_t *count, double mass) {
    double sum = 0;
    int32_t kept = 0;
    while (kept < *count && (!kept || sum < mass)) sum += sorted[kept++].weight;
    *count = kept;
    return sum;
}

// Returns what the rest weigh.
static double drop_lighter(Candidate *all, int32_t count, double least) {
    double sum = 0;
    for (int32_t i = 0; i < count; i++) {
        if (all[i].weight < least) all[i].weight = 0;
        sum += all[i].weight;
    }
    return sum;
}

static int32_t draw(Candidate *all, int32_t count, double total, Sampling sampling, double uniform) {
    if (sampling.top_k) {
        count = (int32_t)min64(sort_front(all, count, sampling.top_k, INFINITY), sampling.top_k);
        total = keep_up_to(all, &count, INFINITY);
    }
    if (sampling.top_p < 1) {
        count = sort_front(all, count, count, sampling.top_p * total);
        total = keep_up_to(all, &count, sampling.top_p * total);
    }
    if (sampling.min_p > 0) total = drop_lighter(all, count, sampling.min_p);
    int32_t chosen = 0;
    double left = uniform * total;
    for (int32_t i = 0; i < count && left >= 0; i++) {
        if (all[i].weight > 0) chosen = i;
        left -= all[i].weight;
    }
    return all[chosen].token;
}

Sample sample_token(const float *logits, int32_t count, Sampling sampling, double uniform, Candidate *room) {
    int32_t token = likeliest(logits, count);
    float peak = logits[token];
    double total = weigh(logits, count, peak, 1, sampling.temperature == 1 ? room : NULL);
    if (!isfinite(peak) || isnan(total)) return (Sample){-1};
    if (sampling.temperature > 0)
        token =
            draw(room, count,
                 sampling.temperature == 1 ? total : weigh(logits, count, peak, sampling.temperature, room),
                 sampling, uniform);
    return (Sample){token, (float)(logits[token] - peak - log(total))};
}

Sample sample_with_penalty(const float *logits, int32_t count, Sampling sampling, Repetition repetition,
                           double uniform, Candidate *room) {
    Sample best = sample_token(logits, count, (Sampling){.top_p = 1}, 0, room);
    if (best.token < 0) return best;
    float penalty = (float)repetition.penalty;
    memcpy(repetition.room, logits, (size_t)count * sizeof *logits);
    for (int32_t i = 0; i < count; i++)
        if (repetition.seen[i])
            repetition.room[i] = logits[i] < 0 ? logits[i] * penalty : logits[i] / penalty;
    int32_t token = sample_token(repetition.room, count, sampling, uniform, room).token;
    return token < 0 ? (Sample){-1} : (Sample){token, best.logprob + (logits[token] - logits[best.token])};
}

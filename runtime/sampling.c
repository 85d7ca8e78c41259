#include "runtime/sampling.h"

#include <math.h>
#include <stdlib.h>

// Returns the sum of the weights, of which the largest is 1. Those under e^-40 cannot change it, and are left
// at 0.
static double weigh(const float *logits, int32_t count, float peak, double temperature, Candidate *all) {
    double total = 0, sharpness = 1 / temperature;
    for (int32_t i = 0; i < count; i++) {
        float exponent = logits[i] == peak ? 0 : (float)((logits[i] - peak) * sharpness);
        all[i] = (Candidate){exponent < -40 ? 0 : expf(exponent), i};
        total += all[i].weight;
    }
    return total;
}

static int heaviest_first(const void *left, const void *right) {
    const Candidate *a = left, *b = right;
    return a->weight != b->weight ? (a->weight < b->weight) - (a->weight > b->weight) : a->token - b->token;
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
    qsort(all, (size_t)front, sizeof *all, heaviest_first);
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

static int32_t draw(Candidate *all, int32_t count, double total, Sampling sampling, double uniform) {
    if (sampling.top_k) {
        count = (int32_t)min64(sort_front(all, count, sampling.top_k, INFINITY), sampling.top_k);
        total = keep_up_to(all, &count, INFINITY);
    }
    if (sampling.top_p < 1) {
        count = sort_front(all, count, count, sampling.top_p * total);
        total = keep_up_to(all, &count, sampling.top_p * total);
    }
    int32_t chosen = 0;
    double left = uniform * total;
    for (int32_t i = 0; i < count && left >= 0; i++) {
        if (all[i].weight > 0) chosen = i;
        left -= all[i].weight;
    }
    return all[chosen].token;
}

Sample sample_token(const float *logits, int32_t count, Sampling sampling, double uniform, Candidate *room) {
    int32_t token = 0;
    for (int32_t i = 1; i < count; i++)
        if (logits[i] > logits[token]) token = i;
    float peak = logits[token];
    double total = weigh(logits, count, peak, 1, room);
    if (!isfinite(peak) || isnan(total)) return (Sample){-1};
    if (sampling.temperature > 0)
        token =
            draw(room, count,
                 sampling.temperature == 1 ? total : weigh(logits, count, peak, sampling.temperature, room),
                 sampling, uniform);
    return (Sample){token, (float)(logits[token] - peak - log(total))};
}

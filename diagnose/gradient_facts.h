// Statistics of one parameter's gradient, and of the first update that it would make.
#pragma once

#include "model/signature.h"

typedef struct {
    double norm; // of the finite elements
    double zero_share;
    int64_t non_finite;
    double distance;            // from the reference, as a norm
    double update, lost_update; // sums of magnitudes: all, and those too small to change the stored value
    bool update_unknown;        // since its optimizer mixes elements; those two are then 0
} GradientFacts;

// `reference` may be NULL.
GradientFacts measure_gradient(const float *gradient, const float *reference, int64_t count);
// Fills in the update, as the optimizer would take it at the peak rate, from a sample of a large parameter.
// `total_norm` is that of all gradients.
void measure_update(GradientFacts *facts, const Variable *param, const void *weights, const float *gradient,
                    const TrainSpec *train, double total_norm);

#include "diagnose/gradient_facts.h"

#include <math.h>

GradientFacts measure_gradient(const float *gradient, const float *reference, int64_t count) {
    double squares = 0, differences = 0;
    int64_t zeros = 0, non_finite = 0;
    for (int64_t i = 0; i < count; i++) {
        double g = gradient[i], difference = reference ? g - reference[i] : 0;
        zeros += g == 0;
        non_finite += !isfinite(g);
        squares += isfinite(g) ? g * g : 0;
        differences += difference * difference;
    }
    return (GradientFacts){sqrt(squares), (double)zeros / (double)max64(count, 1), non_finite,
                           sqrt(differences)};
}

static bool rounds_back_to(float weight, float moved, DType dtype) {
    if (dtype == F32) return moved == weight;
    return dtype == BF16 ? from_bf16(to_bf16(moved)) == weight
                         : scalar_cast((Scalar){.f = moved}, F32, dtype).f == weight;
}

// On a first step, momentum is the gradient itself and Adam's moments are g and g^2.
void measure_update(GradientFacts *facts, const Variable *param, const void *weights, const float *gradient,
                    const TrainSpec *train, double total_norm) {
    DType dtype = param->tensor.dtype;
    float clip = (float)fmin(1, train->clip_norm / (total_norm + 1e-6)), lr = (float)train->rates.lr,
          eps = (float)train->eps;
    float decay = param->decays ? (float)train->rates.weight_decay : 0,
          decoupled = train->optimizer == OPTIMIZER_ADAMW ? decay : 0;
    double all = 0, lost = 0;
    for (int64_t i = 0, count = shape_size(param->tensor.shape); i < count && !facts->non_finite; i++) {
        float weight = dtype == F32    ? ((const float *)weights)[i]
                       : dtype == BF16 ? from_bf16(((const uint16_t *)weights)[i])
                                       : (float)scalar_load(dtype, weights, i).f;
        float g = gradient[i] * clip + (decay - decoupled) * weight;
        if (train->optimizer != OPTIMIZER_SGD && g != 0) g /= fabsf(g) + eps;
        float update = lr * (g + decoupled * weight);
        all += fabsf(update);
        lost += rounds_back_to(weight, weight - update, dtype) ? fabsf(update) : 0;
    }
    facts->update = all;
    facts->lost_update = lost;
}

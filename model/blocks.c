#include "model/blocks.h"

enum { HALF = BLOCK_ELEMENTS / 2 };

// As integers, these are in the same order as magnitudes, with NaN last, and compare several at a time.
static int32_t magnitude_bits(float value) {
    int32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits & INT32_MAX;
}

// The first of those with the largest magnitude, or a NaN.
static float extreme(const float *values) {
    int32_t largest = 0;
    for (int i = 0; i < BLOCK_ELEMENTS; i++)
        largest = magnitude_bits(values[i]) > largest ? magnitude_bits(values[i]) : largest;
    while (magnitude_bits(*values) != largest) values++;
    return *values;
}

// The values as multiples of the scale. Where they cannot be, the stored scale is zero or not finite anyway.
static void in_steps(const float *values, float scale, float *steps) {
    float inverse = 1 / scale;
    if (!isfinite(scale) || !isfinite(inverse)) {
        memset(steps, 0, BLOCK_ELEMENTS * sizeof *steps);
        return;
    }
    for (int i = 0; i < BLOCK_ELEMENTS; i++) steps[i] = values[i] * inverse;
}

void pack_q8(void *block, const float *values) {
    BlockQ8 *to = block;
    float scale = fabsf(extreme(values)) / INT8_MAX, steps[BLOCK_ELEMENTS];
    in_steps(values, scale, steps);
    to->scale = to_f16(scale);
    // Halves round away from zero. The sum is exact as a double.
    for (int i = 0; i < BLOCK_ELEMENTS; i++) to->steps[i] = (int8_t)(steps[i] + copysign(0.5, steps[i]));
}

void unpack_q8(const void *block, float *values) {
    const BlockQ8 *from = block;
    float scale = (float)from_f16(from->scale);
    for (int i = 0; i < BLOCK_ELEMENTS; i++) values[i] = scale * (float)from->steps[i];
}

static int stored_step(float step) {
    int stored = (int)(step + 8.5F);
    return stored < 15 ? stored : 15;
}

void pack_q4(void *block, const float *values) {
    BlockQ4 *to = block;
    float scale = extreme(values) / -8, steps[BLOCK_ELEMENTS];
    in_steps(values, scale, steps);
    to->scale = to_f16(scale);
    for (int i = 0; i < HALF; i++)
        to->steps[i] = (uint8_t)(stored_step(steps[i]) | stored_step(steps[i + HALF]) << 4);
}

void unpack_q4(const void *block, float *values) {
    const BlockQ4 *from = block;
    float scale = (float)from_f16(from->scale);
    for (int i = 0; i < HALF; i++) {
        values[i] = scale * (float)((from->steps[i] & 15) - 8);
        values[i + HALF] = scale * (float)((from->steps[i] >> 4) - 8);
    }
}

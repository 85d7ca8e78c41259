#include "runtime/random.h"

#include <math.h>

uint64_t random_stream(uint64_t seed, const char *purpose) {
    return hash_combine(hash_string(purpose), seed);
}

static void put(void *data, DType dtype, int64_t index, float value) {
    if (dtype == F32)
        ((float *)data)[index] = value;
    else
        scalar_store(dtype, data, index, (Scalar){.f = value});
}

// Box-Muller: one draw gives a pair of elements.
void fill_normal(void *data, DType dtype, int64_t first, int64_t count, double deviation, uint64_t stream) {
    for (int64_t i = 0; i < count; i += 2) {
        uint64_t bits = hash_combine(stream, (uint64_t)(first + i));
        float radius = (float)deviation * sqrtf(-2 * logf(((float)(uint32_t)bits + 0.5F) * 0x1p-32F));
        float angle = (float)(int32_t)(bits >> 32) * (float)(M_PI * 0x1p-31);
        put(data, dtype, i, radius * cosf(angle));
        if (i + 1 < count) put(data, dtype, i + 1, radius * sinf(angle));
    }
}

void fill_uniform(void *data, DType dtype, int64_t first, int64_t count, double bound, uint64_t stream) {
    for (int64_t i = 0; i < count; i++)
        put(data, dtype, i,
            (float)(bound * (double)(int64_t)hash_combine(stream, (uint64_t)(first + i)) * 0x1p-63));
}

// A Feistel network permutes the next even power of two; stepping again while out of range permutes the rest.
int64_t shuffled_index(int64_t index, int64_t count, uint64_t stream) {
    enum { ROUNDS = 8 };
    int half = 2;
    while (INT64_C(1) << 2 * half < count) half++;
    uint64_t mask = (UINT64_C(1) << half) - 1, x = (uint64_t)index;
    do {
        for (uint64_t round = 0; round < ROUNDS; round++)
            x = (x & mask) << half |
                (((x >> half) + hash_combine(stream, (x & mask) * ROUNDS + round)) & mask);
    } while (x >= (uint64_t)count);
    return (int64_t)x;
}

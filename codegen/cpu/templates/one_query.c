// Attention of one query to a cache, as in decoding. It reads the f32 keys and values where they lie, and
// only as far as the cache is filled.
#include "tile.h"

enum { BATCH, POSITION, HEAD, SIZE };

INLINE Matrix head_of(const AttentionShape *s, void *const *args, int arg, i64 batch, i64 head) {
    const i64 *strides = s->strides[arg];
    return (Matrix){(const float *)args[arg] + batch * strides[BATCH] + head * strides[HEAD],
                    FORMAT_f32,
                    {strides[POSITION], strides[SIZE]}};
}

INLINE vf32 load_some(const float *from, i64 left) {
    return left >= LANES ? load_vector(from) : read_words(from, left);
}

static void score_keys(const AttentionShape *s, const float *q, Matrix k, i64 keys, float *scores) {
    const float *row = k.data;
    for (i64 key = 0; key < keys; key++, row += k.strides.row) {
        vf32 sum = splat_f32(0);
        for (i64 j = 0; j < s->size; j += LANES)
            sum = multiply_add(load_vector(q + j), load_some(row + j, s->size - j), sum);
        scores[key] = first_lane(across_add_f32(sum)) * s->scale;
    }
}

// Leaves the softmax's numerators, and returns the reciprocal of its denominator.
static float weigh(float *scores, i64 keys) {
    vf32 peak = splat_f32(-INFINITE), total = splat_f32(0);
    store_vector(scores + keys, peak);
    for (i64 j = 0; j < keys; j += LANES) peak = max_or_second(load_vector(scores + j), peak);
    peak = across_maximum_f32(peak);
    if (first_lane(peak) == -INFINITE) peak = splat_f32(0);
    for (i64 j = 0; j < keys; j += LANES) {
        const vf32 weight = exp_f32(load_vector(scores + j) - peak);
        store_vector(scores + j, weight);
        total += weight;
    }
    const float sum = first_lane(across_add_f32(total));
    return sum == 0 ? 0 : 1 / sum;
}

static void mix_values(const AttentionShape *s, const float *weights, Matrix v, i64 keys, float *sums) {
    const float *row = v.data;
    for (i64 j = 0; j < s->value_size; j += LANES) store_vector(sums + j, splat_f32(0));
    for (i64 key = 0; key < keys; key++, row += v.strides.row)
        for (i64 j = 0; j < s->value_size; j += LANES)
            store_vector(sums + j,
                         multiply_add(splat_f32(weights[key]), load_some(row + j, s->value_size - j),
                                      load_vector(sums + j)));
}

void run_one_query(const AttentionShape *shape, void *const *args, int part, int parts, float *scratch) {
    const Range own = share(shape->batch * shape->heads, 1, part, parts);
    const i64 *start = shape->strides[ARG_START], *bias = shape->strides[ARG_BIAS];
    float *vector = scratch, *scores = scratch + padded(larger(shape->size, shape->value_size), LANES);
    for (i64 i = own.first; i < own.end; i++) {
        const i64 batch = i / shape->heads, head = i % shape->heads,
                  key_head = head / (shape->heads / shape->key_heads),
                  keys = smaller(((const int *)args[ARG_START])[batch * start[BATCH]] + 1, shape->keys);
        pack(vector, 0, head_of(shape, args, ARG_Q, batch, head), 1, shape->size);
        score_keys(shape, vector, head_of(shape, args, ARG_K, batch, key_head), keys, scores);
        for (i64 key = 0; key < keys && args[ARG_BIAS]; key++)
            scores[key] += ((const float *)args[ARG_BIAS])[batch * bias[0] + head * bias[1] + key * bias[3]];
        const float inverse = weigh(scores, keys);
        mix_values(shape, scores, head_of(shape, args, ARG_V, batch, key_head), keys, vector);
        const Matrix out = head_of(shape, args, ARG_NEW_OUT, batch, head);
        for (i64 j = 0; j < shape->value_size; j++)
            ((float *)out.data)[j * out.strides.column] = vector[j] * inverse;
    }
}

// Attention of one query to a cache, as in decoding. It reads the keys and values where they lie, and only as
// far as the cache is filled.
#include "matrix.h"

enum { BATCH, POSITION, HEAD, SIZE };
enum { KEYS_AT_ONCE = 4, VECTORS_AT_ONCE = 4 };

INLINE Matrix head_of(const AttentionShape *s, void *const *args, int arg, i64 batch, i64 head) {
    const i64 *strides = s->strides[arg];
    return (Matrix){args[arg],
                    s->formats[arg],
                    {strides[POSITION], strides[SIZE]},
                    batch * strides[BATCH] + head * strides[HEAD]};
}

INLINE i64 keys_of(const AttentionShape *s, void *const *args, i64 batch) {
    return smaller(((const int *)args[ARG_START])[batch * s->strides[ARG_START][BATCH]] + 1, s->keys);
}

// Rows of the cache that the next key head will read. Each query head fetches its share of them.
typedef struct {
    const char *keys, *values;
    i64 key_bytes, value_bytes, key_stride, value_stride, rows;
} Upcoming;

static Upcoming upcoming_rows(const AttentionShape *s, void *const *args, i64 index, i64 end) {
    const i64 group = s->heads / s->key_heads, next = index + group, batch = next / s->heads;
    if (next - next % group >= end) return (Upcoming){0};
    const Range rows = share(keys_of(s, args, batch), 1, index % group, group);
    const Matrix k = matrix_from(head_of(s, args, ARG_K, batch, next % s->heads / group), rows.first, 0);
    const Matrix v = matrix_from(head_of(s, args, ARG_V, batch, next % s->heads / group), rows.first, 0);
    return (Upcoming){first_byte(k),
                      first_byte(v),
                      bytes_of(k.format, s->size),
                      bytes_of(v.format, s->value_size),
                      bytes_of(k.format, k.strides.row),
                      bytes_of(v.format, v.strides.row),
                      rows.end - rows.first};
}

INLINE void fetch_rows(Upcoming *next, i64 count) {
    for (; count && next->rows;
         count--, next->rows--, next->keys += next->key_stride, next->values += next->value_stride) {
        for (i64 at = 0; at < next->key_bytes; at += LINE_BYTES) fetch(next->keys + at, 1);
        for (i64 at = 0; at < next->value_bytes; at += LINE_BYTES) fetch(next->values + at, 1);
    }
}

INLINE void score_keys(Format format, const AttentionShape *s, const float *q, Matrix k, Upcoming next,
                       i64 keys, float *scores) {
    const i64 rows_each = units_in(next.rows * KEYS_AT_ONCE, keys);
    const i64 size = s->size, whole = size / LANES * LANES;
    for (i64 key = 0; key < keys; key += KEYS_AT_ONCE) {
        vf32 sums[KEYS_AT_ONCE] = {0};
        i64 rows[KEYS_AT_ONCE];
        UNROLLED for (int i = 0; i < KEYS_AT_ONCE; i++) rows[i] =
            k.first + smaller(key + i, keys - 1) * k.strides.row;
        fetch_rows(&next, rows_each);
        for (i64 j = 0; j < whole; j += LANES) {
            UNROLLED for (int i = 0; i < KEYS_AT_ONCE; i++) sums[i] =
                multiply_add(load_vector(q + j), load_as(format, k.data, rows[i] + j, 1, LANES), sums[i]);
        }
        store_four_sums(scores + key, sums);
        for (i64 j = whole; j < size; j++)
            for (int i = 0; i < KEYS_AT_ONCE; i++)
                scores[key + i] += q[j] * first_lane(load_as(format, k.data, rows[i] + j, 1, ONCE));
    }
}

static void scale_scores(const AttentionShape *s, float *scores, i64 keys) {
    for (i64 key = 0; key < keys; key += LANES) {
        const vf32 score = load_vector(scores + key) * s->scale;
        store_vector(scores + key, s->softcap > 0 ? tanh_f32(score / s->softcap) * s->softcap : score);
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

INLINE void mix_columns(Format format, const float *weights, Matrix v, i64 keys, const int vectors, i64 lanes,
                        float *totals) {
    vf32 sums[VECTORS_AT_ONCE] = {0};
    for (i64 key = 0, at = v.first; key < keys; key++, at += v.strides.row) {
        UNROLLED for (i64 j = 0; j < vectors; j++) sums[j] =
            multiply_add(splat_f32(weights[key]), load_as(format, v.data, at + j * LANES, 1, lanes), sums[j]);
    }
    UNROLLED for (i64 j = 0; j < vectors; j++) store_vector(totals + j * LANES, sums[j]);
}

INLINE void mix_values(Format format, const float *weights, Matrix v, i64 keys, i64 size, float *totals) {
    i64 j = 0;
    for (; j + (i64)VECTORS_AT_ONCE * LANES <= size; j += (i64)VECTORS_AT_ONCE * LANES)
        mix_columns(format, weights, matrix_from(v, 0, j), keys, VECTORS_AT_ONCE, LANES, totals + j);
    for (; j + LANES <= size; j += LANES)
        mix_columns(format, weights, matrix_from(v, 0, j), keys, 1, LANES, totals + j);
    if (j < size) mix_columns(format, weights, matrix_from(v, 0, j), keys, 1, size - j, totals + j);
}

// Calls the function with its format as a constant.
#define WITH_FORMAT(format, function, ...)                                                                   \
    ((format) == FORMAT_f32    ? function(FORMAT_f32, __VA_ARGS__)                                           \
     : (format) == FORMAT_bf16 ? function(FORMAT_bf16, __VA_ARGS__)                                          \
                               : function(FORMAT_f16, __VA_ARGS__))

void run_one_query(const AttentionCall *call, void *const *args, int part, int parts, float *scratch) {
    const AttentionShape *shape = &call->shape;
    const Range own = share(shape->batch * shape->heads, 1, part, parts);
    float *vector = scratch, *scores = scratch + padded(larger(shape->size, shape->value_size), LANES);
    for (i64 i = own.first; i < own.end; i++) {
        const i64 batch = i / shape->heads, head = i % shape->heads,
                  key_head = head / (shape->heads / shape->key_heads), keys = keys_of(shape, args, batch);
        pack(vector, 0, head_of(shape, args, ARG_Q, batch, head), 1, shape->size);
        const Matrix k = head_of(shape, args, ARG_K, batch, key_head),
                     v = head_of(shape, args, ARG_V, batch, key_head);
        WITH_FORMAT(k.format, score_keys, shape, vector, k, upcoming_rows(shape, args, i, own.end), keys,
                    scores);
        scale_scores(shape, scores, keys);
        if (shape->biased) call->add_mask(args, batch, head, 0, (Range){0, keys}, LANES, scores, LANES);
        scores[keys] = sink_of(shape, args, batch, head);
        const float inverse = weigh(scores, keys + 1);
        WITH_FORMAT(v.format, mix_values, scores, v, keys, shape->value_size, vector);
        const Matrix out = head_of(shape, args, ARG_NEW_OUT, batch, head);
        float *to = (float *)first_byte(out);
        i64 j = 0;
        for (; out.strides.column == 1 && j + LANES <= shape->value_size; j += LANES)
            store_vector(to + j, load_vector(vector + j) * inverse);
        for (; j < shape->value_size; j++) to[j * out.strides.column] = vector[j] * inverse;
    }
}

// Plain attention for any head size: a warp streams the keys past one query, and never stores the scores.
// Each sum has one owner, so the backward pass needs no atomics.
#pragma once

#include "scalar.cuh"

// One head's row, spread over the lanes of a warp.
template <int SIZE> struct Row {
    enum { EACH = (SIZE + WARP - 1) / WARP };
    float part[EACH] = {};

    __device__ float dot(const Row &other) const {
        float sum = 0;
        for (int i = 0; i < EACH; i++) sum = fmaf(part[i], other.part[i], sum);
        for (int distance = WARP / 2; distance; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
        return sum;
    }

    __device__ void blend(float own_factor, const Row &other, float factor) {
        for (int i = 0; i < EACH; i++) part[i] = fmaf(other.part[i], factor, part[i] * own_factor);
    }
};

struct Head {
    const AttentionShape &shape;
    void *const *args;
    i64 batch, head;

    __device__ i64 offset(int arg, i64 position, i64 i) const {
        const i64 *strides = shape.strides[arg];
        const i64 own_head = arg == ARG_K || arg == ARG_V ? head / (shape.heads / shape.key_heads) : head;
        return batch * strides[0] + position * strides[1] + own_head * strides[2] + i * strides[3];
    }

    __device__ float at(int arg, i64 position, i64 i) const {
        return read_element(args[arg], shape.formats[arg], offset(arg, position, i));
    }

    __device__ void put(int arg, i64 position, i64 i, float x) const {
        if (args[arg]) write_element(args[arg], shape.formats[arg], offset(arg, position, i), x);
    }

    __device__ float &bias(int arg, i64 query, i64 key) const {
        const i64 *strides = shape.strides[arg];
        return (
            (float *)
                args[arg])[batch * strides[0] + head * strides[1] + query * strides[2] + key * strides[3]];
    }

    template <int SIZE> __device__ Row<SIZE> read(int arg, i64 position) const {
        Row<SIZE> row;
        for (int i = 0, e = threadIdx.x % WARP; i < row.EACH; i++, e += WARP)
            row.part[i] = e < SIZE ? at(arg, position, e) : 0.0f;
        return row;
    }

    template <int SIZE>
    __device__ void write(int arg, i64 position, const Row<SIZE> &row, float factor) const {
        for (int i = 0, e = threadIdx.x % WARP; i < row.EACH; i++, e += WARP)
            if (e < SIZE) put(arg, position, e, row.part[i] * factor);
    }

    __device__ i64 visible_keys(i64 query) const {
        return shape.causal ? query + 1 + shape.keys - shape.queries : shape.keys;
    }
    __device__ float score(float dot, i64 query, i64 key) const {
        return dot * shape.scale + (args[ARG_BIAS] ? bias(ARG_BIAS, query, key) : 0.0f);
    }

    __device__ float dropout_factor(i64 query, i64 key) const {
        if (!args[ARG_KEY]) return 1;
        const i64 position = ((batch * shape.heads + head) * shape.queries + query) * shape.keys + key;
        return random_uniform(*(const int *)args[ARG_KEY], position) >= shape.dropout
                   ? 1 / (1 - shape.dropout)
                   : 0;
    }
};

template <int SIZE, int VALUE_SIZE> INLINE void attention(const AttentionShape &shape, void *const *args) {
    const i64 warp = thread_index() / WARP, query = warp % shape.queries, index = warp / shape.queries;
    const Head h = {shape, args, index / shape.heads, index % shape.heads};
    if (h.batch >= shape.batch) return;
    const Row<SIZE> q = h.read<SIZE>(ARG_Q, query);
    Row<VALUE_SIZE> out;
    float peak = -INFINITE, shift = 0, total = 0;
    for (i64 key = 0; key < h.visible_keys(query); key++) {
        const float score = h.score(q.dot(h.read<SIZE>(ARG_K, key)), query, key),
                    highest = fmaxf(peak, score);
        shift = highest == -INFINITE ? 0 : highest;
        const float shrink = expf(peak - shift), weight = expf(score - shift);
        out.blend(shrink, h.read<VALUE_SIZE>(ARG_V, key), weight * h.dropout_factor(query, key));
        total = total * shrink + weight;
        peak = highest;
    }
    const float inverse = total == 0 ? 0 : 1 / total;
    h.write(ARG_NEW_OUT, query, out, inverse);
    if (threadIdx.x % WARP < 2)
        h.put(ARG_NEW_STATS, query, threadIdx.x % WARP, threadIdx.x % WARP ? inverse : shift);
}

// What one query and one key contribute to the gradients.
template <int SIZE, int VALUE_SIZE> struct Pair {
    Row<SIZE> q, k;
    Row<VALUE_SIZE> out_grad;
    float kept_weight, slope;

    __device__ Pair(const Head &h, i64 query, i64 key)
        : q(h.read<SIZE>(ARG_Q, query)), k(h.read<SIZE>(ARG_K, key)),
          out_grad(h.read<VALUE_SIZE>(ARG_OUT_GRAD, query)) {
        const float weight =
            expf(h.score(q.dot(k), query, key) - h.at(ARG_STATS, query, 0)) * h.at(ARG_STATS, query, 1);
        const float kept = h.dropout_factor(query, key),
                    average = out_grad.dot(h.read<VALUE_SIZE>(ARG_OUT, query));
        kept_weight = weight * kept;
        slope = weight * (out_grad.dot(h.read<VALUE_SIZE>(ARG_V, key)) * kept - average);
    }
};

template <int SIZE, int VALUE_SIZE>
INLINE void attention_backward(const AttentionShape &shape, void *const *args) {
    const i64 warp = thread_index() / WARP, owners = shape.queries + shape.keys, own = warp % owners,
              index = warp / owners;
    const Head h = {shape, args, index / shape.heads, index % shape.heads};
    if (h.batch >= shape.batch) return;
    Row<SIZE> gradient;
    if (own < shape.queries) {
        for (i64 key = 0; key < (args[ARG_BIAS_GRAD] ? shape.keys : h.visible_keys(own)); key++) {
            float slope = 0;
            if (key < h.visible_keys(own)) {
                const Pair<SIZE, VALUE_SIZE> pair(h, own, key);
                gradient.blend(1, pair.k, slope = pair.slope);
            }
            if (args[ARG_BIAS_GRAD] && threadIdx.x % WARP == 0) h.bias(ARG_BIAS_GRAD, own, key) = slope;
        }
        h.write(ARG_Q_GRAD, own, gradient, shape.scale);
        return;
    }
    const i64 key = own - shape.queries;
    Row<VALUE_SIZE> value_gradient;
    for (i64 query = 0; query < shape.queries; query++) {
        if (key >= h.visible_keys(query)) continue;
        const Pair<SIZE, VALUE_SIZE> pair(h, query, key);
        gradient.blend(1, pair.q, pair.slope);
        value_gradient.blend(1, pair.out_grad, pair.kept_weight);
    }
    h.write(ARG_K_GRAD, key, gradient, shape.scale);
    h.write(ARG_V_GRAD, key, value_gradient, 1);
}

// Attention of one query to a cache. Each block takes a span of the keys, for all the heads that share them,
// and a second launch joins the spans in order. Spans are the same for any batch and any size of cache.
#pragma once

#include "eights.cuh"
#include "team.cuh"
#include "tiles.cuh"

// The keys that one example's query sees, and where its heads' spans leave their results.
template <typename P> struct SeenKeys {
    static constexpr int KEYS = P::shape().keys, HEADS = P::shape().heads, WINDOW = P::shape().window,
                         SIZE = P::shape().value_size, SPANS = (KEYS + KEY_SPAN - 1) / KEY_SPAN, PEAK = SIZE,
                         TOTAL = SIZE + 1;
    int batch, first, end;

    MEMBER SeenKeys(void *const *args, int batch, int head) : batch(batch) {
        const int position = *(const int *)Rows<P, ARG_START>(args, batch, head).data;
        first = WINDOW ? max(position - WINDOW + 1, 0) : 0;
        end = min(position + 1, KEYS);
    }

    MEMBER bool has(int key) const { return key >= first && key < end; }
    MEMBER int first_span() const { return first / KEY_SPAN; }
    MEMBER int end_span() const { return (end + KEY_SPAN - 1) / KEY_SPAN; }
    MEMBER i64 partial(int head, int span) const {
        return (((i64)batch * HEADS + head) * SPANS + span) * (SIZE + SPAN_FACTS);
    }
};

template <typename R> INLINE Eight eight_of_row(const R &rows, int row, int column, bool is_wanted) {
    if (!is_wanted || column >= R::SIZE) return {};
    if (R::ALIGNED && R::SIZE % EIGHT == 0) return aligned_eight(rows.address(row, column), R::FORMAT, 0);
    return scattered_eight(rows.address(row, column), R::FORMAT, 0, R::STEP, R::SIZE - column);
}

// A team of TEAM threads has one key at a time, and each of them eight of its columns.
template <typename P, int HEADS_EACH, int TEAM> struct KeySpan {
    typedef SeenKeys<P> Seen;
    static constexpr int TEAMS = SPAN_THREADS / TEAM, ROUNDS = (KEY_SPAN + TEAMS - 1) / TEAMS;
    static constexpr float SCALE = P::shape().scale, CAP = P::shape().softcap;
    static constexpr bool BIASED = P::shape().biased;

    void *const *args;
    float *partials;
    Seen seen;
    int first_head, span;

    // In shared memory: each head's scores, which become its weights, and then the teams' sums.
    INLINE float &weight(int head, int place) { return ((float *)shared_memory)[head * KEY_SPAN + place]; }
    INLINE float &team_sum(int team, int column) { return weight(HEADS_EACH, team * TEAM * EIGHT + column); }
    INLINE int own_place(int round) { return round * TEAMS + threadIdx.x / TEAM; }
    INLINE int own_column() { return threadIdx.x % TEAM * EIGHT; }

    MEMBER int key_at(int place) const { return span * KEY_SPAN + place; }
    MEMBER bool sees(int place) const { return place < KEY_SPAN && seen.has(key_at(place)); }
    MEMBER float *result(int head) const { return partials + seen.partial(first_head + head, span); }

    template <int ARG> MEMBER Eight cached(int place) const {
        return eight_of_row(Rows<P, ARG>(args, seen.batch, first_head), key_at(place), own_column(),
                            sees(place));
    }

    MEMBER void multiply_keys() const {
        Eight queries[HEADS_EACH];
        UNROLLED for (int head = 0; head < HEADS_EACH; head++) queries[head] =
            eight_of_row(Rows<P, ARG_Q>(args, seen.batch, first_head + head), 0, own_column(), true);
#pragma unroll 4
        for (int round = 0; round < ROUNDS; round++) {
            const int place = own_place(round);
            const Eight key = cached<ARG_K>(place);
            UNROLLED for (int head = 0; head < HEADS_EACH; head++) {
                const float dot = across_team<add_f32, TEAM>(add_dot(0, queries[head], key), 0);
                if (!own_column() && place < KEY_SPAN) weight(head, place) = dot;
            }
        }
    }

    MEMBER float score(int head, int place) const {
        if (!sees(place)) return -INFINITE;
        const float dot = weight(head, place), x = CAP > 0 ? tanhf(dot * (SCALE / CAP)) * CAP : dot * SCALE;
        return BIASED ? x + P::bias(args, seen.batch, first_head + head, 0, key_at(place)) : x;
    }

    // A warp has each head.
    MEMBER void weigh() const {
        constexpr int EACH = KEY_SPAN / WARP;
        const int lane = threadIdx.x % WARP;
        for (int head = threadIdx.x / WARP; head < HEADS_EACH; head += SPAN_THREADS / WARP) {
            float scores[EACH], peak = -INFINITE, total = 0;
            UNROLLED for (int i = 0; i < EACH; i++) {
                scores[i] = score(head, i * WARP + lane);
                peak = fmaxf(peak, scores[i]);
            }
            peak = across_team<larger, WARP>(peak, 0);
            UNROLLED for (int i = 0; i < EACH; i++) total += weight(head, i * WARP + lane) =
                expf(scores[i] - shift_for(peak));
            total = across_team<add_f32, WARP>(total, 0);
            if (lane) continue;
            result(head)[Seen::PEAK] = peak;
            result(head)[Seen::TOTAL] = total;
        }
    }

    MEMBER void add_up_teams(int head, const Eight &own) const {
        __syncthreads(); // the last head's sums have been read
        UNROLLED for (int i = 0; i < EIGHT; i++) team_sum(threadIdx.x / TEAM, own_column() + i) = own.at[i];
        __syncthreads();
        for (int column = threadIdx.x; column < Seen::SIZE; column += SPAN_THREADS) {
            float sum = 0;
#pragma unroll 8
            for (int team = 0; team < TEAMS; team++) sum += team_sum(team, column);
            result(head)[column] = sum;
        }
    }

    MEMBER void mix_values() const {
        Eight sums[HEADS_EACH] = {};
#pragma unroll 4
        for (int round = 0; round < ROUNDS; round++) {
            const int place = own_place(round);
            const Eight value = cached<ARG_V>(place);
            UNROLLED for (int head = 0; head < HEADS_EACH; head++)
                add_scaled(sums[head], value, place < KEY_SPAN ? weight(head, place) : 0);
        }
        UNROLLED for (int head = 0; head < HEADS_EACH; head++) add_up_teams(head, sums[head]);
    }
};

// A span that the query sees nothing of is neither computed nor joined.
template <typename P, int HEADS_EACH, int TEAM>
INLINE void attend_to_span(void *const *args, float *partials) {
    typedef SeenKeys<P> Seen;
    constexpr int GROUPS = Seen::HEADS / HEADS_EACH;
    const int first_head = blockIdx.x % GROUPS * HEADS_EACH, span = blockIdx.x / GROUPS % Seen::SPANS;
    const Seen seen(args, blockIdx.x / GROUPS / Seen::SPANS, first_head);
    if (span < seen.first_span() || span >= seen.end_span()) return;
    const KeySpan<P, HEADS_EACH, TEAM> block = {args, partials, seen, first_head, span};
    block.multiply_keys();
    __syncthreads();
    block.weigh();
    __syncthreads();
    block.mix_values();
}

// A team of JOINERS threads has each element of the result. A sink is one more score, whose value is zero.
template <typename P, int JOINERS> INLINE void join_spans(void *const *args, const float *partials) {
    typedef SeenKeys<P> Seen;
    constexpr i64 ELEMENTS = P::shape().batch * Seen::HEADS * Seen::SIZE;
    const i64 place = ((i64)blockIdx.x * SPAN_THREADS + threadIdx.x) / JOINERS;
    const i64 element = min(place, ELEMENTS - 1); // spare threads still take part in the shuffles
    const int column = element % Seen::SIZE, head = element / Seen::SIZE % Seen::HEADS,
              batch = element / Seen::SIZE / Seen::HEADS, lane = threadIdx.x % JOINERS;
    const Seen seen(args, batch, head);
    const Rows<P, ARG_SINKS> sinks(args, batch, head);
    const float sink = sinks.PRESENT ? sinks.at(0, 0) : -INFINITE;

    float peak = sink, total = 0, sum = 0;
    for (int span = seen.first_span() + lane; span < seen.end_span(); span += JOINERS)
        peak = fmaxf(peak, partials[seen.partial(head, span) + Seen::PEAK]);
    peak = across_team<larger, JOINERS>(peak, 0);
    for (int span = seen.first_span() + lane; span < seen.end_span(); span += JOINERS) {
        const float *own = partials + seen.partial(head, span);
        const float shrink = rescaled(1, own[Seen::PEAK], peak);
        total = fmaf(own[Seen::TOTAL], shrink, total);
        sum = fmaf(own[column], shrink, sum);
    }
    total = across_team<add_f32, JOINERS>(total, 0) + rescaled(1, sink, peak);
    sum = across_team<add_f32, JOINERS>(sum, 0);
    if (!lane && place < ELEMENTS)
        Rows<P, ARG_NEW_OUT>(args, batch, head).put(0, column, total == 0 ? 0 : sum / total);
}

// Flash attention. A block owns some rows of one head, and streams the other side past them, so the scores
// are never stored. The backward pass runs twice, owning queries and then keys: every sum then has one owner,
// and needs no atomics. The owner of some keys takes the query heads that share them one after another.
#pragma once

#include "mask_blocks.cuh"
#include "team.cuh"
#include "tiles.cuh"

// What the pass that owns keys needs to know about a query. The pass that owns queries writes it.
struct alignas(16) QueryFacts {
    float shift, inverse_total, average_slope, unused;
};

template <auto JOIN> INLINE float along_row(float x) { return across_team<JOIN, 4>(x, 0); }

// One block's share of the problem. With OWNS_KEYS the scores are transposed.
template <typename P, bool OWNS_KEYS> struct Share {
    static constexpr int QUERIES = P::shape().queries, KEYS = P::shape().keys, HEADS = P::shape().heads,
                         WINDOW = P::shape().window, TALL = P::fragments, WIDE = P::streamed / 8,
                         OWNED = TALL * ATTENTION_ROWS,
                         TILES = ((OWNS_KEYS ? KEYS : QUERIES) + OWNED - 1) / OWNED;
    static constexpr bool CAUSAL = P::shape().causal, BIASED = P::shape().biased,
                          SINKS = P::present >> ARG_SINKS & 1;
    static constexpr float SCALE = P::shape().scale, DROPOUT = P::shape().dropout, CAP = P::shape().softcap;
    // Scores are kept in bits, which saves a multiplication, unless a huge bias could then overflow, or the
    // sinks' gradient reads the statistics.
    static constexpr float UNIT = BIASED || SINKS ? 1 : LOG2_E;
    typedef Fragments<TALL, WIDE> Scores;
    template <int ARG> using Owned = Tile<P, ARG, OWNED>;
    template <int ARG> using Streamed = Tile<P, ARG, P::streamed>;
    template <int ARG>
    static constexpr int SLICE = Rows<P, ARG>::SIZE < ATTENTION_SLICE ? (Rows<P, ARG>::SIZE + 7) / 8
                                                                      : ATTENTION_SLICE / 8;

    void *const *args;
    int left, top, head, batch;
    int start; // the position of the first query among the keys

    // Under a causal mask the last queries and the first keys have the most to do, so they start first, in
    // each of the P::abreast runs of heads that start together. A run is the P::heads_each that one block
    // takes.
    MEMBER Share(void *const *args, u32 block = blockIdx.x)
        : args(args), left(block % P::slices * ATTENTION_SLICE) {
        const u32 place = block / P::slices, tile = place / P::abreast % TILES,
                  run = place / P::abreast / TILES * P::abreast + place % P::abreast;
        top = (OWNS_KEYS ? tile : TILES - 1 - tile) * OWNED;
        head = run * P::heads_each % HEADS;
        batch = run * P::heads_each / HEADS;
        start = P::shape().cached ? *(const int *)rows<ARG_START>().data : KEYS - QUERIES;
    }

    template <int ARG> MEMBER Rows<P, ARG> rows() const { return {args, batch, head}; }

    template <int ARG> MEMBER Owned<ARG> own(int offset) const {
        const Owned<ARG> tile = {rows<ARG>(), top, offset};
        tile.start_copying();
        return tile;
    }

    MEMBER int entry_with(int first) const {
        return OWNS_KEYS ? tile_entry<P, P::streamed, OWNED>(args, batch, head, first, top)
                         : tile_entry<P, OWNED, P::streamed>(args, batch, head, top, first);
    }

    // With `everything`, it also visits tiles that are hidden.
    template <int A, int B, typename Visit>
    MEMBER void stream(int offset, bool everything, Visit visit) const {
        int first = 0, end = OWNS_KEYS ? QUERIES : min(start + QUERIES, KEYS);
        if (OWNS_KEYS) {
            if (CAUSAL) first = max(top - start, 0);
            if (WINDOW) end = min(top + OWNED - 1 + WINDOW - start, end);
        } else if (!everything) {
            if (CAUSAL) end = min(start + top + OWNED, end);
            if (WINDOW) first = max(start + top - WINDOW + 1, 0);
        }
        const auto is_skipped = [&](int row) { return !everything && !(entry_with(row) & BLOCK_VISIBLE); };
        stream_tiles<P, Streamed<A>, Streamed<B>>(rows<A>(), rows<B>(), first / P::streamed * P::streamed,
                                                  end, offset, is_skipped, visit);
    }

    MEMBER int row(int i, int e) const { return top + warp_top<TALL>() + i * MMA_ROWS + fragment_row(e); }
    MEMBER int query(int first, int i, int j, int e) const {
        return OWNS_KEYS ? first + j * 8 + fragment_column(e) : row(i, e);
    }
    MEMBER int key(int first, int i, int j, int e) const {
        return OWNS_KEYS ? row(i, e) : first + j * 8 + fragment_column(e);
    }
    MEMBER i64 query_number(int query) const { return ((i64)batch * HEADS + head) * QUERIES + query; }
    // With P::log_sums, the statistics are one dense float for each query, whatever their strides say.
    template <int ARG> MEMBER float &log_sum(int query) const {
        return ((float *)args[ARG])[query_number(query)];
    }
    MEMBER bool sees(int query, int key) const {
        return query < QUERIES && key < KEYS && key < start + (CAUSAL ? query + 1 : QUERIES) &&
               (!WINDOW || start + query - key < WINDOW);
    }

    MEMBER float &bias_gradient(int query, int key) const {
        typedef Rows<P, ARG_BIAS_GRAD> By; // its strides are over [batch, heads, queries, keys]
        return (
            (float *)
                args[ARG_BIAS_GRAD])[batch * By::BATCH + head * By::ROW + query * By::HEAD + key * By::STEP];
    }

    // The compiler drops `cap_slopes` where nothing reads them, or they are all 1.
    template <typename A, typename B>
    MEMBER void score(Scores &x, Scores &cap_slopes, const A &owned, const B &streamed) const {
        const int first = streamed.first, first_query = OWNS_KEYS ? first : top,
                  first_key = OWNS_KEYS ? top : first,
                  last_query = first_query + (OWNS_KEYS ? P::streamed : OWNED) - 1,
                  last_key = first_key + (OWNS_KEYS ? OWNED : P::streamed) - 1;
        multiply_transposed<P>(x, owned, streamed);
        EACH_ELEMENT(TALL, WIDE) {
            const float bent = CAP > 0 ? tanhf(x[i][j][e] * (SCALE / CAP)) : 0;
            cap_slopes[i][j][e] = 1 - bent * bent;
            x[i][j][e] = CAP > 0 ? bent * (CAP * UNIT) : x[i][j][e] * (SCALE * UNIT);
        }
        const bool is_biased = BIASED && entry_with(first) & BLOCK_BIASED;
        if (!is_biased && sees(first_query, last_key) && sees(last_query, first_key)) return;
        EACH_ELEMENT(TALL, WIDE) {
            const int q = query(first, i, j, e), k = key(first, i, j, e);
            if (!sees(q, k))
                x[i][j][e] = -INFINITE;
            else if (BIASED)
                x[i][j][e] += P::bias(args, batch, head, q, k);
        }
    }

    INLINE float weight(float score, float shift) { return power_of_two((score - shift) * (LOG2_E / UNIT)); }

    MEMBER float dropped_out(float x, int first, int i, int j, int e) const {
        if (DROPOUT == 0) return x;
        const i64 position = (i64)query(first, i, j, e) * KEYS + key(first, i, j, e);
        return random_uniform(__ldg((const int *)rows<ARG_KEY>().data), position) >= DROPOUT
                   ? x * (1 / (1 - DROPOUT))
                   : 0;
    }

    // Whether this thread writes what there is one of for each row.
    MEMBER bool speaks_for(int row) const { return row < QUERIES && !left && threadIdx.x % 4 == 0; }
};

template <typename P> INLINE void attention(void *const *args) {
    typedef Share<P, false> S;
    constexpr int TALL = S::TALL, WIDE = S::WIDE, SLICE = S::template SLICE<ARG_V>;
    const S share(args);
    const auto q = share.template own<ARG_Q>(0);
    Fragments<TALL, SLICE> out = {};
    float peak[TALL][2], total[TALL][2];
    // A sink is the first score of each row, and one of the row's four lanes counts it.
    EACH_ELEMENT(TALL, 1) {
        peak[i][e / 2] = S::SINKS ? share.template rows<ARG_SINKS>().at(0, 0) : -INFINITE;
        total[i][e / 2] = S::SINKS && threadIdx.x % 4 == 0 ? 1 : 0;
    }

    share.template stream<ARG_K, ARG_V>(q.BYTES, false, [&](auto k, auto v) {
        typename S::Scores x = {}, cap_slopes;
        float shift[TALL][2], shrink[TALL][2];
        share.score(x, cap_slopes, q, k);
        UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int half = 0; half < 2; half++) {
            float highest = peak[i][half];
            UNROLLED for (int j = 0; j < WIDE; j++) highest =
                fmaxf(highest, fmaxf(x[i][j][2 * half], x[i][j][2 * half + 1]));
            highest = along_row<larger>(highest);
            shift[i][half] = shift_for(highest);
            shrink[i][half] = S::weight(peak[i][half], shift[i][half]);
            total[i][half] *= shrink[i][half];
            peak[i][half] = highest;
        }
        EACH_ELEMENT(TALL, SLICE) out[i][j][e] *= shrink[i][e / 2];
        EACH_ELEMENT(TALL, WIDE) {
            const float weight = S::weight(x[i][j][e], shift[i][e / 2]);
            total[i][e / 2] += weight;
            x[i][j][e] = share.dropped_out(weight, k.first, i, j, e);
        }
        multiply<P>(out, x, v, share.left);
    });

    const auto statistics = share.template rows<ARG_NEW_STATS>();
    UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int half = 0; half < 2; half++) {
        const int query = share.row(i, 2 * half);
        const float sum = along_row<add_f32>(total[i][half]);
        total[i][half] = sum == 0 ? 0 : 1 / sum;
        if (!statistics.PRESENT || !share.speaks_for(query)) continue;
        if constexpr (P::log_sums) {
            share.template log_sum<ARG_NEW_STATS>(query) = shift_for(peak[i][half]) / S::UNIT + logf(sum);
        } else {
            statistics.put(query, 0, shift_for(peak[i][half]));
            statistics.put(query, 1, total[i][half]);
        }
    }
    EACH_ELEMENT(TALL, SLICE) out[i][j][e] *= total[i][e / 2];
    share.template rows<ARG_NEW_OUT>().put_all(out, share.top, share.left, 1);
}

template <typename P> INLINE QueryFacts find_facts(const Share<P, false> &share, int query) {
    const auto out = share.template rows<ARG_OUT>();
    const auto out_grad = share.template rows<ARG_OUT_GRAD>();
    const auto statistics = share.template rows<ARG_STATS>();
    QueryFacts facts = {};
    if (query < share.QUERIES) {
        if constexpr (P::log_sums)
            facts = {share.template log_sum<ARG_STATS>(query) * share.UNIT, 1};
        else
            facts = {statistics.at(query, 0), statistics.at(query, 1)};
#pragma unroll 8
        for (int column = threadIdx.x % 4; column < out.SIZE; column += 4)
            facts.average_slope =
                fmaf(out.at(query, column), out_grad.at(query, column), facts.average_slope);
    }
    facts.average_slope = along_row<add_f32>(facts.average_slope);
    return facts;
}

template <typename P> INLINE void attention_by_query(void *const *args, QueryFacts *all_facts) {
    typedef Share<P, false> S;
    constexpr int TALL = S::TALL, WIDE = S::WIDE;
    constexpr bool BIAS_GRAD = P::present >> ARG_BIAS_GRAD & 1;
    const S share(args);
    const auto q = share.template own<ARG_Q>(0);
    const auto out_grad = share.template own<ARG_OUT_GRAD>(q.BYTES);
    QueryFacts facts[TALL][2];
    UNROLLED for (int i = 0; i < TALL; i++) UNROLLED for (int half = 0; half < 2; half++) {
        const int query = share.row(i, 2 * half);
        facts[i][half] = find_facts(share, query);
        if (share.speaks_for(query)) all_facts[share.query_number(query)] = facts[i][half];
    }

    Fragments<TALL, S::template SLICE<ARG_Q>> q_grad = {};
    share.template stream<ARG_K, ARG_V>(q.BYTES + out_grad.BYTES, BIAS_GRAD, [&](auto k, auto v) {
        typename S::Scores x = {}, slope = {}, cap_slopes;
        share.score(x, cap_slopes, q, k);
        multiply_transposed<P>(slope, out_grad, v);
        EACH_ELEMENT(TALL, WIDE) {
            const QueryFacts &own = facts[i][e / 2];
            const int query = share.query(k.first, i, j, e), key = share.key(k.first, i, j, e);
            slope[i][j][e] = S::weight(x[i][j][e], own.shift) * own.inverse_total *
                             (share.dropped_out(slope[i][j][e], k.first, i, j, e) - own.average_slope);
            if (BIAS_GRAD && !share.left && query < S::QUERIES && key < S::KEYS)
                share.bias_gradient(query, key) = slope[i][j][e];
            slope[i][j][e] *= cap_slopes[i][j][e];
        }
        multiply<P>(q_grad, slope, k, share.left);
    });
    share.template rows<ARG_Q_GRAD>().put_all(q_grad, share.top, share.left, S::SCALE);
}

// A thread's partial sums of the keys' gradients and then the values', for one run of heads. They follow the
// facts in memory, and lie as they do in registers, with a block's threads side by side.
template <typename P> struct Partials {
    typedef Share<P, true> S;
    static_assert(S::TALL == 1);
    static constexpr int KEY_FLOATS = 4 * S::template SLICE<ARG_K>,
                         FLOATS = KEY_FLOATS + 4 * S::template SLICE<ARG_V>;
    static constexpr i64 QUERIES = P::shape().batch * S::HEADS * S::QUERIES,
                         BLOCK = FLOATS * ATTENTION_THREADS, RUN = BLOCK * S::TILES * P::slices;
    float *own;

    MEMBER Partials(const S &share, QueryFacts *facts) {
        const i64 run = ((i64)share.batch * S::HEADS + share.head) / P::heads_summed,
                  block = share.top / S::OWNED * P::slices + share.left / ATTENTION_SLICE;
        own = (float *)(facts + QUERIES) + run * RUN + block * BLOCK + threadIdx.x;
    }

    template <int WIDE> MEMBER void put(const Fragments<1, WIDE> &x, int first) const {
        EACH_ELEMENT(1, WIDE) own[(first + 4 * j + e) * ATTENTION_THREADS] = x[i][j][e];
    }

    // Over this run and the rest of its group.
    MEMBER float total(int element) const {
        float sum = 0;
#pragma unroll 8
        for (int run = 0; run < P::heads_each / P::heads_summed; run++)
            sum += own[run * RUN + element * ATTENTION_THREADS];
        return sum;
    }

    template <int ARG> MEMBER void join(const S &share, int first, int end, float factor) const {
#pragma unroll 2
        for (int e = first + 2 * (blockIdx.x % JOINING_BLOCKS); e < end; e += 2 * JOINING_BLOCKS)
            share.template rows<ARG>().put_pair(share.row(0, e % 4),
                                                share.left + (e - first) / 4 * 8 + fragment_column(0),
                                                total(e) * factor, total(e + 1) * factor);
    }
};

template <typename P> INLINE void attention_by_key(void *const *args, QueryFacts *all_facts) {
    typedef Share<P, true> S;
    constexpr int TALL = S::TALL, WIDE = S::WIDE;
    const S first(args);
    const auto k = first.template own<ARG_K>(0);
    const auto v = first.template own<ARG_V>(k.BYTES);
    Fragments<TALL, S::template SLICE<ARG_K>> k_grad = {};
    Fragments<TALL, S::template SLICE<ARG_V>> v_grad = {};
#pragma unroll 1
    for (S share = first; share.head < first.head + P::heads_each; share.head++) {
        const QueryFacts *const facts = all_facts + share.query_number(0);
        share.template stream<ARG_Q, ARG_OUT_GRAD>(k.BYTES + v.BYTES, false, [&](auto q, auto out_grad) {
            typename S::Scores x = {}, slope = {}, cap_slopes;
            share.score(x, cap_slopes, k, q);
            multiply_transposed<P>(slope, v, out_grad);
            EACH_ELEMENT(TALL, WIDE) {
                const int query = share.query(q.first, i, j, e);
                const QueryFacts own = facts[S::QUERIES % P::streamed ? min(query, S::QUERIES - 1) : query];
                const float weight = S::weight(x[i][j][e], own.shift) * own.inverse_total;
                x[i][j][e] = share.dropped_out(weight, q.first, i, j, e);
                slope[i][j][e] =
                    (x[i][j][e] * slope[i][j][e] - weight * own.average_slope) * cap_slopes[i][j][e];
            }
            multiply<P>(v_grad, x, out_grad, share.left);
            multiply<P>(k_grad, slope, q, share.left);
        });
    }
    if constexpr (P::heads_each == Rows<P, ARG_K>::SHARING) {
        first.template rows<ARG_K_GRAD>().put_all(k_grad, first.top, first.left, S::SCALE);
        first.template rows<ARG_V_GRAD>().put_all(v_grad, first.top, first.left, 1);
    } else {
        const Partials<P> partials(first, all_facts);
        partials.put(k_grad, 0);
        partials.put(v_grad, partials.KEY_FLOATS);
    }
}

// Runs only where a group of heads was shared among blocks, for want of keys to keep the card busy.
template <typename P> INLINE void attention_join(void *const *args, QueryFacts *all_facts) {
    const Share<P, true> share(args, blockIdx.x / JOINING_BLOCKS);
    const Partials<P> partials(share, all_facts);
    partials.template join<ARG_K_GRAD>(share, 0, partials.KEY_FLOATS, share.SCALE);
    partials.template join<ARG_V_GRAD>(share, partials.KEY_FLOATS, partials.FLOATS, 1);
}

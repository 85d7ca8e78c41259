// Chooses a token from each row of logits, as runtime/sampling.c does on the host. A block has each row.
//
// Nothing is sorted. A token's *rank* is an integer that orders it by its logit and then by its id, and a cut
// such as top-k is the rank that bisection finds. Weights are whole numbers, so their sums are exact.
#pragma once

#include "team.cuh"

// Each thread's likeliest tokens. One that has more goes through its whole share of the row again.
enum { SHORTLIST = 16 };
static __shared__ i64 shortlists[SHORTLIST][BLOCK_THREADS];

// The whole block takes each step together, and all its threads get each result.
struct Sampler {
    const float *logits;
    const int *seen; // a bit for each token, or null
    i64 stride;
    int count, token_bits;
    float sharpness, min_p, penalty;

    float peak = 0, floor = 0; // tokens whose exponents are at most `floor` are off the shortlists
    int listed = 0, exchange = 0;

    MEMBER i64 sum(i64 x) { return across_team<add_i64, BLOCK_THREADS>(x, exchange ^= 1); }
    MEMBER i64 largest(i64 x) { return across_team<maximum_i64, BLOCK_THREADS>(x, exchange ^= 1); }

    template <typename Visit> MEMBER void each_token(int first, int end, Visit visit) const {
#pragma unroll 8
        for (int token = first + threadIdx.x; token < end; token += BLOCK_THREADS) visit(token);
    }

    MEMBER float plain(int token) const { return logits[token * stride]; }
    MEMBER float penalised(int token) const {
        const float x = plain(token);
        if (!seen || !(seen[token / 32] >> token % 32 & 1)) return x;
        return x < 0 ? x * penalty : x / penalty;
    }

    MEMBER i64 last_id() const { return (1LL << token_bits) - 1; }
    MEMBER i64 rank_of(float logit, int token) const {
        return VALUE_ORDER(__float_as_int(logit)) * (last_id() + 1) + last_id() - token;
    }
    MEMBER int token_of(i64 rank) const { return last_id() - (rank & last_id()); }
    MEMBER float logit_of(i64 rank) const {
        const int order = rank >> token_bits;
        return order < 0 ? -__int_as_float(-order) : __int_as_float(order);
    }

    // The likeliest token weighs `unit`, which leaves room for all to weigh as much.
    MEMBER float unit() const { return (float)(1LL << (62 - token_bits)); }
    MEMBER float exponent(float logit) const { return (logit - peak) * sharpness; }
    MEMBER i64 weight(float logit, float least) const {
        const float share = expf(exponent(logit));
        return share < least ? 0 : (i64)(share * unit());
    }
    // That fraction of a total, rounded down. It counts in 2^-63.
    INLINE i64 share_of(i64 total, i64 fraction) { return __umul64hi(2 * (u64)total, fraction); }

    MEMBER i64 weight_between(int first, int end, float least) {
        i64 total = 0;
        each_token(first, end, [&](int token) { total += weight(penalised(token), least); });
        return sum(total);
    }

    // With no cut, the tokens take their shares in the order of their ids.
    MEMBER int draw_from_all(i64 uniform) {
        i64 left = share_of(weight_between(0, count, min_p), uniform);
        int first = 0, end = count;
        while (end - first > 1) {
            const int middle = first + (end - first) / 2;
            const i64 lower = weight_between(first, middle, min_p);
            if (left < lower) {
                end = middle;
            } else {
                left -= lower;
                first = middle;
            }
        }
        return first;
    }

    template <typename Visit> MEMBER void each_above_floor(Visit visit) const {
        each_token(0, count, [&](int token) {
            const float logit = penalised(token);
            if (exponent(logit) > floor) visit(rank_of(logit, token));
        });
    }

    // The sum of `measure` over the listed tokens of at least that rank.
    template <typename Measure> MEMBER i64 from_rank(i64 least, Measure measure) {
        i64 total = 0;
        const auto add = [&](i64 rank) { total += rank >= least ? measure(rank) : 0; };
        if (listed > SHORTLIST)
            each_above_floor(add);
        else
            for (int i = 0; i < listed; i++) add(shortlists[i][threadIdx.x]);
        return sum(total);
    }

    // Lowers the floor until the listed tokens measure up to the goal, or the rest weigh nothing. Returns a
    // rank under them all.
    template <typename Measure> MEMBER i64 make_shortlists(i64 goal, Measure measure) {
        constexpr float STEP = 3;
        i64 total, lowest;
        do {
            floor -= STEP;
            listed = total = 0;
            lowest = rank_of(peak, 0);
            each_above_floor([&](i64 rank) {
                if (listed < SHORTLIST) shortlists[listed][threadIdx.x] = rank;
                listed++;
                total += measure(rank);
                lowest = min(lowest, rank);
            });
        } while (sum(total) < goal && expf(floor) * unit() >= 1);
        return -largest(-lowest);
    }

    // The highest rank from which the tokens measure up to the goal, or failing that `low`.
    template <typename Measure> MEMBER i64 cut(i64 low, i64 high, i64 goal, Measure measure) {
        while (low < high) {
            const i64 middle = high - (high - low) / 2;
            if (from_rank(middle, measure) >= goal)
                low = middle;
            else
                high = middle - 1;
        }
        return low;
    }

    // Here the likeliest takes its share first. `spare` is the fraction that top-p may leave out.
    MEMBER int draw_from_top(i64 best, i64 top_k, i64 spare, i64 uniform) {
        const auto one = [](i64) { return 1LL; };
        const auto mass = [&](i64 rank) { return weight(logit_of(rank), 0); };
        const auto kept_mass = [&](i64 rank) { return weight(logit_of(rank), min_p); };
        i64 low = top_k ? cut(make_shortlists(top_k, one), best, top_k, one) : 0;
        if (spare) {
            const i64 total = top_k ? from_rank(low, mass) : weight_between(0, count, 0);
            const i64 wanted = total - share_of(total, spare);
            low = cut(top_k ? low : make_shortlists(wanted, mass), best, wanted, mass);
        }
        return token_of(cut(low, best, share_of(from_rank(low, kept_mass), uniform) + 1, kept_mass));
    }

    // The rank of the likeliest token, with the penalty or without. A NaN comes before all.
    template <bool PENALISED> MEMBER i64 best_rank() {
        i64 best = rank_of(-INFINITE, count - 1);
        each_token(0, count, [&](int token) {
            best = max(best, rank_of(PENALISED ? penalised(token) : plain(token), token));
        });
        return largest(best);
    }

    MEMBER float log_probability(int token, float plain_peak) {
        i64 total = 0;
        each_token(0, count, [&](int other) { total += (i64)(expf(plain(other) - plain_peak) * unit()); });
        return plain(token) - plain_peak - logf((float)sum(total) / unit());
    }
};

// The operands are as ir/ops/generation.h describes them.
INLINE void sample(const LibraryCall &call, const float *logits, const float *rates, const i64 *draws,
                   const void *seen, int *tokens, float *logprobs) {
    enum { LOGITS, RATES, DRAWS, SEEN, TOKENS, LOGPROBS };
    enum { SHARPNESS, MIN_P, PENALTY };
    enum { UNIFORM, TOP_K, SPARE };
    const auto row_of = [&](int tensor) { return blockIdx.x * call.tensors[tensor].strides[0]; };
    const int count = call.tensors[LOGITS].sizes[1];
    const bool penalises = call.tensors[SEEN].sizes[0];
    const i64 *const draw = draws + row_of(DRAWS);
    Sampler s = {logits + row_of(LOGITS),
                 penalises ? (const int *)seen + row_of(SEEN) : nullptr,
                 call.tensors[LOGITS].strides[1],
                 count,
                 32 - __clz(count),
                 rates[SHARPNESS],
                 rates[MIN_P],
                 rates[PENALTY]};

    const i64 plain_best = s.best_rank<false>(), best = penalises ? s.best_rank<true>() : plain_best;
    const float plain_peak = s.logit_of(plain_best);
    s.peak = s.logit_of(best);
    int token = -1;
    float logprob = 0;
    if (fabsf(plain_peak) < INFINITE && fabsf(s.peak) < INFINITE) {
        token = s.sharpness == 0             ? s.token_of(best)
                : draw[TOP_K] || draw[SPARE] ? s.draw_from_top(best, draw[TOP_K], draw[SPARE], draw[UNIFORM])
                                             : s.draw_from_all(draw[UNIFORM]);
        logprob = s.log_probability(token, plain_peak);
    }
    if (threadIdx.x) return;
    tokens[row_of(TOKENS)] = token;
    logprobs[row_of(LOGPROBS)] = logprob;
}

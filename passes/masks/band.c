// Finds causality and windows in a mask.
#include <math.h>

#include "passes/masks/mask.h"

// Many models hide a score with a huge number in place of minus infinity. Its weight is zero just the same,
// provided that the query sees some other key. -1e9 counts, also when rounded to bf16.
static const double HUGE_PENALTY = -9.9e8, MODEST_PENALTY = -1e6;
static const double LEAST_PENALTY_IN_USE = -9.9e3; // older models have -1e4

static Interval bound_bias(const Mask *mask, Region region) {
    return bound_term(mask, mask->terms.count - 1, region);
}

// The last query lines up with the last key.
static int64_t keys_before_queries(const Mask *mask) {
    return mask->scores.dims[BY_KEY] - mask->scores.dims[BY_QUERY];
}

// The scores whose key is from `least` to `most` positions before their query.
static Region at_lags(const Mask *mask, double least, double most) {
    Region r = whole_region(mask);
    double start = (double)keys_before_queries(mask);
    r.distances = (Interval){fmax(r.distances.low, least - start), fmin(r.distances.high, most - start)};
    return r;
}

static bool hides(const Mask *mask, Region region, double hiding) {
    return region.distances.low > region.distances.high || bound_bias(mask, region).high <= hiding;
}

static int64_t find_window(const Mask *mask, double hiding) {
    int64_t keys = mask->scores.dims[BY_KEY], too_short = 0, enough = keys;
    while (enough - too_short > 1) {
        int64_t middle = (too_short + enough) / 2;
        *(hides(mask, at_lags(mask, (double)middle, INFINITY), hiding) ? &enough : &too_short) = middle;
    }
    return enough < keys ? enough : 0;
}

// Only a guess at whether looking for hidden blocks is worth its time: a learned bias hides none.
static bool has_hiding_source(const Mask *mask, double hiding) {
    for (const Term *term = mask->terms.items; term < END_OF(mask->terms); term++) {
        const Node *node = term->node;
        if (!dtype_is_float(node->dtype)) continue;
        if (node->op->kind == KIND_FULL ? fabs(full_value(node).f) >= -hiding
                                        : node->op == &op_log || (!term->count && term->access.steps[BY_KEY]))
            return true;
    }
    return false;
}

static Region region_of(const Mask *mask, Band band) {
    return at_lags(mask, band.causal ? 0 : -INFINITY, band.window ? (double)band.window - 1 : INFINITY);
}

Band find_band(const Mask *mask, bool causal) {
    bool sees_itself =
        keys_before_queries(mask) >= 0 && bound_bias(mask, at_lags(mask, 0, 0)).low >= MODEST_PENALTY;
    Band band = {.hiding = sees_itself ? HUGE_PENALTY : -INFINITY};
    band.causal = causal || hides(mask, at_lags(mask, -INFINITY, -1), band.hiding);
    band.window = find_window(mask, band.hiding);
    Interval inside = bound_bias(mask, region_of(mask, band));
    band.is_all = inside.low == 0 && inside.high == 0;
    band.may_hide = inside.low <= band.hiding && has_hiding_source(mask, band.hiding);
    return band;
}

bool penalises_later_keys(const Mask *mask) {
    Region later = at_lags(mask, -INFINITY, -1);
    later.has_modest_data = true;
    return hides(mask, later, LEAST_PENALTY_IN_USE);
}

static Interval block_from(int64_t first, int64_t size) {
    return (Interval){(double)first, (double)min64(first + MASK_BLOCK, size) - 1};
}

double hidden_share(const Mask *mask, Band band) {
    int64_t queries = mask->scores.dims[BY_QUERY], keys = mask->scores.dims[BY_KEY], hidden = 0;
    Interval allowed = region_of(mask, band).distances;
    for (int64_t query = 0; query < queries; query += MASK_BLOCK)
        for (int64_t key = 0; key < keys; key += MASK_BLOCK) {
            Region block = {block_from(query, queries), block_from(key, keys)};
            block.distances =
                (Interval){block.queries.low - block.keys.high, block.queries.high - block.keys.low};
            bool is_outside = block.distances.high < allowed.low || block.distances.low > allowed.high;
            hidden += is_outside || (band.may_hide && hides(mask, block, band.hiding));
        }
    return (double)hidden / (double)(ceil_div(queries, MASK_BLOCK) * ceil_div(keys, MASK_BLOCK));
}

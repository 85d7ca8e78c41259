// A bias of attention's scores, read as a function of four coordinates: example, head, query and key.
//
// A model writes its mask in ordinary ops, among any views. Reading follows the views, so that what remains
// is pointwise *steps* over *leaves*, each of which is a tensor that the coordinates index by strides.
#pragma once

#include "ir/build.h"

enum { BY_EXAMPLE, BY_HEAD, BY_QUERY, BY_KEY, COORDINATES };
enum {
    MOST_STEPS = 128, // since a CUDA kernel has a copy of them for each score in its registers
    MOST_TERMS = 3 * MOST_STEPS + 1,
};

// The number first + steps[0] * example + steps[1] * head + steps[2] * query + steps[3] * key.
typedef struct {
    int64_t first, steps[COORDINATES];
} Access;

typedef struct {
    const Node *node;
    Access access;        // its element, in row-major order
    int count;            // of operands; 0 for a leaf
    int in[3];            // earlier terms
    int64_t stride;       // of a gather: what its index multiplies, to add to its table's access
    const char *why_leaf; // if the node is computed: what kept it from being a step, to follow "because"
} Term;

typedef struct {
    Shape scores;
    VEC(Term) terms; // operands first, so the last one is the bias
} Mask;

static inline bool varies_with_both(const Term *term) {
    return term->access.steps[BY_QUERY] && term->access.steps[BY_KEY];
}

// What depends on only one of the positions is small, so it is computed once and not for every score.
static inline bool is_step(const Term *term) { return term->count && varies_with_both(term); }

// read.c
// `bias` has at most four axes. `opaque` is optional, and marks by id the nodes that must be leaves.
Mask read_mask(const Node *bias, const bool *opaque, Arena *arena);
// The coordinates of an element of `shape`, if each of them is an Access too.
MUST_USE bool split_access(Access access, Shape scores, Shape shape, Access *by_axis);
// total + factor * part
Access add_access(Access total, Access part, int64_t factor);
// By term: whether the bias is computed from it through steps alone.
bool *terms_in_use(const Mask *mask, Arena *arena);

// ranges.c: what can be proved before the data is known.
typedef struct {
    double low, high;
} Interval;

// Some of the scores. A distance is a query's number less a key's.
typedef struct {
    Interval queries, keys, distances;
    bool has_modest_data; // an assumption: learned slopes and biases are far smaller than a penalty
} Region;

Region whole_region(const Mask *mask);
// Bounds on a term's values in the region.
Interval bound_term(const Mask *mask, int term, Region region);
// Whether that term, a check_index, can never fail.
bool is_proved_in_range(const Mask *mask, int term);

// band.c: the scores outside of which a mask hides everything.
typedef struct {
    bool causal;
    int64_t window; // as in FLASH_WINDOW
    double hiding;  // a bias of at most this hides its score
    bool is_all;    // the mask is zero all over the band, so the band can stand for it
    bool may_hide;  // some of the band
} Band;

// `causal` says that attention hides later keys whatever the mask is.
Band find_band(const Mask *mask, bool causal);
// Whether the mask is meant to be causal. A query that it leaves no key at all would still see later ones.
bool penalises_later_keys(const Mask *mask);
// Of the blocks of scores, the share that the positions alone prove to be hidden.
double hidden_share(const Mask *mask, Band band);

static inline bool wants_blocks(const Mask *mask, Band band) {
    return band.may_hide && max64(mask->scores.dims[BY_QUERY], mask->scores.dims[BY_KEY]) > MASK_BLOCK;
}

// masks.c
// With only the steps that a kernel takes.
Mask read_fusable_mask(const Node *bias, Arena *arena);

// What the files of the decode pass share.
#pragma once

#include "passes/masks/mask.h"
#include "passes/shard/shard.h"

enum { TIME, EXAMPLES, FACTORS };

// A batch of one has no factor of examples.
typedef struct {
    Split of[FACTORS];
} Factors;

typedef struct {
    Rewriter r; // first, so that the rule can reach the rest
    Window window;
    DType autocast;
    Factors *factors; // this and the next three are by old id; those that depend on the tokens have time
    Mask *masks;      // of attention
    Node **cached;    // of keys and values, which several layers may share
    bool *is_needed;  // for more than a mask's steps, which attention rebuilds for itself
    int64_t examples, capacity, cache_bytes;
    Node *is_token, *positions; // [examples, window]; padding has position 0
} Decoder;

static inline bool has_time(const Decoder *d, const Node *old) { return d->factors[old->id].of[TIME].over; }

// window.c
Factors on_axes(const Decoder *d, int examples, int time);
Shape in_window(const Decoder *d, Shape shape, Factors f);
// The elements between one place along the factor and the next.
int64_t stride_of(Split split, Shape shape);
// Gives each element in the window of `whole` its value in x, which is [examples, window].
Node *over_window(Decoder *d, Node *x, Shape whole, Factors f);
Node *refuse_mixing(Decoder *d, int factor);
Node *operand_with(Decoder *d, const Node *old, Factors wanted);
Node *new_cache(Decoder *d, Shape shape, DType dtype);
void update_cache(Decoder *d, Node *cache, Node *next);

// attention.c
// Fills `masks` and `is_needed`.
void read_masks(Decoder *d);
Node *attend_to_cache(Decoder *d, const Node *old);

// recurrence.c
Node *resume_recurrence(Decoder *d, const Node *old, Node **in);
Node *resume_gated_chunks(Decoder *d, const Node *old, Node **in);
Node *resume_causal_taps(Decoder *d, const Node *old, Node **in);

// masks.c
// The mask's bias for the window's queries, and keys at those positions, which are [examples, 1, 1, keys].
Node *bias_in_window(Decoder *d, const Mask *mask, Node *key_positions);

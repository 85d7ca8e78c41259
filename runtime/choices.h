// What a device has decided by trial, such as which of a library's algorithms to use. Another choice would
// give other bits, so each is made once: it is kept in the cache and in checkpoints, and all ranks have the
// same.
#pragma once

#include "base/json.h"
#include "runtime/files/safetensors.h"
#include "runtime/ranks/ranks.h"

enum { CHOICE_KEY_BYTES = 512, MOST_CHOICES_IN_A_CHECKPOINT = 10000 };

// It names the card, the library with its version, and the problem.
typedef struct {
    char text[CHOICE_KEY_BYTES];
} ChoiceKey;

typedef struct {
    ChoiceKey key;
    int64_t value; // from 0, which is the safest: where ranks differ, the smallest wins
} Choice;

// A zeroed one is empty and ready.
typedef struct {
    Arena arena;
    VEC(Choice) made; // in the order of their keys
    bool warned;      // that the cache cannot be written
} Choices;

// This run's choice, or else the cache's, or else -1. It may come from a file, so check that it is in range.
int64_t choices_find(Choices *choices, const ChoiceKey *key);
// For this run and, through the cache, for later ones.
void choices_keep(Choices *choices, const ChoiceKey *key, int64_t value, Sink warnings);
// These two concern only what this machine has decided, whatever a checkpoint says. The first may give -1.
int64_t choice_in_cache(const ChoiceKey *key);
void choices_cache(Choices *choices, const ChoiceKey *key, int64_t value, Sink warnings);
// Makes that this run's choice, unless it has a smaller one, and returns the result.
int64_t choices_at_most(Choices *choices, const ChoiceKey *key, int64_t most);

// All ranks call it together, and each then has every rank's choices, so their shapes may differ. Sets
// `changed` if one of this rank's own gave way.
MUST_USE bool choices_agree(Choices *choices, Ranks *ranks, Sink warnings, bool *changed, Error *error);

void choices_note(const Choices *choices, TensorWriter *checkpoint);
// A checkpoint's choices win, for this run only. Returns whether any replaced a different one.
bool choices_adopt(Choices *choices, const Json *metadata);

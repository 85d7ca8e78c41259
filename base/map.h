// A hash table from strings to pointers, and "did you mean" over candidate names.
#pragma once

#include "base/text.h"

typedef struct {
    const char *key; // NULL in an unused slot
    void *value;
} MapSlot;

// A zeroed Map is empty and ready. It keeps the key pointers, not copies.
typedef struct {
    MapSlot *slots;
    int count, capacity;
} Map;

void *map_get(const Map *map, const char *key);
void map_put(Arena *arena, Map *map, const char *key, void *value);

// Tracks the candidate nearest to a misspelt name.
typedef struct {
    const char *wanted, *best;
    int distance;
} Suggestion;

void suggest(Suggestion *suggestion, const char *candidate);
void suggest_words(Suggestion *suggestion, const char *const *words);
void suggest_keys(Suggestion *suggestion, const Map *map);
// "; did you mean 'x'?", or nothing when no candidate was close.
Phrase did_you_mean(const Suggestion *suggestion);

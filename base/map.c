#include "base/map.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/hash.h"

static MapSlot *find_slot(const Map *map, const char *key) {
    uint64_t mask = (uint64_t)map->capacity - 1;
    for (uint64_t i = hash_string(key) & mask;; i = (i + 1) & mask)
        if (!map->slots[i].key || !strcmp(map->slots[i].key, key)) return &map->slots[i];
}

void *map_get(const Map *map, const char *key) { return map->count ? find_slot(map, key)->value : NULL; }

void map_put(Arena *arena, Map *map, const char *key, void *value) {
    if (2 * map->count >= map->capacity) {
        Map grown = {.count = map->count, .capacity = map->capacity ? 2 * map->capacity : 8};
        grown.slots = NEW_ARRAY(arena, MapSlot, grown.capacity);
        for (int i = 0; i < map->capacity; i++)
            if (map->slots[i].key) *find_slot(&grown, map->slots[i].key) = map->slots[i];
        *map = grown;
    }
    MapSlot *slot = find_slot(map, key);
    map->count += !slot->key;
    *slot = (MapSlot){key, value};
}

enum { LONGEST_COMPARED = 100 };

static bool same_letter(char a, char b) { return tolower((unsigned char)a) == tolower((unsigned char)b); }

// Insertions, deletions, substitutions and swaps of neighbours, ignoring case.
static int edit_distance(const char *a, int a_length, const char *b, int b_length) {
    int rows[3][LONGEST_COMPARED + 1] = {{0}};
    for (int i = 0; i <= a_length; i++) {
        int *row = rows[i % 3];
        const int *above = rows[(i + 2) % 3], *two_above = rows[(i + 1) % 3];
        for (int j = 0; j <= b_length; j++) {
            int64_t cost = i + j;
            if (i && j)
                cost =
                    min64(min64(above[j], row[j - 1]) + 1, above[j - 1] + !same_letter(a[i - 1], b[j - 1]));
            if (i > 1 && j > 1 && same_letter(a[i - 1], b[j - 2]) && same_letter(a[i - 2], b[j - 1]))
                cost = min64(cost, two_above[j - 2] + 1);
            row[j] = (int)cost;
        }
    }
    return rows[a_length % 3][b_length];
}

void suggest(Suggestion *suggestion, const char *candidate) {
    size_t wanted_length = strlen(suggestion->wanted), length = strlen(candidate);
    if (wanted_length > LONGEST_COMPARED || length > LONGEST_COMPARED) return;
    int distance = edit_distance(suggestion->wanted, (int)wanted_length, candidate, (int)length);
    bool close = distance <= ((int)wanted_length + 1) / 3;
    if (close && (!suggestion->best || distance < suggestion->distance)) {
        suggestion->best = candidate;
        suggestion->distance = distance;
    }
}

void suggest_words(Suggestion *suggestion, const char *const *words) {
    for (; *words; words++) suggest(suggestion, *words);
}

void suggest_keys(Suggestion *suggestion, const Map *map) {
    for (int i = 0; i < map->capacity; i++)
        if (map->slots[i].key) suggest(suggestion, map->slots[i].key);
}

Phrase did_you_mean(const Suggestion *suggestion) {
    Phrase phrase = {""};
    if (suggestion->best) snprintf(phrase.text, sizeof phrase.text, "; did you mean '%s'?", suggestion->best);
    return phrase;
}

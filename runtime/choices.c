#include "runtime/choices.h"

#include <stdlib.h>
#include <string.h>

#include "base/cache.h"

#define NOTE_PREFIX "choice/"

// Of the first choice whose key does not come before that one.
static int place_of(const Choices *choices, const ChoiceKey *key) {
    int place = 0;
    while (place < choices->made.count && strcmp(choices->made.items[place].key.text, key->text) < 0) place++;
    return place;
}

static int64_t value_of(const Choices *choices, const ChoiceKey *key) {
    int place = place_of(choices, key);
    bool found = place < choices->made.count && !strcmp(choices->made.items[place].key.text, key->text);
    return found ? choices->made.items[place].value : -1;
}

static void set(Choices *choices, const ChoiceKey *key, int64_t value) {
    int place = place_of(choices, key), later = choices->made.count - place;
    if (value_of(choices, key) < 0) {
        VEC_PUSH(&choices->arena, choices->made, (Choice){0});
        memmove(&choices->made.items[place + 1], &choices->made.items[place], (size_t)later * sizeof(Choice));
    }
    choices->made.items[place] = (Choice){*key, value};
}

// Each choice is an entry of its own, so runs that share the cache cannot undo each other's.
static Digest entry_for(const ChoiceKey *key) {
    Digest digest = {0};
    digest_add_string(&digest, NOTE_PREFIX);
    digest_add_string(&digest, key->text);
    return digest;
}

int64_t choice_in_cache(const ChoiceKey *key) {
    Arena scratch = {0};
    const char *folder = cache_folder(&scratch, &(Error){0});
    Bytes entry;
    int64_t value = -1;
    if (folder && cache_get(folder, entry_for(key), &scratch, &entry) && entry.length == sizeof value)
        memcpy(&value, entry.data, sizeof value);
    arena_free(&scratch);
    return max64(value, -1);
}

int64_t choices_find(Choices *choices, const ChoiceKey *key) {
    int64_t value = value_of(choices, key);
    if (value >= 0) return value;
    value = choice_in_cache(key);
    if (value >= 0) set(choices, key, value);
    return value;
}

void choices_keep(Choices *choices, const ChoiceKey *key, int64_t value, Sink warnings) {
    INVARIANT(value >= 0);
    set(choices, key, value);
    choices_cache(choices, key, value, warnings);
}

int64_t choices_at_most(Choices *choices, const ChoiceKey *key, int64_t most) {
    int64_t value = value_of(choices, key);
    if (value >= 0 && value <= most) return value;
    set(choices, key, most);
    return most;
}

void choices_cache(Choices *choices, const ChoiceKey *key, int64_t value, Sink warnings) {
    Arena scratch = {0};
    Error cause = {0};
    const char *folder = cache_folder(&scratch, &cause);
    bool cached =
        folder && cache_put(folder, entry_for(key), (Bytes){(const char *)&value, sizeof value}, &cause);
    if (!cached && !choices->warned)
        sink_printf(warnings, "the next run may choose other kernels, and so give other bits: %s",
                    cause.message);
    choices->warned |= !cached;
    arena_free(&scratch);
}

static bool send_all(const Choices *choices, Ranks *ranks, int to, Error *error) {
    int64_t count = choices->made.count;
    return ranks_send(ranks, to, &count, sizeof count, error) &&
           ranks_send(ranks, to, choices->made.items, count * (int64_t)sizeof(Choice), error);
}

static bool merge_from(Choices *choices, Ranks *ranks, int from, Sink warnings, bool *changed, Error *error) {
    int64_t count;
    if (!ranks_receive(ranks, from, &count, sizeof count, error)) return false;
    Arena scratch = {0};
    Choice *theirs = NEW_ARRAY(&scratch, Choice, count);
    bool ok = ranks_receive(ranks, from, theirs, count * (int64_t)sizeof(Choice), error);
    for (const Choice *choice = theirs; ok && choice < theirs + count; choice++) {
        int64_t own = value_of(choices, &choice->key);
        if (own < 0) set(choices, &choice->key, choice->value);
        if (own <= choice->value) continue;
        choices_keep(choices, &choice->key, choice->value, warnings);
        *changed = true;
    }
    arena_free(&scratch);
    return ok;
}

bool choices_agree(Choices *choices, Ranks *ranks, Sink warnings, bool *changed, Error *error) {
    *changed = false;
    if (!ranks) return true;
    Mesh mesh = ranks_mesh(ranks);
    if (mesh.rank)
        return send_all(choices, ranks, 0, error) && merge_from(choices, ranks, 0, warnings, changed, error);
    for (int rank = 1; rank < mesh_size(mesh); rank++)
        if (!merge_from(choices, ranks, rank, warnings, changed, error)) return false;
    for (int rank = 1; rank < mesh_size(mesh); rank++)
        if (!send_all(choices, ranks, rank, error)) return false;
    return true;
}

void choices_note(const Choices *choices, TensorWriter *checkpoint) {
    for (int i = 0; i < min64(choices->made.count, MOST_CHOICES_IN_A_CHECKPOINT); i++) {
        const Choice *choice = &choices->made.items[i];
        writer_note(checkpoint, arena_format(&checkpoint->arena, NOTE_PREFIX "%s", choice->key.text),
                    "%" PRId64, choice->value);
    }
}

// False for any other note, and for one that this tpcc could not have written.
static bool read_note(const Json *note, Choice *choice) {
    if (note->kind != JSON_STRING || !starts_with(note->key, NOTE_PREFIX)) return false;
    const char *key = note->key + strlen(NOTE_PREFIX);
    char *end;
    *choice = (Choice){.value = strtoll(note->string, &end, 10)};
    if (strlen(key) >= CHOICE_KEY_BYTES || end == note->string || *end || choice->value < 0) return false;
    memcpy(choice->key.text, key, strlen(key) + 1);
    return true;
}

bool choices_adopt(Choices *choices, const Json *metadata) {
    bool changed = false;
    int adopted = 0;
    for (int i = 0; i < metadata->count && adopted < MOST_CHOICES_IN_A_CHECKPOINT; i++) {
        Choice saved;
        if (!read_note(&metadata->items[i], &saved)) continue;
        int64_t own = value_of(choices, &saved.key);
        changed |= own >= 0 && own != saved.value;
        set(choices, &saved.key, saved.value);
        adopted++;
    }
    return changed;
}

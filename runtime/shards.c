#include "runtime/shards.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/bounds.h"
#include "base/files.h"

static bool holds_tensors(const char *name) {
    return ends_with(name, ".npy") || ends_with(name, ".bin") || ends_with(name, ".npz") ||
           ends_with(name, ".safetensors");
}

static bool has_word(const char *name, const char *word) {
    for (const char *at = name; (at = strstr(at, word)); at++)
        if ((at == name || !isalpha((unsigned char)at[-1])) && !isalpha((unsigned char)at[strlen(word)]))
            return true;
    return false;
}

static DataUse use_of(const char *name) {
    bool held_out = has_word(name, "val") || has_word(name, "valid") || has_word(name, "validation");
    return has_word(name, "train") ? TRAINING_DATA : held_out ? EVALUATION_DATA : ALL_DATA;
}

static int naturally(const void *left, const void *right) {
    return strverscmp(*(const char *const *)left, *(const char *const *)right);
}

bool list_shards(Arena *arena, const char *folder, DataUse use, Sink warnings, Strings *paths, Error *error) {
    Strings names, found = {0};
    int counts[EVALUATION_DATA + 1] = {0};
    if (!list_folder(arena, folder, &names, error)) return false;
    for (int as_text = 0; as_text < 2 && !found.count; as_text++)
        for (int i = 0; i < names.count; i++) {
            if (!(as_text ? ends_with(names.items[i], ".txt") : holds_tensors(names.items[i]))) continue;
            VEC_PUSH(arena, found, names.items[i]);
            counts[use_of(names.items[i])]++;
        }
    if (!found.items)
        return FAIL(error, "the folder %s has no .npy, .bin, .npz, .safetensors or .txt files", folder);
    if (found.count > MOST_SHARDS)
        return FAIL(error, "the folder %s has more than %d shards", folder, MOST_SHARDS);
    qsort(found.items, (size_t)found.count, sizeof *found.items, naturally);
    bool chooses = use != ALL_DATA && counts[TRAINING_DATA] && counts[EVALUATION_DATA];
    if (chooses)
        sink_printf(
            warnings,
            "%s holds data for training and for evaluation; using the %d of %d files that are named for %s",
            folder, counts[use], found.count, use == TRAINING_DATA ? "training" : "evaluation");
    for (int i = 0; i < found.count; i++)
        if (!chooses || use_of(found.items[i]) == use)
            VEC_PUSH(arena, *paths, path_join(arena, folder, found.items[i]));
    return true;
}

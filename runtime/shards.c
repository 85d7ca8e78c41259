#include "runtime/shards.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/bounds.h"
#include "base/files.h"

// A run may be saved beside its data.
static bool is_saved_by_a_run(const char *name) {
    return !strcmp(name, "model.safetensors") || !strcmp(name, "adapter_model.safetensors") ||
           !strcmp(name, "checkpoint.safetensors") || !fnmatch("checkpoint-[0-9]*.safetensors", name, 0);
}

static bool holds_tensors(const char *name) {
    return (ends_with(name, ".npy") || ends_with(name, ".bin") || ends_with(name, ".npz") ||
            ends_with(name, ".safetensors")) &&
           !is_saved_by_a_run(name);
}

// In the order in which a name that has several is judged.
typedef enum { NAMED_TRAINING, NAMED_VALIDATION, NAMED_TEST, UNNAMED, PART_COUNT } Part;

static const char *const *const words_of_part[UNNAMED] = {
    [NAMED_TRAINING] = (const char *const[]){"train", "training", "trn", "trainval", NULL},
    [NAMED_VALIDATION] =
        (const char *const[]){"val", "valid", "validate", "validation", "dev", "devel", "development", "eval",
                              "evaluation", "held", "heldout", "holdout", NULL},
    [NAMED_TEST] = (const char *const[]){"test", "tests", "testing", "tst", NULL},
};

// Words are runs of letters, and a capital after a small letter starts one too.
static bool is_inside_word(const char *name, size_t at) {
    if (!at) return false;
    unsigned char before = (unsigned char)name[at - 1], here = (unsigned char)name[at];
    return isalpha(before) && isalpha(here) && !(islower(before) && isupper(here));
}

static bool has_word(const char *name, const char *word) {
    static const char *const endings[] = {"", "set", "data"};
    for (const char *at = name; (at = strcasestr(at, word)); at++) {
        size_t start = (size_t)(at - name), end = start + strlen(word);
        for (int i = 0; i < COUNT_OF(endings) && !is_inside_word(name, start); i++)
            if (!strncasecmp(name + end, endings[i], strlen(endings[i])) &&
                !is_inside_word(name, end + strlen(endings[i])))
                return true;
    }
    return false;
}

static Part part_named(const char *name) {
    for (Part part = 0; part < UNNAMED; part++)
        for (const char *const *word = words_of_part[part]; *word; word++)
            if (has_word(name, *word)) return part;
    return UNNAMED;
}

// The whole words that all the names begin with name the data set, as in train_data_val.bin, and not a part.
static size_t shared_prefix(const Strings *names) {
    size_t length = strlen(names->items[0]);
    for (int i = 1; i < names->count; i++)
        while (strncmp(names->items[0], names->items[i], length) != 0) length--;
    for (int i = 0; i < names->count; i++)
        while (is_inside_word(names->items[i], length)) length--;
    return length;
}

// The first of these that the folder has is used.
static Part choose_part(DataUse use, const int *counts) {
    static const Part for_training[] = {NAMED_TRAINING, UNNAMED, NAMED_VALIDATION, NAMED_TEST};
    static const Part for_evaluation[] = {NAMED_VALIDATION, NAMED_TEST, UNNAMED, NAMED_TRAINING};
    const Part *part = use == TRAINING_DATA ? for_training : for_evaluation;
    while (!counts[*part]) part++;
    return *part;
}

static void keep_one_part(Strings *names, const char *folder, DataUse use, Sink warnings) {
    size_t prefix = shared_prefix(names);
    int counts[PART_COUNT] = {0}, kept = 0;
    for (int i = 0; i < names->count; i++) counts[part_named(names->items[i] + prefix)]++;
    if (!counts[NAMED_VALIDATION] && !counts[NAMED_TEST]) return;
    Part chosen = choose_part(use, counts);
    const char *left_out = NULL;
    for (int i = 0; i < names->count; i++) {
        if (part_named(names->items[i] + prefix) == chosen)
            names->items[kept++] = names->items[i];
        else if (!left_out)
            left_out = names->items[i];
    }
    if (left_out)
        sink_printf(warnings,
                    "going by their names, %s uses %d of the %d files in %s: it takes %s, and leaves out %s",
                    use == TRAINING_DATA ? "training" : "evaluation", kept, names->count, folder,
                    names->items[0], left_out);
    names->count = kept;
}

static int naturally(const void *left, const void *right) {
    return strverscmp(*(const char *const *)left, *(const char *const *)right);
}

bool list_shards(Arena *arena, const char *folder, DataUse use, Sink warnings, Strings *paths, Error *error) {
    Strings names, tensors = {0}, texts = {0};
    if (!list_folder(arena, folder, &names, error)) return false;
    for (int i = 0; i < names.count; i++) {
        if (holds_tensors(names.items[i])) VEC_PUSH(arena, tensors, names.items[i]);
        if (ends_with(names.items[i], ".txt")) VEC_PUSH(arena, texts, names.items[i]);
    }
    Strings found = tensors.items ? tensors : texts;
    if (!found.items)
        return FAIL(error, "the folder %s has no .npy, .bin, .npz, .safetensors or .txt files of data",
                    folder);
    if (found.count > MOST_SHARDS)
        return FAIL(error, "the folder %s has more than %d shards", folder, MOST_SHARDS);
    qsort(found.items, (size_t)found.count, sizeof *found.items, naturally);
    if (use != ALL_DATA) keep_one_part(&found, folder, use, warnings);
    Part first = part_named(found.items[0]);
    if (use == TRAINING_DATA && (first == NAMED_VALIDATION || first == NAMED_TEST) &&
        part_named(found.items[found.count - 1]) == first)
        sink_printf(warnings, "training on %s, though its name says that it is held out",
                    path_join(arena, folder, found.items[0]));
    for (int i = 0; i < found.count; i++) VEC_PUSH(arena, *paths, path_join(arena, folder, found.items[i]));
    return true;
}

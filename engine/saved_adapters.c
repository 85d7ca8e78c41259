#include "engine/saved_adapters.h"

#include <string.h>

#include "runtime/peft.h"
#include "runtime/weights.h"

// A pattern may leave out enclosing modules, and these vary with how a model was saved.
static const char *without_wrappers(const char *name) {
    static const char *const wrappers[] = {"model.", "transformer.", "language_model."};
    for (int i = 0; i < COUNT_OF(wrappers); i++)
        if (starts_with(name, wrappers[i])) return without_wrappers(name + strlen(wrappers[i]));
    return name;
}

static How flags_of_file(TensorFile *file, const char *prefix, Arena *arena) {
    How how = {0};
    for (const Json *note = file->metadata->items; note < END_OF(*file->metadata); note++) {
        if (!note->key || !starts_with(note->key, "lora/")) continue;
        const char *weight = note->key + strlen("lora/");
        const StoredTensor *down = tensor_find(file, adapter_name(&file->arena, weight, 'A'));
        if (!down || down->shape.rank != 2) continue;
        how.lora_rank = down->shape.dims[0];
        how.lora_alpha = noted_lora(file, weight).scale * (double)how.lora_rank;
        const char *pattern = is_peft(file) ? without_wrappers(weight) : weight;
        VEC_PUSH(arena, how.lora, arena_format(arena, "%s%s%s", prefix, *prefix ? "*" : "", pattern));
    }
    return how;
}

// Loading reports whatever is wrong with a file.
How flags_of_saved_adapters(const Strings *weights, Arena *arena) {
    How how = {0};
    for (int i = weights->count - 1; i >= 0 && !how.lora.count; i--) {
        const char *given = weights->items[i], *path = weights_path(given);
        const char *prefix = arena_substring(arena, given, path > given ? (size_t)(path - given - 1) : 0);
        TensorFile file;
        if (open_if_adapters_alone(&file, path)) how = flags_of_file(&file, prefix, arena);
        tensor_file_close(&file);
    }
    return how;
}

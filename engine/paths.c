#include "engine/paths.h"

#include <string.h>

#include "base/bounds.h"
#include "runtime/peft.h"
#include "runtime/shards.h"
#include "runtime/weights.h"

void will_read(FileUses *uses, const char *path, const char *role) {
    if (path) VEC_PUSH(&uses->arena, uses->read, (UsedFile){arena_string(&uses->arena, path), role});
}

void will_write(FileUses *uses, const char *path, const char *role) {
    if (path) VEC_PUSH(&uses->arena, uses->written, (UsedFile){arena_string(&uses->arena, path), role});
}

// Lowering reports whatever is wrong with an include.
void will_read_sources(FileUses *uses, Sources *sources) {
    Error later = {0};
    if (!sources_main(sources, &later)) return;
    for (int i = 0; i < sources->files.count && i < MOST_INCLUDES; i++) {
        const Json *includes = json_get(sources->files.items[i].json, "include");
        for (int k = 0; includes && k < includes->count; k++)
            sources_include(sources, &includes->items[k], &later);
        if (i) will_read(uses, sources->files.items[i].name, "a file that the model includes");
    }
}

// Those of the tensors come first.
static const char *const beside_weights[] = {
    "model.safetensors", "model.safetensors.index.json", "config.json",       "generation_config.json",
    "tokenizer.json",    "tokenizer_config.json",        "tokenizer.model",   "vocab.json",
    "merges.txt",        "special_tokens_map.json",      "added_tokens.json", "chat_template.jinja"};

void will_read_weights(FileUses *uses, const char *path, const char *role) {
    if (!path) return;
    if (!path_is_folder(path)) {
        will_read(uses, path, role);
        return;
    }
    for (int i = 0; i < COUNT_OF(beside_weights); i++) {
        const char *file = path_join(&uses->arena, path, beside_weights[i]);
        if (path_exists(file)) will_read(uses, file, role);
    }
    if (!path_exists(path_join(&uses->arena, path, WEIGHTS_NAME))) {
        will_read(uses, path_join(&uses->arena, path, CHECKPOINT_NAME), role);
        will_read(uses, path_join(&uses->arena, path, PEFT_WEIGHTS_NAME), role);
    }
    TensorFile weights;
    Error later = {0};
    bool opened = tensor_file_open(&weights, path, AS_TENSORS, &later);
    if (opened) peek_at_base(&weights);
    for (int i = 0; opened && i < weights.tensors.count; i++)
        if (!i || weights.tensors.items[i]->file != weights.tensors.items[i - 1]->file)
            will_read(uses, weights.tensors.items[i]->file, role);
    tensor_file_close(&weights);
}

void will_write_weights(FileUses *uses, const char *folder, bool with_config, const char *role) {
    enum { FILES_OF_TENSORS = 2 };
    for (int i = 0; folder && i < (with_config ? COUNT_OF(beside_weights) : FILES_OF_TENSORS); i++)
        will_write(uses, path_join(&uses->arena, folder, beside_weights[i]), role);
}

void will_read_data(FileUses *uses, const char *path, const char *role) {
    Strings shards = {0};
    Error later = {0};
    will_read(uses, path, role);
    if (!path || !path_is_folder(path) ||
        !list_shards(&uses->arena, path, ALL_DATA, (Sink){0}, &shards, &later))
        return;
    for (int i = 0; i < shards.count; i++) will_read(uses, shards.items[i], role);
}

static bool check_one(FileUses *uses, const UsedFile *output, Error *error) {
    bool exists = path_exists(path_resolve(&uses->arena, output->path));
    for (const UsedFile *input = uses->read.items; exists && input < END_OF(uses->read); input++)
        if (is_same_file(output->path, input->path))
            return FAIL(error, "%s would replace %s, which is %s; choose another path", output->role,
                        input->path, input->role);
    for (const UsedFile *other = uses->written.items; other < output; other++)
        if (other->role != output->role && is_same_file(output->path, other->path))
            return FAIL(error, "%s and %s would both write %s; choose another path", other->role,
                        output->role, output->path);
    return true;
}

bool check_file_uses(FileUses *uses, Error *error) {
    bool ok = true;
    for (int i = 0; ok && i < uses->written.count; i++) ok = check_one(uses, &uses->written.items[i], error);
    arena_free(&uses->arena);
    return ok;
}

#include "engine/import.h"

#include <string.h>

#include "base/files.h"
#include "frontend/keras/keras.h"
#include "runtime/base_weights.h"

static bool same_values(const StoredTensor *a, const StoredTensor *b, Error *error) {
    enum { PIECE = 4096 };
    float x[PIECE], y[PIECE];
    if (!shape_equal(a->shape, b->shape)) return false;
    for (int64_t first = 0, size = shape_size(a->shape); first < size; first += PIECE) {
        int64_t count = min64(PIECE, size - first);
        if (!tensor_read(a, first, count, F32, x, error) || !tensor_read(b, first, count, F32, y, error) ||
            memcmp(x, y, (size_t)count * sizeof *x) != 0)
            return false;
    }
    return true;
}

// transformers has saved a body under several prefixes, and under none.
static const char *find_prefix(const TensorFile *file, const Family *family, Arena *arena) {
    const char *const prefixes[] = {"", family->prefix, "model.language_model.", "language_model.model.",
                                    "language_model."};
    for (int i = 0; i < COUNT_OF(prefixes); i++)
        if (tensor_find(file, arena_format(arena, "%s%s.weight", prefixes[i], family->embedding)))
            return prefixes[i];
    return family->prefix;
}

// Without weights, names are those that transformers would save.
static bool study_checkpoint(const char *folder, const Family *family, CheckpointFacts *facts, Arena *arena,
                             Error *error) {
    const char *generation = path_join(arena, folder, "generation_config.json");
    *facts = (CheckpointFacts){family->prefix, HEAD_UNKNOWN,
                               path_exists(generation) ? json_read(arena, generation, error) : NULL};
    if (!path_exists(path_join(arena, folder, "model.safetensors")) &&
        !path_exists(path_join(arena, folder, "model.safetensors.index.json")))
        return !error->status;
    TensorFile file;
    if (tensor_file_open(&file, folder, AS_TENSORS, error)) {
        peek_at_base(&file);
        facts->prefix = find_prefix(&file, family, arena);
        const StoredTensor *head = tensor_find(&file,
                                               arena_format(arena, "%s.weight", head_beside(facts->prefix))),
                           *table = tensor_find(
                               &file, arena_format(arena, "%s%s.weight", facts->prefix, family->embedding));
        facts->head = !head                             ? HEAD_ABSENT
                      : !table                          ? HEAD_ALONE
                      : same_values(head, table, error) ? HEAD_SAME
                                                        : HEAD_DISTINCT;
    }
    tensor_file_close(&file);
    return !error->status;
}

// Python writes an infinity as no JSON may, and Mamba-2's configs have one.
static const Json *read_config(Arena *arena, const char *path, Error *error) {
    static const char infinity[] = "Infinity", largest[sizeof infinity] = "3.402e38";
    Bytes text;
    if (!read_file(arena, path, &text, error)) return NULL;
    const char *key = strstr(text.data, "\"time_step_limit\""), *end = key ? strchr(key, ']') : NULL;
    char *at = end ? strstr(key, infinity) : NULL;
    if (at && at < end && at[-1] != '"') memcpy(at, largest, strlen(infinity));
    return json_parse(arena, path, text, error);
}

static bool import_in(Arena *arena, const char *source, ImportOptions options, Text *model, Sink warnings,
                      Error *error) {
    const char *path = path_is_folder(source) ? path_join(arena, source, "config.json") : source;
    if (!path_exists(source))
        return FAIL(error, "%s does not exist; download the model first, and name its folder", source);
    const Json *config = read_config(arena, path, error);
    if (is_keras_model(config))
        return ((!options.loss && !options.family) ||
                FAIL(error, "--loss and --family are for Hugging Face models")) &&
               import_keras(config, model, warnings, error);
    const Json *own = options.family ? json_read(arena, options.family, error) : NULL;
    Family family;
    CheckpointFacts facts;
    return !error->status && find_family(config, own, &family, arena, error) &&
           study_checkpoint(path_folder(arena, path), &family, &facts, arena, error) &&
           import_config(&family, &facts, options.loss, model, warnings, error);
}

bool import_model(const char *source, ImportOptions options, const char *output, Sink warnings,
                  Error *error) {
    Arena arena = {0};
    Text model = {0};
    bool ok = import_in(&arena, source, options, &model, warnings, error) &&
              write_file(output, text_bytes(&model), error);
    text_free(&model);
    arena_free(&arena);
    return ok;
}

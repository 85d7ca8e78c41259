#include "api/import.h"

#include <string.h>

#include "base/files.h"
#include "frontend/import_gpt2.h"
#include "runtime/files/tensor_file.h"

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

// Without weights, names are those that transformers would save.
static bool study_checkpoint(const char *folder, CheckpointFacts *facts, Arena *arena, Error *error) {
    *facts = (CheckpointFacts){"transformer.", HEAD_UNKNOWN};
    if (!path_exists(path_join(arena, folder, "model.safetensors")) &&
        !path_exists(path_join(arena, folder, "model.safetensors.index.json")))
        return true;
    TensorFile file;
    if (tensor_file_open(&file, folder, false, error)) {
        if (tensor_find(&file, "wte.weight")) facts->prefix = "";
        const StoredTensor *head = tensor_find(&file, "lm_head.weight"),
                           *table = tensor_find(&file, arena_format(arena, "%swte.weight", facts->prefix));
        facts->head = !head                                       ? HEAD_ABSENT
                      : table && !same_values(head, table, error) ? HEAD_DISTINCT
                                                                  : HEAD_SAME;
    }
    tensor_file_close(&file);
    return !error->status;
}

static bool import_in(Arena *arena, const char *source, Text *model, Error *error) {
    bool is_folder = path_is_folder(source);
    const char *path = is_folder ? path_join(arena, source, "config.json") : source;
    if (!path_exists(source))
        return FAIL(error, "%s does not exist; download the model first, and name its folder", source);
    const Json *config = json_read(arena, path, error);
    const Json *type = config ? json_require(config, "model_type", "a Hugging Face config", error) : NULL;
    int which;
    CheckpointFacts facts;
    return type &&
           json_expect_word(type, (const char *const[]){"gpt2", NULL}, "for import, 'model_type'", &which,
                            error) &&
           study_checkpoint(path_folder(arena, path), &facts, arena, error) &&
           import_gpt2(config, &facts, model, error);
}

bool import_model(const char *source, const char *output, Error *error) {
    Arena arena = {0};
    Text model = {0};
    bool ok = import_in(&arena, source, &model, error) && write_file(output, text_bytes(&model), error);
    text_free(&model);
    arena_free(&arena);
    return ok;
}

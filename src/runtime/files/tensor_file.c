#include "runtime/files/tensor_file.h"

#include <string.h>

#include "base/files.h"

bool tensor_file_add(TensorFile *file, StoredTensor tensor, size_t available, Error *error) {
    if (!shape_is_valid(tensor.shape) || (uint64_t)(shape_size(tensor.shape) * tensor.width) > available)
        return FAIL(error, "%s is damaged or cut short: '%s' is %s %s, but has only %zu bytes", tensor.file,
                    tensor.name, tensor.type_name, phrase_shape(tensor.shape).text, available);
    if (tensor_find(file, tensor.name)) return FAIL(error, "%s holds '%s' twice", file->path, tensor.name);
    StoredTensor *kept = arena_copy(&file->arena, &tensor, sizeof tensor);
    VEC_PUSH(&file->arena, file->tensors, kept);
    map_put(&file->arena, &file->by_name, kept->name, kept);
    return true;
}

static bool has_prefix(Bytes contents, const char *prefix) {
    return contents.length >= strlen(prefix) && !memcmp(contents.data, prefix, strlen(prefix));
}

static bool read_text(TensorFile *file, Bytes contents, Error *error) {
    enum { SAMPLE = 4096 };
    if (memchr(contents.data, 0, (size_t)min64((int64_t)contents.length, SAMPLE)))
        return FAIL(
            error,
            "%s is not safetensors, .npy, .npz or UTF-8 text; save token ids as a one-dimensional .npy",
            file->path);
    file->unnamed = file->text = true;
    return tensor_file_add(file,
                           (StoredTensor){"text", file->path, SHAPE((int64_t)contents.length), "bytes",
                                          STORED_UINT, 1, .mapped = true, .data = contents.data},
                           contents.length, error);
}

// Contents decide the format, except that a name which promises tensors is never read as text.
static bool open_one(TensorFile *file, const char *path, bool allow_text, Error *error) {
    Bytes contents;
    if (!map_file(path, &contents, error)) return false;
    VEC_PUSH(&file->arena, file->mappings, contents);
    if (contents.length > 8 && contents.data[8] == '{' && !contents.data[7])
        return read_safetensors(file, path, contents, error);
    if (has_prefix(contents, "PK\3\4") || has_prefix(contents, "PK\5\6"))
        return read_npz(file, contents, error);
    if (has_prefix(contents, "\x93NUMPY")) {
        file->unnamed = true;
        return read_npy(file, path_name(path), contents, true, error);
    }
    if (has_prefix(contents, "version https://git-lfs"))
        return FAIL(error, "%s is a Git LFS pointer, not the data; run `git lfs pull`", path);
    if (has_prefix(contents, "\x80"))
        return FAIL(error,
                    "%s is a Python pickle, which tpcc does not load; convert it to safetensors with "
                    "python/convert_checkpoint.py",
                    path);
    if (allow_text && !ends_with(path, ".safetensors") && !ends_with(path, ".npy") &&
        !ends_with(path, ".npz"))
        return read_text(file, contents, error);
    return FAIL(error, "%s is %s", path, contents.length ? "not a safetensors, .npy or .npz file" : "empty");
}

static bool open_folder(TensorFile *file, Error *error) {
    Arena *arena = &file->arena;
    const char *whole = path_join(arena, file->path, "model.safetensors"),
               *index_path = arena_format(arena, "%s.index.json", whole);
    if (path_exists(whole)) return open_one(file, whole, false, error);
    if (!path_exists(index_path))
        return FAIL(
            error, "the folder %s has no model.safetensors or model.safetensors.index.json%s", file->path,
            path_exists(path_join(arena, file->path, "pytorch_model.bin"))
                ? "; tpcc does not load pytorch_model.bin, so convert it with python/convert_checkpoint.py"
                : "");
    const Json *index = json_read(arena, index_path, error);
    const Json *shards = index ? json_require(index, "weight_map", "the index", error) : NULL;
    if (!shards) return false;
    Strings opened = {0};
    for (int i = 0; i < shards->count; i++) {
        if (!json_expect(&shards->items[i], JSON_STRING, "a shard's name", error)) return false;
        if (strings_find(&opened, shards->items[i].string) >= 0) continue;
        VEC_PUSH(arena, opened, shards->items[i].string);
        if (!open_one(file, path_join(arena, file->path, shards->items[i].string), false, error))
            return false;
    }
    return true;
}

bool tensor_file_open(TensorFile *file, const char *path, bool allow_text, Error *error) {
    *file = (TensorFile){0};
    file->path = arena_string(&file->arena, path);
    return path_is_folder(path) ? open_folder(file, error) : open_one(file, file->path, allow_text, error);
}

void tensor_file_close(TensorFile *file) {
    for (int i = 0; i < file->mappings.count; i++) unmap_file(file->mappings.items[i]);
    arena_free(&file->arena);
    *file = (TensorFile){0};
}

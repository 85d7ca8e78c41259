#include "runtime/files/tensor_file.h"

#include <string.h>

#include "base/bounds.h"
#include "runtime/files/readers.h"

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
    file->unnamed = file->tokens = file->text = true;
    return tensor_file_add(file,
                           (StoredTensor){"text", file->path, SHAPE((int64_t)contents.length), "bytes",
                                          STORED_UINT, 1, .mapped = true, .data = contents.data},
                           contents.length, error);
}

static bool is_zip(Bytes contents) {
    return has_prefix(contents, "PK\3\4") || has_prefix(contents, "PK\5\6");
}

// Contents decide the format, except that a name which promises tensors is never read as text, and that bare
// tokens could begin with anything.
static bool read_format(TensorFile *file, const char *path, Bytes contents, Opening as, Error *error) {
    if (is_zip(contents)) return read_npz(file, contents, error);
    if (has_prefix(contents, "\x93NUMPY")) {
        file->unnamed = true;
        return read_npy(file, path_name(path), contents, true, error);
    }
    if (has_prefix(contents, "version https://git-lfs"))
        return FAIL(error, "%s is a Git LFS pointer, not the data; run `git lfs pull`", path);
    if (as != AS_TENSORS && ends_with(path, ".bin") && !has_prefix(contents, "\x80\x02\x8a\x0a\x6c\xfc"))
        return read_token_bin(file, contents, error);
    if (contents.length > 8 && contents.data[8] == '{' && !contents.data[7])
        return read_safetensors(file, path, contents, error);
    if (has_prefix(contents, "\x80")) return refuse_pickle(path, error);
    if (has_prefix(contents, "\x89HDF") || has_prefix(contents, "GGUF"))
        return FAIL(error, "%s is %s, which tpcc does not read; convert it to safetensors", path,
                    *contents.data == 'G' ? "GGUF" : "HDF5");
    if (as != AS_TENSORS && !ends_with(path, ".safetensors") && !ends_with(path, ".npy") &&
        !ends_with(path, ".npz"))
        return read_text(file, contents, error);
    return FAIL(error, "%s is %s", path,
                contents.length ? "damaged, or not a safetensors, .npy or .npz file" : "empty");
}

static bool map_whole(TensorFile *file, const char *path, Bytes *contents, Error *error) {
    if (!map_file(path, contents, error)) return false;
    VEC_PUSH(&file->arena, file->mappings, *contents);
    return true;
}

// Only a row of a Fortran-order array is too scattered to read from the file.
static bool leave_in_file(TensorFile *file, const char *base, FileStamp stamp, Error *error) {
    Bytes whole = {0};
    for (int i = 0; i < file->tensors.count; i++) {
        StoredTensor *t = file->tensors.items[i];
        if (!t->mapped) continue;
        if (t->column_major && !whole.data && !map_whole(file, file->path, &whole, error)) return false;
        t->offset = t->data - base;
        t->stamp = stamp;
        t->mapped = t->column_major;
        t->data = t->mapped ? whole.data + t->offset : NULL;
    }
    return true;
}

// The readers look at nothing past a header, except in a zip archive, so only that much need be mapped.
static bool open_streamed(TensorFile *file, Bytes start, FileStamp stamp, Opening as, Error *error) {
    Bytes contents = {start.data, (size_t)stamp.bytes};
    if (is_zip(start) && !map_whole(file, file->path, &contents, error)) return false;
    return read_format(file, file->path, contents, as, error) &&
           leave_in_file(file, contents.data, stamp, error);
}

static bool open_one(TensorFile *file, const char *path, Opening as, Error *error) {
    enum { STREAMED_ABOVE = 4 << 20, PREAMBLE = 64 };
    Bytes start = {0}, contents;
    FileStamp stamp = {0};
    if (as != AS_TENSORS && !map_file_start(path, LARGEST_TEXT + PREAMBLE, &start, &stamp, error))
        return false;
    bool ok = as == AS_SHARD || stamp.bytes > STREAMED_ABOVE
                  ? open_streamed(file, start, stamp, as, error)
                  : map_whole(file, path, &contents, error) && read_format(file, path, contents, as, error);
    unmap_file(start);
    return ok;
}

static bool open_index(TensorFile *file, const char *index_path, Error *error) {
    Arena *arena = &file->arena;
    const Json *index = json_read(arena, index_path, error);
    const Json *shards = index ? json_require(index, "weight_map", "the index", error) : NULL;
    if (!shards) return false;
    Strings opened = {0};
    for (int i = 0; i < shards->count; i++) {
        if (!json_expect(&shards->items[i], JSON_STRING, "a shard's name", error)) return false;
        if (strings_find(&opened, shards->items[i].string) >= 0) continue;
        VEC_PUSH(arena, opened, shards->items[i].string);
        if (!open_one(file, path_join(arena, path_folder(arena, index_path), shards->items[i].string),
                      AS_TENSORS, error))
            return false;
    }
    return true;
}

static bool open_folder(TensorFile *file, Error *error) {
    Arena *arena = &file->arena;
    const char *whole = path_join(arena, file->path, "model.safetensors"),
               *index_path = path_join(arena, file->path, INDEX_NAME);
    if (path_exists(whole)) return open_one(file, whole, AS_TENSORS, error);
    if (!path_exists(index_path))
        return FAIL(
            error, "the folder %s has no model.safetensors or model.safetensors.index.json%s", file->path,
            path_exists(path_join(arena, file->path, "pytorch_model.bin"))
                ? "; tpcc does not load pytorch_model.bin, so convert it with python/convert_checkpoint.py"
                : "");
    return open_index(file, index_path, error);
}

bool tensor_file_open(TensorFile *file, const char *path, Opening as, Error *error) {
    *file = (TensorFile){0};
    file->path = arena_string(&file->arena, path);
    if (!strcmp(path_name(path), INDEX_NAME)) return open_index(file, file->path, error);
    return path_is_folder(path) ? open_folder(file, error) : open_one(file, file->path, as, error);
}

void tensor_file_close(TensorFile *file) {
    for (int i = 0; i < file->others.count; i++) tensor_file_close(file->others.items[i]);
    for (int i = 0; i < file->mappings.count; i++) unmap_file(file->mappings.items[i]);
    arena_free(&file->arena);
    *file = (TensorFile){0};
}

// A path that exists is never taken apart.
const char *weights_path(const char *given) {
    const char *equals = path_exists(given) ? NULL : strchr(given, '=');
    return equals ? equals + 1 : given;
}

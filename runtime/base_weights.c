#include "runtime/base_weights.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/files/assembled.h"

#define TENSOR_NOTE "base/"
#define FILE_NOTE "base_file/%d"

// It goes on from `sum`. The bytes of a tensor that is made of others are theirs, in order.
static uint32_t checksum_bytes(uint32_t sum, const StoredTensor *tensor) {
    enum { PIECE_ELEMENTS = 1 << 22 };
    if (tensor->assembly) {
        for (int i = 0; i < tensor->assembly->parts.count; i++)
            sum = checksum_bytes(sum, tensor->assembly->parts.items[i]);
        return sum;
    }
    for (int64_t first = 0, size = shape_size(tensor->shape); first < size; first += PIECE_ELEMENTS) {
        int64_t count = min64(PIECE_ELEMENTS, size - first);
        sum = checksum(sum, tensor->data + first * tensor->width, (size_t)(count * tensor->width));
        tensor_release(tensor, first, count);
    }
    return sum;
}

// Only its folder is resolved: in Hugging Face's cache the file is a link to a name that says nothing.
void base_add(Base *base, const char *name, const StoredTensor *tensor) {
    Arena *arena = &base->arena;
    const char *folder = path_resolve(arena, path_folder(arena, tensor->file));
    BaseTensor added = {.name = arena_string(arena, name),
                        .file = path_join(arena, folder, path_name(tensor->file)),
                        .stored_name =
                            arena_string(arena, tensor->name_in_file ? tensor->name_in_file : tensor->name),
                        .sum = checksum_bytes(0, tensor)};
    VEC_PUSH(arena, base->tensors, added);
    map_put(arena, &base->names, added.name, base);
}

bool base_has(const Base *base, const char *name) { return base && map_get(&base->names, name); }

void note_base(TensorWriter *writer, const Base *base) {
    Arena *arena = &writer->arena;
    Strings files = {0};
    for (int i = 0; base && i < base->tensors.count; i++) {
        const BaseTensor *tensor = &base->tensors.items[i];
        if (strings_find(&files, tensor->file) < 0) {
            writer_long_note(writer, arena_format(arena, FILE_NOTE, files.count), tensor->file);
            VEC_PUSH(arena, files, tensor->file);
        }
        writer_long_note(writer, arena_format(arena, TENSOR_NOTE "%s", tensor->name),
                         arena_format(arena, "%" PRIu32 " %d %s", tensor->sum,
                                      strings_find(&files, tensor->file), tensor->stored_name));
    }
}

bool has_base(const TensorFile *file) { return json_get(file->metadata, "base_file/0"); }

static bool is_tensor_note(const Json *note) {
    return note->key && note->string && starts_with(note->key, TENSOR_NOTE);
}

// Its file is NULL if the note is damaged.
static BaseTensor read_note(TensorFile *file, const Json *note) {
    char *rest;
    BaseTensor tensor = {note->key + strlen(TENSOR_NOTE), .sum = (uint32_t)strtoul(note->string, &rest, 10)};
    int number = (int)strtol(rest, &rest, 10);
    tensor.file = json_get_string(file->metadata, arena_format(&file->arena, FILE_NOTE, number));
    tensor.stored_name = rest + (*rest == ' ');
    return tensor;
}

// One that cannot be read has no tensors.
static TensorFile *open_other(TensorFile *file, const char *path) {
    for (int i = 0; i < file->others.count; i++)
        if (!strcmp(file->others.items[i]->path, path)) return file->others.items[i];
    TensorFile *other = NEW(&file->arena, TensorFile);
    if (!tensor_file_open(other, path, AS_TENSORS, &(Error){0})) other->by_name = (Map){0};
    VEC_PUSH(&file->arena, file->others, other);
    return other;
}

static void show(TensorFile *file, const char *prefix, BaseTensor wanted, const StoredTensor *found) {
    StoredTensor *tensor = arena_copy(&file->arena, found, sizeof *found);
    tensor->name = arena_format(&file->arena, "%s%s", prefix, wanted.name);
    tensor->name_in_file = wanted.stored_name;
    tensor->is_of_base = true;
    if (tensor_find(file, tensor->name)) return;
    VEC_PUSH(&file->arena, file->tensors, tensor);
    map_put(&file->arena, &file->by_name, tensor->name, tensor);
}

static const StoredTensor *find_unchanged(TensorFile *file, BaseTensor wanted, const Strings *sources,
                                          Error *error) {
    const char *changed_in = NULL;
    for (int i = -1; i < sources->count; i++) {
        const char *path = i < 0 ? wanted.file : weights_path(sources->items[i]);
        const StoredTensor *found = weight_find(open_other(file, path), wanted.stored_name);
        if (found && checksum_bytes(0, found) == wanted.sum) return found;
        if (found) changed_in = path;
    }
    if (changed_in)
        error_set(error, STATUS_BAD_INPUT, "%s was trained on another base: '%s' has other values in %s",
                  file->path, wanted.stored_name, changed_in);
    else
        error_set(
            error, STATUS_BAD_INPUT,
            "%s holds only what was trained, and its base %s is gone or lacks '%s'; if it has moved, give "
            "its new place with --weights too",
            file->path, wanted.file, wanted.stored_name);
    return NULL;
}

bool attach_base(TensorFile *file, const char *prefix, const Strings *sources, Error *error) {
    if (!has_base(file)) return true;
    for (const Json *note = file->metadata->items; note < END_OF(*file->metadata); note++) {
        if (!is_tensor_note(note)) continue;
        BaseTensor wanted = read_note(file, note);
        if (!wanted.file)
            return FAIL(error, "%s is damaged: its note '%s' names no file", file->path, note->key);
        const StoredTensor *found = find_unchanged(file, wanted, sources, error);
        if (!found) return false;
        show(file, prefix, wanted, found);
    }
    return true;
}

void peek_at_base(TensorFile *file) {
    if (!has_base(file)) return;
    for (const Json *note = file->metadata->items; note < END_OF(*file->metadata); note++) {
        BaseTensor wanted = is_tensor_note(note) ? read_note(file, note) : (BaseTensor){0};
        const StoredTensor *found =
            wanted.file ? weight_find(open_other(file, wanted.file), wanted.stored_name) : NULL;
        if (found) show(file, "", wanted, found);
    }
}

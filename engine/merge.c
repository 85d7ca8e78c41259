#include "engine/merge.h"

#include <string.h>

#include "runtime/checkpoint.h"
#include "runtime/weights.h"

// Each of the weight's matrices gains scale * left * right, where `right` has its columns.
typedef struct {
    float *left, *right, scale;
    int64_t rank;
} Change;

static int64_t rows_of(Shape matrices) { return matrices.dims[matrices.rank - 2]; }

static float *read_matrices(const StoredTensor *tensor, bool transposed, Arena *arena, Error *error) {
    int64_t size = shape_size(tensor->shape), rows = rows_of(tensor->shape),
            columns = shape_last(tensor->shape);
    float *stored = NEW_ARRAY(arena, float, size),
          *turned = transposed ? NEW_ARRAY(arena, float, size) : stored;
    if (!tensor_read(tensor, 0, size, F32, stored, error)) return NULL;
    for (int64_t i = 0; transposed && i < size; i++) {
        int64_t within = i % (rows * columns);
        turned[i - within + within % columns * rows + within / columns] = stored[i];
    }
    return turned;
}

static bool adapter_fits(Shape weight, Shape down, Shape up, bool transposed) {
    if (weight.rank < 2 || weight.rank > 3 || down.rank != weight.rank) return false;
    int rows = weight.rank - 2, columns = weight.rank - 1;
    int64_t in = weight.dims[transposed ? rows : columns], out = weight.dims[transposed ? columns : rows];
    return shape_equal(down, shape_with(shape_with(weight, rows, rows_of(down)), columns, in)) &&
           shape_equal(up, shape_with(shape_with(weight, rows, out), columns, rows_of(down)));
}

static bool read_change(TensorFile *file, const StoredTensor *weight, Change *change, Arena *arena,
                        Error *error) {
    Lora lora = noted_lora(file, weight->name);
    if (lora.scale == 0) return true;
    const StoredTensor *down = tensor_find(file, adapter_name(arena, weight->name, 'A')),
                       *up = tensor_find(file, adapter_name(arena, weight->name, 'B'));
    if (!down || !up || !adapter_fits(weight->shape, down->shape, up->shape, lora.transposed))
        return FAIL(error, "%s: the adapter of '%s' is missing or does not fit", file->path, weight->name);
    *change = (Change){read_matrices(lora.transposed ? down : up, lora.transposed, arena, error),
                       read_matrices(lora.transposed ? up : down, lora.transposed, arena, error),
                       (float)lora.scale, rows_of(down->shape)};
    return change->left && change->right;
}

static bool write_merged(TensorFile *file, const StoredTensor *tensor, TensorWriter *writer, int number,
                         Error *error) {
    Arena arena = {0};
    Change change = {0};
    int64_t columns = shape_last(tensor->shape), bytes = columns * (int64_t)sizeof(float);
    float *row = NEW_ARRAY(&arena, float, columns), *sums = NEW_ARRAY(&arena, float, columns);
    bool ok = read_change(file, tensor, &change, &arena, error);
    for (int64_t i = 0; ok && i * columns < shape_size(tensor->shape); i++) {
        ok = tensor_read(tensor, i * columns, columns, F32, row, error);
        memset(sums, 0, (size_t)bytes);
        for (int64_t r = 0; r < change.rank; r++) {
            const float *right = change.right + (i / rows_of(tensor->shape) * change.rank + r) * columns;
            for (int64_t j = 0; j < columns; j++) sums[j] += change.left[i * change.rank + r] * right[j];
        }
        for (int64_t j = 0; change.rank && j < columns; j++) row[j] += change.scale * sums[j];
        ok = ok && writer_put(writer, number, i * bytes, row, bytes, error);
    }
    tensor_release(tensor, 0, shape_size(tensor->shape));
    arena_free(&arena);
    return ok;
}

static bool has_adapter_tensors(const TensorFile *file) {
    for (int i = 0; i < file->tensors.count; i++)
        if (ends_with(file->tensors.items[i]->name, ".lora_A.weight")) return true;
    return false;
}

static bool merge_file(TensorFile *file, const char *folder, TensorWriter *writer, Error *error) {
    Map adapters = {0};
    const char *path = path_join(&file->arena, folder, "model.safetensors");
    for (int i = 0; i < file->tensors.count; i++)
        for (const char *letter = "AB"; *letter && noted_lora(file, file->tensors.items[i]->name).scale != 0;
             letter++)
            map_put(&file->arena, &adapters,
                    adapter_name(&file->arena, file->tensors.items[i]->name, *letter), file);
    if (!adapters.count && is_checkpoint(file) && has_adapter_tensors(file))
        return FAIL(error,
                    "%s does not record its adapters' scale; put it back beside its run's model.safetensors",
                    file->path);
    if (!adapters.count && !has_base(file))
        return FAIL(error, "%s has no adapters; merge takes what `train --lora` saved", file->path);
    if (path_exists(path)) return FAIL(error, "%s exists already; remove it, or name another folder", path);
    for (int i = 0; i < file->tensors.count; i++)
        if (!map_get(&adapters, file->tensors.items[i]->name))
            writer_declare(writer,
                           (TensorSpec){file->tensors.items[i]->name, F32, file->tensors.items[i]->shape});
    bool ok = make_folders(folder, 0777, error) && writer_begin(writer, path, error);
    for (int i = 0; ok && i < writer->tensors.count; i++)
        ok = write_merged(file, tensor_find(file, writer->tensors.items[i].tensor.name), writer, i, error);
    return ok && new_file_sync(&writer->file, error);
}

bool merge_adapters(const char *source, const char *folder, Error *error) {
    TensorFile file;
    TensorWriter writer = {0};
    bool ok = writer_finish(
        &writer, weights_open(&file, source, error) && merge_file(&file, folder, &writer, error), error);
    tensor_file_close(&file);
    Arena scratch = {0};
    const char *run = strcmp(path_name(source), "model.safetensors") ? source : path_folder(&scratch, source);
    ok = ok && copy_hugging_face_files(&(Strings){&run, 1}, folder, error);
    arena_free(&scratch);
    return ok;
}

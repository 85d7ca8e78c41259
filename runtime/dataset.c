#include "runtime/dataset.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "runtime/files/readers.h"

bool dataset_open(Dataset *data, const char *path, DataUse use, Sink warnings, Error *error) {
    *data = (Dataset){.use = use};
    data->path = arena_string(&data->arena, path);
    Strings paths = {0};
    bool folder = path_is_folder(path);
    if (!folder) VEC_PUSH(&data->arena, paths, path);
    if (folder && !list_shards(&data->arena, path, use, warnings, &paths, error)) return false;
    for (int i = 0; i < paths.count; i++) {
        VEC_PUSH(&data->arena, data->shards, (Shard){0});
        if (path_is_folder(paths.items[i])) return FAIL(error, "%s is a folder, not a shard", paths.items[i]);
        if (!tensor_file_open(&data->shards.items[i].file, paths.items[i], folder ? AS_SHARD : AS_DATA,
                              error))
            return false;
    }
    return true;
}

bool dataset_of_tensors(Dataset *data, const char *name, const StoredTensors *tensors, DataUse use,
                        Error *error) {
    *data = (Dataset){.path = name, .use = use, .in_memory = true};
    VEC_PUSH(&data->arena, data->shards, (Shard){.file.path = name});
    for (int i = 0; i < tensors->count; i++)
        if (!tensor_file_add(&data->shards.items[0].file, tensors->items[i], SIZE_MAX, error)) return false;
    return true;
}

static bool is_stream(const TensorFile *file, const Signature *signature) {
    int ids = signature_find_input(signature, "input_ids");
    return file->tokens || (file->unnamed && file->tensors.items[0]->shape.rank == 1 && ids >= 0 &&
                            signature->inputs.items[ids].tensor.shape.rank == 2);
}

static bool takes_stream(const InputSpec *input, const char *path, Error *error) {
    if (strcmp(input->tensor.name, "targets") != 0 && strcmp(input->tensor.name, "input_ids") != 0)
        return FAIL(error,
                    "%s is read as a stream of tokens, which feeds inputs named input_ids and targets, "
                    "but the model needs '%s'",
                    path, input->tensor.name);
    return (input->batched && input->tensor.shape.rank == 2) ||
           FAIL(error, "to read %s as a stream of tokens, '%s' must have the shape [batch, positions]", path,
                input->tensor.name);
}

static bool report_missing(const TensorFile *file, const char *name, DataUse use, Error *error) {
    enum { SHOWN = 10 };
    if (file->unnamed)
        return FAIL(error,
                    "%s holds one array, but the model needs several inputs; use .npz or safetensors, or "
                    "choose --outputs that need one",
                    file->path);
    Suggestion near = {.wanted = name};
    suggest_keys(&near, &file->by_name);
    error_set(error, STATUS_BAD_INPUT, "%s has no tensor for the input '%s'%s\n  it holds:", file->path, name,
              did_you_mean(&near).text);
    for (int i = 0; i < file->tensors.count && i <= SHOWN; i++)
        error_append(error, " %s", i < SHOWN ? file->tensors.items[i]->name : "...");
    if (use == ALL_DATA) error_append(error, "\n  with --outputs, run takes only the inputs that those need");
    return false;
}

static bool match_shard(Dataset *data, Shard *shard, const Signature *signature, const bool *needed,
                        Error *error) {
    const TensorFile *file = &shard->file;
    if (is_stream(file, signature) != data->stream)
        return FAIL(error, "of %s and %s, only one is a stream of tokens", data->shards.items[0].file.path,
                    file->path);
    int needed_count = 0;
    for (int i = 0; i < signature->inputs.count; i++) needed_count += needed[i];
    shard->tensors = NEW_ARRAY(&data->arena, const StoredTensor *, signature->inputs.count);
    for (int i = 0; i < signature->inputs.count; i++) {
        const InputSpec *input = &signature->inputs.items[i];
        if (!needed[i]) continue;
        if (data->stream && !takes_stream(input, file->path, error)) return false;
        if (!file->unnamed)
            shard->tensors[i] = tensor_find(file, input->tensor.name);
        else if (data->stream || needed_count == 1)
            shard->tensors[i] = file->tensors.items[0];
        if (!shard->tensors[i]) return report_missing(file, input->tensor.name, data->use, error);
        if (data->shards.count > 1 && !input->batched)
            return FAIL(error,
                        "%s has several shards, so the input '%s' must have the batch as its first axis",
                        data->path, input->tensor.name);
        if (!data->columns[i].tensor)
            data->columns[i] = (Column){shard->tensors[i], input->batched,
                                        .shift = data->stream && !strcmp(input->tensor.name, "targets")};
    }
    return true;
}

bool dataset_match(Dataset *data, const Signature *signature, const bool *needed, Error *error) {
    data->columns = NEW_ARRAY(&data->arena, Column, signature->inputs.count);
    data->stream = is_stream(&data->shards.items[0].file, signature);
    for (int i = 0; i < data->shards.count; i++)
        if (!match_shard(data, &data->shards.items[i], signature, needed, error)) return false;
    return true;
}

// The last token is only a target.
static int64_t count_windows(int64_t tokens, int64_t length) {
    return max64(tokens - 1, 0) / max64(length, 1);
}

static bool count_rows(const Dataset *data, Shard *shard, const Signature *signature, Error *error) {
    const char *counted_by = NULL, *path = shard->file.path;
    for (int i = 0; i < signature->inputs.count; i++) {
        const InputSpec *input = &signature->inputs.items[i];
        if (!shard->tensors[i]) continue;
        Shape stored = shard->tensors[i]->shape, declared = input->tensor.shape;
        int64_t rows = stored.dims[0];
        if (data->stream) rows = count_windows(stored.dims[0], data->columns[i].row_size);
        if (!data->stream && !shape_equal(stored, input->batched ? shape_with(declared, 0, rows) : declared))
            return FAIL(error, "%s: '%s' has the shape %s, but the model takes %s%s", path,
                        input->tensor.name, phrase_shape(stored).text, phrase_shape(declared).text,
                        input->batched ? " with any number of rows" : "");
        if (!input->batched) continue;
        if (counted_by && rows != shard->rows)
            return FAIL(error, "%s: '%s' has %" PRId64 " rows, but '%s' has %" PRId64, path, counted_by,
                        shard->rows, input->tensor.name, rows);
        counted_by = input->tensor.name;
        shard->rows = rows;
    }
    return true;
}

bool dataset_fit(Dataset *data, const Signature *signature, Error *error) {
    const Column *batched = NULL;
    for (int i = signature->inputs.count - 1; i >= 0; i--) {
        const InputSpec *input = &signature->inputs.items[i];
        data->columns[i].row_size = shape_span(input->tensor.shape, input->batched, input->tensor.shape.rank);
        if (data->columns[i].batched) batched = &data->columns[i];
    }
    data->batched = batched;
    data->rows = !batched;
    for (Shard *shard = data->shards.items; shard < END_OF(data->shards); shard++) {
        if (!count_rows(data, shard, signature, error)) return false;
        shard->first_row = batched ? data->rows : 0;
        data->rows += shard->rows;
    }
    if (!batched || data->rows) return true;
    return data->stream ? FAIL(error, "%s has %" PRId64 " tokens, but one window needs %" PRId64,
                               batched->tensor->file, batched->tensor->shape.dims[0], batched->row_size + 1)
                        : FAIL(error, "%s: '%s' has no rows", data->path, batched->tensor->name);
}

const Shard *shard_of_row(const Dataset *data, int64_t row) {
    int low = 0;
    for (int high = data->shards.count - 1; low < high;) {
        int middle = (low + high + 1) / 2;
        if (data->shards.items[middle].first_row <= row)
            low = middle;
        else
            high = middle - 1;
    }
    return &data->shards.items[low];
}

static bool read_in_row(const Dataset *data, int input, DType dtype, int64_t row, Span elements, void *to,
                        Error *error) {
    const Column *column = &data->columns[input];
    const Shard *shard = shard_of_row(data, row);
    return tensor_read(shard->tensors[input],
                       (row - shard->first_row) * column->row_size + column->shift + elements.first,
                       elements.count, dtype, to, error);
}

static int earliest_first(const void *left, const void *right) {
    const Run *a = left, *b = right;
    return (a->first > b->first) - (a->first < b->first);
}

static bool is_in_order(const Run *runs, int64_t count) {
    for (int64_t i = 1; i < count; i++)
        if (runs[i].first < runs[i - 1].first) return false;
    return true;
}

// Each run's `first` comes in as a row of the whole data set, and becomes an element of its shard.
static bool read_in_file_order(const Dataset *data, int input, DType dtype, Run *runs, int64_t count,
                               int64_t size, Error *error) {
    const Column *column = &data->columns[input];
    if (!is_in_order(runs, count)) qsort(runs, (size_t)count, sizeof *runs, earliest_first);
    for (int64_t start = 0, end; start < count; start = end) {
        const Shard *shard = shard_of_row(data, runs[start].first);
        for (end = start; end < count && runs[end].first < shard->first_row + shard->rows; end++)
            runs[end].first = (runs[end].first - shard->first_row) * column->row_size + column->shift;
        if (!tensor_read_runs(shard->tensors[input], runs + start, end - start, size, dtype, error))
            return false;
    }
    return true;
}

bool dataset_read(const Dataset *data, int input, DType dtype, const int64_t *rows, int64_t count,
                  int64_t size, char *to, Error *error) {
    const Column *column = &data->columns[input];
    if (!column->batched) return tensor_read(column->tensor, 0, size, dtype, to, error);
    int64_t row_bytes = size * dtype_bytes(dtype);
    bool ok = true;
    if (column->tensor->data) {
        for (int64_t i = 0; ok && i < count; i++)
            ok = read_in_row(data, input, dtype, rows[i], (Span){0, size}, to + i * row_bytes, error);
    } else if (count) {
        Run *runs = must_realloc(NULL, (size_t)count * sizeof *runs);
        for (int64_t i = 0; i < count; i++) runs[i] = (Run){rows[i], to + i * row_bytes};
        ok = read_in_file_order(data, input, dtype, runs, count, size, error);
        free(runs);
    }
    return ok;
}

// Checkpoints store the result, so these numbers are part of their format.
bool dataset_checksum(const Dataset *data, int input, uint32_t *sum, Error *error) {
    enum { WHOLE_ELEMENTS = 1 << 22, WHOLE_ROWS = 1 << 17, SAMPLED_ROWS = 1024, PIECE = 4096 };
    const Column *column = &data->columns[input];
    int64_t rows = column->batched ? data->rows : 1;
    bool whole = rows <= WHOLE_ROWS && rows * column->row_size <= WHOLE_ELEMENTS;
    int64_t taken = whole ? rows : min64(rows, SAMPLED_ROWS);
    int64_t stride = whole ? 1 : (rows - 1) / max64(taken - 1, 1);
    int64_t size = whole ? column->row_size : min64(column->row_size, PIECE);
    *sum = 0;
    if (!size) return true;
    int64_t at_once = max64(PIECE / size, 1), chosen[PIECE];
    float *values = must_realloc(NULL, (size_t)(at_once * size) * sizeof *values);
    bool ok = true;
    for (int64_t done = 0; ok && done < taken; done += at_once) {
        int64_t count = min64(taken - done, at_once);
        for (int64_t i = 0; i < count; i++) chosen[i] = (done + i) * stride;
        ok = dataset_read(data, input, F32, chosen, count, size, (char *)values, error);
        if (ok) *sum = checksum(*sum, values, (size_t)(count * size) * sizeof *values);
    }
    free(values);
    return ok;
}

void dataset_close(Dataset *data) {
    for (int i = 0; i < data->shards.count; i++) tensor_file_close(&data->shards.items[i].file);
    arena_free(&data->arena);
    *data = (Dataset){0};
}

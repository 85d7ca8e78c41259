#include "runtime/dataset.h"

#include <string.h>

static bool open_stream(Dataset *data, const Signature *signature, const bool *needed, Error *error) {
    data->stream = true;
    for (int i = 0; i < signature->inputs.count; i++) {
        const InputSpec *input = &signature->inputs.items[i];
        bool targets = !strcmp(input->tensor.name, "targets");
        if (!needed[i]) continue;
        if (!targets && strcmp(input->tensor.name, "input_ids") != 0)
            return FAIL(error,
                        "%s is read as a stream of tokens, which feeds inputs named input_ids and targets, "
                        "but the model needs '%s'",
                        data->file.path, input->tensor.name);
        if (!input->batched || input->tensor.shape.rank != 2)
            return FAIL(error,
                        "to read %s as a stream of tokens, '%s' must have the shape [batch, positions]",
                        data->file.path, input->tensor.name);
        data->columns[i] = (Column){data->file.tensors.items[0], true, .shift = targets};
    }
    return true;
}

static bool report_missing(const TensorFile *file, const char *name, Error *error) {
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
    return false;
}

bool dataset_open(Dataset *data, const char *path, const Signature *signature, const bool *needed,
                  Error *error) {
    *data = (Dataset){0};
    TensorFile *file = &data->file;
    if (!tensor_file_open(file, path, true, error)) return false;
    data->columns = NEW_ARRAY(&file->arena, Column, signature->inputs.count);
    int ids = signature_find_input(signature, "input_ids"), needed_count = 0;
    if (file->text || (file->unnamed && file->tensors.items[0]->shape.rank == 1 && ids >= 0 &&
                       signature->inputs.items[ids].tensor.shape.rank == 2))
        return open_stream(data, signature, needed, error);

    for (int i = 0; i < signature->inputs.count; i++) needed_count += needed[i];
    for (int i = 0; i < signature->inputs.count; i++) {
        const InputSpec *input = &signature->inputs.items[i];
        if (!needed[i]) continue;
        const StoredTensor *tensor = !file->unnamed      ? tensor_find(file, input->tensor.name)
                                     : needed_count == 1 ? file->tensors.items[0]
                                                         : NULL;
        if (!tensor) return report_missing(file, input->tensor.name, error);
        data->columns[i] = (Column){tensor, input->batched};
    }
    return true;
}

static bool count_rows(const Dataset *data, const InputSpec *input, const Column *column, int64_t *rows,
                       Error *error) {
    Shape stored = column->tensor->shape, declared = input->tensor.shape;
    if (data->stream) {
        *rows = (stored.dims[0] - 1) / max64(column->row_size, 1);
        return *rows > 0 || FAIL(error, "%s has %" PRId64 " tokens, but one window needs %" PRId64,
                                 data->file.path, stored.dims[0], column->row_size + 1);
    }
    *rows = stored.dims[0];
    if (!shape_equal(stored, input->batched ? shape_with(declared, 0, *rows) : declared))
        return FAIL(error, "%s: '%s' has the shape %s, but the model takes %s%s", data->file.path,
                    input->tensor.name, phrase_shape(stored).text, phrase_shape(declared).text,
                    input->batched ? " with any number of rows" : "");
    return !input->batched || *rows > 0 ||
           FAIL(error, "%s: '%s' has no rows", data->file.path, input->tensor.name);
}

bool dataset_fit(Dataset *data, const Signature *signature, Error *error) {
    const char *counted_by = NULL;
    data->rows = 1;
    for (int i = 0; i < signature->inputs.count; i++) {
        const InputSpec *input = &signature->inputs.items[i];
        Column *column = &data->columns[i];
        if (!column->tensor) continue;
        int64_t rows;
        column->row_size = shape_span(input->tensor.shape, input->batched, input->tensor.shape.rank);
        if (!count_rows(data, input, column, &rows, error)) return false;
        if (!input->batched) continue;
        if (counted_by && rows != data->rows)
            return FAIL(error, "%s: '%s' has %" PRId64 " rows, but '%s' has %" PRId64, data->file.path,
                        counted_by, data->rows, input->tensor.name, rows);
        counted_by = input->tensor.name;
        data->rows = rows;
        data->batched = true;
    }
    return true;
}

bool dataset_read(const Dataset *data, int input, DType dtype, const int64_t *rows, int64_t count,
                  int64_t size, char *to, Error *error) {
    const Column *column = &data->columns[input];
    if (!column->batched) return tensor_read(column->tensor, 0, column->row_size, dtype, to, error);
    for (int64_t i = 0; i < count; i++, to += size * dtype_bytes(dtype))
        if (!tensor_read(column->tensor, rows[i] * column->row_size + column->shift, size, dtype, to, error))
            return false;
    return true;
}

void dataset_release(const Dataset *data, const Signature *signature, int64_t first, int64_t count) {
    for (const Column *column = data->columns; column < data->columns + signature->inputs.count; column++)
        if (column->batched)
            tensor_release(column->tensor, first * column->row_size, count * column->row_size);
}

void dataset_close(Dataset *data) { tensor_file_close(&data->file); }

// What the readers share.
#include "runtime/files/readers.h"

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

bool refuse_pickle(const char *path, Error *error) {
    return FAIL(error,
                "%s is a Python pickle, such as torch.save writes, which tpcc does not load; convert it to "
                "safetensors with python/convert_checkpoint.py",
                path);
}

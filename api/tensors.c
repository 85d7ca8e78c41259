// The caller's tensors, in tpcc's own terms.
#include "api/library.h"

static const DType dtypes[] = {[TPCC_F32] = F32, [TPCC_BF16] = BF16, [TPCC_F16] = F16,
                               [TPCC_I32] = I32, [TPCC_I64] = I64,   [TPCC_BOOL] = BOOL};

bool read_spec(tpcc_context *context, const tpcc_tensor *tensor, TensorSpec *spec) {
    if (!given(context, tensor, "the tensor") || !given(context, tensor->name, "a tensor's name"))
        return false;
    if ((unsigned)tensor->dtype >= (unsigned)COUNT_OF(dtypes) || (unsigned)tensor->rank > TPCC_MAX_RANK ||
        !shape_is_valid(shape_from(tensor->shape, tensor->rank)))
        return FAIL(&context->error, "the tensor '%s' has no valid type, rank or shape", tensor->name);
    *spec = (TensorSpec){tensor->name, dtypes[tensor->dtype], shape_from(tensor->shape, tensor->rank)};
    return true;
}

void write_spec(TensorSpec spec, tpcc_tensor *tensor) {
    for (tensor->dtype = TPCC_F32; dtypes[tensor->dtype] != spec.dtype;) tensor->dtype++;
    tensor->rank = spec.shape.rank;
    for (int i = 0; i < TPCC_MAX_RANK; i++) tensor->shape[i] = i < spec.shape.rank ? spec.shape.dims[i] : 0;
}

bool fit_tensor(tpcc_context *context, const tpcc_tensor *tensor, Shape shape, TensorSpec *spec) {
    if (!read_spec(context, tensor, spec) || !given(context, tensor->data, "a tensor's data")) return false;
    return shape_equal(spec->shape, shape) || (shape_size(shape) == 1 && shape_size(spec->shape) == 1) ||
           FAIL(&context->error, "'%s' has the shape %s in the model, but %s in the caller's tensor",
                tensor->name, phrase_shape(shape).text, phrase_shape(spec->shape).text);
}

static StoredKind stored_kind(DType dtype) {
    if (dtype == BOOL) return STORED_BOOL;
    if (dtype == BF16) return STORED_BF16;
    return dtype_is_float(dtype) ? STORED_FLOAT : STORED_INT;
}

StoredTensor as_stored(TensorSpec spec, const void *data) {
    return (StoredTensor){.name = spec.name,
                          .file = "the tensor",
                          .shape = spec.shape,
                          .type_name = dtype_names[spec.dtype],
                          .kind = stored_kind(spec.dtype),
                          .width = (int)dtype_bytes(spec.dtype),
                          .data = data};
}

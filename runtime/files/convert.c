// From a stored element type to the declared one.
#include <math.h>
#include <string.h>

#include "base/files.h"
#include "runtime/files/tensor_file.h"

static bool is_floating(const StoredTensor *tensor) { return tensor->kind >= STORED_FLOAT; }

static bool stored_as(const StoredTensor *tensor, DType dtype) {
    StoredKind kind = dtype == BF16 ? STORED_BF16 : dtype_is_float(dtype) ? STORED_FLOAT : STORED_INT;
    return tensor->kind == kind && tensor->width == dtype_bytes(dtype) && dtype != BOOL &&
           !tensor->big_endian && !tensor->column_major;
}

static int64_t column_major_place(Shape shape, int64_t index) {
    int64_t place = 0;
    for (int axis = shape.rank - 1; axis >= 0; index /= shape.dims[axis--])
        place = place * shape.dims[axis] + index % shape.dims[axis];
    return place;
}

static Scalar element(const StoredTensor *tensor, int64_t index) {
    const char *at =
        tensor->data +
        (tensor->column_major ? column_major_place(tensor->shape, index) : index) * tensor->width;
    if (tensor->width > 8) {
        long double extended;
        memcpy(&extended, at, sizeof extended);
        return (Scalar){.f = (double)extended};
    }
    int unused_bits = 64 - 8 * tensor->width;
    uint64_t bits = little_endian(at, tensor->width);
    if (tensor->big_endian) bits = __builtin_bswap64(bits) >> unused_bits;
    switch (tensor->kind) {
    case STORED_BOOL: return (Scalar){.i = bits != 0};
    case STORED_INT: return (Scalar){.i = (int64_t)(bits << unused_bits) >> unused_bits};
    case STORED_BF16: return scalar_load(BF16, &bits, 0);
    case STORED_FLOAT:
        if (tensor->width < 8) return scalar_load(tensor->width == 2 ? F16 : F32, &bits, 0);
        return (Scalar){.i = (int64_t)bits}; // a double's bits
    default: return (Scalar){.i = (int64_t)bits};
    }
}

static bool convert(const StoredTensor *tensor, Scalar *value, DType dtype, double *number) {
    bool huge = tensor->kind == STORED_UINT && value->i < 0;
    *number = is_floating(tensor) ? value->f : huge ? (double)(uint64_t)value->i : (double)value->i;
    if (dtype_is_float(dtype)) {
        value->f = *number;
        return true;
    }
    if (huge || (is_floating(tensor) && !(fabs(*number) < 0x1p63 && *number == floor(*number)))) return false;
    if (is_floating(tensor)) value->i = (int64_t)*number;
    return scalar_cast(*value, I64, dtype).i == value->i;
}

double tensor_number(const StoredTensor *tensor, int64_t index) {
    Scalar value = element(tensor, index);
    double number;
    convert(tensor, &value, F32, &number);
    return number;
}

// `skipped` is how many elements came before the tensor's first, for messages.
static bool read_from_memory(const StoredTensor *tensor, int64_t skipped, int64_t first, int64_t count,
                             DType dtype, void *to, Error *error) {
    if (stored_as(tensor, dtype)) {
        memcpy(to, tensor->data + first * tensor->width, (size_t)(count * tensor->width));
        return true;
    }
    for (int64_t i = 0; i < count; i++) {
        Scalar value = element(tensor, first + i);
        double number;
        if (!convert(tensor, &value, dtype, &number))
            return FAIL(
                error, "%s: '%s' holds %.17g at element %" PRId64 ", which does not fit the declared type %s",
                tensor->file, tensor->name, number, skipped + first + i, dtype_names[dtype]);
        scalar_store(dtype, to, i, value);
    }
    return true;
}

bool tensor_read(const StoredTensor *tensor, int64_t first, int64_t count, DType dtype, void *to,
                 Error *error) {
    if (tensor->kind == STORED_UNSUPPORTED)
        return FAIL(error, "%s: '%s' has the type %s, which tpcc does not read", tensor->file, tensor->name,
                    tensor->type_name);
    if (!count) return true;
    if (tensor->data) return read_from_memory(tensor, 0, first, count, dtype, to, error);
    char buffer[1 << 16];
    StoredTensor piece = *tensor;
    piece.data = buffer;
    for (int64_t done = 0, size; done < count; done += size) {
        size = min64(count - done, (int64_t)sizeof buffer / tensor->width);
        if (!read_file_part(tensor->file, tensor->stamp, tensor->offset + (first + done) * tensor->width,
                            size * tensor->width, buffer, error) ||
            !read_from_memory(&piece, first + done, 0, size, dtype, (char *)to + done * dtype_bytes(dtype),
                              error))
            return false;
    }
    return true;
}

void tensor_release(const StoredTensor *tensor, int64_t first, int64_t count) {
    if (tensor->mapped && !tensor->column_major)
        release_mapped((Bytes){tensor->data + first * tensor->width, (size_t)(count * tensor->width)});
}

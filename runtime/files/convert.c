// From a stored element type to the declared one.
#include <math.h>
#include <string.h>

#include "base/files.h"
#include "runtime/files/assembled.h"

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

// Most published weights are bf16, and are widened on their way to being trained or quantised.
static void widen_bf16(char *to, const char *from, int64_t count) {
    for (int64_t i = 0; i < count; i++, to += sizeof(float), from += sizeof(uint16_t)) {
        uint16_t half;
        memcpy(&half, from, sizeof half);
        memcpy(to, &(float){from_bf16(half)}, sizeof(float));
    }
}

// `skipped` is how many elements came before the tensor's first, for messages.
static bool read_from_memory(const StoredTensor *tensor, int64_t skipped, int64_t first, int64_t count,
                             DType dtype, void *to, Error *error) {
    if (stored_as(tensor, dtype)) {
        memcpy(to, tensor->data + first * tensor->width, (size_t)(count * tensor->width));
        return true;
    }
    if (dtype == F32 && stored_as(tensor, BF16)) {
        widen_bf16(to, tensor->data + first * tensor->width, count);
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

// The elements of a tensor that are in hand. A call to the system costs about as much as copying a few
// kilobytes, so one read takes in all the runs that lie that close together.
enum { WINDOW_BYTES = 1 << 16, BRIDGED_BYTES = 1 << 12 };

static int64_t window_end(const StoredTensor *tensor, int64_t start, const Run *run, const Run *last,
                          int64_t size) {
    int64_t limit = start + WINDOW_BYTES / tensor->width, gap = BRIDGED_BYTES / tensor->width;
    while (run < last && run[1].first <= run->first + size + gap && run[1].first + size <= limit) run++;
    return min64(run->first + size, limit);
}

static bool read_from_file(const StoredTensor *tensor, const Run *runs, int64_t count, int64_t size,
                           DType dtype, Error *error) {
    char buffer[WINDOW_BYTES];
    StoredTensor window = *tensor;
    window.data = buffer;
    int64_t start = 0, end = 0;
    OpenFile file;
    bool ok = reopen_file(&file, tensor->file, tensor->stamp, error);
    for (const Run *run = runs; ok && run < runs + count; run++)
        for (int64_t done = 0, taken; ok && done < size; done += taken) {
            int64_t at = run->first + done;
            if (at < start || at >= end) {
                start = at;
                end = window_end(tensor, start, run, runs + count - 1, size);
                ok = read_file_part(&file, tensor->offset + start * tensor->width,
                                    (end - start) * tensor->width, buffer, error);
            }
            taken = min64(size - done, end - at);
            ok = ok && read_from_memory(&window, start, at - start, taken, dtype,
                                        run->to + done * dtype_bytes(dtype), error);
        }
    close_file(&file);
    return ok;
}

bool tensor_read_runs(const StoredTensor *tensor, const Run *runs, int64_t count, int64_t size, DType dtype,
                      Error *error) {
    if (tensor->kind == STORED_UNSUPPORTED)
        return FAIL(error, "%s: '%s' has the type %s, which tpcc does not read", tensor->file, tensor->name,
                    tensor->type_name);
    if (!size) return true;
    if (!tensor->data && !tensor->assembly) return read_from_file(tensor, runs, count, size, dtype, error);
    for (const Run *run = runs; run < runs + count; run++)
        if (!(tensor->assembly ? read_assembled(tensor, run->first, size, dtype, run->to, error)
                               : read_from_memory(tensor, 0, run->first, size, dtype, run->to, error)))
            return false;
    return true;
}

bool tensor_read(const StoredTensor *tensor, int64_t first, int64_t count, DType dtype, void *to,
                 Error *error) {
    return tensor_read_runs(tensor, &(Run){first, to}, 1, count, dtype, error);
}

void tensor_release(const StoredTensor *tensor, int64_t first, int64_t count) {
    if (tensor->assembly) release_assembled(tensor, first, count);
    if (tensor->mapped && !tensor->column_major)
        release_mapped((Bytes){tensor->data + first * tensor->width, (size_t)(count * tensor->width)});
}

// Element types, and conversion between them and wide scalars.
#pragma once

#include <math.h>
#include <string.h>

#include "base/common.h"
#include "model/fp8.h"
#include "model/halves.h"

// A new type goes at the end, with a row in dtype.c. Nothing but a plan's programs depends on the numbers.
typedef enum { BOOL, I32, I64, F16, BF16, F32, Q8_0, Q4_0, E4M3, E5M2, DTYPE_COUNT } DType;

// Where a floating type is optional. Being zero, it is what an omitted field holds.
#define NO_DTYPE BOOL

// One element at full width: `f` for the floating types, `i` for the rest.
typedef union {
    double f;
    int64_t i;
} Scalar;

enum { BLOCK_ELEMENTS = 32 };

// In order of promotion.
typedef enum { TRUTH_VALUE, WHOLE_NUMBER, REAL_NUMBER } DTypeFamily;

typedef struct {
    const char *safetensors_name;
    DTypeFamily family;
    int bytes;     // of an element, or of a block
    DType widened; // that arithmetic on it is done in
    Scalar (*load)(const void *element);
    void (*store)(void *element, Scalar value);
    // In place of those two, for a type that holds BLOCK_ELEMENTS neighbours together. Only parameters have
    // one.
    void (*unpack)(const void *block, float *values);
    void (*pack)(void *block, const float *values);
} DTypeInfo;

extern const DTypeInfo dtype_info[DTYPE_COUNT];
// All are NULL-terminated. The first two are by type, and the second has only those that a model may name.
extern const char *const dtype_names[], *const element_names[], *const float_names[];

static inline bool dtype_is_float(DType dtype) { return dtype_info[dtype].family == REAL_NUMBER; }
static inline bool dtype_is_half(DType dtype) {
    return dtype_is_float(dtype) && dtype_info[dtype].bytes == 2;
}
// Only a gemm's operands are.
static inline bool dtype_is_fp8(DType dtype) { return dtype == E4M3 || dtype == E5M2; }
static inline const Fp8Format *fp8_format(DType dtype) { return dtype == E4M3 ? &e4m3_format : &e5m2_format; }
static inline bool dtype_is_integer(DType dtype) { return dtype_info[dtype].family == WHOLE_NUMBER; }
static inline DType dtype_widened(DType dtype) { return dtype_info[dtype].widened; }
static inline bool dtype_has_blocks(DType dtype) { return dtype_info[dtype].pack; }
// Of that many elements.
static inline int64_t dtype_size(DType dtype, int64_t count) {
    return (dtype_has_blocks(dtype) ? ceil_div(count, BLOCK_ELEMENTS) : count) * dtype_info[dtype].bytes;
}
// Of one, rounded up.
static inline int64_t dtype_bytes(DType dtype) {
    return dtype_has_blocks(dtype) ? 1 : dtype_info[dtype].bytes;
}
// What files and callers see in place of blocks.
static inline DType dtype_unpacked(DType dtype) { return dtype_has_blocks(dtype) ? F32 : dtype; }
DType dtype_promote(DType a, DType b);
// NO_DTYPE unless the name is that of a floating type. It accepts NULL.
DType float_named(const char *name);

// `count` is a multiple of BLOCK_ELEMENTS.
void pack_blocks(DType dtype, void *blocks, const float *values, int64_t count);
void unpack_blocks(DType dtype, const void *blocks, float *values, int64_t count);

Scalar scalar_load(DType dtype, const void *data, int64_t index);
// Floats round to nearest, ties to even. Not for blocks.
void scalar_store(DType dtype, void *data, int64_t index, Scalar value);
// As a `cast` op, except that a result of type f32 keeps its f64 precision.
Scalar scalar_cast(Scalar value, DType from, DType to);
static inline double scalar_number(Scalar value, DType dtype) {
    return dtype_is_float(dtype) ? value.f : (double)value.i;
}

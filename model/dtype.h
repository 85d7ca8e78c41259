// Element types, and conversion between them and wide scalars.
#pragma once

#include <math.h>
#include <string.h>

#include "base/common.h"

// In order of promotion. Plans store these numbers.
typedef enum { BOOL, I32, I64, F16, BF16, F32 } DType;

// Where a floating type is optional. Being zero, it is what an omitted field holds.
#define NO_DTYPE BOOL

extern const char *const dtype_names[]; // NULL-terminated

// One element at full width: `f` for the floating types, `i` for the rest.
typedef union {
    double f;
    int64_t i;
} Scalar;

static inline bool dtype_is_float(DType dtype) { return dtype >= F16; }
static inline bool dtype_is_half(DType dtype) { return dtype == F16 || dtype == BF16; }
static inline bool dtype_is_integer(DType dtype) { return dtype == I32 || dtype == I64; }
// The type that arithmetic on `dtype` is done in.
static inline DType dtype_widened(DType dtype) { return dtype_is_half(dtype) ? F32 : dtype; }
int64_t dtype_bytes(DType dtype);
DType dtype_promote(DType a, DType b);

static inline uint16_t to_bf16(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? 0x7fc0 : (uint16_t)((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

static inline float from_bf16(uint16_t half) {
    uint32_t bits = (uint32_t)half << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

Scalar scalar_load(DType dtype, const void *data, int64_t index);
// Floats round to nearest, ties to even.
void scalar_store(DType dtype, void *data, int64_t index, Scalar value);
// As a `cast` op, except that a result of type f32 keeps its f64 precision.
Scalar scalar_cast(Scalar value, DType from, DType to);
static inline double scalar_number(Scalar value, DType dtype) {
    return dtype_is_float(dtype) ? value.f : (double)value.i;
}

#include "model/dtype.h"

#include <math.h>
#include <string.h>

#include "base/text.h"
#include "model/blocks.h"

// An element need not be aligned.
#define ACCESSORS(name, type, loaded, stored)                                                                \
    static Scalar load_##name(const void *element) {                                                         \
        type x;                                                                                              \
        memcpy(&x, element, sizeof x);                                                                       \
        return (Scalar){loaded};                                                                             \
    }                                                                                                        \
    static void store_##name(void *element, Scalar x) {                                                      \
        memcpy(element, &(type){(type)(stored)}, sizeof(type));                                              \
    }

ACCESSORS(bool, uint8_t, .i = x != 0, x.i != 0)
ACCESSORS(i32, int32_t, .i = x, x.i)
ACCESSORS(i64, int64_t, .i = x, x.i)
ACCESSORS(f16, uint16_t, .f = from_f16(x), to_f16(x.f))
ACCESSORS(bf16, uint16_t, .f = from_bf16(x), to_bf16((float)x.f))
ACCESSORS(f32, float, .f = x, x.f)
ACCESSORS(e4m3, uint8_t, .f = from_fp8(&e4m3_format, x), to_fp8(&e4m3_format, x.f))
ACCESSORS(e5m2, uint8_t, .f = from_fp8(&e5m2_format, x), to_fp8(&e5m2_format, x.f))

// The type, its name, and then its DTypeInfo.
// clang-format off
#define ELEMENTS(ROW)                                                        \
    ROW(BOOL, "bool", "BOOL", TRUTH_VALUE,  1, BOOL, load_bool, store_bool)  \
    ROW(I32,  "i32",  "I32",  WHOLE_NUMBER, 4, I32,  load_i32,  store_i32)   \
    ROW(I64,  "i64",  "I64",  WHOLE_NUMBER, 8, I64,  load_i64,  store_i64)   \
    ROW(F16,  "f16",  "F16",  REAL_NUMBER,  2, F32,  load_f16,  store_f16)   \
    ROW(BF16, "bf16", "BF16", REAL_NUMBER,  2, F32,  load_bf16, store_bf16)  \
    ROW(F32,  "f32",  "F32",  REAL_NUMBER,  4, F32,  load_f32,  store_f32)
#define BLOCKS(ROW)                                                                                  \
    ROW(Q8_0, "q8_0", NULL, REAL_NUMBER, sizeof(BlockQ8), F32, .unpack = unpack_q8, .pack = pack_q8) \
    ROW(Q4_0, "q4_0", NULL, REAL_NUMBER, sizeof(BlockQ4), F32, .unpack = unpack_q4, .pack = pack_q4)
#define FP8(ROW)                                                        \
    ROW(E4M3, "e4m3", NULL, REAL_NUMBER, 1, F32, load_e4m3, store_e4m3) \
    ROW(E5M2, "e5m2", NULL, REAL_NUMBER, 1, F32, load_e5m2, store_e5m2)
// clang-format on

#define AS_INFO(dtype, name, ...) [dtype] = {__VA_ARGS__},
#define AS_NAME(dtype, name, ...) [dtype] = (name),

const DTypeInfo dtype_info[DTYPE_COUNT] = {ELEMENTS(AS_INFO) BLOCKS(AS_INFO) FP8(AS_INFO)};
const char *const dtype_names[DTYPE_COUNT + 1] = {ELEMENTS(AS_NAME) BLOCKS(AS_NAME) FP8(AS_NAME)};
const char *const element_names[] = {ELEMENTS(AS_NAME) NULL};
const char *const float_names[] = {"f16", "bf16", "f32", NULL};

DType float_named(const char *name) {
    int found = name ? word_index(dtype_names, name) : -1;
    return found >= 0 && dtype_is_float((DType)found) ? (DType)found : NO_DTYPE;
}

// Of two types as wide as each other, neither holds all the other's values.
DType dtype_promote(DType a, DType b) {
    const DTypeInfo *left = &dtype_info[a], *right = &dtype_info[b];
    if (left->family != right->family) return left->family > right->family ? a : b;
    if (left->bytes != right->bytes) return left->bytes > right->bytes ? a : b;
    return a == b ? a : left->widened;
}

void pack_blocks(DType dtype, void *blocks, const float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += BLOCK_ELEMENTS)
        dtype_info[dtype].pack((char *)blocks + dtype_size(dtype, i), values + i);
}

void unpack_blocks(DType dtype, const void *blocks, float *values, int64_t count) {
    for (int64_t i = 0; i < count; i += BLOCK_ELEMENTS)
        dtype_info[dtype].unpack((const char *)blocks + dtype_size(dtype, i), values + i);
}

Scalar scalar_load(DType dtype, const void *data, int64_t index) {
    if (!dtype_has_blocks(dtype))
        return dtype_info[dtype].load((const char *)data + index * dtype_bytes(dtype));
    float values[BLOCK_ELEMENTS];
    int64_t within = index % BLOCK_ELEMENTS;
    dtype_info[dtype].unpack((const char *)data + dtype_size(dtype, index - within), values);
    return (Scalar){.f = values[within]};
}

void scalar_store(DType dtype, void *data, int64_t index, Scalar value) {
    dtype_info[dtype].store((char *)data + index * dtype_bytes(dtype), value);
}

// A floating type narrower than f32 is reached through f32, as in a kernel.
Scalar scalar_cast(Scalar value, DType from, DType to) {
    double number = scalar_number(value, from);
    if (to == BOOL) return (Scalar){.i = number != 0};
    if (dtype_unpacked(to) == F32) return (Scalar){.f = number};
    if (dtype_is_float(to))
        value.f = (float)number;
    else if (dtype_is_float(from))
        value.i = fabs(number) < 0x1p63 ? (int64_t)number : INT64_MIN;
    Scalar element;
    scalar_store(to, &element, 0, value);
    return scalar_load(to, &element, 0);
}

#include "model/dtype.h"

#include <math.h>
#include <string.h>

const char *const dtype_names[] = {"bool", "i32", "i64", "f16", "bf16", "f32", NULL};

int64_t dtype_bytes(DType dtype) {
    static const int64_t bytes[] = {[BOOL] = 1, [I32] = 4, [I64] = 8, [F16] = 2, [BF16] = 2, [F32] = 4};
    return bytes[dtype];
}

DType dtype_promote(DType a, DType b) {
    if (a != b && dtype_is_half(a) && dtype_is_half(b)) return F32;
    return a > b ? a : b;
}

static uint16_t to_f16(double value) {
    int sign = signbit(value) ? 0x8000 : 0;
    double size = fabs(value);
    if (isnan(value)) return 0x7e00;
    if (size >= 65520) return (uint16_t)(sign | 0x7c00);
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    // The leading 1 of a normal significand carries into the exponent field.
    return (uint16_t)(sign | (((exponent + 14) << 10) + (int)nearbyint(ldexp(size, 10 - exponent))));
}

static double from_f16(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    double size =
        exponent ? (1024 + fraction) * 0x1p-25 * (double)(INT64_C(1) << exponent) : fraction * 0x1p-24;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return half & 0x8000 ? -size : size;
}

typedef union {
    uint8_t boolean;
    int32_t i32;
    int64_t i64;
    uint16_t half;
    float f32;
} Element;

Scalar scalar_load(DType dtype, const void *data, int64_t index) {
    Element element = {0};
    memcpy(&element, (const char *)data + index * dtype_bytes(dtype), (size_t)dtype_bytes(dtype));
    switch (dtype) {
    case BOOL: return (Scalar){.i = element.boolean != 0};
    case I32: return (Scalar){.i = element.i32};
    case I64: return (Scalar){.i = element.i64};
    case F16: return (Scalar){.f = from_f16(element.half)};
    case BF16: return (Scalar){.f = from_bf16(element.half)};
    default: return (Scalar){.f = element.f32};
    }
}

void scalar_store(DType dtype, void *data, int64_t index, Scalar value) {
    Element element;
    switch (dtype) {
    case BOOL: element.boolean = value.i != 0; break;
    case I32: element.i32 = (int32_t)value.i; break;
    case I64: element.i64 = value.i; break;
    case F16: element.half = to_f16(value.f); break;
    case BF16: element.half = to_bf16((float)value.f); break;
    default: element.f32 = (float)value.f;
    }
    memcpy((char *)data + index * dtype_bytes(dtype), &element, (size_t)dtype_bytes(dtype));
}

Scalar scalar_cast(Scalar value, DType from, DType to) {
    double number = scalar_number(value, from);
    if (to == BOOL) return (Scalar){.i = number != 0};
    if (to == F32) return (Scalar){.f = number};
    if (to == BF16) return (Scalar){.f = from_bf16(to_bf16((float)number))};
    if (to == F16) return (Scalar){.f = from_f16(to_f16((float)number))};
    int64_t whole = !dtype_is_float(from) ? value.i : fabs(number) < 0x1p63 ? (int64_t)number : INT64_MIN;
    return (Scalar){.i = to == I32 ? (int32_t)whole : whole};
}

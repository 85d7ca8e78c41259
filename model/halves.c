#include "model/halves.h"

uint16_t to_f16(double value) {
    int sign = signbit(value) ? 0x8000 : 0;
    double size = fabs(value);
    if (isnan(value)) return 0x7e00;
    if (size >= 65520) return (uint16_t)(sign | 0x7c00);
    int exponent = size < 0x1p-14 ? -14 : ilogb(size);
    // The leading 1 of a normal significand carries into the exponent field.
    return (uint16_t)(sign | (((exponent + 14) << 10) + (int)nearbyint(ldexp(size, 10 - exponent))));
}

double from_f16(uint16_t half) {
    int exponent = half >> 10 & 31, fraction = half & 1023;
    double size =
        exponent ? (1024 + fraction) * 0x1p-25 * (double)(INT64_C(1) << exponent) : fraction * 0x1p-24;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return half & 0x8000 ? -size : size;
}

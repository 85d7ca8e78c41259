#include "model/fp8.h"

#include <math.h>

const Fp8Format e4m3_format = {.fraction_bits = 3, .bias = 7, .largest = 448};
const Fp8Format e5m2_format = {.fraction_bits = 2, .bias = 15, .largest = 57344};

uint8_t to_fp8(const Fp8Format *format, double value) {
    if (isnan(value)) return 0x7f;
    double size = fmin(fabs(value), format->largest);
    int lowest = 1 - format->bias, exponent = size < ldexp(1, lowest) ? lowest : ilogb(size);
    // The leading 1 of a normal significand carries into the exponent field.
    int significand = (int)nearbyint(ldexp(size, format->fraction_bits - exponent));
    return (uint8_t)((signbit(value) ? 0x80 : 0) |
                     (((exponent - lowest) << format->fraction_bits) + significand));
}

double from_fp8(const Fp8Format *format, uint8_t bits) {
    int one = 1 << format->fraction_bits, field = (bits & 0x7f) / one, fraction = bits % one;
    double size =
        ldexp(field ? one + fraction : fraction, (field ? field : 1) - format->bias - format->fraction_bits);
    if (size > format->largest) return NAN;
    return bits & 0x80 ? -size : size;
}

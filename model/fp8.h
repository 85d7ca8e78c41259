// The two 8-bit floating formats of the Open Compute Project, which tensor cores multiply.
#pragma once

#include <stdint.h>

typedef struct {
    int fraction_bits, bias;
    double largest; // patterns above its own are not finite
} Fp8Format;

extern const Fp8Format e4m3_format, e5m2_format;

// It rounds to nearest, ties to even. Anything too large becomes the largest, as it does on a GPU.
uint8_t to_fp8(const Fp8Format *format, double value);
// E5M2's infinities, which to_fp8 never gives, come back as NaN.
double from_fp8(const Fp8Format *format, uint8_t bits);

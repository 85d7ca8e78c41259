// Elementary functions on vectors, to within a few units in the last place. The polynomials are minimax fits
// on the ranges named.
#pragma once

#include "arithmetic.h"

#define POLYNOMIAL(x, ...)                                                                                   \
    polynomial(x, (const float[]){__VA_ARGS__}, sizeof((const float[]){__VA_ARGS__}) / sizeof(float))

// Highest power first.
INLINE vf32 polynomial(vf32 x, const float *coefficients, int count) {
    vf32 sum = splat_f32(coefficients[0]);
#pragma GCC unroll 8
    for (int i = 1; i < count; i++) sum = multiply_add(sum, x, splat_f32(coefficients[i]));
    return sum;
}

INLINE vf32 with_sign_of(vf32 size, vf32 x) { return (vf32)((vu32)size | ((vu32)x & 0x80000000)); }

INLINE vf32 binade_f32(vf32 x) { return (vf32)((vu32)x & 0x7f800000); }

// From 2^23 on, every float is whole.
INLINE vf32 nearest_f32(vf32 x) {
    vf32 size = abs_f32(x);
    return with_sign_of(where_f32(size < 0x1p23f, size + 0x1p23f - 0x1p23f, size), x);
}

// Adding this leaves a small number's nearest integer in the low bits of the sum.
#define ROUNDER 0x1.8p23f
// ln 2 in two parts, the first short enough for its multiples to be exact.
#define LN2_HIGH 0x1.62e4p-1f
#define LN2_LOW 1.42860677e-6f

// Results under about 2e-38 become 0: subnormal numbers are slow on many processors.
INLINE vf32 exp_f32(vf32 x) {
    x = min_or_second(splat_f32(89), x);
    vf32 shifted = multiply_add(x, splat_f32(1.44269504f), splat_f32(ROUNDER + 126)),
         n = shifted - (ROUNDER + 126);
    vf32 r = multiply_add(n, splat_f32(-LN2_LOW), multiply_add(n, splat_f32(-LN2_HIGH), x));
    // 2 exp(r) for |r| <= ln(2) / 2, times 2^(n - 1), because 2^n itself may overflow.
    vf32 twice = POLYNOMIAL(r, 0.0165806295f, 0.0837958601f, 0.333352724f, 0.999982991f, 1.99999941f, 2);
    return (vf32)((vi32)(twice * (vf32)((vu32)shifted << 23)) & ~(x < -86.6f));
}

INLINE vf32 log_f32(vf32 x) {
    vbool subnormal = x < 0x1p-126f;
    vi32 above = (vi32)where_f32(subnormal, x * 0x1p23f, x) - 0x3f3504f3; // the bits of sqrt(1/2)
    vf32 exponent = f32_from_i32((above >> 23) - (subnormal & 23)),
         m = (vf32)((above & 0x7fffff) + 0x3f3504f3);
    vf32 s = (m - 1) / (m + 1); // log m = 2 atanh s
    vf32 y = multiply_add(exponent, splat_f32(LN2_LOW),
                          s * POLYNOMIAL(s * s, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2));
    y = multiply_add(exponent, splat_f32(LN2_HIGH), y);
    vf32 special = where_f32(x == 0, splat_f32(-INFINITE), where_f32(x < 0, splat_f32(NOT_A_NUMBER), x));
    return where_f32((x > 0) & (x < INFINITE), y, special);
}

// The second term restores what rounding 1 + x lost.
INLINE vf32 log1p_f32(vf32 x) {
    vf32 u = x + 1;
    vf32 y = log_f32(u) + where_f32((u > 0) & (u < INFINITE), (x - (u - 1)) / u, splat_f32(0));
    return where_f32(x == 0, x, y);
}

INLINE vf32 sigmoid_f32(vf32 x) { return 1 / (1 + exp_f32(-x)); }

INLINE vf32 tanh_f32(vf32 x) {
    vf32 size = abs_f32(x), u = x * x;
    vf32 near_zero = multiply_add(
        size * u, POLYNOMIAL(u, -0.00571704319f, 0.0206505857f, -0.0537434976f, 0.133314913f, -0.333332839f),
        size);
    return with_sign_of(where_f32(size < 0.625f, near_zero, 1 - 2 / (exp_f32(size + size) + 1)), x);
}

INLINE vf32 erf_f32(vf32 x) {
    vf32 size = min_or_second(splat_f32(4), abs_f32(x));
    vf32 near_zero = size * POLYNOMIAL(x * x, 7.88912308e-05f, -0.000802084245f, 0.00518953548f,
                                       -0.0268544447f, 0.112836002f, -0.376126271f, 1.12837917f);
    vf32 log_erfc = POLYNOMIAL(size, 0.000128381529f, -0.00234527984f, 0.0193148451f, -0.0976386888f,
                               -0.644624677f, -1.12309961f, -0.0013405507f);
    return with_sign_of(where_f32(size < 1, near_zero, 1 - exp_f32(log_erfc)), x);
}

// sin(x + quarter_turns * pi / 2). The reduction needs FMA and a modest x; the C library does other lanes.
INLINE vf32 sine(vf32 x, int quarter_turns) {
    vf32 shifted = multiply_add(x, splat_f32(0.636619772f), splat_f32(ROUNDER)), n = shifted - ROUNDER;
    vf32 r = multiply_add(n, splat_f32(0x1.777a5cp-25f), multiply_add(n, splat_f32(-0x1.921fb6p0f), x));
    r = multiply_add(n, splat_f32(0x1.ee59dap-50f), r);
    vf32 u = r * r;
    vf32 odd = multiply_add(r * u, POLYNOMIAL(u, -0.000195012333f, 0.00833206041f, -0.166666531f), r);
    vf32 even = POLYNOMIAL(u, 2.43700591e-05f, -0.00138865472f, 0.0416666165f, -0.5f, 1);
    vu32 quadrant = (vu32)shifted + quarter_turns;
    vf32 y = (vf32)((vu32)where_f32((quadrant & 1) != 0, even, odd) ^ (quadrant & 2) << 30);
#if NATIVE_X86 || NATIVE_NEON
    vbool hard = abs_f32(x) > 1e6f;
#else
    vbool hard = abs_f32(x) > 1;
#endif
    if (!any_lane(hard)) return y;
    for (int i = 0; i < LANES; i++)
        if (hard[i]) y[i] = quarter_turns ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    return y;
}

INLINE vf32 sin_f32(vf32 x) { return where_f32(x == 0, x, sine(x, 0)); }
INLINE vf32 cos_f32(vf32 x) { return sine(x, 1); }

// The C library's, so that exact powers stay exact. Small constant exponents never get here.
INLINE vf32 pow_f32(vf32 x, vf32 y) {
    for (int i = 0; i < LANES; i++) x[i] = __builtin_powf(x[i], y[i]);
    return x;
}

// SIMD values, through the vector extensions of GCC and Clang. The few operations that those lack are inline
// assembly, because <immintrin.h> takes longer to parse than a kernel takes to compile.
#pragma once

#include "types.h"

// Defining LANES forces a width, with portable code in place of the assembly.
#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#define NATIVE_X86 1
#elif defined(__AVX2__) && defined(__FMA__)
#define LANES 8
#define NATIVE_X86 1
#elif defined(__aarch64__)
#define LANES 4
#define NATIVE_NEON 1
#else
#define LANES 4
#endif
#endif

#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")
#define ALIGNED __attribute__((aligned(64)))
#define INFINITE __builtin_inff()
#define NOT_A_NUMBER __builtin_nanf("")

typedef float vf32 __attribute__((vector_size(4 * LANES)));
typedef int vi32 __attribute__((vector_size(4 * LANES)));
typedef u32 vu32 __attribute__((vector_size(4 * LANES)));
typedef i64 vi64 __attribute__((vector_size(8 * LANES)));
typedef vi32 vbool; // all ones or all zeros in each lane

#if LANES == 16
#define EACH_LANE(f, x)                                                                                      \
    f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), f(8, x), f(9, x), f(10, x),      \
        f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#endif
#define SAME(lane, x) (x)
#define PLUS(lane, x) ((lane) + (x))

// Lane i of the result is lane pick(i, x) of a and b laid end to end.
#ifdef __clang__
#define SHUFFLE(a, b, pick, x) __builtin_shufflevector(a, b, EACH_LANE(pick, x))
#else
#define SHUFFLE(a, b, pick, x)                                                                               \
    __builtin_shuffle(a, b,                                                                                  \
                      _Generic(a, vi64                                                                       \
                               : (vi64){EACH_LANE(pick, x)}, default                                         \
                               : (vi32){EACH_LANE(pick, x)}))
#endif

#define first_lane(x) ((x)[0])

INLINE vf32 splat_f32(float x) { return (vf32){EACH_LANE(SAME, x)}; }
INLINE vi32 splat_i32(int x) { return (vi32){EACH_LANE(SAME, x)}; }
INLINE vi64 splat_i64(i64 x) { return (vi64){EACH_LANE(SAME, x)}; }
INLINE vbool splat_bool(int x) { return splat_i32(-x); }
INLINE vi32 index_i32(i64 first, i64 stride) { return (vi32){EACH_LANE(PLUS, 0)} * (int)stride + (int)first; }
INLINE vi64 index_i64(i64 first, i64 stride) { return (vi64){EACH_LANE(PLUS, 0)} * stride + first; }
INLINE vbool lanes_in_use(i64 lanes) { return index_i32(0, 1) < (int)lanes; }

INLINE vi32 where_i32(vbool c, vi32 x, vi32 y) { return (c & x) | (~c & y); }
INLINE vbool where_bool(vbool c, vbool x, vbool y) { return where_i32(c, x, y); }
INLINE vf32 where_f32(vbool c, vf32 x, vf32 y) { return (vf32)where_i32(c, (vi32)x, (vi32)y); }

INLINE vi64 where_i64(vbool c, vi64 x, vi64 y) {
    vi64 wide = __builtin_convertvector(c, vi64);
    return (wide & x) | (~wide & y);
}

// x * y + z, fused where the processor can.
INLINE vf32 multiply_add(vf32 x, vf32 y, vf32 z) {
#if NATIVE_X86
    __asm__("vfmadd231ps %2, %1, %0" : "+v"(z) : "v"(x), "v"(y));
#elif NATIVE_NEON
    __asm__("fmla %0.4s, %1.4s, %2.4s" : "+w"(z) : "w"(x), "w"(y));
#else
    z += x * y;
#endif
    return z;
}

INLINE vf32 sqrt_f32(vf32 x) {
#if NATIVE_X86
    __asm__("vsqrtps %0, %0" : "+v"(x));
#elif NATIVE_NEON
    __asm__("fsqrt %0.4s, %0.4s" : "+w"(x));
#else
    for (int i = 0; i < LANES; i++) x[i] = __builtin_sqrtf(x[i]);
#endif
    return x;
}

// These two give y when either operand is NaN.
INLINE vf32 max_or_second(vf32 x, vf32 y) {
#if NATIVE_X86
    __asm__("vmaxps %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    return x;
#else
    return where_f32(x > y, x, y);
#endif
}

INLINE vf32 min_or_second(vf32 x, vf32 y) {
#if NATIVE_X86
    __asm__("vminps %2, %1, %0" : "=v"(x) : "v"(x), "v"(y));
    return x;
#else
    return where_f32(x < y, x, y);
#endif
}

INLINE int any_lane(vbool x) {
#if NATIVE_X86 && LANES == 8
    return __builtin_ia32_movmskps256((vf32)x);
#else
    int any = 0;
    for (int i = 0; i < LANES; i++) any |= x[i];
    return any;
#endif
}

// All ones in each lane that holds a NaN.
INLINE vi32 nan_lanes(vf32 x) { return x != x; } // NOLINT(misc-redundant-expression)

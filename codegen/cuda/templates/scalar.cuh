// The functions that kernel bodies call, for one thread's scalar. cpu/templates has the same for vectors.
#pragma once

#include "geometry.h"
#include "types.h"

#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define MEMBER __device__ __forceinline__
#define INLINE static MEMBER
#define UNROLLED _Pragma("unroll")
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fc00000)
#define first_lane(x) (x)

typedef float vf32;
typedef int vi32;
typedef i64 vi64;
typedef bool vbool;

extern __shared__ __align__(WIDEST_ACCESS)
char shared_memory[];

#define ANY_TYPE_OPS(t)                                                                                      \
    INLINE v##t splat_##t(v##t x) { return x; }                                                              \
    INLINE v##t where_##t(bool c, v##t x, v##t y) { return c ? x : y; }                                      \
    INLINE vf32 f32_from_##t(v##t x) { return (vf32)x; }                                                     \
    INLINE vi32 i32_from_##t(v##t x) { return (vi32)x; }                                                     \
    INLINE vi64 i64_from_##t(v##t x) { return (vi64)x; }                                                     \
    INLINE bool bool_from_##t(v##t x) { return x != 0; }

// `wide` is unsigned for integers, so that they wrap.
#define NUMBER_OPS(t, wide)                                                                                  \
    ANY_TYPE_OPS(t)                                                                                          \
    INLINE v##t add_##t(v##t x, v##t y) { return (wide)x + (wide)y; }                                        \
    INLINE v##t sub_##t(v##t x, v##t y) { return (wide)x - (wide)y; }                                        \
    INLINE v##t mul_##t(v##t x, v##t y) { return (wide)x * (wide)y; }                                        \
    INLINE v##t neg_##t(v##t x) { return -(wide)x; }                                                         \
    INLINE v##t maximum_##t(v##t x, v##t y) { return y > x || y != y ? y : x; }                              \
    INLINE v##t minimum_##t(v##t x, v##t y) { return y < x || y != y ? y : x; }                              \
    INLINE bool eq_##t(v##t x, v##t y) { return x == y; }                                                    \
    INLINE bool ne_##t(v##t x, v##t y) { return x != y; }                                                    \
    INLINE bool lt_##t(v##t x, v##t y) { return x < y; }                                                     \
    INLINE bool le_##t(v##t x, v##t y) { return x <= y; }

ANY_TYPE_OPS(bool)
NUMBER_OPS(f32, float)
NUMBER_OPS(i32, u32)
NUMBER_OPS(i64, u64)

INLINE bool logical_and_bool(bool x, bool y) { return x && y; }
INLINE bool logical_or_bool(bool x, bool y) { return x || y; }
INLINE bool logical_not_bool(bool x) { return !x; }

INLINE float div_f32(float x, float y) { return x / y; }
INLINE float abs_f32(float x) { return fabsf(x); }
INLINE float sqrt_f32(float x) { return sqrtf(x); }
INLINE float nearest_f32(float x) { return rintf(x); }
INLINE float fmod_f32(float x, float y) { return fmodf(x, y); }
INLINE float binade_f32(float x) { return __int_as_float(__float_as_int(x) & 0x7f800000); }
INLINE float exp_f32(float x) { return expf(x); }
INLINE float log_f32(float x) { return logf(x); }
INLINE float log1p_f32(float x) { return log1pf(x); }
INLINE float sin_f32(float x) { return sinf(x); }
INLINE float cos_f32(float x) { return cosf(x); }
INLINE float tanh_f32(float x) { return tanhf(x); }
INLINE float erf_f32(float x) { return erff(x); }
INLINE float sigmoid_f32(float x) { return __fdividef(1, 1 + expf(-x)); }
INLINE float larger(float x, float y) { return fmaxf(x, y); }
INLINE float pow_f32(float x, float y) { return powf(x, y); }

// As maximum_f32, in one instruction, but for the sign of a zero.
INLINE float larger_or_nan(float x, float y) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
    return result;
}

constexpr float LOG2_E = 1.44269504089f;

// Good to two units in the last place. It is 0 under 2^-126.
INLINE float power_of_two(float x) {
    float power;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
    return power;
}

// For a value less its row's peak: two instructions, where expf takes eight. Rounding the product costs about
// as much as rounding that difference did.
INLINE float exp_from_peak_f32(float x) { return power_of_two(x * LOG2_E); }

INLINE u32 mix32(u32 x) {
    x = (x ^ (x >> 16)) * 0x85ebca6bU;
    x = (x ^ (x >> 13)) * 0xc2b2ae35U;
    return x ^ (x >> 16);
}

// As in ir/ops/dropout.c.
INLINE float random_uniform(u32 key, i64 position) {
    return (float)(mix32(mix32((u32)position + key) ^ (key + (u32)(position >> 32) * 0x9e3779b9U)) >> 8) *
           0x1p-24f;
}

#define INTEGER_OPS(t)                                                                                       \
    INLINE v##t index_##t(i64 offset, i64 stride) { return (v##t)offset; }                                   \
    INLINE v##t abs_##t(v##t x) { return x < 0 ? neg_##t(x) : x; }                                           \
    INLINE v##t bitwise_and_##t(v##t x, v##t y) { return x & y; }                                            \
    INLINE v##t quotient_##t(v##t x, v##t y) { return y == 0 || y == -1 ? mul_##t(x, y) : x / y; }           \
    INLINE v##t fmod_##t(v##t x, v##t y) { return y == 0 || y == -1 ? 0 : x % y; }                           \
    INLINE float random_##t(int key, v##t position) { return random_uniform(key, position); }                \
    INLINE v##t pow_##t(v##t base, v##t exponent) {                                                          \
        if (exponent < 0 && base != 1 && base != -1) return 0;                                               \
        v##t result = 1;                                                                                     \
        for (u64 bits = exponent; bits; bits >>= 1, base = mul_##t(base, base))                              \
            if (bits & 1) result = mul_##t(result, base);                                                    \
        return result;                                                                                       \
    }

INTEGER_OPS(i32)
INTEGER_OPS(i64)

// The step runs on after a bad index, but `halt` keeps it from updating anything.
INLINE int checked(int *halt, Fault *fault, int position, i64 id, int bound, int) {
    if (id >= 0 && id < bound) return (int)id;
    if (!atomicExch(&fault->raised, 1)) {
        fault->position = position;
        fault->value = id;
        atomicExch(halt, 1);
    }
    return 0;
}

#define check_index_i32(...) checked(halt, __VA_ARGS__)
#define check_index_i64(...) checked(halt, __VA_ARGS__)

INLINE float widen_bf16(mem_bf16 x) { return __int_as_float((int)((u32)x << 16)); }

INLINE mem_bf16 narrow_bf16(float x) {
    mem_bf16 half;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

INLINE float widen_f16(mem_f16 x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
}

INLINE mem_f16 narrow_f16(float x) {
    mem_f16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(x));
    return half;
}

template <Format FORMAT> INLINE u32 pack_halves(float low, float high) {
    u32 both;
    if constexpr (FORMAT == FORMAT_bf16)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
    return both;
}

INLINE float round_bf16(float x) { return widen_bf16(narrow_bf16(x)); }
INLINE float round_f16(float x) { return widen_f16(narrow_f16(x)); }

// Rounds away from zero with a probability equal to the share of the gap that x has crossed.
INLINE float round_randomly_f32(float x, float uniform) {
    return x != x ? x
                  : __int_as_float((int)(((u32)__float_as_int(x) + (u32)(uniform * 65536)) & 0xffff0000U));
}

INLINE float read_element(const void *data, Format format, i64 i) {
    if (format == FORMAT_f32) return ((const float *)data)[i];
    return format == FORMAT_bf16 ? widen_bf16(((const mem_bf16 *)data)[i])
                                 : widen_f16(((const mem_f16 *)data)[i]);
}

INLINE void write_element(void *data, Format format, i64 i, float x) {
    if (format == FORMAT_f32)
        ((float *)data)[i] = x;
    else
        ((mem_f16 *)data)[i] = format == FORMAT_bf16 ? narrow_bf16(x) : narrow_f16(x);
}

#define TYPED_ACCESS(name, value, widen, narrow)                                                             \
    INLINE value load_##name(const mem_##name *from, i64, int) { return widen(*from); }                      \
    INLINE value gather_##name(const mem_##name *from, i64, int, int index, i64 index_stride) {              \
        return widen(from[index * index_stride]);                                                            \
    }                                                                                                        \
    INLINE void store_##name(mem_##name *to, value x) { *to = narrow(x); }

TYPED_ACCESS(f32, vf32, , )
TYPED_ACCESS(i32, vi32, , )
TYPED_ACCESS(i64, vi64, , )
TYPED_ACCESS(bool, vbool, , )
TYPED_ACCESS(bf16, vf32, widen_bf16, narrow_bf16)
TYPED_ACCESS(f16, vf32, widen_f16, narrow_f16)

#define BLOCK_ACCESS(name)                                                                                   \
    INLINE float load_##name(const mem_##name *blocks, u64 at, i64, int) {                                   \
        const mem_##name *block = blocks + at / BLOCK_SIZE;                                                  \
        return widen_f16(block->scale) * (float)STEP_##name(block, (int)(at % BLOCK_SIZE));                  \
    }                                                                                                        \
    INLINE float gather_##name(const mem_##name *blocks, i64 at, i64, int, int index, i64 index_stride) {    \
        return load_##name(blocks, at + index * index_stride, 0, 0);                                         \
    }

BLOCK_ACCESS(q8_0)
BLOCK_ACCESS(q4_0)

// Loads and stores. Each takes an address, a stride and the lanes in use; strides are constants, so the
// compiler keeps one branch. No lane outside the count is touched.
#pragma once

#include "vector.h"

typedef mem_bool vbyte __attribute__((vector_size(LANES)));
typedef mem_f16 vhalf __attribute__((vector_size(2 * LANES)));

// The first `lanes` four-byte elements, and zeros.
INLINE vf32 read_words(const void *from, i64 lanes) {
#if NATIVE_X86 && LANES == 16
    return __builtin_ia32_loadups512_mask(from, splat_f32(0), (1U << lanes) - 1);
#elif NATIVE_X86
    return __builtin_ia32_maskloadps256(from, lanes_in_use(lanes));
#else
    vf32 x = {0};
    __builtin_memcpy(&x, from, lanes * sizeof(float));
    return x;
#endif
}

// Four words from each of LANES / 4 places, `stride` bytes apart.
INLINE vf32 load_quads(const void *first, i64 stride) {
    const char *from = first;
    vf32 x;
    typedef const char Quad[16] __attribute__((unused));
#if NATIVE_X86 && LANES == 16
    __asm__("vmovups %1, %x0\n\tvinsertf32x4 $1, %2, %0, %0\n\tvinsertf32x4 $2, %3, %0, %0\n\tvinsertf32x4 "
            "$3, %4, %0, %0"
            : "=v"(x)
            : "m"(*(Quad *)from), "m"(*(Quad *)(from + stride)), "m"(*(Quad *)(from + 2 * stride)),
              "m"(*(Quad *)(from + 3 * stride)));
#elif NATIVE_X86
    __asm__("vmovups %1, %x0\n\tvinsertf128 $1, %2, %0, %0"
            : "=x"(x)
            : "m"(*(Quad *)from), "m"(*(Quad *)(from + stride)));
#else
    UNROLLED for (int i = 0; i < LANES / 4; i++)
        __builtin_memcpy((float *)&x + 4 * i, from + i * stride, 4 * sizeof(float));
#endif
    return x;
}

#define RAW_ACCESS(vector, element)                                                                          \
    INLINE vector read_##vector(const element *from, i64 stride, i64 lanes) {                                \
        vector x = {0};                                                                                      \
        if (!stride || lanes == ONCE) return (vector){EACH_LANE(SAME, *from)};                               \
        if (stride == 1 && lanes == LANES) {                                                                 \
            __builtin_memcpy(&x, from, sizeof x);                                                            \
            return x;                                                                                        \
        }                                                                                                    \
        if (stride == 1 && sizeof x == sizeof(vf32)) {                                                       \
            union {                                                                                          \
                vf32 words;                                                                                  \
                vector x;                                                                                    \
            } part = {read_words(from, lanes)};                                                              \
            return part.x;                                                                                   \
        }                                                                                                    \
        _Pragma("GCC unroll 16") for (int i = 0; i < LANES; i++) if (i < lanes) x[i] = from[i * stride];     \
        return x;                                                                                            \
    }                                                                                                        \
    INLINE vector pick_##vector(const element *from, i64 stride, i64 lanes, vi32 index, i64 index_stride) {  \
        vector x = {0};                                                                                      \
        for (int i = 0; i < lanes; i++) x[i] = from[i * stride + index[i] * index_stride];                   \
        return x;                                                                                            \
    }                                                                                                        \
    INLINE void write_##vector(element to[], i64 stride, i64 lanes, vector x) {                              \
        if (lanes == ONCE)                                                                                   \
            *to = x[0];                                                                                      \
        else if (stride == 1 && __builtin_constant_p(lanes))                                                 \
            __builtin_memcpy(to, &x, lanes * sizeof *to);                                                    \
        else                                                                                                 \
            for (int i = 0; i < lanes; i++) to[i * stride] = x[i];                                           \
    }

RAW_ACCESS(vf32, mem_f32)
RAW_ACCESS(vi32, mem_i32)
RAW_ACCESS(vi64, mem_i64)
RAW_ACCESS(vbyte, mem_bool)
RAW_ACCESS(vhalf, mem_f16)

INLINE vbool widen_bool(vbyte x) { return __builtin_convertvector(x, vi32) != 0; }
INLINE vbyte narrow_bool(vbool x) { return __builtin_convertvector(x & 1, vbyte); }

// A value of a half type is an f32 that has been rounded already, so narrowing only moves bits.

INLINE vf32 round_bf16(vf32 x) {
    vu32 bits = (vu32)x;
    return (vf32)(((bits + 0x7fff + (bits >> 16 & 1)) | (vu32)nan_lanes(x)) & 0xffff0000);
}

// Rounds away from zero with a probability equal to the share of the gap that x has crossed.
INLINE vf32 round_randomly_f32(vf32 x, vf32 uniform) {
    vu32 noise = (vu32) __builtin_convertvector(uniform * 65536, vi32);
    return (vf32)((((vu32)x + noise) | (vu32)nan_lanes(x)) & 0xffff0000);
}

#if NATIVE_X86
// Every processor with AVX2 and FMA has these, and compilers make a poor job of the portable forms.
#define CONVERSION(name, To, From, instruction)                                                              \
    INLINE To name(From x) {                                                                                 \
        To y;                                                                                                \
        __asm__(instruction " %1, %0" : "=v"(y) : "v"(x));                                                   \
        return y;                                                                                            \
    }
CONVERSION(extend_halves, vu32, vhalf, "vpmovzxwd")
CONVERSION(widen_f16, vf32, vhalf, "vcvtph2ps")
CONVERSION(narrow_f16, vhalf, vf32, "vcvtps2ph $0,")
#if LANES == 16
CONVERSION(truncate_to_halves, vhalf, vu32, "vpmovdw")
CONVERSION(truncate_to_bytes, vbyte, vu32, "vpmovdb")
#else
INLINE vhalf truncate_to_halves(vu32 x) {
    vhalf y;
    __asm__("vextracti128 $1, %1, %0\n\tvpackusdw %0, %x1, %0" : "=&x"(y) : "x"(x));
    return y;
}
#endif
INLINE vf32 round_f16(vf32 x) { return widen_f16(narrow_f16(x)); }
#else
INLINE vu32 extend_halves(vhalf x) { return __builtin_convertvector(x, vu32); }
INLINE vhalf truncate_to_halves(vu32 x) { return __builtin_convertvector(x, vhalf); }

// An f16's bits, moved into place, are an f32 that is 2^112 times too small, subnormals included.
INLINE vf32 widen_f16(vhalf x) {
    vu32 bits = extend_halves(x), size = (bits & 0x7fff) << 13;
    vf32 wide = where_f32((vi32)size >= 0x0f800000, (vf32)(size | 0x7f800000), (vf32)size * 0x1p112f);
    return (vf32)((vu32)wide | (bits & 0x8000) << 16);
}

// Adding 2^13 times the leading bit leaves room for only eleven bits, so the addition does the rounding.
INLINE vf32 round_f16(vf32 x) {
    vf32 size = (vf32)((vu32)x & 0x7fffffff);
    vf32 lever = max_or_second((vf32)((vu32)size & 0x7f800000), splat_f32(0x1p-14f)) * 0x1p13f;
    vf32 rounded = where_f32(size >= 65520.0f, splat_f32(INFINITE), size + lever - lever);
    return (vf32)((vu32)rounded | ((vu32)x & 0x80000000));
}

INLINE vhalf narrow_f16(vf32 x) {
    vu32 bits = (vu32)(x * 0x1p-112f);
    return truncate_to_halves((bits >> 13 & 0x7fff) | (bits >> 16 & 0x8000));
}
#endif

#if !(NATIVE_X86 && LANES == 16)
INLINE vbyte truncate_to_bytes(vu32 x) { return __builtin_convertvector(x, vbyte); }
#endif

INLINE vf32 widen_bf16(vhalf x) { return (vf32)(extend_halves(x) << 16); }
INLINE vhalf narrow_bf16(vf32 x) { return truncate_to_halves((vu32)x >> 16); }

#define TYPED_ACCESS(name, value, raw, widen, narrow)                                                        \
    INLINE value load_##name(const mem_##name *from, i64 stride, i64 lanes) {                                \
        return widen(read_##raw(from, stride, lanes));                                                       \
    }                                                                                                        \
    INLINE value gather_##name(const mem_##name *from, i64 stride, i64 lanes, vi32 index,                    \
                               i64 index_stride) {                                                           \
        return widen(pick_##raw(from, stride, lanes, index, index_stride));                                  \
    }                                                                                                        \
    INLINE void store_##name(mem_##name *to, i64 stride, i64 lanes, value x) {                               \
        write_##raw(to, stride, lanes, narrow(x));                                                           \
    }                                                                                                        \
    INLINE void scatter_##name(mem_##name *to, i64 stride, i64 lanes, vi32 index, i64 index_stride,          \
                               value x) {                                                                    \
        for (int i = 0; i < lanes; i++) to[i * stride + index[i] * index_stride] = narrow(x)[i];             \
    }

TYPED_ACCESS(f32, vf32, vf32, , )
TYPED_ACCESS(i32, vi32, vi32, , )
TYPED_ACCESS(i64, vi64, vi64, , )
TYPED_ACCESS(bool, vbool, vbyte, widen_bool, narrow_bool)
TYPED_ACCESS(bf16, vf32, vhalf, widen_bf16, narrow_bf16)
TYPED_ACCESS(f16, vf32, vhalf, widen_f16, narrow_f16)

INLINE void scatter_add_f32(float *to, i64 stride, i64 lanes, vi32 index, i64 index_stride, vf32 x) {
    for (int i = 0; i < lanes; i++) to[i * stride + index[i] * index_stride] += x[i];
}

INLINE vf32 load_vector(const float *from) { return load_f32(from, 1, LANES); }
INLINE void store_vector(float *to, vf32 x) { store_f32(to, 1, LANES, x); }

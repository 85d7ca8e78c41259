// Dot products of bf16 and of bytes. Unless the target has instructions for them, they are emulated, so that
// the code around them can be tested on any processor.
#pragma once

#include "access.h"

typedef mem_bf16 vhalves __attribute__((vector_size(4 * LANES)));

#if NATIVE_X86 && HAS_PAIR_DOTS
INLINE vf32 add_pair_products(vf32 a, vf32 b, vf32 sums) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
}

// The words of two vectors laid end to end.
INLINE vf32 pair_neighbours(vf32 first, vf32 second) {
    vf32 words;
    __asm__("vcvtne2ps2bf16 %1, %2, %0" : "=v"(words) : "v"(first), "v"(second));
    return words;
}

// A word for each lane of the two.
INLINE vf32 pair_lanes(vf32 first, vf32 second) {
#define BOTH_HALVES(lane, x) (lane), (lane) + LANES
    const vhalves order = {EACH_LANE(BOTH_HALVES, 0)};
    vf32 words;
    __asm__("vpermw %2, %1, %0" : "=v"(words) : "v"(order), "v"(pair_neighbours(first, second)));
    return words;
}
#else
// The instructions take a subnormal number for zero.
INLINE vf32 flushed(vf32 x) {
    return where_f32(((vu32)x & 0x7f800000) == 0, (vf32)((vu32)x & 0x80000000), x);
}

INLINE vf32 add_pair_products(vf32 a, vf32 b, vf32 sums) {
    sums += flushed((vf32)((vu32)a & 0xffff0000)) * flushed((vf32)((vu32)b & 0xffff0000));
    return sums + flushed((vf32)((vu32)a << 16)) * flushed((vf32)((vu32)b << 16));
}

INLINE vf32 pair_lanes(vf32 first, vf32 second) {
    return (vf32)((vu32)round_bf16(flushed(first)) >> 16 | (vu32)round_bf16(flushed(second)));
}

#define EVERY_OTHER(lane, first) (2 * (lane) + (first))
INLINE vf32 pair_neighbours(vf32 first, vf32 second) {
    return pair_lanes(SHUFFLE(first, second, EVERY_OTHER, 0), SHUFFLE(first, second, EVERY_OTHER, 1));
}
#endif

// Adds to each lane the products of its four bytes, which in `a` are unsigned and at most 128.
INLINE vi32 add_small_byte_products(vu32 a, vi32 b, vi32 sums) {
#if NATIVE_X86 && HAS_BYTE_DOTS
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#elif NATIVE_X86
    vi32 pairs, fours;
    __asm__("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
    __asm__("vpmaddwd %2, %1, %0" : "=v"(fours) : "v"(pairs), "v"(splat_i32(0x00010001)));
    sums += fours;
#else
    for (int shift = 0; shift < 32; shift += 8)
        sums += (vi32)(a >> shift & 0xff) * ((vi32)((vu32)b << (24 - shift)) >> 24);
#endif
    return sums;
}

// The same for any bytes. Only vpmaddubsw has the limit, since it sums neighbours in 16 bits.
INLINE vi32 add_byte_products(vu32 a, vi32 b, vi32 sums) {
#if NATIVE_X86 && !HAS_BYTE_DOTS
    return add_small_byte_products(a & 0x80808080, b, add_small_byte_products(a & 0x7f7f7f7f, b, sums));
#else
    return add_small_byte_products(a, b, sums);
#endif
}

// Eight neighbouring elements of any format, widened in registers as they are read.
#pragma once

#include "decoding.h"
#include "scalar.cuh"

struct Eight {
    float at[EIGHT];
};

// Placing a byte in the low bits of 2^23 is quicker than converting it.
INLINE float byte_value(u32 byte, int zero) { return __uint_as_float(0x4b000000 | byte) - (0x1p23f + zero); }

// A block is aligned to only two bytes.
INLINE Eight eight_steps(const void *bytes, mem_f16 scale, int shift, u32 mask, u32 sign, int zero) {
    Eight x;
    UNROLLED for (int i = 0; i < EIGHT; i++) {
        const u32 pair = ((const unsigned short *)bytes)[i / 2];
        x.at[i] = widen_f16(scale) * byte_value((pair >> (i % 2 * 8 + shift) & mask) ^ sign, zero);
    }
    return x;
}

// `first` is a multiple of eight, and `data` is aligned to 16 bytes.
INLINE Eight aligned_eight(const void *data, Format format, i64 first) {
    const int within = first % BLOCK_SIZE;
    if (format == FORMAT_q8_0) {
        const mem_q8_0 *block = (const mem_q8_0 *)data + first / BLOCK_SIZE;
        return eight_steps(block->steps + within, block->scale, 0, 0xff, 0x80, 128);
    }
    if (format == FORMAT_q4_0) {
        const mem_q4_0 *block = (const mem_q4_0 *)data + first / BLOCK_SIZE;
        return eight_steps(block->steps + within % HALF_BLOCK, block->scale, within / HALF_BLOCK * 4, 0xf, 0,
                           8);
    }
    if (format == FORMAT_f32) {
        const float4 *halves = (const float4 *)((const float *)data + first);
        const float4 low = halves[0], high = halves[1];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    }
    const uint4 all = *(const uint4 *)((const mem_f16 *)data + first);
    const u32 pairs[] = {all.x, all.y, all.z, all.w};
    Eight x;
    UNROLLED for (int i = 0; i < EIGHT; i++) {
        const mem_f16 half = pairs[i / 2] >> i % 2 * 16;
        x.at[i] = format == FORMAT_bf16 ? widen_bf16(half) : widen_f16(half);
    }
    return x;
}

// Not for blocks. Those from `count` on are zeros.
INLINE Eight scattered_eight(const void *data, Format format, i64 first, i64 stride, i64 count) {
    Eight x;
    UNROLLED for (int i = 0; i < EIGHT; i++) x.at[i] =
        i < count ? read_element(data, format, first + i * stride) : 0;
    return x;
}

INLINE float add_dot(float sum, const Eight &x, const Eight &y) {
    UNROLLED for (int i = 0; i < EIGHT; i++) sum = fmaf(x.at[i], y.at[i], sum);
    return sum;
}

INLINE void add_scaled(Eight &sum, const Eight &x, float factor) {
    UNROLLED for (int i = 0; i < EIGHT; i++) sum.at[i] = fmaf(x.at[i], factor, sum.at[i]);
}

// Loads from quantised blocks. They take the blocks and an element's number in place of an address.
#pragma once

#include "access.h"

#if NATIVE_X86
#define BYTE_EXTENSION(name, instruction)                                                                    \
    INLINE vi32 name(const void *bytes) {                                                                    \
        vi32 x;                                                                                              \
        __asm__(instruction " %1, %0" : "=v"(x) : "m"(*(const char(*)[LANES])bytes));                        \
        return x;                                                                                            \
    }
BYTE_EXTENSION(load_signed_bytes, "vpmovsxbd")
BYTE_EXTENSION(load_unsigned_bytes, "vpmovzxbd")
#else
INLINE vi32 load_unsigned_bytes(const void *bytes) {
    return __builtin_convertvector(read_vbyte(bytes, 1, LANES), vi32);
}
INLINE vi32 load_signed_bytes(const void *bytes) { return (load_unsigned_bytes(bytes) ^ 128) - 128; }
#endif

// From element i of the block, which is a multiple of LANES.
INLINE vi32 steps_q8_0(const mem_q8_0 *block, u32 i) { return load_signed_bytes(block->steps + i); }
INLINE vi32 steps_q4_0(const mem_q4_0 *block, u32 i) {
    return (load_unsigned_bytes(block->steps + i % HALF_BLOCK) >> (int)(i / HALF_BLOCK * 4) & 15) - 8;
}

#define BLOCK_ACCESS(name)                                                                                   \
    static __attribute__((noinline, unused)) vf32 gather_##name(                                             \
        const mem_##name *blocks, i64 at, i64 stride, i64 lanes, vi32 index, i64 index_stride) {             \
        vhalf scales = {0};                                                                                  \
        vi32 steps = {0};                                                                                    \
        for (int i = 0; i < (lanes == ONCE ? LANES : lanes); i++) {                                          \
            const u64 element = at + (lanes == ONCE ? 0 : i * stride) + index[i] * index_stride;             \
            scales[i] = blocks[element / BLOCK_SIZE].scale;                                                  \
            steps[i] = (int)STEP_##name(blocks + element / BLOCK_SIZE, element % BLOCK_SIZE);                \
        }                                                                                                    \
        return widen_f16(scales) * __builtin_convertvector(steps, vf32);                                     \
    }                                                                                                        \
    INLINE vf32 load_##name(const mem_##name *blocks, u64 at, i64 stride, i64 lanes) {                       \
        if (stride != 1 || lanes != LANES || at % LANES)                                                     \
            return gather_##name(blocks, (i64)at, stride, lanes, splat_i32(0), 0);                           \
        const mem_##name *block = blocks + at / BLOCK_SIZE;                                                  \
        return load_f16(&block->scale, 0, LANES) *                                                           \
               __builtin_convertvector(steps_##name(block, at % BLOCK_SIZE), vf32);                          \
    }

BLOCK_ACCESS(q8_0)
BLOCK_ACCESS(q4_0)

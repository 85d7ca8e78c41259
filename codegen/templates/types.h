// What kernels on every target share. Generated code includes no system header: that keeps compiling fast.
#pragma once

#include "mask_blocks.h"

typedef long long i64;
typedef unsigned long long u64;
typedef unsigned u32;

// Elements in memory.
typedef unsigned char mem_bool;
typedef int mem_i32;
typedef i64 mem_i64;
typedef unsigned short mem_f16;
typedef unsigned short mem_bf16;
typedef float mem_f32;
typedef struct {
    unsigned char bits;
} mem_e4m3;
typedef struct {
    unsigned char bits;
} mem_e5m2;

// Blocks, as in model/blocks.h.
enum { BLOCK_SIZE = 32, HALF_BLOCK = BLOCK_SIZE / 2 };
typedef struct {
    mem_f16 scale;
    signed char steps[BLOCK_SIZE];
} mem_q8_0;
typedef struct {
    mem_f16 scale;
    unsigned char steps[HALF_BLOCK];
} mem_q4_0;
#define STEP_q8_0(block, i) ((block)->steps[i])
#define STEP_q4_0(block, i) (((block)->steps[(i) % HALF_BLOCK] >> (i) / HALF_BLOCK * 4 & 15) - 8)

// How a matmul's or attention's operand is stored.
typedef enum { FORMAT_f32, FORMAT_bf16, FORMAT_f16, FORMAT_q8_0, FORMAT_q4_0 } Format;

// The lane count of an access that happens once a row.
#define ONCE (-1)

// As in runtime/program.h.
typedef struct {
    int raised, position;
    i64 value;
} Fault;

// Attention's arguments, in the order of codegen/kernel.h. Absent ones are null, and so is the bias:
// each kernel has a function that computes it.
enum {
    ARG_Q,
    ARG_K,
    ARG_V,
    ARG_BIAS,
    ARG_KEY,
    ARG_SINKS,
    ARG_BLOCKS,
    ARG_OUT,
    ARG_STATS,
    ARG_OUT_GRAD,
    ARG_RESULTS
};
enum { ARG_START = ARG_KEY }; // with a cache: each example's first query's position
enum { ARG_NEW_OUT = ARG_RESULTS, ARG_NEW_STATS };
enum { ARG_Q_GRAD = ARG_RESULTS, ARG_K_GRAD, ARG_V_GRAD, ARG_BIAS_GRAD, ARG_COUNT };

// Strides are over [batch, positions, heads, size]. Those of the blocks and of the bias's gradient are over
// [batch, heads, queries, keys].
typedef struct {
    i64 batch, heads, key_heads, queries, keys, size, value_size;
    i64 window; // or 0
    int causal, cached, biased;
    float scale, dropout, softcap;
    i64 strides[ARG_COUNT][4];
    Format formats[ARG_COUNT];
} AttentionShape;

// What the kernel of a library op that is launched by rows is told.
typedef struct {
    struct {
        i64 sizes[4], strides[4];
        int is_float;
    } tensors[12]; // the operands, and then the results
    i64 attributes[8];
} LibraryCall;

// An integer that orders elements from worst to best: by value, NaN being the largest and -0 equal to 0, and
// then by position, earlier being better. `bits` are the float's, as an int.
#define VALUE_ORDER(bits)                                                                                    \
    (((bits)&0x7fffffff) > 0x7f800000 ? 0x7fffffff : (bits) < 0 ? -(i64)((bits)&0x7fffffff) : (i64)(bits))
#define SELECTION_RANK(bits, largest, column)                                                                \
    (((largest) ? 1 : -1) * VALUE_ORDER(bits) * 0x100000000 + (0x7fffffff - (column)))
#define RANKED_COLUMN(rank) (0x7fffffff - (int)((rank)&0x7fffffff))
#define LOWEST_RANK (-0x7fffffffffffffff - 1)

// Reading a matrix in any format.
#pragma once

#include "kernel.h"

#define EACH_FORMAT(f) f(f32) f(bf16) f(f16) f(q8_0) f(q4_0)

// For blocks, as far as the start of the last one.
INLINE i64 bytes_of(Format format, i64 elements) {
    if (format == FORMAT_q8_0) return elements / BLOCK_SIZE * (i64)sizeof(mem_q8_0);
    if (format == FORMAT_q4_0) return elements / BLOCK_SIZE * (i64)sizeof(mem_q4_0);
    return elements * (format == FORMAT_f32 ? 4 : 2);
}

INLINE const char *first_byte(Matrix m) { return (const char *)m.data + bytes_of(m.format, m.first); }
INLINE int needs_rounding(Matrix m) { return m.rounding != FORMAT_f32 && m.rounding != m.format; }

// The same matrix, from row i and column j on.
INLINE Matrix matrix_from(Matrix m, i64 i, i64 j) {
    m.first += i * m.strides.row + j * m.strides.column;
    return m;
}

INLINE Matrix transposed(Matrix m) {
    m.strides = (Strides){m.strides.column, m.strides.row};
    return m;
}

INLINE Matrix float_rows(const float *data, i64 row_stride) {
    return (Matrix){data, FORMAT_f32, {row_stride, 1}};
}

// From element `at` on. The format should be a constant.
INLINE vf32 load_as(Format format, const void *data, i64 at, i64 stride, i64 lanes) {
    switch (format) {
    case FORMAT_bf16: return load_bf16((const mem_bf16 *)data + at, stride, lanes);
    case FORMAT_f16: return load_f16((const mem_f16 *)data + at, stride, lanes);
    case FORMAT_q8_0: return load_q8_0(data, at, stride, lanes);
    case FORMAT_q4_0: return load_q4_0(data, at, stride, lanes);
    default: return load_f32((const mem_f32 *)data + at, stride, lanes);
    }
}

INLINE vf32 round_to(Format format, vf32 x) {
    return format == FORMAT_bf16 ? round_bf16(x) : format == FORMAT_f16 ? round_f16(x) : x;
}

enum { LINE_BYTES = 64, FETCH_AHEAD = 4096 };

// Asks for the bytes, and returns their end. The processor's own prefetcher does not follow several short
// lines that are read side by side, so kernels that do that fetch the same memory in order, some way ahead.
INLINE const char *fetch(const char *first, i64 bytes) {
    UNROLLED for (i64 at = 0; at < bytes; at += LINE_BYTES) __builtin_prefetch(first + at, 0, 2);
    return first + bytes;
}

// Shuffles that stay within each quad, which are the cheap ones everywhere.
#define ZIP_SINGLES(lane, half) ((lane) / 4 * 4 + 2 * (half) + (lane) % 4 / 2 + (lane) % 2 * LANES)
#define ZIP_PAIRS(lane, half) ((lane) / 4 * 4 + 2 * (half) + (lane) % 2 + (lane) % 4 / 2 * LANES)

// Stores the sum of each vector's lanes.
INLINE void store_four_sums(float *to, const vf32 x[4]) {
    const vf32 first = SHUFFLE(x[0], x[1], ZIP_SINGLES, 0) + SHUFFLE(x[0], x[1], ZIP_SINGLES, 1);
    const vf32 second = SHUFFLE(x[2], x[3], ZIP_SINGLES, 0) + SHUFFLE(x[2], x[3], ZIP_SINGLES, 1);
    vf32 sums = SHUFFLE(first, second, ZIP_PAIRS, 0) + SHUFFLE(first, second, ZIP_PAIRS, 1);
    if (LANES > 8) sums += SHUFFLE(sums, sums, PARTNER, 8);
    if (LANES > 4) sums += SHUFFLE(sums, sums, PARTNER, 4);
    store_f32(to, 1, 4, sums);
}

// Copies a matrix into rows of stride `to_row`, and fills them up to a whole number of vectors with 0.
typedef void Packer(float *to, i64 to_row, Matrix from, i64 rows, i64 columns);

// Into f32.
Packer pack;

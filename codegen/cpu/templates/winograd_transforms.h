// The transforms of Winograd's F(4, 3), along one axis and then two. Each evaluates a polynomial at 0, ±NEAR,
// ±FAR and infinity, or is the transpose of one that does. These points round less than the usual 1 and 2.
#pragma once

#include "convolution_blocking.h"
#include "kernel.h"

#define NEAR 0.625F
#define FAR 1.5F

enum { TAPS = 3, SIDE = WINOGRAD_SIDE, POINTS = WINOGRAD_POINTS };

INLINE vf32 plus_times(vf32 x, float factor, vf32 y) { return multiply_add(splat_f32(factor), y, x); }

INLINE void image_to_points(const vf32 *x, vf32 *y) {
    const float near2 = NEAR * NEAR, far2 = FAR * FAR;
    const vf32 near_even = plus_times(x[4], -far2, x[2]), near_odd = plus_times(x[3], -far2, x[1]);
    const vf32 far_even = plus_times(x[4], -near2, x[2]), far_odd = plus_times(x[3], -near2, x[1]);
    y[0] = plus_times(plus_times(x[4], -(near2 + far2), x[2]), near2 * far2, x[0]);
    y[1] = plus_times(near_even, NEAR, near_odd);
    y[2] = plus_times(near_even, -NEAR, near_odd);
    y[3] = plus_times(far_even, FAR, far_odd);
    y[4] = plus_times(far_even, -FAR, far_odd);
    y[5] = plus_times(plus_times(x[5], -(near2 + far2), x[3]), near2 * far2, x[1]);
}

// One over the product of a point's distances from the others.
#define ZERO_SCALE (1 / (NEAR * NEAR * FAR * FAR))
#define NEAR_SCALE (1 / (2 * NEAR * NEAR * (NEAR * NEAR - FAR * FAR)))
#define FAR_SCALE (1 / (2 * FAR * FAR * (FAR * FAR - NEAR * NEAR)))

INLINE void weights_to_points(const vf32 *x, vf32 *y) {
    const vf32 near_even = plus_times(x[0], NEAR * NEAR, x[2]), far_even = plus_times(x[0], FAR * FAR, x[2]);
    y[0] = ZERO_SCALE * x[0];
    y[1] = NEAR_SCALE * plus_times(near_even, NEAR, x[1]);
    y[2] = NEAR_SCALE * plus_times(near_even, -NEAR, x[1]);
    y[3] = FAR_SCALE * plus_times(far_even, FAR, x[1]);
    y[4] = FAR_SCALE * plus_times(far_even, -FAR, x[1]);
    y[5] = x[2];
}

INLINE void points_to_weights(const vf32 *x, vf32 *y) {
    const vf32 near_even = NEAR_SCALE * (x[1] + x[2]), far_even = FAR_SCALE * (x[3] + x[4]);
    y[0] = plus_times(near_even + far_even, ZERO_SCALE, x[0]);
    y[1] = plus_times(NEAR_SCALE * NEAR * (x[1] - x[2]), FAR_SCALE * FAR, x[3] - x[4]);
    y[2] = plus_times(plus_times(x[5], NEAR * NEAR, near_even), FAR * FAR, far_even);
}

INLINE void response_to_points(const vf32 *x, vf32 *y) {
    const vf32 near_even = plus_times(x[0], NEAR * NEAR, x[2]),
               near_odd = plus_times(x[1], NEAR * NEAR, x[3]);
    const vf32 far_even = plus_times(x[0], FAR * FAR, x[2]), far_odd = plus_times(x[1], FAR * FAR, x[3]);
    y[0] = x[0];
    y[1] = plus_times(near_even, NEAR, near_odd);
    y[2] = plus_times(near_even, -NEAR, near_odd);
    y[3] = plus_times(far_even, FAR, far_odd);
    y[4] = plus_times(far_even, -FAR, far_odd);
    y[5] = x[3];
}

INLINE void points_to_response(const vf32 *x, vf32 *y) {
    const vf32 near_even = x[1] + x[2], near_odd = x[1] - x[2], far_even = x[3] + x[4], far_odd = x[3] - x[4];
    y[0] = x[0] + near_even + far_even;
    y[1] = plus_times(NEAR * near_odd, FAR, far_odd);
    y[2] = plus_times(NEAR * NEAR * near_even, FAR * FAR, far_even);
    y[3] = plus_times(plus_times(x[5], NEAR * NEAR * NEAR, near_odd), FAR * FAR * FAR, far_odd);
}

// Vectors in memory, by row and column. Those outside the ranges read as zero, and are not written.
typedef struct {
    float *first;
    Strides strides;
    Range rows, columns;
} Patch;

INLINE int is_within(Range range, i64 i) { return i >= range.first && i < range.end; }

// Both axes, from `from_side` vectors to `to_side`.
#define TRANSFORM_PATCH(transform, from, from_side, to, to_side)                                             \
    do {                                                                                                     \
        vf32 x[POINTS], y[POINTS], halfway[POINTS][POINTS];                                                  \
        UNROLLED for (int i = 0; i < (from_side); i++) {                                                     \
            UNROLLED for (int j = 0; j < (from_side); j++) x[j] = read_patch(from, i, j);                    \
            transform(x, halfway[i]);                                                                        \
        }                                                                                                    \
        UNROLLED for (int j = 0; j < (to_side); j++) {                                                       \
            UNROLLED for (int i = 0; i < (from_side); i++) x[i] = halfway[i][j];                             \
            transform(x, y);                                                                                 \
            UNROLLED for (int i = 0; i < (to_side); i++) write_patch(to, i, j, y[i]);                        \
        }                                                                                                    \
    } while (0)

INLINE vf32 read_patch(Patch p, int i, int j) {
    if (!is_within(p.rows, i) || !is_within(p.columns, j)) return splat_f32(0);
    return load_vector(p.first + i * p.strides.row + j * p.strides.column);
}

INLINE void write_patch(Patch p, int i, int j, vf32 x) {
    if (is_within(p.rows, i) && is_within(p.columns, j))
        store_vector(p.first + i * p.strides.row + j * p.strides.column, x);
}

// A whole square, whose vectors are `stride` apart in row-major order.
INLINE Patch square_at(float *first, i64 side, i64 stride) {
    return (Patch){first, {side * stride, stride}, {0, side}, {0, side}};
}

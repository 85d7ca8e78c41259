// Pooling and interpolation work along one axis at a time. Each element of the result has a *window* of taps
// into the operand, and a table lists them all.
#pragma once

#include "ir/build.h"

enum { NO_TAP = -1 }; // in the places that a short window leaves over

typedef struct {
    int axis;
    int64_t rows, taps;        // the result's length, and the longest window's
    double *sources, *weights; // by row and tap
} Windows;

// With no taps yet. It fails if the table would be too large.
MUST_USE bool windows_new(Builder *b, const Node *x, int axis, int64_t rows, int64_t taps, Windows *windows);
// The weights of one source add up, and one that is zero adds no tap.
void add_tap(Windows *windows, int64_t row, int64_t source, double weight);

// Each window's weighted sum.
Node *ir_window_sum(Builder *b, Node *x, const Windows *windows);
// Each window's largest element. The first one gets the whole gradient.
Node *ir_window_max(Builder *b, Node *x, const Windows *windows);
// Where along the axis that one is, as an i32.
Node *ir_window_argmax(Builder *b, const Node *window_max);

// Reads an attribute that has a number for each of `count` axes, or one for all. Each is at least `least`.
MUST_USE bool read_per_axis(Builder *b, const Call *call, int which, int count, int64_t least,
                            int64_t *values);
// `count` means of about equal windows, which cover the axis.
MUST_USE bool adaptive_windows(Builder *b, const Node *x, int axis, int64_t count, Windows *windows);

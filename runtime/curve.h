// A run's losses in bounded memory: each point is the mean of `stride` steps, which doubles when the points
// run out.
#pragma once

#include "base/text.h"

enum { CURVE_POINTS = 256 };
typedef enum { TRAINING_LOSS, EVALUATION_LOSS, CURVE_SERIES } Series;

// A zeroed Curve is empty and ready.
typedef struct {
    int doublings;
    struct CurvePoint {
        double sum, steps, count; // `steps` is the sum of their numbers
    } points[CURVE_SERIES][CURVE_POINTS];
} Curve;

void curve_add(Curve *curve, Series series, int64_t step, double loss);
// For a checkpoint. What cannot be read back leaves the curve empty.
void curve_encode(const Curve *curve, Text *out);
void curve_decode(Curve *curve, const char *text);
void curve_as_svg(const Curve *curve, Text *out);

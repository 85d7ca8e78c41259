#include "runtime/curve.h"

#include <math.h>
#include <stdlib.h>

typedef struct CurvePoint Point;

static Point joined(Point a, Point b) { return (Point){a.sum + b.sum, a.steps + b.steps, a.count + b.count}; }

void curve_add(Curve *curve, Series series, int64_t step, double loss) {
    for (; (step - 1) >> curve->doublings >= CURVE_POINTS; curve->doublings++)
        for (int s = 0; s < CURVE_SERIES; s++)
            for (size_t i = 0; i < CURVE_POINTS; i++)
                curve->points[s][i] = 2 * i < CURVE_POINTS
                                          ? joined(curve->points[s][2 * i], curve->points[s][2 * i + 1])
                                          : (Point){0};
    Point *point = &curve->points[series][(step - 1) >> curve->doublings];
    if (isfinite(loss)) *point = joined(*point, (Point){loss, (double)step, 1});
}

void curve_encode(const Curve *curve, Text *out) {
    text_printf(out, "%d", curve->doublings);
    for (int i = 0; i < CURVE_SERIES * CURVE_POINTS; i++) {
        Point point = curve->points[i / CURVE_POINTS][i % CURVE_POINTS];
        if (point.count > 0)
            text_printf(out, " %d %.17g %.17g %.17g", i, point.sum, point.steps, point.count);
    }
}

void curve_decode(Curve *curve, const char *text) {
    char *at;
    long doublings = strtol(text, &at, 10);
    bool valid = doublings >= 0 && doublings < 48;
    *curve = (Curve){valid ? (int)doublings : 0};
    while (valid && *at) {
        long i = strtol(at, &at, 10);
        double sum = strtod(at, &at), steps = strtod(at, &at), count = strtod(at, &at);
        valid = i >= 0 && i < (long)CURVE_SERIES * CURVE_POINTS && count >= 1 && steps >= count &&
                isfinite(sum + steps);
        if (valid) curve->points[i / CURVE_POINTS][i % CURVE_POINTS] = (Point){sum, steps, count};
    }
    if (!valid) *curve = (Curve){0};
}

enum { WIDTH = 720, HEIGHT = 400, LEFT = 70, RIGHT = WIDTH - 24, TOP = 40, BOTTOM = HEIGHT - 44, TICKS = 5 };

// From `low` to `high` in round steps.
typedef struct {
    double low, high, step;
} Axis;

static Axis axis_over(double low, double high, double least_step) {
    double rough = fmax(fmax((high - low) / TICKS, least_step), 1e-4 * fabs(high)),
           power = pow(10, floor(log10(rough))),
           step = power * (rough <= power       ? 1
                           : rough <= 2 * power ? 2
                           : rough <= 5 * power ? 5
                                                : 10);
    low = step * floor(low / step);
    return (Axis){low, fmax(step * ceil(high / step), low + step), step};
}

static double place(Axis axis, double value, double start, double end) {
    return start + (end - start) * (value - axis.low) / (axis.high - axis.low);
}

static void draw_axes(Axis x, Axis y, Text *out) {
    for (int i = 0; i <= lround((y.high - y.low) / y.step); i++) {
        double at = place(y, y.low + i * y.step, BOTTOM, TOP);
        text_printf(
            out,
            "<path d='M%d %.1fH%d' stroke='#d5dbe3'/><text x='%d' y='%.1f' text-anchor='end'>%g</text>\n",
            LEFT, at, RIGHT, LEFT - 8, at + 4, y.low + i * y.step);
    }
    for (int i = 0; i <= lround(x.high / x.step); i++)
        text_printf(out, "<text x='%.1f' y='%d' text-anchor='middle'>%.0f</text>\n",
                    place(x, i * x.step, LEFT, RIGHT), BOTTOM + 18, i * x.step);
}

static void draw_series(const Point *points, Series series, Axis x, Axis y, Text *out) {
    static const char *const colours[] = {"#3b74c9", "#e58a2f"}, *const names[] = {"training loss",
                                                                                   "evaluation loss"};
    Text line = {0};
    for (const Point *p = points; p < points + CURVE_POINTS; p++)
        if (p->count > 0)
            text_printf(&line, "%c%.1f %.1fh0", line.length ? 'L' : 'M',
                        place(x, p->steps / p->count, LEFT, RIGHT), place(y, p->sum / p->count, BOTTOM, TOP));
    if (line.length)
        text_printf(out,
                    "<path d='%s' fill='none' stroke='%s' stroke-width='2' stroke-linecap='round' "
                    "stroke-linejoin='round'/>\n"
                    "<text x='%d' y='24' fill='%s' font-weight='bold'>%s</text>\n",
                    line.data, colours[series], LEFT + 130 * (int)series, colours[series], names[series]);
    text_free(&line);
}

void curve_as_svg(const Curve *curve, Text *out) {
    double last = 0, low = INFINITY, high = -INFINITY;
    for (int i = 0; i < CURVE_SERIES * CURVE_POINTS; i++) {
        Point point = curve->points[i / CURVE_POINTS][i % CURVE_POINTS];
        if (point.count == 0) continue;
        last = fmax(last, point.steps / point.count);
        low = fmin(low, point.sum / point.count);
        high = fmax(high, point.sum / point.count);
    }
    Axis x = axis_over(0, last, 1), y = last > 0 ? axis_over(low, high, 1e-12) : (Axis){0, 1, 1};
    text_printf(
        out,
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 %d %d' font-family='sans-serif' font-size='12' "
        "fill='#5d6b7c'>\n"
        "<rect width='100%%' height='100%%' fill='white'/>\n<text x='%d' y='%d' text-anchor='middle'>step",
        WIDTH, HEIGHT, (LEFT + RIGHT) / 2, HEIGHT - 8);
    if (curve->doublings)
        text_printf(out, " (each point is the mean of %" PRId64 ")", INT64_C(1) << curve->doublings);
    text_put(out, "</text>\n");
    draw_axes(x, y, out);
    for (Series series = 0; series < CURVE_SERIES; series++)
        draw_series(curve->points[series], series, x, y, out);
    text_put(out, "</svg>\n");
}

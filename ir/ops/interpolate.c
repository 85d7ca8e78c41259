// Resizes every axis after the batch and the channels, one at a time.
#include <math.h>

#include "ir/ops/rules.h"
#include "ir/ops/windows.h"

enum { SIZE, SCALE_FACTOR, MODE, ALIGN_CORNERS, RECOMPUTE_SCALE_FACTOR, ANTIALIAS };
typedef enum { NEAREST, NEAREST_EXACT, AREA, LINEAR, BILINEAR, TRILINEAR, BICUBIC } Mode;
static const char *const modes[] = {"nearest",  "nearest-exact", "area",    "linear",
                                    "bilinear", "trilinear",     "bicubic", NULL};
enum { FIRST_RESIZED_AXIS = 2, MOST_RESIZED_AXES = 3 };

typedef struct {
    Mode mode;
    bool aligns_corners;
    int64_t from, to;
    double step; // in the input, from one element of the result to the next
} Resize;

// Keys's cubic, whose slope at 1 is `a`.
static double cubic(double distance, double a) {
    double x = fabs(distance);
    if (x >= 2) return 0;
    return x <= 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;
}

static double tent(double distance) { return fmax(1 - fabs(distance), 0); }
static int64_t inside(const Resize *r, int64_t source) { return min64(max64(source, 0), r->from - 1); }

// In f32, as in PyTorch, since the last bit can decide which element is nearest.
static void add_nearest(Windows *windows, const Resize *r, int64_t row) {
    float place =
        r->mode == NEAREST ? (float)row * (float)r->step : (float)(((double)row + 0.5) * (float)r->step);
    add_tap(windows, row, inside(r, (int64_t)place), 1);
}

// Beyond its ends, the input repeats them.
static void add_neighbours(Windows *windows, const Resize *r, int64_t row) {
    double place = r->aligns_corners ? r->step * (double)row : r->step * ((double)row + 0.5) - 0.5;
    int64_t below = (int64_t)floor(place), reach = r->mode == BICUBIC ? 2 : 1;
    for (int64_t source = below + 1 - reach; source <= below + reach; source++) {
        double distance = (double)source - place;
        add_tap(windows, row, inside(r, source),
                r->mode == BICUBIC ? cubic(distance, -0.75) : tent(distance));
    }
}

static double filter_reach(const Resize *r) { return (r->mode == BICUBIC ? 2 : 1) * fmax(r->step, 1); }

static double filter_weight(const Resize *r, int64_t source, double centre) {
    double distance = ((double)source + 0.5 - centre) / fmax(r->step, 1);
    return r->mode == BICUBIC ? cubic(distance, -0.5) : tent(distance);
}

// With antialiasing the filter widens as the image shrinks, and stops at its ends.
static void add_filtered(Windows *windows, const Resize *r, int64_t row) {
    double centre = r->step * ((double)row + 0.5), total = 0;
    int64_t first = max64((int64_t)(centre - filter_reach(r) + 0.5), 0);
    int64_t end = min64((int64_t)(centre + filter_reach(r) + 0.5), r->from);
    for (int64_t source = first; source < end; source++) total += filter_weight(r, source, centre);
    for (int64_t source = first; source < end && total != 0; source++)
        add_tap(windows, row, source, filter_weight(r, source, centre) / total);
}

static bool resize_windows(Builder *b, const Node *x, int axis, const Resize *r, bool antialiases,
                           Windows *windows) {
    if (r->mode == AREA) return adaptive_windows(b, x, axis, r->to, windows);
    bool picks = r->mode == NEAREST || r->mode == NEAREST_EXACT;
    double taps = picks ? 1 : antialiases ? 2 * ceil(filter_reach(r)) + 1 : r->mode == BICUBIC ? 4 : 2;
    if (!windows_new(b, x, axis, r->to, (int64_t)fmin(taps, (double)r->from), windows)) return false;
    for (int64_t row = 0; row < r->to; row++)
        (picks ? add_nearest : antialiases ? add_filtered : add_neighbours)(windows, r, row);
    return true;
}

static bool check_settings(Builder *b, const Call *call, int axes) {
    static const int axes_of[] = {[LINEAR] = 1, [BILINEAR] = 2, [TRILINEAR] = 3, [BICUBIC] = 2};
    const Attr *attrs = call->attrs, *factors = &attrs[SCALE_FACTOR];
    Mode mode = (Mode)attrs[MODE].i;
    if (axes < 1 || axes > MOST_RESIZED_AXES || (axes_of[mode] && axes_of[mode] != axes))
        return REJECT(b, "the mode %s cannot take %d axes after the batch and the channels", modes[mode],
                      axes);
    if (attrs[SIZE].given == factors->given) return REJECT(b, "give either size or scale_factor");
    if (factors->given && factors->count != 1 && factors->count != axes)
        return REJECT(b, "scale_factor must be one number, or a list of %d", axes);
    if (attrs[ALIGN_CORNERS].i && mode < LINEAR)
        return REJECT(b, "align_corners is for the linear and cubic modes");
    return !attrs[ANTIALIAS].i || mode == BILINEAR || mode == BICUBIC ||
           REJECT(b, "antialias is for the modes bilinear and bicubic");
}

static bool read_resize(Builder *b, const Call *call, int axis, int64_t size, Resize *r) {
    const Attr *attrs = call->attrs, *factors = &attrs[SCALE_FACTOR];
    *r = (Resize){(Mode)attrs[MODE].i, attrs[ALIGN_CORNERS].i, call->in[0]->shape.dims[axis], size};
    double factor = factors->given ? factors->numbers[(axis - FIRST_RESIZED_AXIS) % factors->count] : 0;
    double length = factors->given ? floor((double)r->from * factor) : (double)size;
    if (!r->from || !(length >= 1 && length <= INT32_MAX))
        return REJECT(b, "cannot resize dim %d from %" PRId64 " to %g", axis, r->from, length);
    r->to = (int64_t)length;
    if (r->aligns_corners)
        r->step = r->to > 1 ? (double)(r->from - 1) / (double)(r->to - 1) : 0;
    else
        r->step =
            factors->given && !attrs[RECOMPUTE_SCALE_FACTOR].i ? 1 / factor : (double)r->from / (double)r->to;
    return true;
}

static Node *lower_interpolate(Builder *b, const Call *call) {
    Node *x = call->in[0];
    int axes = x->shape.rank - FIRST_RESIZED_AXIS;
    int64_t sizes[MOST_RESIZED_AXES];
    if (!check_settings(b, call, axes) || !read_per_axis(b, call, SIZE, axes, 1, sizes))
        return &b->placeholder;
    for (int axis = x->shape.rank - 1; axis >= FIRST_RESIZED_AXIS && !builder_failed(b); axis--) {
        Resize r;
        Windows windows;
        if (!read_resize(b, call, axis, sizes[axis - FIRST_RESIZED_AXIS], &r)) break;
        bool stays = r.from == r.to && (r.step == 1 || r.mode != BICUBIC);
        if (!stays && resize_windows(b, x, axis, &r, call->attrs[ANTIALIAS].i, &windows))
            x = ir_window_sum(b, x, &windows);
    }
    return builder_failed(b) ? &b->placeholder : x;
}

static const Op op_interpolate = {"interpolate",
                                  TAKES({"size", ATTR_INTS}, {"scale_factor", ATTR_NUMBERS},
                                        {"mode", ATTR_WORD, .words = modes}, {"align_corners", ATTR_BOOL},
                                        {"recompute_scale_factor", ATTR_BOOL}, {"antialias", ATTR_BOOL}),
                                  .operands = "x", .promotion = PROMOTE_TO_FLOAT, .lower = lower_interpolate};

const Op *const interpolate_ops[] = {&op_interpolate, NULL};

// Pooling over the last one, two or three axes. A box's maximum or mean is taken an axis at a time, from the
// last, so that a tie goes to the first element in row-major order, as in PyTorch.
#include <string.h>

#include "ir/ops/rules.h"
#include "ir/ops/windows.h"

enum { MOST_POOLED_AXES = 3 };
enum { KERNEL_SIZE, STRIDE, PADDING, CEIL_MODE };
enum { DILATION = CEIL_MODE + 1 };                            // of max pooling
enum { COUNT_INCLUDE_PAD = CEIL_MODE + 1, DIVISOR_OVERRIDE }; // of average pooling
enum { OUTPUT_SIZE };                                         // of adaptive pooling

typedef struct {
    int axes;
    Windows along[MOST_POOLED_AXES];
} Pooling;

// Its name ends in "1d", "2d" or "3d".
static int pooled_axes(const Op *op) { return op->name[strlen(op->name) - 2] - '0'; }

static bool check_input(Builder *b, const Node *x, int axes) {
    if (x->shape.rank != axes + 1 && x->shape.rank != axes + 2)
        return REJECT(b, "the input must have channels and %d more ax%s, with or without a batch before them",
                      axes, axes == 1 ? "is" : "es");
    return shape_span(x->shape, x->shape.rank - axes, x->shape.rank) ||
           REJECT(b, "cannot pool an empty axis");
}

// Sliding windows

typedef struct {
    int64_t kernel, stride, dilation, before, after;
    bool rounds_up;
} Slide;

// A last window may overhang, but never starts in the padding.
static int64_t slide_count(Slide s, int64_t length) {
    int64_t room =
        length + s.before + s.after - (s.kernel - 1) * s.dilation - 1 + (s.rounds_up ? s.stride - 1 : 0);
    int64_t count = room < 0 ? 0 : room / s.stride + 1;
    return s.rounds_up && (count - 1) * s.stride >= length + s.before ? count - 1 : count;
}

typedef enum { NO_DIVISOR, DIVIDE_BY_ELEMENTS, DIVIDE_WITH_PADDING } Divisor;

static bool slide_windows(Builder *b, const Node *x, int axis, Slide s, Divisor divisor, Windows *windows) {
    int64_t length = x->shape.dims[axis], count = slide_count(s, length);
    if (count < 1) return REJECT(b, "the kernel is larger than the padded input");
    if (!windows_new(b, x, axis, count, min64(s.kernel, length), windows)) return false;
    for (int64_t row = 0; row < count; row++) {
        int64_t start = row * s.stride - s.before;
        int64_t first = ceil_div(max64(-start, 0), s.dilation);
        int64_t end = min64(s.kernel, ceil_div(max64(length - start, 0), s.dilation));
        if (first >= end) return REJECT(b, "the padding is so wide that a window holds nothing else");
        int64_t size =
            divisor == DIVIDE_BY_ELEMENTS ? end - first : min64(s.kernel, length + s.after - start);
        for (int64_t tap = first; tap < end; tap++)
            add_tap(windows, row, start + tap * s.dilation, divisor == NO_DIVISOR ? 1 : 1 / (double)size);
    }
    return true;
}

// Twice as many numbers give what comes before and after each axis.
static bool read_padding(Builder *b, const Call *call, int axes, int64_t *sides) {
    if (call->attrs[PADDING].count == 2 * axes) return read_per_axis(b, call, PADDING, 2 * axes, 0, sides);
    int64_t both[MOST_POOLED_AXES];
    if (!read_per_axis(b, call, PADDING, axes, 0, both)) return false;
    for (int i = 0; i < 2 * axes; i++) sides[i] = both[i / 2];
    return true;
}

static bool read_slides(Builder *b, const Call *call, bool dilates, Divisor divisor, Pooling *pooling) {
    const Node *x = call->in[0];
    int axes = pooling->axes = pooled_axes(call->op);
    int64_t kernel[MOST_POOLED_AXES], stride[MOST_POOLED_AXES], dilation[MOST_POOLED_AXES] = {1, 1, 1};
    int64_t sides[MOST_POOLED_AXES][2];
    if (!check_input(b, x, axes) || !read_per_axis(b, call, KERNEL_SIZE, axes, 1, kernel) ||
        !read_per_axis(b, call, call->attrs[STRIDE].count ? STRIDE : KERNEL_SIZE, axes, 1, stride) ||
        !read_padding(b, call, axes, (int64_t *)sides) ||
        (dilates && !read_per_axis(b, call, DILATION, axes, 1, dilation)))
        return false;
    for (int i = 0; i < axes; i++) {
        Slide slide = {kernel[i], stride[i], dilation[i], sides[i][0], sides[i][1], call->attrs[CEIL_MODE].i};
        if (!slide_windows(b, x, x->shape.rank - axes + i, slide, divisor, &pooling->along[i])) return false;
    }
    return true;
}

// Adaptive windows

bool adaptive_windows(Builder *b, const Node *x, int axis, int64_t count, Windows *windows) {
    int64_t length = x->shape.dims[axis],
            longest = length % count ? min64(length / count + 2, length) : length / count;
    if (!windows_new(b, x, axis, count, longest, windows)) return false;
    for (int64_t row = 0; row < count; row++) {
        int64_t start = row * length / count, end = ceil_div((row + 1) * length, count);
        for (int64_t source = start; source < end; source++)
            add_tap(windows, row, source, 1 / (double)(end - start));
    }
    return true;
}

static bool read_adaptive(Builder *b, const Call *call, Pooling *pooling) {
    const Node *x = call->in[0];
    int axes = pooling->axes = pooled_axes(call->op);
    int64_t counts[MOST_POOLED_AXES];
    if (!check_input(b, x, axes) || !read_per_axis(b, call, OUTPUT_SIZE, axes, 1, counts)) return false;
    for (int i = 0; i < axes; i++)
        if (!adaptive_windows(b, x, x->shape.rank - axes + i, counts[i], &pooling->along[i])) return false;
    return true;
}

// The ops

static Node *averages(Builder *b, Node *x, const Pooling *pooling) {
    for (int i = pooling->axes - 1; i >= 0; i--) x = ir_window_sum(b, x, &pooling->along[i]);
    return x;
}

// The second result is each maximum's place among the pooled axes, in row-major order.
static Node *maxima(Builder *b, const Call *call, const Pooling *pooling) {
    Node *x = call->in[0], *places = NULL;
    for (int i = pooling->axes - 1; i >= 0; i--) {
        int axis = pooling->along[i].axis;
        x = ir_window_max(b, x, &pooling->along[i]);
        if (!call->result) continue;
        Node *own = ir_window_argmax(b, x);
        Node *start = ir_with(b, &op_mul, ir_cast(b, own, I64),
                              shape_span(call->in[0]->shape, axis + 1, x->shape.rank));
        places = places ? ir_add(b, start, ir_gather(b, places, own, axis)) : start;
    }
    return call->result ? places : x;
}

static Node *lower_max_pool(Builder *b, const Call *call) {
    Pooling pooling;
    return read_slides(b, call, true, NO_DIVISOR, &pooling) ? maxima(b, call, &pooling) : &b->placeholder;
}

static Node *lower_avg_pool(Builder *b, const Call *call) {
    const Attr *override = &call->attrs[DIVISOR_OVERRIDE];
    Divisor divisor = call->attrs[COUNT_INCLUDE_PAD].i ? DIVIDE_WITH_PADDING : DIVIDE_BY_ELEMENTS;
    Pooling pooling;
    if (override->given && !override->i) return reject(b, "divisor_override must not be 0");
    if (!read_slides(b, call, false, override->given ? NO_DIVISOR : divisor, &pooling))
        return &b->placeholder;
    Node *y = averages(b, call->in[0], &pooling);
    return override->given ? ir_with(b, &op_div, y, override->i) : y;
}

static Node *lower_adaptive_max_pool(Builder *b, const Call *call) {
    Pooling pooling;
    return read_adaptive(b, call, &pooling) ? maxima(b, call, &pooling) : &b->placeholder;
}

// Pooling to one element, as a classifier does, is a plain mean.
static Node *lower_adaptive_avg_pool(Builder *b, const Call *call) {
    Pooling pooling = {0};
    if (!read_adaptive(b, call, &pooling)) return &b->placeholder;
    Axes whole = 0;
    for (int i = 0; i < pooling.axes; i++)
        whole |= pooling.along[i].rows == 1 ? axis_bit(pooling.along[i].axis) : 0;
    Node *x = whole ? ir_mean(b, call->in[0], whole) : call->in[0];
    for (int i = pooling.axes - 1; i >= 0 && !builder_failed(b); i--) {
        const Windows *windows = &pooling.along[i];
        if (windows->rows != x->shape.dims[windows->axis]) x = ir_window_sum(b, x, windows);
    }
    return x;
}

static int64_t values_and_places(const Call *call) { return 2; }

#define SLIDE_ATTRS                                                                                          \
    {"kernel_size", ATTR_INTS, .required = true}, {"stride", ATTR_INTS}, {"padding", ATTR_INTS}, {           \
        "ceil_mode", ATTR_BOOL                                                                               \
    }
#define POOL(op_name, lowering) op_name, .operands = "x", .promotion = PROMOTE_TO_FLOAT, .lower = (lowering)
#define WITH_PLACES .result_count = values_and_places, .optional_results = true
#define OUTPUT_SIZE_ATTR TAKES({"output_size", ATTR_INTS, .required = true})

#define MAX_POOL(op_name)                                                                                    \
    { POOL(op_name, lower_max_pool), TAKES(SLIDE_ATTRS, {"dilation", ATTR_INTS}), WITH_PLACES }
#define AVG_POOL(op_name)                                                                                    \
    {                                                                                                        \
        POOL(op_name, lower_avg_pool), TAKES(SLIDE_ATTRS, {"count_include_pad", ATTR_BOOL, true},            \
                                             {"divisor_override", .computed = true})                         \
    }
#define ADAPTIVE_MAX_POOL(op_name)                                                                           \
    { POOL(op_name, lower_adaptive_max_pool), OUTPUT_SIZE_ATTR, WITH_PLACES }
#define ADAPTIVE_AVG_POOL(op_name)                                                                           \
    { POOL(op_name, lower_adaptive_avg_pool), OUTPUT_SIZE_ATTR }
#define IN_EACH_RANK(POOLING, stem)                                                                          \
    &(const Op)POOLING(stem "1d"), &(const Op)POOLING(stem "2d"), &(const Op)POOLING(stem "3d")

const Op *const pooling_ops[] = {IN_EACH_RANK(MAX_POOL, "max_pool"), IN_EACH_RANK(AVG_POOL, "avg_pool"),
                                 IN_EACH_RANK(ADAPTIVE_MAX_POOL, "adaptive_max_pool"),
                                 IN_EACH_RANK(ADAPTIVE_AVG_POOL, "adaptive_avg_pool"), NULL};

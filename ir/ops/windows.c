// Sums and maxima over windows. A tap is a gather, so it floats into its reader and no window is stored. So
// is a tap of the gradient, whose table lists the windows that each element is in.
#include "ir/ops/windows.h"

#include <math.h>

#include "ir/ops/rules.h"

enum { WINDOWS_DIM, WINDOWS_TAPS, WINDOWS_SOURCES, WINDOWS_WEIGHTS };
enum {
    MOST_UNROLLED_TAPS = 8,  // more become an axis, and are reduced
    LARGEST_TABLE = 1 << 24, // which also keeps each position exact in f32
};

bool windows_new(Builder *b, const Node *x, int axis, int64_t rows, int64_t taps, Windows *windows) {
    taps = max64(taps, 1);
    if ((double)rows * (double)taps > LARGEST_TABLE || x->shape.dims[axis] > LARGEST_TABLE)
        return REJECT(b, "along dim %d, the input or all its windows together have over %d elements", axis,
                      LARGEST_TABLE);
    Arena *arena = &b->graph->arena;
    *windows = (Windows){axis, rows, taps, NEW_ARRAY(arena, double, rows *taps),
                         NEW_ARRAY(arena, double, rows *taps)};
    for (int64_t i = 0; i < rows * taps; i++) windows->sources[i] = NO_TAP;
    return true;
}

static int64_t taps_in_row(const Windows *w, int64_t row) {
    int64_t low = 0, high = w->taps;
    while (low < high) {
        int64_t middle = (low + high) / 2;
        if (w->sources[row * w->taps + middle] == NO_TAP)
            high = middle;
        else
            low = middle + 1;
    }
    return low;
}

// Callers give a row's sources in order, so only the last can repeat.
void add_tap(Windows *w, int64_t row, int64_t source, double weight) {
    if (weight == 0) return;
    int64_t tap = taps_in_row(w, row);
    if (tap && w->sources[row * w->taps + tap - 1] == (double)source) tap--;
    INVARIANT(tap < w->taps);
    w->sources[row * w->taps + tap] = (double)source;
    w->weights[row * w->taps + tap] += weight;
}

static Windows windows_of(const Node *y) {
    const Attr *sources = &y->attrs[WINDOWS_SOURCES];
    int64_t taps = y->attrs[WINDOWS_TAPS].i;
    return (Windows){node_axis(y), sources->count / taps, taps, (double *)sources->numbers,
                     (double *)y->attrs[WINDOWS_WEIGHTS].numbers};
}

// For each element of the operand, the windows that it is in.
static bool transpose_windows(Builder *b, const Node *y, Windows *transposed) {
    const Windows w = windows_of(y);
    int64_t length = y->in[0]->shape.dims[w.axis], most = 0,
            *counts = NEW_ARRAY(&b->graph->arena, int64_t, length);
    for (int64_t i = 0; i < w.rows * w.taps; i++)
        if (w.sources[i] != NO_TAP) most = max64(most, ++counts[(int64_t)w.sources[i]]);
    if (!windows_new(b, y, w.axis, length, most, transposed)) return false;
    for (int64_t i = 0; i < w.rows * w.taps; i++)
        if (w.sources[i] != NO_TAP) add_tap(transposed, (int64_t)w.sources[i], i / w.taps, w.weights[i]);
    return true;
}

static Node *emit_windows(Builder *b, const Op *op, Node *x, const Windows *w) {
    int count = (int)(w->rows * w->taps);
    Attr sources = {.given = true, .count = count, .numbers = w->sources};
    Attr weights = {.given = true, .count = count, .numbers = w->weights};
    return emit(b, (Call){op, OPERANDS(x), ATTRS(int_attr(w->axis), int_attr(w->taps), sources, weights)});
}

static bool infer_windows(Builder *b, Node *y) {
    const Attr *sources = &y->attrs[WINDOWS_SOURCES];
    const Node *x = y->in[0];
    int64_t taps = y->attrs[WINDOWS_TAPS].i, axis = y->attrs[WINDOWS_DIM].i;
    bool fits = x->dtype == F32 && axis >= 0 && axis < x->shape.rank && taps > 0 &&
                sources->count % taps == 0 && sources->count == y->attrs[WINDOWS_WEIGHTS].count;
    for (int i = 0; fits && i < sources->count; i++)
        fits = sources->numbers[i] >= NO_TAP && sources->numbers[i] < (double)x->shape.dims[axis] &&
               sources->numbers[i] == floor(sources->numbers[i]);
    return fits ? set_type(y, F32, shape_with(x->shape, (int)axis, sources->count / taps))
                : REJECT(b, "the windows do not fit the operand");
}

// Taps

// One tap of every window, or if there are many, all of them, window after window.
typedef struct {
    const Windows *windows;
    int64_t first, step, count; // of the table's entries
    Shape shape;                // of what they read
} Taps;

// Those entries of a table, along the windows' axis.
static Node *entries(Builder *b, const Taps *taps, const double *table, double least) {
    double *values = NEW_ARRAY(&b->graph->arena, double, taps->count);
    bool are_equal = true;
    for (int64_t i = 0; i < taps->count; i++) {
        values[i] = fmax(table[taps->first + i * taps->step], least);
        are_equal &= values[i] == values[0];
    }
    if (are_equal) return ir_full(b, SCALAR_SHAPE, F32, taps->count ? values[0] : 0);
    Shape shape = SHAPE(taps->count);
    for (int axis = taps->windows->axis + 1; axis < taps->shape.rank; axis++)
        shape = shape_insert(shape, 1, 1);
    return ir_reshape(b, ir_constant(b, values, (int)taps->count), shape);
}

static Node *sources_of(Builder *b, const Taps *taps) {
    return entries(b, taps, taps->windows->sources, NO_TAP);
}

// A missing tap reads the first element.
static Node *read_taps(Builder *b, const Taps *taps, Node *x) {
    Node *index = ir_cast(b, entries(b, taps, taps->windows->sources, 0), I32);
    return ir_gather(b, x, ir_broadcast(b, index, taps->shape), taps->windows->axis);
}

static Node *unless_missing(Builder *b, const Taps *taps, Node *value, double otherwise) {
    bool has_missing = false;
    for (int64_t i = 0; i < taps->count; i++)
        has_missing |= taps->windows->sources[taps->first + i * taps->step] == NO_TAP;
    if (!has_missing) return value;
    return ir_where(b, ir_with(b, &op_eq, sources_of(b, taps), NO_TAP), ir_like(b, value, otherwise), value);
}

// Something that has one element for each window, beside those taps.
static Node *beside_taps(Builder *b, const Taps *taps, Node *x) {
    const Windows *w = taps->windows;
    if (taps->count == w->rows) return x;
    Node *repeated = ir_broadcast(b, ir_reshape(b, x, shape_insert(x->shape, w->axis + 1, 1)),
                                  shape_insert(x->shape, w->axis + 1, w->taps));
    return ir_reshape(b, repeated, taps->shape);
}

// What a tap adds to its window, from the tensors `in`. The first is the one that the taps read.
typedef Node *Term(Builder *b, const Taps *taps, Node *const *in);

static Node *join_taps(Builder *b, const Op *reduction, const Windows *w, Term *term, Node *const *in) {
    Shape result = shape_with(in[0]->shape, w->axis, w->rows);
    if (w->taps > MOST_UNROLLED_TAPS) {
        Taps all = {w, 0, 1, w->rows * w->taps, shape_with(result, w->axis, w->rows * w->taps)};
        Node *terms = ir_reshape(b, term(b, &all, in), shape_insert(result, w->axis + 1, w->taps));
        return ir_reshape(b, ir_reduce(b, reduction, terms, axis_bit(w->axis + 1)), result);
    }
    Node *joined = NULL;
    for (int64_t tap = 0; tap < w->taps; tap++) {
        Node *next = term(b, &(Taps){w, tap, w->taps, w->rows, result}, in);
        joined = joined ? ir_binary(b, reduction->combine, joined, next) : next;
    }
    return joined;
}

#define WINDOWS(op_name)                                                                                     \
    op_name, TAKES({"dim"}, {"taps"}, {"sources", ATTR_NUMBERS}, {"weights", ATTR_NUMBERS}),                 \
        .operands = "x", .infer = infer_windows, .mixes_elements = true

// window_sum

static Node *weighted(Builder *b, const Taps *taps, Node *const *in) {
    Node *weights = entries(b, taps, taps->windows->weights, -INFINITY);
    return unless_missing(b, taps, ir_mul(b, read_taps(b, taps, in[0]), weights), 0);
}

static Node *decompose_sum(Builder *b, const Node *y) {
    Windows w = windows_of(y);
    return join_taps(b, &op_sum, &w, weighted, y->in);
}

static Node *sum_gradient(Builder *b, Node *y, Node *g, int operand) {
    Windows transposed;
    return transpose_windows(b, y, &transposed) ? ir_window_sum(b, g, &transposed) : &b->placeholder;
}

static const Op op_window_sum = {WINDOWS("window_sum"), .gradient = sum_gradient, .decompose = decompose_sum};

Node *ir_window_sum(Builder *b, Node *x, const Windows *windows) {
    return emit_windows(b, &op_window_sum, x, windows);
}

// window_max

static Node *candidate(Builder *b, const Taps *taps, Node *const *in) {
    return unless_missing(b, taps, read_taps(b, taps, in[0]), -INFINITY);
}

static Node *decompose_max(Builder *b, const Node *y) {
    Windows w = windows_of(y);
    return join_taps(b, &op_amax, &w, candidate, y->in);
}

// `in` is the operand and the maxima.
static Node *place_if_largest(Builder *b, const Taps *taps, Node *const *in) {
    Node *x = read_taps(b, taps, in[0]);
    Node *is_largest = ir_binary(b, &op_or, ir_binary(b, &op_eq, x, beside_taps(b, taps, in[1])),
                                 ir_binary(b, &op_ne, x, x));
    Node *place = ir_where(b, is_largest, sources_of(b, taps), ir_like(b, x, INFINITY));
    return unless_missing(b, taps, place, INFINITY);
}

Node *ir_window_argmax(Builder *b, const Node *window_max) {
    if (builder_failed(b)) return &b->placeholder;
    Windows w = windows_of(window_max);
    Node *in[] = {window_max->in[0], (Node *)window_max};
    return ir_cast(b, join_taps(b, &op_amin, &w, place_if_largest, in), I32);
}

// `in` is the maxima's gradient, their places, and each element's own.
static Node *gradient_if_chosen(Builder *b, const Taps *taps, Node *const *in) {
    Node *is_chosen = ir_binary(b, &op_eq, read_taps(b, taps, in[1]), beside_taps(b, taps, in[2]));
    return unless_missing(b, taps, ir_keep_if(b, is_chosen, read_taps(b, taps, in[0])), 0);
}

static Node *max_gradient(Builder *b, Node *y, Node *g, int operand) {
    Windows transposed;
    if (!transpose_windows(b, y, &transposed)) return &b->placeholder;
    Node *own_places = ir_cast(b, ir_coordinates(b, y->in[0]->shape, transposed.axis), I32);
    return join_taps(b, &op_sum, &transposed, gradient_if_chosen,
                     (Node *[]){g, ir_window_argmax(b, y), own_places});
}

static const Op op_window_max = {WINDOWS("window_max"), .gradient = max_gradient, .decompose = decompose_max};

Node *ir_window_max(Builder *b, Node *x, const Windows *windows) {
    return emit_windows(b, &op_window_max, x, windows);
}

bool read_per_axis(Builder *b, const Call *call, int which, int count, int64_t least, int64_t *values) {
    const Attr *attr = &call->attrs[which];
    bool valid = !attr->given || attr->count == 1 || attr->count == count;
    for (int i = 0; valid && i < count; i++) {
        values[i] = attr->given ? attr->ints[i % attr->count] : least;
        valid = values[i] >= least && values[i] <= LARGEST_TABLE;
    }
    return valid || REJECT(b, "%s must be one number, or a list of %d, from %" PRId64 " to %d",
                           call->op->attrs[which].name, count, least, LARGEST_TABLE);
}

const Op *const window_ops[] = {&op_window_sum, &op_window_max, NULL};

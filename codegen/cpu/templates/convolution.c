// Convolutions as matrix products, whose rows are windows. A thread gathers a block of those as it needs
// them, and the transpose folds each strip of them into the image while it is in L1.
#include "convolution.h"

#include "matrix.h"

// Where a window's first tap lies, which may be in the padding.
typedef struct {
    i64 example, at[WINDOW_AXES];
} Corner;

// Where a product goes.
typedef struct {
    const ConvolutionShape *shape;
    float *to;
    i64 row_stride;
    i64 first_window; // this and the next are for folding
    Range owned;      // positions, over the whole batch
} Destination;

typedef struct {
    const ConvolutionCall *call;
    void *const *args;
    float *gathered, *for_matmul;
    i64 group;
} Task;

static Corner corner_of(const ConvolutionShape *s, i64 window) {
    Corner corner;
    for (int i = INNER; i >= OUTER; window /= s->axes[i--].windows)
        corner.at[i] = window % s->axes[i].windows * s->axes[i].stride - s->axes[i].padding;
    corner.example = window;
    return corner;
}

INLINE void advance_corner(const ConvolutionShape *s, Corner *corner) {
    for (int i = INNER; i >= OUTER; i--) {
        const WindowAxis *axis = &s->axes[i];
        corner->at[i] += axis->stride;
        if (corner->at[i] < axis->windows * axis->stride - axis->padding) return;
        corner->at[i] = -axis->padding;
    }
    corner->example++;
}

// How far a tap is from its window's corner.
static Corner offset_of(const ConvolutionShape *s, i64 tap) {
    Corner offset = {0};
    for (int i = INNER; i >= OUTER; tap /= s->axes[i--].taps)
        offset.at[i] = tap % s->axes[i].taps * s->axes[i].dilation;
    return offset;
}

// In the whole batch, or -1 in the padding.
INLINE i64 position_of(const ConvolutionShape *s, const Corner *corner, const Corner *offset) {
    i64 position = corner->example;
    UNROLLED for (int i = OUTER; i <= INNER; i++) {
        const i64 at = corner->at[i] + offset->at[i];
        if ((u64)at >= (u64)s->axes[i].positions) return -1;
        position = position * s->axes[i].positions + at;
    }
    return position;
}

// One part of each window: `count` taps that are neighbours along a line of the image.
static void gather_taps(const Task *t, Range windows, i64 tap, i64 count, char *to, i64 to_row) {
    const ConvolutionShape *s = &t->call->shape;
    const i64 bytes = bytes_of(s->formats[CONV_IMAGE], s->inputs), width = s->axes[INNER].positions;
    const char *image = (const char *)t->args[CONV_IMAGE] + t->group * bytes;
    const Corner first = offset_of(s, tap);
    Corner corner = corner_of(s, windows.first), offset = first;
    for (i64 window = windows.first; window < windows.end;
         window++, to += to_row, advance_corner(s, &corner)) {
        const i64 left = corner.at[INNER] + first.at[INNER], skipped = larger(-left, 0);
        offset.at[INNER] = first.at[INNER] + skipped;
        const i64 position = position_of(s, &corner, &offset);
        const i64 inside = position < 0 ? 0 : smaller(count, width - left) - skipped;
        if (inside < count) __builtin_memset(to, 0, count * bytes);
        if (inside > 0)
            __builtin_memcpy(to + skipped * bytes, image + position * s->groups * bytes, inside * bytes);
    }
}

static Matrix gather_windows(const Task *t, Range windows, Range taps) {
    const ConvolutionShape *s = &t->call->shape;
    const WindowAxis *inner = &s->axes[INNER];
    const Format format = s->formats[CONV_IMAGE];
    const i64 columns = (taps.end - taps.first) * s->inputs;
    const int lines_are_contiguous = s->groups == 1 && inner->dilation == 1;
    for (i64 tap = taps.first, count; tap < taps.end; tap += count) {
        count = lines_are_contiguous ? smaller(inner->taps - tap % inner->taps, taps.end - tap) : 1;
        gather_taps(t, windows, tap, count,
                    (char *)t->gathered + bytes_of(format, (tap - taps.first) * s->inputs),
                    bytes_of(format, columns));
    }
    return (Matrix){t->gathered, format, {columns, 1}};
}

// [outputs, taps * inputs]
static Matrix weights_of(const Task *t) {
    const ConvolutionShape *s = &t->call->shape;
    const i64 depth = s->taps * s->inputs;
    return (Matrix){
        t->args[CONV_WEIGHTS], s->formats[CONV_WEIGHTS], {depth, 1}, t->group * s->outputs * depth};
}

// [windows, outputs]
static Matrix response_from(const Task *t, i64 window) {
    const ConvolutionShape *s = &t->call->shape;
    return (Matrix){t->args[CONV_RESPONSE],
                    s->formats[CONV_RESPONSE],
                    {s->groups * s->outputs, 1},
                    (window * s->groups + t->group) * s->outputs};
}

INLINE void add_floats(float *to, const float *from, i64 count) {
    i64 i = 0;
    for (; i + LANES <= count; i += LANES) store_vector(to + i, load_vector(to + i) + load_vector(from + i));
    for (; i < count; i++) to[i] += from[i];
}

// These three are the matmul's epilogues. Their one argument is a Destination.
static void store_strip(void *const *args, i64 top, i64 bottom, i64 left, i64 right, const float *tile,
                        i64 tile_stride) {
    const Destination *d = args[0];
    for (i64 row = top; row < bottom; row++, tile += tile_stride)
        __builtin_memcpy(d->to + row * d->row_stride + left, tile, (right - left) * sizeof(float));
}

static void add_strip(void *const *args, i64 top, i64 bottom, i64 left, i64 right, const float *tile,
                      i64 tile_stride) {
    const Destination *d = args[0];
    for (i64 row = top; row < bottom; row++, tile += tile_stride)
        add_floats(d->to + row * d->row_stride + left, tile, right - left);
}

static void fold_strip(void *const *args, i64 top, i64 bottom, i64 left, i64 right, const float *tile,
                       i64 tile_stride) {
    const Destination *d = args[0];
    const ConvolutionShape *s = d->shape;
    const Corner first = corner_of(s, d->first_window + top);
    for (i64 column = left, count; column < right; column += count) {
        const i64 input = column % s->inputs;
        const Corner offset = offset_of(s, column / s->inputs);
        Corner corner = first;
        count = smaller(s->inputs - input, right - column);
        for (i64 row = 0; row < bottom - top; row++, advance_corner(s, &corner)) {
            const i64 position = position_of(s, &corner, &offset);
            if (position >= d->owned.first && position < d->owned.end)
                add_floats(d->to + position * d->row_stride + input, tile + row * tile_stride + column - left,
                           count);
        }
    }
}

static void operands_are_in_place(void *const *args, u64 batch, Factors *main, Factors *addend) {}

static void multiply(const Task *t, i64 rows, i64 columns, Factors factors, Body *epilogue, Destination d) {
    const MatmulShape shape = {.batch = 1,
                               .rows = rows,
                               .columns = columns,
                               .block = 1,
                               .multiplier = t->call->multiplier,
                               .main = factors,
                               .operands = operands_are_in_place,
                               .epilogue = epilogue};
    run_matmul(&shape, (void *[]){&d}, 0, 1, t->for_matmul);
}

static void make_response(Task t, int part, int parts) {
    const ConvolutionShape *s = &t.call->shape;
    const i64 windows = s->batch * s->windows, row_stride = s->groups * s->outputs;
    const Range own = share(s->groups * windows, TILE_ROWS, part, parts);
    const i64 block =
        units_in(own.end - own.first, larger(units_in(own.end - own.first, t.call->windows), 1));
    for (i64 at = own.first, count; at < own.end; at += count) {
        const i64 first = at % windows;
        t.group = at / windows;
        count = smaller(smaller(padded(block, TILE_ROWS), own.end - at), windows - first);
        const Factors factors = {s->taps * s->inputs,
                                 gather_windows(&t, (Range){first, first + count}, (Range){0, s->taps}),
                                 transposed(weights_of(&t))};
        float *to = (float *)t.args[CONV_RESPONSE] + first * row_stride + t.group * s->outputs;
        multiply(&t, count, s->outputs, factors, store_strip, (Destination){s, to, row_stride});
    }
}

static void sum_for_taps(const Task *t, i64 piece, Range taps) {
    const ConvolutionShape *s = &t->call->shape;
    const i64 depth = s->taps * s->inputs, columns = (taps.end - taps.first) * s->inputs;
    const Range own = share(s->batch * s->windows, s->axes[INNER].windows, piece, s->pieces);
    float *to = (float *)t->args[CONV_WEIGHTS] + (piece * s->groups + t->group) * s->outputs * depth +
                taps.first * s->inputs;
    for (i64 row = 0; row < s->outputs; row++) __builtin_memset(to + row * depth, 0, columns * sizeof(float));
    for (i64 first = own.first; first < own.end; first += t->call->windows) {
        const Range windows = {first, smaller(first + t->call->windows, own.end)};
        const Factors factors = {windows.end - first, transposed(response_from(t, first)),
                                 gather_windows(t, windows, taps)};
        multiply(t, s->outputs, columns, factors, add_strip, (Destination){s, to, depth});
    }
}

static void make_weights(Task t, int part, int parts) {
    const ConvolutionShape *s = &t.call->shape;
    const i64 tap_blocks = units_in(s->taps, t.call->taps);
    const Range own = share(s->pieces * s->groups * tap_blocks, 1, part, parts);
    for (i64 i = own.first; i < own.end; i++) {
        const i64 tap = i % tap_blocks * t.call->taps;
        t.group = i / tap_blocks % s->groups;
        sum_for_taps(&t, i / tap_blocks / s->groups, (Range){tap, smaller(tap + t.call->taps, s->taps)});
    }
}

// The windows that reach a band. Both are counted along the first axis, through the whole batch.
static Range windows_reaching(const WindowAxis *axis, Range band) {
    const i64 lowest = band.first % axis->positions + axis->padding - (axis->taps - 1) * axis->dilation;
    const i64 highest = (band.end - 1) % axis->positions + axis->padding;
    return (Range){band.first / axis->positions * axis->windows +
                       smaller(units_in(larger(lowest, 0), axis->stride), axis->windows),
                   (band.end - 1) / axis->positions * axis->windows +
                       smaller(highest / axis->stride + 1, axis->windows)};
}

static void fold_into_band(const Task *t, Range band) {
    const ConvolutionShape *s = &t->call->shape;
    const WindowAxis *outer = &s->axes[OUTER];
    const i64 positions_each = s->positions / outer->positions, windows_each = s->windows / outer->windows;
    const Range reaching = windows_reaching(outer, band);
    const Destination d = {.shape = s,
                           .to = (float *)t->args[CONV_IMAGE] + t->group * s->inputs,
                           .row_stride = s->groups * s->inputs,
                           .first_window = reaching.first * windows_each,
                           .owned = {band.first * positions_each, band.end * positions_each}};
    for (i64 position = d.owned.first; position < d.owned.end; position++)
        __builtin_memset(d.to + position * d.row_stride, 0, s->inputs * sizeof(float));
    if (reaching.first >= reaching.end) return;
    multiply(t, (reaching.end - reaching.first) * windows_each, s->taps * s->inputs,
             (Factors){s->outputs, response_from(t, d.first_window), weights_of(t)}, fold_strip, d);
}

static void make_image(Task t, int part, int parts) {
    const ConvolutionShape *s = &t.call->shape;
    const i64 length = s->batch * s->axes[OUTER].positions, band = t.call->band;
    const Range own = share(units_in(length, band) * s->groups, 1, part, parts);
    for (i64 i = own.first; i < own.end; i++) {
        const i64 first = i / s->groups * band;
        t.group = i % s->groups;
        fold_into_band(&t, (Range){first, smaller(first + band, length)});
    }
}

void run_convolution(const ConvolutionCall *call, void *const *args, int part, int parts, float *scratch) {
    static void (*const makers[])(Task, int, int) = {
        [CONV_IMAGE] = make_image, [CONV_WEIGHTS] = make_weights, [CONV_RESPONSE] = make_response};
    const i64 gathered = padded(call->windows * call->taps * call->shape.inputs, WIDEST_LANES);
    makers[call->shape.result]((Task){call, args, scratch, scratch + gathered}, part, parts);
}

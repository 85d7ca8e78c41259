// Convolutions as matrix products, whose rows are windows. A thread gathers a block of those as it needs
// them, and the transpose folds each strip of them into the image while it is in L1.
#include "convolution.h"

#include "convolution_blocking.h"
#include "inner_product.h"
#include "lookahead.h"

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
    float *gathered, *sums, *for_matmul;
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

// It may write up to a vector more.
INLINE void copy_words(char *to, const char *from, i64 bytes) {
    const i64 vector = sizeof(vf32), word = sizeof(float);
    if (bytes % word) {
        __builtin_memcpy(to, from, bytes);
        return;
    }
    for (; bytes >= vector; bytes -= vector, to += vector, from += vector)
        __builtin_memcpy(to, from, sizeof(vf32));
    if (bytes) store_vector((float *)to, read_words(from, bytes / word));
}

// One part of each of `windows` along a line: `count` taps that are neighbours, the first window's from
// `left`.
static void gather_from_line(const ConvolutionShape *s, const char *line, i64 width, i64 left, i64 count,
                             i64 windows, char *to, i64 to_row) {
    const i64 bytes = bytes_of(s->formats[CONV_IMAGE], s->inputs), step = s->groups * bytes;
    const i64 stride = s->axes[INNER].stride;
    for (; windows; windows--, left += stride, to += to_row) {
        if (left >= 0 && left + count <= width) {
            copy_words(to, line + left * step, count * bytes);
            continue;
        }
        const i64 skipped = larger(-left, 0), inside = smaller(count, width - left) - skipped;
        __builtin_memset(to, 0, count * bytes);
        if (inside > 0)
            __builtin_memcpy(to + skipped * bytes, line + (left + skipped) * step, inside * bytes);
    }
}

static void gather_taps(const Task *t, Range windows, i64 tap, i64 count, char *to, i64 to_row) {
    const ConvolutionShape *s = &t->call->shape;
    const i64 bytes = bytes_of(s->formats[CONV_IMAGE], s->inputs), length = s->axes[INNER].windows;
    const char *image = (const char *)t->args[CONV_IMAGE] + t->group * bytes;
    const Corner offset = offset_of(s, tap);
    for (i64 window = windows.first, run; window < windows.end; window += run, to += run * to_row) {
        Corner corner = corner_of(s, window);
        const i64 left = corner.at[INNER] + offset.at[INNER];
        corner.at[INNER] = -offset.at[INNER];
        const i64 start = position_of(s, &corner, &offset);
        run = smaller(length - window % length, windows.end - window);
        const i64 width = start < 0 ? 0 : s->axes[INNER].positions; // a line of padding has no elements
        gather_from_line(s, image + larger(start, 0) * s->groups * bytes, width, left, count, run, to,
                         to_row);
    }
}

static Matrix gather_windows(const Task *t, Range windows, Range taps) {
    const ConvolutionShape *s = &t->call->shape;
    const WindowAxis *inner = &s->axes[INNER];
    const Format format = s->formats[CONV_IMAGE];
    const i64 stride = gathered_stride((taps.end - taps.first) * s->inputs);
    const int lines_are_contiguous = s->groups == 1 && inner->dilation == 1;
    for (i64 tap = taps.first, count; tap < taps.end; tap += count) {
        count = lines_are_contiguous ? smaller(inner->taps - tap % inner->taps, taps.end - tap) : 1;
        gather_taps(t, windows, tap, count,
                    (char *)t->gathered + bytes_of(format, (tap - taps.first) * s->inputs),
                    bytes_of(format, stride));
    }
    return (Matrix){t->gathered, format, {stride, 1}};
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

// These three are the matmul's epilogues. Their first argument is a Destination.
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

static void multiply(const Task *t, i64 rows, i64 columns, Factors factors, Body *epilogue, Destination d) {
    multiply_within(run_matmul, t->call->multiplier, rows, columns, factors,
                    (Delivery){epilogue, &d, d.to, d.row_stride, epilogue == store_strip}, t->for_matmul);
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

// Whether each window is one position, so that the image is the matrix of them.
static int lies_in_windows(const ConvolutionShape *s) {
    int lies = s->inputs % LANES == 0;
    for (const WindowAxis *axis = s->axes; axis < s->axes + WINDOW_AXES; axis++)
        lies &= axis->taps == 1 && axis->stride == 1 && !axis->padding && axis->positions == axis->windows;
    return lies;
}

static Matrix windows_from(const Task *t, Range windows, Range taps) {
    const ConvolutionShape *s = &t->call->shape;
    if (!lies_in_windows(s)) return gather_windows(t, windows, taps);
    return (Matrix){t->args[CONV_IMAGE],
                    s->formats[CONV_IMAGE],
                    {s->groups * s->inputs, 1},
                    (windows.first * s->groups + t->group) * s->inputs};
}

// A block of windows is so short that its tiles read f32 where it lies. They fetch the next block meanwhile.
static void add_unpacked(const Task *t, Factors f, i64 columns, Destination d) {
    const ConvolutionShape *s = d.shape;
    const i64 width = padded(columns, LANES),
              tiles = units_in(s->outputs, TILE_ROWS) * units_in(width, TILE_COLUMNS);
    Lines next_a = matrix_lines(matrix_from(f.a, 0, f.depth), s->outputs, f.depth);
    Lines next_b =
        f.b.data == t->gathered ? (Lines){0} : matrix_lines(matrix_from(f.b, f.depth, 0), f.depth, columns);
    const i64 a_each = units_in(next_a.left, tiles), b_each = units_in(next_b.left, tiles);
    const char *wanted[BLOCK_DEPTH / STEPS_PER_FETCH];
    Product p = {.a_row = 1,
                 .a_step = f.a.strides.column,
                 .b_step = f.b.strides.row,
                 .c_row = d.row_stride,
                 .depth = f.depth,
                 .accumulate = 1,
                 .wanted = wanted};
    for (i64 j = 0; j < width; j += TILE_COLUMNS)
        for (i64 i = 0; i < s->outputs; i += TILE_ROWS) {
            p.a = (const float *)first_byte(f.a) + i;
            p.b = (const float *)first_byte(f.b) + j;
            p.c = d.to + i * d.row_stride + j;
            p.wanted_count = 0;
            want(&p, &next_a, a_each);
            want(&p, &next_b, b_each);
            tile_for(t->call->multiplier, smaller(s->outputs - i, TILE_ROWS), width - j)(&p);
        }
}

// From [outputs, those taps, inputs] to [outputs, inputs, taps].
static void store_sums(Destination sums, Range taps, float *to) {
    const ConvolutionShape *s = sums.shape;
    for (i64 output = 0; output < s->outputs; output++, to += s->inputs * s->taps) {
        const float *from = sums.to + output * sums.row_stride;
        for (i64 tap = taps.first; tap < taps.end; tap++)
            for (i64 input = 0; input < s->inputs; input++) to[input * s->taps + tap] = *from++;
    }
}

static void sum_for_taps(const Task *t, i64 piece, Range taps) {
    const ConvolutionShape *s = &t->call->shape;
    const i64 columns = (taps.end - taps.first) * s->inputs;
    const Range own = share(s->batch * s->windows, s->axes[INNER].windows, piece, s->pieces);
    const Destination sums = {s, t->sums, gathered_stride(columns)};
    __builtin_memset(sums.to, 0, s->outputs * sums.row_stride * sizeof(float));
    for (i64 first = own.first; first < own.end; first += t->call->windows) {
        const Range windows = {first, smaller(first + t->call->windows, own.end)};
        const Factors f = {windows.end - first, transposed(response_from(t, first)),
                           windows_from(t, windows, taps)};
        if (f.a.format == FORMAT_f32 && f.b.format == FORMAT_f32)
            add_unpacked(t, f, columns, sums);
        else
            multiply(t, s->outputs, columns, f, add_strip, sums);
    }
    store_sums(sums, taps,
               (float *)t->args[CONV_WEIGHTS] +
                   (piece * s->groups + t->group) * s->outputs * s->inputs * s->taps);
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
    const ConvolutionShape *s = &call->shape;
    const i64 stride = gathered_stride(call->taps * s->inputs);
    float *sums = scratch + call->windows * stride,
          *for_matmul = sums + (s->result == CONV_WEIGHTS ? s->outputs * stride : 0);
    makers[s->result]((Task){call, args, scratch, sums, for_matmul}, part, parts);
}

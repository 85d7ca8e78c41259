// Depthwise convolutions, a line at a time, with a channel in each lane. All is inlined into a kernel whose
// shape is a constant, so that the loops over taps unroll and strides cost no division.
#pragma once

#include "convolution_blocking.h"
#include "matrix.h"
#include "windows.h"

typedef struct {
    Body *epilogue; // whose rows are the result's positions or windows
    i64 block;      // rows that stay together
    int stream_count;
    const Stream *streams;
    ConvolutionShape shape;
} DepthwiseCall;

// What a tap joins to `at`: a window's position, or for the transpose a position's window. It may be -1.
INLINE i64 across_tap(const ConvolutionShape *s, int which, i64 at, i64 tap) {
    const WindowAxis *axis = &s->axes[which];
    if (s->result != CONV_IMAGE) {
        const u64 position = at * axis->stride + tap * axis->dilation - axis->padding;
        return position < (u64)axis->positions ? (i64)position : -1;
    }
    const u64 reach = at + axis->padding - tap * axis->dilation, stride = axis->stride;
    return reach < axis->windows * stride && reach % stride == 0 ? (i64)(reach / stride) : -1;
}

// The lengths of the tensor whose lines are walked, and of the one that its taps reach.
INLINE u64 walked_length(const ConvolutionShape *s, int axis) {
    return s->result == CONV_IMAGE ? s->axes[axis].positions : s->axes[axis].windows;
}
INLINE u64 reached_length(const ConvolutionShape *s, int axis) {
    return s->result == CONV_IMAGE ? s->axes[axis].windows : s->axes[axis].positions;
}

// The first element of the line that a line of taps reaches, or -1.
INLINE i64 reached_line(const ConvolutionShape *s, u64 line, u64 tap_line) {
    const u64 plane = line / walked_length(s, MIDDLE), middle_taps = s->axes[MIDDLE].taps;
    const i64 outer = across_tap(s, OUTER, plane % walked_length(s, OUTER), tap_line / middle_taps);
    const i64 middle = across_tap(s, MIDDLE, line % walked_length(s, MIDDLE), tap_line % middle_taps);
    if (outer < 0 || middle < 0) return -1;
    const i64 example = plane / walked_length(s, OUTER);
    return ((example * reached_length(s, OUTER) + outer) * reached_length(s, MIDDLE) + middle) *
           reached_length(s, INNER) * s->groups;
}

// A step is one vector of channels, at DEPTHWISE_SUMS places of a line.
typedef struct {
    u64 line, first, channel;
} Step;

// Steps jump about within a line, which the processor's prefetcher cannot follow. So each fetches as much of
// a tensor as a step goes through, in order, that many lines ahead.
INLINE void fetch_ahead(const ConvolutionShape *s, Step step, const void *tensor, u64 line_bytes, u64 lines) {
    const u64 vectors = units_in(s->groups, LANES),
              steps = units_in(walked_length(s, INNER), DEPTHWISE_SUMS) * vectors;
    const u64 bytes = units_in(line_bytes, steps),
              done = step.first / DEPTHWISE_SUMS * vectors + step.channel / LANES;
    fetch((const char *)tensor + (step.line + lines) * line_bytes + done * bytes, bytes);
}

INLINE void fetch_reached(const ConvolutionShape *s, Step step, void *const *args, ConvolutionRole role) {
    const WindowAxis *outer = &s->axes[OUTER];
    const u64 walked_lines = walked_length(s, OUTER) * walked_length(s, MIDDLE);
    const u64 bytes =
        bytes_of(s->formats[role], (role == CONV_IMAGE ? s->positions : s->windows) * s->groups);
    const char *example = (const char *)args[role] + step.line / walked_lines * bytes;
    step.line %= walked_lines;
    fetch_ahead(s, step, example, bytes / walked_lines,
                (outer->taps * outer->dilation / 2 + 1) * walked_length(s, MIDDLE) + 1);
}

// Into `tile`, which has a row of channels for each place.
INLINE void depthwise_step(const DepthwiseCall *call, void *const *args, const float *weights, float *tile,
                           i64 line, i64 first, i64 channel, i64 lanes) {
    const ConvolutionShape *s = &call->shape;
    const ConvolutionRole source = s->result == CONV_IMAGE ? CONV_RESPONSE : CONV_IMAGE;
    const i64 taps = s->axes[INNER].taps, length = walked_length(s, INNER), width = padded(s->groups, LANES);
    const i64 count = smaller(length, DEPTHWISE_SUMS);
    const Step step = {line, first, channel};
    fetch_reached(s, step, args, source);
    UNROLLED for (int i = 0; i < call->stream_count; i++)
        fetch_ahead(s, step, args[call->streams[i].arg], length * call->streams[i].bytes.row, 1);
    vf32 sums[DEPTHWISE_SUMS] = {0};
    for (i64 tap_line = 0; tap_line < s->taps / taps; tap_line++) {
        const i64 start = reached_line(s, line, tap_line);
        if (start < 0) continue;
#pragma GCC unroll 3
        for (i64 tap = 0; tap < taps; tap++) {
            const vf32 weight = load_vector(weights + (tap_line * taps + tap) * width + channel);
            UNROLLED for (i64 i = 0; i < count; i++) {
                const i64 at = across_tap(s, INNER, first + i, tap);
                if (at < 0) continue;
                const vf32 x =
                    load_as(s->formats[source], args[source], start + at * s->groups + channel, 1, lanes);
                sums[i] = multiply_add(x, weight, sums[i]);
            }
        }
    }
    UNROLLED for (i64 i = 0; i < count; i++) store_vector(tile + i * width + channel, sums[i]);
}

// Calls f(..., channel, lanes) for each vector of channels, with a constant for `lanes`.
#define EACH_CHANNEL_VECTOR(s, f, ...)                                                                       \
    do {                                                                                                     \
        const i64 whole = (s)->groups / LANES * LANES;                                                       \
        for (i64 channel = 0; channel < whole; channel += LANES) f(__VA_ARGS__, channel, LANES);             \
        if (whole < (s)->groups) f(__VA_ARGS__, whole, (s)->groups - whole);                                 \
    } while (0)

// Scratch memory has the weights, or the sums for them, as [taps, channels].
INLINE void read_depthwise_weights(const ConvolutionShape *s, void *const *args, float *weights, i64 channel,
                                   i64 lanes) {
    for (i64 tap = 0; tap < s->taps; tap++)
        store_vector(
            weights + tap * padded(s->groups, LANES) + channel,
            load_as(s->formats[CONV_WEIGHTS], args[CONV_WEIGHTS], channel * s->taps + tap, s->taps, lanes));
}

INLINE void run_depthwise(const DepthwiseCall *call, void *const *args, int part, int parts, float *scratch) {
    const ConvolutionShape *s = &call->shape;
    const i64 length = walked_length(s, INNER), width = padded(s->groups, LANES);
    const Range own =
        share(s->batch * (s->result == CONV_IMAGE ? s->positions : s->windows), call->block, part, parts);
    float *tile = scratch + s->taps * width;
    EACH_CHANNEL_VECTOR(s, read_depthwise_weights, s, args, scratch);
    for (i64 line = own.first / length; line * length < own.end; line++)
        for (i64 first = 0; first < length; first += DEPTHWISE_SUMS) {
            const i64 row = line * length + first, top = larger(row, own.first);
            const i64 bottom = smaller(row + smaller(DEPTHWISE_SUMS, length - first), own.end);
            if (top >= bottom) continue;
            EACH_CHANNEL_VECTOR(s, depthwise_step, call, args, scratch, tile, line, first);
            call->epilogue(args, top, bottom, 0, s->groups, tile + (top - row) * width, width);
        }
}

// What DEPTHWISE_SUMS windows from `first` on add to every tap.
INLINE void depthwise_weights_step(const ConvolutionShape *s, void *const *args, float *sums, i64 line,
                                   i64 first, i64 channel, i64 lanes) {
    const i64 taps = s->axes[INNER].taps, length = s->axes[INNER].windows;
    const i64 count = smaller(length, DEPTHWISE_SUMS);
    const Step step = {line, first, channel};
    fetch_reached(s, step, args, CONV_IMAGE);
    fetch_ahead(s, step, args[CONV_RESPONSE], bytes_of(s->formats[CONV_RESPONSE], length * s->groups), 1);
    vf32 response[DEPTHWISE_SUMS] = {0};
    UNROLLED for (i64 i = 0; i < count; i++) if (first + i < length) response[i] =
        load_as(s->formats[CONV_RESPONSE], args[CONV_RESPONSE],
                (line * length + first + i) * s->groups + channel, 1, lanes);
    for (i64 tap_line = 0; tap_line < s->taps / taps; tap_line++) {
        const i64 start = reached_line(s, line, tap_line);
        if (start < 0) continue;
#pragma GCC unroll 3
        for (i64 tap = 0; tap < taps; tap++) {
            vf32 sum = {0};
            UNROLLED for (i64 i = 0; i < count; i++) {
                const i64 at = across_tap(s, INNER, first + i, tap);
                if (at < 0 || first + i >= length) continue;
                const vf32 x = load_as(s->formats[CONV_IMAGE], args[CONV_IMAGE],
                                       start + at * s->groups + channel, 1, lanes);
                sum = multiply_add(x, response[i], sum);
            }
            float *total = sums + (tap_line * taps + tap) * padded(s->groups, LANES) + channel;
            store_vector(total, load_vector(total) + sum);
        }
    }
}

INLINE void run_depthwise_weights(const ConvolutionShape *s, void *const *args, int part, int parts,
                                  float *scratch) {
    const i64 width = padded(s->groups, LANES), length = s->axes[INNER].windows;
    const Range own = share(s->pieces, 1, part, parts);
    for (i64 piece = own.first; piece < own.end; piece++) {
        const Range lines = share(s->batch * s->windows / length, 1, piece, s->pieces);
        __builtin_memset(scratch, 0, s->taps * width * sizeof(float));
        for (i64 line = lines.first; line < lines.end; line++)
            for (i64 first = 0; first < length; first += DEPTHWISE_SUMS)
                EACH_CHANNEL_VECTOR(s, depthwise_weights_step, s, args, scratch, line, first);
        float *to = (float *)args[CONV_WEIGHTS] + piece * s->groups * s->taps;
        for (i64 channel = 0; channel < s->groups; channel++)
            for (i64 tap = 0; tap < s->taps; tap++) *to++ = scratch[tap * width + channel];
    }
}

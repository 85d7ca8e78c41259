// 3 by 3 convolutions in a quarter of the multiplications. A tile of 4 by 4 windows, and the weights, are
// transformed to 36 points, and at each point a matrix product sums over the channels. All is f32, in one
// group, and the channels fill whole vectors.
#include "convolution.h"
#include "multiplier.h"
#include "winograd_transforms.h"

enum { PANEL = WINOGRAD_PANEL, PRODUCTS = WINOGRAD_PRODUCTS };

// [batch, height, width, channels], with the tiles that lie on it.
typedef struct {
    float *data;
    i64 height, width, channels;
    i64 down, across; // tiles in one image
    i64 top, left;    // where the first tile's patch starts
    Range lines;      // through the whole batch; the others count as padding
} Tiled;

INLINE i64 length(Range range) { return range.end - range.first; }

static Tiled image_of(const ConvolutionShape *s, void *const *args) {
    const i64 height = s->axes[OUTER].positions;
    return (Tiled){args[CONV_IMAGE], height, s->axes[INNER].positions, s->inputs,
                   .lines = {0, s->batch * height}};
}

static Tiled response_of(const ConvolutionShape *s, void *const *args) {
    const i64 height = s->axes[OUTER].windows;
    return (Tiled){args[CONV_RESPONSE], height, s->axes[INNER].windows, s->outputs,
                   .lines = {0, s->batch * height}};
}

// Tiles cover `covered`, and each has a larger patch of `padded`.
static void lay_tiles(Tiled *covered, Tiled *padded, i64 top_padding, i64 left_padding) {
    covered->down = padded->down = units_in(covered->height, SIDE);
    covered->across = padded->across = units_in(covered->width, SIDE);
    padded->top = -top_padding;
    padded->left = -left_padding;
}

INLINE Patch patch_of(const Tiled *t, i64 tile, i64 channel) {
    const i64 first_line = tile / t->across / t->down * t->height;
    const i64 line = first_line + tile / t->across % t->down * SIDE + t->top,
              left = tile % t->across * SIDE + t->left;
    return (Patch){
        t->data + (line * t->width + left) * t->channels + channel,
        {t->width * t->channels, t->channels},
        {larger(first_line, t->lines.first) - line, smaller(first_line + t->height, t->lines.end) - line},
        {-left, t->width - left}};
}

INLINE int is_whole(Patch p, i64 side) {
    return p.rows.first <= 0 && p.columns.first <= 0 && p.rows.end >= side && p.columns.end >= side;
}

// Without its tests of the ranges.
INLINE Patch as_whole(Patch p, i64 side) { return (Patch){p.first, p.strides, {0, side}, {0, side}}; }

// For each point, a matrix of [tiles, channels].
typedef struct {
    float *first;
    i64 row, point; // strides
} Points;

#define DEFINE_SPREAD(name, transform, side)                                                                 \
    static void name(const Tiled *t, Range tiles, Range channels, Points to) {                               \
        for (i64 tile = tiles.first; tile < tiles.end; tile++, to.first += to.row) {                         \
            Patch from = patch_of(t, tile, channels.first);                                                  \
            for (i64 c = 0; c < length(channels); c += LANES, from.first += LANES) {                         \
                if (is_whole(from, side))                                                                    \
                    TRANSFORM_PATCH(transform, as_whole(from, side), side,                                   \
                                    square_at(to.first + c, POINTS, to.point), POINTS);                      \
                else                                                                                         \
                    TRANSFORM_PATCH(transform, from, side, square_at(to.first + c, POINTS, to.point),        \
                                    POINTS);                                                                 \
            }                                                                                                \
        }                                                                                                    \
    }
DEFINE_SPREAD(spread_image, image_to_points, POINTS)
DEFINE_SPREAD(spread_response, response_to_points, SIDE)

static void collect_tiles(Points from, const Tiled *t, Range tiles, Range channels) {
    for (i64 tile = tiles.first; tile < tiles.end; tile++, from.first += from.row) {
        Patch to = patch_of(t, tile, channels.first);
        for (i64 c = 0; c < length(channels); c += LANES, to.first += LANES)
            TRANSFORM_PATCH(points_to_response, square_at(from.first + c, POINTS, from.point), POINTS, to,
                            SIDE);
    }
}

// For each point, [the source's channels, those `columns` of the result's]. The transpose is the convolution
// with the taps reversed.
static void spread_weights(const ConvolutionShape *s, float *weights, Range columns, Points to) {
    enum { STAGED = LANES * PANEL };
    float staged[TAPS * TAPS * STAGED] ALIGNED;
    const i64 inputs = s->inputs, output_stride = (i64)TAPS * TAPS * inputs;
    const int reverses = s->result == CONV_IMAGE;
    for (i64 row = 0; row < (reverses ? s->outputs : inputs); row++, to.first += to.row) {
        for (i64 tap = 0; !reverses && row % LANES == 0 && tap < (i64)TAPS * TAPS; tap++)
            pack(staged + tap * STAGED, PANEL,
                 transposed(
                     float_rows(weights + columns.first * output_stride + tap * inputs + row, output_stride)),
                 LANES, length(columns));
        float *first = reverses ? weights + (row + 1) * output_stride - inputs + columns.first
                                : staged + row % LANES * PANEL;
        for (i64 c = 0; c < length(columns); c += LANES)
            TRANSFORM_PATCH(weights_to_points, square_at(first + c, TAPS, reverses ? -inputs : STAGED), TAPS,
                            square_at(to.first + c, POINTS, to.point), POINTS);
    }
}

// At every point. `p` has the strides within a matrix.
static void multiply_points(Product p, Points left, Points right, Points sums, i64 rows, i64 columns) {
    p.b_step = right.row;
    p.c_row = sums.row;
    for (i64 point = 0; point < PRODUCTS; point++)
        for (i64 j = 0; j < columns; j += TILE_COLUMNS)
            for (i64 i = 0; i < rows; i += TILE_ROWS) {
                p.a = left.first + point * left.point + i * p.a_row;
                p.b = right.first + point * right.point + j;
                p.c = sums.first + point * sums.point + i * sums.row + j;
                tile_for(&by_floats, smaller(rows - i, TILE_ROWS), columns - j)(&p);
            }
}

// Threads share the panels only if there are too few tiles to pay for transforming all the weights.
static i64 parts_across(i64 tiles, i64 panels, i64 block, int parts) {
    i64 across = 1;
    while (2 * tiles <= block * (parts / across) && across < smaller(parts, panels)) {
        do across++;
        while (parts % across);
    }
    return across;
}

static void convolve_tiles(const ConvolutionShape *s, const Tiled *from, float *weights, const Tiled *to,
                           int part, int parts, float *scratch) {
    const i64 depth = from->channels, all_tiles = s->batch * to->down * to->across;
    const WinogradScratch at = winograd_scratch(all_tiles, depth, to->channels);
    const int keeps = keeps_weights(depth, to->channels);
    const i64 across = parts_across(all_tiles, units_in(to->channels, PANEL), at.tiles, parts);
    const Range own = share(all_tiles, 1, part / across, parts / across);
    const Range own_columns = share(to->channels, PANEL, part % across, across);
    if (!length(own) || !length(own_columns)) return;
    const i64 block = padded(units_in(length(own), units_in(length(own), at.tiles)), TILE_ROWS);
    const Points left = {scratch + at.left, depth, point_stride(block, depth)};
    const Points sums = {scratch + at.sums, PANEL, point_stride(block, PANEL)};
    for (i64 first = own.first; first < own.end; first += block) {
        const Range tiles = {first, smaller(first + block, own.end)};
        Points right = {scratch + at.right, PANEL, point_stride(depth, PANEL)};
        spread_image(from, tiles, (Range){0, depth}, left);
        for (i64 column = own_columns.first; column < own_columns.end; column += PANEL) {
            const Range columns = {column, smaller(column + PANEL, own_columns.end)};
            if (!keeps || first == own.first) spread_weights(s, weights, columns, right);
            multiply_points((Product){.a_row = depth, .a_step = 1, .depth = depth}, left, right, sums,
                            length(tiles), length(columns));
            collect_tiles(sums, to, tiles, columns);
            if (keeps) right.first += PRODUCTS * right.point;
        }
    }
}

// Into [outputs, inputs, taps].
static void collect_weights(const ConvolutionShape *s, Points sums, Range outputs, Range inputs,
                            float *weights) {
    float taps[TAPS * TAPS * LANES] ALIGNED;
    for (i64 output = outputs.first; output < outputs.end; output++, sums.first += sums.row)
        for (i64 c = 0; c < length(inputs); c += LANES) {
            TRANSFORM_PATCH(points_to_weights, square_at(sums.first + c, POINTS, sums.point), POINTS,
                            square_at(taps, TAPS, LANES), TAPS);
            float *to = weights + (output * s->inputs + inputs.first + c) * TAPS * TAPS;
            for (int lane = 0; lane < LANES; lane++)
                UNROLLED for (int tap = 0; tap < TAPS * TAPS; tap++) *to++ = taps[tap * LANES + lane];
        }
}

// The first tile of the row of them that has that line.
static i64 first_tile_on(const Tiled *t, i64 line) {
    return (line / t->height * t->down + line % t->height / SIDE) * t->across;
}

static Points sum_tiles(const Tiled *image, const Tiled *response, Range outputs, Range inputs,
                        float *scratch) {
    const WinogradScratch at = winograd_weights_scratch();
    const Points left = {scratch + at.left, PANEL, point_stride(at.tiles, PANEL)};
    const Points right = {scratch + at.right, PANEL, left.point};
    const Points sums = {scratch + at.sums, PANEL, point_stride(PANEL, PANEL)};
    const Range own = {first_tile_on(response, response->lines.first),
                       first_tile_on(response, response->lines.end - 1) + response->across};
    const i64 block = units_in(length(own), units_in(length(own), at.tiles));
    for (i64 first = own.first; first < own.end; first += block) {
        const Range tiles = {first, smaller(first + block, own.end)};
        const Product p = {
            .a_row = 1, .a_step = PANEL, .depth = length(tiles), .accumulate = first > own.first};
        spread_response(response, tiles, outputs, left);
        spread_image(image, tiles, inputs, right);
        multiply_points(p, left, right, sums, length(outputs), length(inputs));
    }
    return sums;
}

static void sum_for_weights(const ConvolutionShape *s, const Tiled *image, Tiled response, float *weights,
                            int part, int parts, float *scratch) {
    const i64 down = units_in(s->outputs, PANEL), across = units_in(s->inputs, PANEL);
    const Range own = share(s->pieces * down * across, 1, part, parts);
    for (i64 i = own.first; i < own.end; i++) {
        const i64 piece = i / across / down;
        const Range outputs = share(s->outputs, PANEL, i / across % down, down);
        const Range inputs = share(s->inputs, PANEL, i % across, across);
        response.lines = share(s->batch * response.height, 1, piece, s->pieces);
        collect_weights(s, sum_tiles(image, &response, outputs, inputs, scratch), outputs, inputs,
                        weights + piece * s->outputs * s->inputs * s->taps);
    }
}

void run_winograd(const ConvolutionShape *s, void *const *args, int part, int parts, float *scratch) {
    const i64 top = s->axes[OUTER].padding, left = s->axes[INNER].padding;
    Tiled image = image_of(s, args), response = response_of(s, args);
    if (s->result == CONV_IMAGE) {
        lay_tiles(&image, &response, TAPS - 1 - top, TAPS - 1 - left);
        convolve_tiles(s, &response, args[CONV_WEIGHTS], &image, part, parts, scratch);
        return;
    }
    lay_tiles(&response, &image, top, left);
    if (s->result == CONV_RESPONSE)
        convolve_tiles(s, &image, args[CONV_WEIGHTS], &response, part, parts, scratch);
    else
        sum_for_weights(s, &image, response, args[CONV_WEIGHTS], part, parts, scratch);
}

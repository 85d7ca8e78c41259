// The CPU's convolutions: how each is cut into blocks, and what its template is told.
#include "codegen/convolution.h"

#include "codegen/cpu/cpu.h"
#include "codegen/cpu/templates/convolution_blocking.h"

enum {
    GATHERED_FLOATS = 1 << 20, // the most windows that a thread holds at once,
    CACHED_FLOATS = 1 << 15,   // and what it holds if that is enough to pay for packing the weights
    FEWEST_WINDOWS = 192,
    SUMMED_WINDOWS = 128, // in one product for the weights,
    SUMMED_COLUMNS = 256, // which has about this many columns
    FOLDED_WINDOWS = 384, // in one band of an image
    BAND_OVER_HALO = 8,   // since both neighbours compute the windows that straddle a border
};

// As in templates/convolution.h.
typedef struct {
    int64_t windows, taps, band;
} Blocks;

// A band is some positions along the first axis, or several whole images.
static int64_t choose_band(const Convolution *c) {
    const WindowAxis *first = &c->axes[0];
    int64_t windows = convolution_extent(c, CONV_RESPONSE), halo = (first->taps - 1) * first->dilation;
    if (windows <= FOLDED_WINDOWS) return ceil_div(FOLDED_WINDOWS, windows) * first->positions;
    int64_t band = max64(ceil_div(first->positions * FOLDED_WINDOWS, windows), BAND_OVER_HALO * halo);
    return ceil_div(first->positions, max64(first->positions / band, 1));
}

static void plan_by_products(const Convolution *c, Multiplier by, Blocks *blocks, KernelInfo *info) {
    int64_t taps = convolution_extent(c, CONV_WEIGHTS), depth = taps * c->inputs;
    int64_t windows = c->batch * convolution_extent(c, CONV_RESPONSE);
    MatmulScratch scratch;
    if (c->result == CONV_RESPONSE) {
        int64_t wanted = min64(max64(CACHED_FLOATS / depth, FEWEST_WINDOWS), GATHERED_FLOATS / depth);
        *blocks = (Blocks){.windows = min64(padded(max64(wanted, 1), TILE_ROWS), windows), .taps = taps};
        scratch = matmul_scratch(blocks->windows, c->outputs, ceil_div(depth, by.terms), 0);
        info->pieces = c->groups * ceil_div(windows, FEWEST_WINDOWS / 2);
    } else if (c->result == CONV_WEIGHTS) {
        int64_t tap_blocks = max64(min64(depth / SUMMED_COLUMNS, taps), 1);
        *blocks = (Blocks){.windows = SUMMED_WINDOWS, .taps = ceil_div(taps, tap_blocks)};
        scratch = matmul_scratch(c->outputs, blocks->taps * c->inputs, SUMMED_WINDOWS, 0);
        info->pieces = c->pieces * c->groups * ceil_div(taps, blocks->taps);
    } else {
        *blocks = (Blocks){.band = choose_band(c)};
        scratch = matmul_scratch(windows, depth, ceil_div(c->outputs, by.terms), 0);
        info->pieces = c->groups * ceil_div(c->batch * c->axes[0].positions, blocks->band);
    }
    int64_t rows = blocks->windows + (c->result == CONV_WEIGHTS ? c->outputs : 0);
    info->scratch_bytes =
        (rows * gathered_stride(blocks->taps * c->inputs) + scratch.end) * (int64_t)sizeof(float);
}

static void print_by_products(Printer *p, const Convolution *c, KernelInfo *info) {
    Multiplier by = choose_multiplier(p->kernel, multiplies_in(p->kernel, BF16));
    Blocks blocks;
    plan_by_products(c, by, &blocks, info);
    info->multiplier = by.name;
    if (c->result == CONV_RESPONSE) info->parts_each = 2;
    info->multiplies = true;
    info->nanoseconds = p->kernel->bytes / FROM_CACHE + p->kernel->flops / MATMUL_FLOPS / by.terms;
    print_line(p, "#include \"convolution.h\"");
    print_line(p, "static const ConvolutionCall " SYMBOL_MARK "_shape = {");
    print_line(p, ".multiplier = &by_%s, .windows = %" PRId64 ", .taps = %" PRId64 ", .band = %" PRId64 ",",
               by.name, blocks.windows, blocks.taps, blocks.band);
    print_line(p, ".shape = {");
    print_convolution_shape(p);
    print_line(p, "},");
    print_line(p, "};");
    print_template_call(p, info, "convolution", NULL);
}

static void print_constant_shape(Printer *p, const char *header) {
    print_line(p, "#include \"%s\"", header);
    print_line(p, "static const ConvolutionShape " SYMBOL_MARK "_shape = {");
    print_convolution_shape(p);
    print_line(p, "};");
}

static void plan_depthwise(const Kernel *k, const Convolution *c, KernelInfo *info) {
    int64_t rows = convolution_extent(c, CONV_WEIGHTS) + DEPTHWISE_SUMS;
    info->scratch_bytes = rows * padded(c->groups, WIDEST_LANES) * (int64_t)sizeof(float);
    info->nanoseconds = k->bytes / FROM_CACHE + k->flops / LOOP_FLOPS;
    info->pieces = c->result == CONV_WEIGHTS ? c->pieces : ceil_div(k->rows, max64(k->block, FEWEST_WINDOWS));
}

static void print_depthwise(Printer *p, const Convolution *c, KernelInfo *info) {
    plan_depthwise(p->kernel, c, info);
    if (c->result == CONV_WEIGHTS) {
        print_constant_shape(p, "depthwise.h");
        print_template_call(p, info, "depthwise", "weights");
        return;
    }
    INVARIANT(c->has_epilogue); // the convolve pass saw to it
    print_line(p, "#include \"depthwise.h\"");
    print_body(p);
    int streams = print_streams(p);
    print_line(p, "static const DepthwiseCall " SYMBOL_MARK "_shape = {");
    print_line(p, ".epilogue = " SYMBOL_MARK "_body, .block = %" PRId64 ",", p->kernel->block);
    print_line(p, ".stream_count = %d, .streams = " SYMBOL_MARK "_streams,", streams);
    print_line(p, ".shape = {");
    print_convolution_shape(p);
    print_line(p, "},");
    print_line(p, "};");
    print_template_call(p, info, "depthwise", NULL);
}

// They cover the image if that is the result, and otherwise the response.
static int64_t count_tiles(const Convolution *c) {
    int64_t tiles = c->batch;
    for (const WindowAxis *axis = c->axes; axis < c->axes + c->axis_count; axis++)
        tiles *= ceil_div(c->result == CONV_IMAGE ? axis->positions : axis->windows, WINOGRAD_SIDE);
    return tiles;
}

// With fewer channels or tiles, the transforms would cost more than they save.
static bool suits_winograd(const Kernel *k, const Convolution *c) {
    enum { FEWEST_CHANNELS = 32, MOST_CHANNELS = 2048, SHORTEST_SIDE = 3, FEWEST_TILES = 16 };
    bool suits = c->axis_count == 2 && c->groups == 1 && multiplies_in(k, F32) &&
                 (c->inputs | c->outputs) % WIDEST_LANES == 0 &&
                 min64(c->inputs, c->outputs) >= FEWEST_CHANNELS &&
                 max64(c->inputs, c->outputs) <= MOST_CHANNELS;
    for (const WindowAxis *axis = c->axes; axis < c->axes + c->axis_count; axis++)
        suits &=
            axis->taps == 3 && axis->stride == 1 && axis->dilation == 1 && axis->windows >= SHORTEST_SIDE;
    return suits && count_tiles(c) >= FEWEST_TILES && c->pieces <= c->batch * c->axes[0].windows;
}

static void print_winograd(Printer *p, const Convolution *c, KernelInfo *info) {
    int64_t depth = c->result == CONV_IMAGE ? c->outputs : c->inputs;
    int64_t columns = c->result == CONV_IMAGE ? c->inputs : c->outputs, tiles = count_tiles(c);
    WinogradScratch scratch =
        c->result == CONV_WEIGHTS ? winograd_weights_scratch() : winograd_scratch(tiles, depth, columns);
    int64_t blocks = c->result == CONV_WEIGHTS ? c->pieces * ceil_div(depth, WINOGRAD_PANEL)
                                               : ceil_div(tiles, scratch.tiles);
    info->pieces = blocks * ceil_div(columns, WINOGRAD_PANEL);
    if (c->result != CONV_WEIGHTS) info->parts_each = 1; // each transforms the weights for itself
    info->scratch_bytes = scratch.end * (int64_t)sizeof(float);
    info->multiplier = choose_multiplier(p->kernel, false).name;
    info->multiplies = true;
    info->nanoseconds = p->kernel->bytes / FROM_CACHE + p->kernel->flops / MATMUL_FLOPS / 3;
    print_constant_shape(p, "convolution.h");
    print_template_call(p, info, "winograd", NULL);
}

void print_convolution_kernel(Printer *p, KernelInfo *info) {
    const Convolution c = kernel_convolution(p->kernel);
    if (is_depthwise(&c))
        print_depthwise(p, &c, info);
    else if (suits_winograd(p->kernel, &c))
        print_winograd(p, &c, info);
    else
        print_by_products(p, &c, info);
}

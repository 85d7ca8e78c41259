// Convolution, as one product with the image's windows. Its gradient, autocast and sharding are therefore
// those of views and matmul.
#include "ir/ops/rules.h"

enum { STRIDE, PADDING, DILATION, GROUPS };
enum { LARGEST_WINDOW = 4096, LARGEST_SETTING = 1 << 20 };

// Each pair is for the height and the width.
typedef struct {
    int64_t kernel[2], stride[2], padding[2], dilation[2], out[2];
} Geometry;

static bool read_pair(Builder *b, const Call *call, int which, int64_t least, int64_t *pair) {
    const Attr *attr = &call->attrs[which];
    bool valid = !attr->given || attr->count == 1 || attr->count == 2;
    for (int i = 0; valid && i < 2; i++) {
        pair[i] = attr->given ? attr->ints[i % attr->count] : least;
        valid = pair[i] >= least && pair[i] <= LARGEST_SETTING;
    }
    return valid || REJECT(b, "%s must be one or two numbers from %" PRId64 " to %d",
                           call->op->attrs[which].name, least, LARGEST_SETTING);
}

static bool read_geometry(Builder *b, const Call *call, Geometry *g) {
    if (!read_pair(b, call, STRIDE, 1, g->stride) || !read_pair(b, call, PADDING, 0, g->padding) ||
        !read_pair(b, call, DILATION, 1, g->dilation))
        return false;
    for (int i = 0; i < 2; i++) {
        g->kernel[i] = call->in[1]->shape.dims[2 + i];
        int64_t room =
            call->in[0]->shape.dims[2 + i] + 2 * g->padding[i] - (g->kernel[i] - 1) * g->dilation[i] - 1;
        if (room < 0) return REJECT(b, "the kernel is larger than the padded image");
        g->out[i] = room / g->stride[i] + 1;
    }
    return true;
}

static bool cuts_into_patches(const Geometry *g) {
    return g->stride[0] == g->kernel[0] && g->stride[1] == g->kernel[1] && g->dilation[0] == 1 &&
           g->dilation[1] == 1;
}

// Both give [batch, out height, out width, channels, kernel height, kernel width], in that order of elements.
static Node *patches(Builder *b, Node *x, const Geometry *g) {
    for (int i = 0; i < 2; i++) x = ir_slice(b, x, 2 + i, 0, g->out[i] * g->kernel[i]);
    x = ir_reshape(
        b, x, SHAPE(x->shape.dims[0], x->shape.dims[1], g->out[0], g->kernel[0], g->out[1], g->kernel[1]));
    return builder_failed(b) ? x : ir_permute(b, x, (int64_t[]){0, 2, 4, 1, 3, 5});
}

static Node *overlapping_windows(Builder *b, Node *x, const Geometry *g) {
    if (g->kernel[0] * g->kernel[1] > LARGEST_WINDOW)
        return reject(b, "a kernel whose windows overlap has at most %d positions", LARGEST_WINDOW);
    Nodes taps = {0};
    for (int64_t tap = 0; tap < g->kernel[0] * g->kernel[1]; tap++) {
        Node *seen = x;
        for (int i = 0; i < 2 && !builder_failed(b); i++) {
            int64_t start = (i ? tap % g->kernel[1] : tap / g->kernel[1]) * g->dilation[i];
            seen = ir_strided_slice(b, seen, 2 + i, start, start + (g->out[i] - 1) * g->stride[i] + 1,
                                    g->stride[i]);
        }
        VEC_PUSH(&b->graph->arena, taps, ir_reshape(b, seen, shape_insert(seen->shape, seen->shape.rank, 1)));
    }
    return builder_failed(b)
               ? &b->placeholder
               : ir_permute(b, ir_cat(b, taps.items, taps.count, 4), (int64_t[]){0, 2, 3, 1, 4});
}

static Node *lower_conv2d(Builder *b, const Call *call) {
    Node *x = call->in[0], *weight = call->in[1];
    int64_t groups = call->attrs[GROUPS].i, batch = x->shape.dims[0], outputs = weight->shape.dims[0];
    Geometry g;
    if (x->shape.rank != 4 || weight->shape.rank != 4 || !shape_size(shape_remove(x->shape, 0)) ||
        !node_size(weight))
        return reject(
            b,
            "conv2d takes [batch, channels, height, width] and [outputs, channels / groups, height, width]");
    if (groups < 1 || outputs % groups || x->shape.dims[1] % groups ||
        x->shape.dims[1] / groups != weight->shape.dims[1])
        return reject(b, "the channels do not fit the weight in %" PRId64 " group%s", groups, plural(groups));
    if (!read_geometry(b, call, &g)) return &b->placeholder;
    for (int i = 0; i < 2 && !builder_failed(b); i++) x = ir_pad(b, x, 2 + i, g.padding[i], g.padding[i]);
    if (!builder_failed(b)) x = cuts_into_patches(&g) ? patches(b, x, &g) : overlapping_windows(b, x, &g);
    if (builder_failed(b)) return &b->placeholder;

    int64_t rows = batch * g.out[0] * g.out[1], depth = node_size(weight) / outputs;
    Node *y = groups == 1
                  ? ir_matmul(b, ir_reshape(b, x, SHAPE(rows, depth)),
                              ir_mt(b, ir_reshape(b, weight, SHAPE(outputs, depth))))
                  : ir_matmul(b, ir_transpose(b, ir_reshape(b, x, SHAPE(rows, groups, depth)), 0, 1),
                              ir_mt(b, ir_reshape(b, weight, SHAPE(groups, outputs / groups, depth))));
    if (builder_failed(b)) return y;
    y = ir_reshape(b, groups == 1 ? y : ir_transpose(b, y, 0, 1), SHAPE(batch, g.out[0], g.out[1], outputs));
    if (call->count > 2) y = ir_add(b, y, ir_broadcast(b, call->in[2], y->shape));
    return builder_failed(b) ? y : ir_permute(b, y, (int64_t[]){0, 3, 1, 2});
}

static const Op op_conv2d = {
    "conv2d",
    TAKES({"stride", ATTR_INTS}, {"padding", ATTR_INTS}, {"dilation", ATTR_INTS}, {"groups", ATTR_INT, 1}),
    .operands = "x, weight, bias?", .promotion = PROMOTE_TO_FLOAT, .lower = lower_conv2d};

const Op *const convolution_ops[] = {&op_conv2d, NULL};

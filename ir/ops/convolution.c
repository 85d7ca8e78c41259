// Convolutions as models write them, with PyTorch's shapes. They lower to the ops of convolve.h.
#include "ir/ops/convolve.h"
#include "ir/ops/rules.h"

enum { STRIDE, PADDING, DILATION, GROUPS, OUTPUT_PADDING };
enum { LARGEST_SETTING = 1 << 20 };

Node *ir_channels_last(Builder *b, Node *x) {
    int64_t order[MAX_RANK] = {0};
    for (int i = 1; i < x->shape.rank; i++) order[i] = i + 1 < x->shape.rank ? i + 1 : 1;
    return ir_permute(b, x, order);
}

Node *ir_channels_first(Builder *b, Node *x) {
    int64_t order[MAX_RANK] = {0};
    for (int i = 1; i < x->shape.rank; i++) order[i] = i == 1 ? x->shape.rank - 1 : i - 1;
    return ir_permute(b, x, order);
}

static bool is_transposed(const Call *call) { return call->op->attr_count > OUTPUT_PADDING; }

static bool check_setting(Builder *b, const Call *call, int which, int axes) {
    const Attr *attr = &call->attrs[which];
    int least = which == STRIDE || which == DILATION;
    bool valid = !attr->given || attr->count == 1 || attr->count == axes ||
                 (which == PADDING && attr->count == 2 * axes);
    for (int i = 0; i < attr->count; i++) valid &= attr->ints[i] >= least && attr->ints[i] <= LARGEST_SETTING;
    return valid || REJECT(b, "%s must be one number from %d to %d, or one%s for each of the %d axes",
                           call->op->attrs[which].name, least, LARGEST_SETTING,
                           which == PADDING ? " or two" : "", axes);
}

static int64_t setting(const Call *call, int which, int axis) {
    const Attr *attr = &call->attrs[which];
    return attr->given ? attr->ints[axis % attr->count] : which == STRIDE || which == DILATION;
}

static bool read_axis(Builder *b, const Call *call, int i, WindowAxis *axis) {
    bool has_sides = call->attrs[PADDING].count == 2 * (call->in[0]->shape.rank - 2);
    int64_t length = call->in[0]->shape.dims[2 + i];
    *axis = (WindowAxis){.taps = call->in[1]->shape.dims[2 + i],
                         .stride = setting(call, STRIDE, i),
                         .dilation = setting(call, DILATION, i),
                         .padding = setting(call, PADDING, has_sides ? 2 * i : i)};
    if (axis->taps > LARGEST_SETTING || length > INT32_MAX)
        return REJECT(b, "the kernel or the image is too long");
    int64_t padding = axis->padding + setting(call, PADDING, has_sides ? 2 * i + 1 : i);
    int64_t span = (axis->taps - 1) * axis->dilation + 1;
    if (!is_transposed(call)) {
        axis->positions = length;
        axis->windows = (length + padding - span) / axis->stride + 1;
        return length + padding >= span || REJECT(b, "the kernel is larger than the padded image");
    }
    int64_t extra = setting(call, OUTPUT_PADDING, i);
    if (extra >= max64(axis->stride, axis->dilation))
        return REJECT(b, "output_padding must be smaller than the stride or the dilation");
    axis->windows = length;
    axis->positions = (length - 1) * axis->stride + span + extra - padding;
    return axis->positions > 0 || REJECT(b, "the padding leaves nothing of the result");
}

static bool read_convolution(Builder *b, const Call *call, int axes, Convolution *c) {
    static const char *const lengths[] = {"", "length", "height, width", "depth, height, width"};
    Shape x = call->in[0]->shape, weight = call->in[1]->shape;
    bool transposed = is_transposed(call);
    int64_t groups = call->attrs[GROUPS].i;
    if (x.rank != axes + 2 || weight.rank != axes + 2 || !shape_size(shape_remove(x, 0)) ||
        !shape_size(weight))
        return REJECT(b, "%s takes [batch, channels, %s] and [%s / groups, %s]", call->op->name,
                      lengths[axes], transposed ? "channels, outputs" : "outputs, channels", lengths[axes]);
    if (groups < 1 || weight.dims[0] % groups || x.dims[1] % groups ||
        (transposed ? x.dims[1] != weight.dims[0] : x.dims[1] / groups != weight.dims[1]))
        return REJECT(b, "the channels do not fit the weight in %" PRId64 " group%s", groups, plural(groups));
    *c = (Convolution){.result = transposed ? CONV_IMAGE : CONV_RESPONSE,
                       .batch = x.dims[0],
                       .groups = groups,
                       .inputs = weight.dims[1],
                       .outputs = weight.dims[0] / groups,
                       .pieces = 1,
                       .axis_count = axes};
    for (int which = 0; which < call->op->attr_count; which++)
        if (which != GROUPS && !check_setting(b, call, which, axes)) return false;
    for (int i = 0; i < axes; i++)
        if (!read_axis(b, call, i, &c->axes[i])) return false;
    return true;
}

// [batch, ..., that many channels], as the result is.
static Shape result_shape(const Convolution *c) {
    bool is_image = c->result == CONV_IMAGE;
    Shape shape = SHAPE(c->batch, c->groups * (is_image ? c->inputs : c->outputs));
    for (int i = 0; i < c->axis_count; i++)
        shape = shape_insert(shape, 1 + i, is_image ? c->axes[i].positions : c->axes[i].windows);
    return shape;
}

static bool cuts_into_patches(const Convolution *c) {
    bool cuts = c->groups == 1 && c->result == CONV_RESPONSE;
    for (const WindowAxis *axis = c->axes; axis < c->axes + c->axis_count; axis++)
        cuts &= axis->stride == axis->taps && (axis->dilation == 1 || axis->taps == 1) && !axis->padding &&
                axis->windows * axis->taps <= axis->positions;
    return cuts;
}

// Patches are only another order of the image's elements. Each becomes an image of one position.
static Node *multiply_patches(Builder *b, const Convolution *c, Node *x, Node *weight) {
    int axes = c->axis_count;
    int64_t taps = convolution_extent(c, CONV_WEIGHTS), order[MAX_RANK] = {0};
    Shape cut = SHAPE(c->batch, c->inputs);
    for (int i = 0; i < axes; i++) {
        x = ir_slice(b, x, 2 + i, 0, c->axes[i].windows * c->axes[i].taps);
        cut = shape_insert(shape_insert(cut, cut.rank, c->axes[i].windows), cut.rank + 1, c->axes[i].taps);
        order[1 + i] = 2 + 2 * i;
        order[1 + axes + i] = 3 + 2 * i;
    }
    order[1 + 2 * axes] = 1;
    if (taps == 1) {
        x = ir_channels_last(b, x);
    } else {
        x = ir_permute(b, ir_reshape(b, x, cut), order);
        weight = ir_channels_last(b, weight);
    }
    const Convolution plain = {
        .result = CONV_RESPONSE,
        .batch = c->batch * convolution_extent(c, CONV_RESPONSE),
        .groups = 1,
        .inputs = taps * c->inputs,
        .outputs = c->outputs,
        .pieces = 1,
        .axis_count = 1,
        .axes = {{.positions = 1, .taps = 1, .windows = 1, .stride = 1, .dilation = 1}}};
    return ir_convolve(b, &plain, ir_reshape(b, x, SHAPE(plain.batch, 1, 1, plain.inputs)),
                       ir_reshape(b, weight, SHAPE(1, plain.outputs, 1, plain.inputs)));
}

static Node *in_groups(Builder *b, Node *x, int axis, int64_t groups) {
    if (builder_failed(b)) return x;
    return ir_reshape(b, x,
                      shape_insert(shape_with(x->shape, axis, x->shape.dims[axis] / groups), axis, groups));
}

static Node *convolve(Builder *b, Convolution c, Node *x, Node *weight) {
    int last = x->shape.rank - 1;
    x = ir_channels_last(b, x);
    // Several outputs for each channel are a depthwise convolution of that many copies of it.
    if (c.result == CONV_RESPONSE && c.groups > 1 && c.inputs == 1 && c.outputs > 1) {
        x = ir_broadcast(b, in_groups(b, x, last, c.groups), shape_insert(x->shape, last + 1, c.outputs));
        c.groups *= c.outputs;
        c.outputs = 1;
        if (builder_failed(b)) return x;
        x = ir_reshape(b, x, shape_with(shape_remove(x->shape, last + 1), last, c.groups));
    }
    x = in_groups(b, x, last, c.groups);
    weight = ir_inputs_last(b, in_groups(b, weight, 0, c.groups));
    return c.result == CONV_RESPONSE ? ir_convolve(b, &c, x, weight) : ir_convolve(b, &c, weight, x);
}

static Node *lower_convolution(Builder *b, const Call *call, int axes) {
    Convolution c;
    if (!read_convolution(b, call, axes, &c)) return &b->placeholder;
    Node *x = call->in[0], *weight = call->in[1];
    Node *y = cuts_into_patches(&c) ? multiply_patches(b, &c, x, weight) : convolve(b, c, x, weight);
    y = ir_reshape(b, y, result_shape(&c));
    if (call->count > 2) y = ir_add(b, y, ir_broadcast(b, call->in[2], y->shape));
    return ir_channels_first(b, y);
}

static Node *lower_1d(Builder *b, const Call *call) { return lower_convolution(b, call, 1); }
static Node *lower_2d(Builder *b, const Call *call) { return lower_convolution(b, call, 2); }
static Node *lower_3d(Builder *b, const Call *call) { return lower_convolution(b, call, 3); }

#define SETTINGS                                                                                             \
    {"stride", ATTR_INTS}, {"padding", ATTR_INTS}, {"dilation", ATTR_INTS}, { "groups", ATTR_INT, 1 }
#define LAYER .operands = "x, weight, bias?", .promotion = PROMOTE_TO_FLOAT
#define CONVOLUTION TAKES(SETTINGS), LAYER
#define TRANSPOSED TAKES(SETTINGS, {"output_padding", ATTR_INTS}), LAYER

static const Op op_conv1d = {"conv1d", CONVOLUTION, .lower = lower_1d};
static const Op op_conv2d = {"conv2d", CONVOLUTION, .lower = lower_2d};
static const Op op_conv3d = {"conv3d", CONVOLUTION, .lower = lower_3d};
static const Op op_conv_transpose1d = {"conv_transpose1d", TRANSPOSED, .lower = lower_1d};
static const Op op_conv_transpose2d = {"conv_transpose2d", TRANSPOSED, .lower = lower_2d};
static const Op op_conv_transpose3d = {"conv_transpose3d", TRANSPOSED, .lower = lower_3d};

const Op *const convolution_ops[] = {&op_conv1d,
                                     &op_conv2d,
                                     &op_conv3d,
                                     &op_conv_transpose1d,
                                     &op_conv_transpose2d,
                                     &op_conv_transpose3d,
                                     &convolve_ops[CONV_RESPONSE],
                                     &convolve_ops[CONV_IMAGE],
                                     &convolve_ops[CONV_WEIGHTS],
                                     NULL};

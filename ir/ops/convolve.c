// The three library ops that convolutions are made of.
#include "ir/ops/convolve.h"

#include "ir/ops/rules.h"

enum { STRIDE, DILATION, PADDING, SIZE, PIECES, EPILOGUE }; // SIZE is the result's positions, taps or windows
enum { BY_EXAMPLE, BY_GROUP, BY_INPUT, BY_OUTPUT };

static ConvolutionRole role_of(const Node *node, int slot) {
    int result = (int)(node->op - convolve_ops);
    return (ConvolutionRole)(slot == RESULT ? result : slot + (slot >= result));
}

static int first_window_axis(ConvolutionRole role) { return role == CONV_WEIGHTS ? 2 : 1; }

static int64_t *length_in(WindowAxis *axis, ConvolutionRole role) {
    return role == CONV_IMAGE ? &axis->positions : role == CONV_WEIGHTS ? &axis->taps : &axis->windows;
}

int64_t convolution_extent(const Convolution *c, ConvolutionRole role) {
    int64_t extent = 1;
    for (int i = 0; i < c->axis_count; i++) {
        WindowAxis axis = c->axes[i];
        extent *= *length_in(&axis, role);
    }
    return extent;
}

static Shape shape_in_role(Convolution c, ConvolutionRole role) {
    Shape shape = role == CONV_WEIGHTS ? SHAPE(c.groups, c.outputs, c.inputs)
                                       : SHAPE(c.batch, c.groups, role == CONV_IMAGE ? c.inputs : c.outputs);
    for (int i = 0; i < c.axis_count; i++)
        shape = shape_insert(shape, first_window_axis(role) + i, *length_in(&c.axes[i], role));
    return shape;
}

static Shape result_shape(Convolution c) {
    Shape shape = shape_in_role(c, c.result);
    if (c.result != CONV_WEIGHTS) return shape;
    shape = shape_insert(shape_remove(shape, shape.rank - 1), 2, c.inputs);
    return shape_with(shape, 0, c.pieces * c.groups);
}

static void read_sizes(Convolution *c, ConvolutionRole role, Shape shape) {
    for (int i = 0; i < c->axis_count; i++)
        *length_in(&c->axes[i], role) = shape.dims[first_window_axis(role) + i];
    *(role == CONV_RESPONSE ? &c->outputs : &c->inputs) = shape_last(shape);
    if (role == CONV_WEIGHTS) {
        c->groups = shape.dims[0];
        c->outputs = shape.dims[1];
    } else {
        c->batch = shape.dims[0];
        c->groups = shape.dims[shape.rank - 2];
    }
}

Convolution convolution_of(const Node *node) {
    const Attr *attrs = node->attrs;
    Convolution c = {role_of(node, RESULT), .pieces = attrs[PIECES].i, .has_epilogue = attrs[EPILOGUE].i,
                     .axis_count = attrs[SIZE].count};
    for (int i = 0; i < c.axis_count; i++) {
        c.axes[i] = (WindowAxis){.stride = attrs[STRIDE].ints[i],
                                 .dilation = attrs[DILATION].ints[i],
                                 .padding = attrs[PADDING].ints[i]};
        *length_in(&c.axes[i], c.result) = attrs[SIZE].ints[i];
    }
    for (int i = 0; i < node->count; i++) read_sizes(&c, role_of(node, i), node->in[i]->shape);
    return c;
}

Node *ir_convolve(Builder *b, const Convolution *c, Node *first, Node *second) {
    int64_t lists[PIECES][MOST_WINDOW_AXES];
    for (int i = 0; i < c->axis_count; i++) {
        WindowAxis axis = c->axes[i];
        lists[STRIDE][i] = axis.stride;
        lists[DILATION][i] = axis.dilation;
        lists[PADDING][i] = axis.padding;
        lists[SIZE][i] = *length_in(&axis, c->result);
    }
    Attr attrs[] = {[PIECES] = int_attr(c->pieces), [EPILOGUE] = int_attr(c->has_epilogue)};
    for (int i = 0; i < PIECES; i++) attrs[i] = ints_attr(lists[i], c->axis_count);
    return emit(b, (Call){&convolve_ops[c->result], OPERANDS(first, second), COUNT_OF(attrs), attrs});
}

static bool is_well_formed(const Node *node) {
    int axes = node->attrs[SIZE].count;
    bool valid = axes >= 1 && axes <= MOST_WINDOW_AXES && node->attrs[PIECES].i >= 1 &&
                 (node->attrs[PIECES].i == 1 || role_of(node, RESULT) == CONV_WEIGHTS);
    for (int i = 0; i < SIZE; i++) valid = valid && node->attrs[i].count == axes;
    for (int i = 0; valid && i < axes; i++) valid = node->attrs[STRIDE].ints[i] >= 1;
    for (int i = 0; i < node->count; i++)
        valid = valid && node->in[i]->shape.rank == axes + 3 &&
                (node->in[i]->dtype == F32 || dtype_is_half(node->in[i]->dtype));
    return valid;
}

// The pieces' results lie end to end along the first axis.
static bool infer_convolve(Builder *b, Node *node) {
    if (!is_well_formed(node))
        return REJECT(b, "the attributes of %s do not fit its operands", node->op->name);
    Convolution c = convolution_of(node);
    for (int i = 0; i < node->count; i++)
        if (!shape_equal(node->in[i]->shape, shape_in_role(c, role_of(node, i))))
            return REJECT(b, "the operands of %s do not fit each other", node->op->name);
    return set_type(node, F32, result_shape(c));
}

Node *ir_inputs_last(Builder *b, Node *weights) {
    int64_t order[MAX_RANK] = {0, 1};
    for (int i = 2; i < weights->shape.rank; i++) order[i] = i + 1 < weights->shape.rank ? i + 1 : 2;
    return ir_permute(b, weights, order);
}

// Only the backward pass sums for the weights.
static Node *convolve_gradient(Builder *b, Node *node, Node *g, int operand) {
    Convolution c = convolution_of(node);
    if (c.result == CONV_WEIGHTS) return NULL;
    if (node->in[0]->dtype == node->in[1]->dtype) g = ir_convert(b, g, node->in[0]->dtype);
    Node *other = node->in[!operand];
    bool other_is_first = role_of(node, !operand) < c.result;
    c.result = role_of(node, operand);
    Node *gradient = other_is_first ? ir_convolve(b, &c, other, g) : ir_convolve(b, &c, g, other);
    return c.result == CONV_WEIGHTS ? ir_inputs_last(b, gradient) : gradient;
}

// The kernels widen as they read.
static Node *simplify_convolve(Builder *b, const Node *node) {
    if (!node_size(node->in[0]) || !node_size(node->in[1])) return ir_like(b, node, 0);
    Node *first = half_behind(b, node->in[0]), *second = half_behind(b, node->in[1]);
    if (!first && !second) return NULL;
    return emit_like(b, node, (Node *[]){first ? first : node->in[0], second ? second : node->in[1]});
}

static int convolve_factor(const Node *node, int slot, int axis) {
    ConvolutionRole role = role_of(node, slot);
    int last = slot_shape(node, slot).rank - 1;
    if (role == CONV_WEIGHTS && slot == RESULT && axis > 1) return axis == 2 ? BY_INPUT : WHOLE;
    if (axis == last) return role == CONV_RESPONSE ? BY_OUTPUT : BY_INPUT;
    if (role == CONV_WEIGHTS) return axis == 0 ? BY_GROUP : axis == 1 ? BY_OUTPUT : WHOLE;
    return axis == 0 ? BY_EXAMPLE : axis == last - 1 ? BY_GROUP : WHOLE;
}

// Where that tap of that window is in the whole batch of images, or -1 if it is in the padding.
static int64_t position_of(const Convolution *c, int64_t window, int64_t tap) {
    int64_t position = 0, stride = 1;
    for (int i = c->axis_count - 1; i >= 0; i--) {
        const WindowAxis *axis = &c->axes[i];
        int64_t at =
            window % axis->windows * axis->stride + tap % axis->taps * axis->dilation - axis->padding;
        if (at < 0 || at >= axis->positions) return -1;
        position += at * stride;
        stride *= axis->positions;
        window /= axis->windows;
        tap /= axis->taps;
    }
    return position + window * stride;
}

static void add_tap(const Evaluation *e, const Convolution *c, int64_t window, int64_t tap, Scalar *out) {
    int64_t position = position_of(c, window, tap), taps = convolution_extent(c, CONV_WEIGHTS);
    ConvolutionRole first = role_of(e->node, 0), second = role_of(e->node, 1);
    for (int64_t output = 0; position >= 0 && output < c->groups * c->outputs; output++)
        for (int64_t input = 0; input < c->inputs; input++) {
            const int64_t at[] = {
                [CONV_IMAGE] = (position * c->groups + output / c->outputs) * c->inputs + input,
                [CONV_WEIGHTS] = c->result == CONV_WEIGHTS ? (output * c->inputs + input) * taps + tap
                                                           : (output * taps + tap) * c->inputs + input,
                [CONV_RESPONSE] = window * c->groups * c->outputs + output};
            out[at[c->result]].f += e->in[0][at[first]].f * e->in[1][at[second]].f;
        }
}

// Pieces share out the windows in whole lines, which run along the last of several axes.
static void evaluate_convolve(const Evaluation *e) {
    Convolution c = convolution_of(e->node);
    int64_t line = c.axis_count > 1 ? c.axes[c.axis_count - 1].windows : 1;
    int64_t lines = line ? c.batch * convolution_extent(&c, CONV_RESPONSE) / line : 0;
    for (int64_t piece = 0; piece < c.pieces; piece++) {
        int64_t first = lines * piece / c.pieces * line, end = lines * (piece + 1) / c.pieces * line;
        for (int64_t window = first; window < end; window++)
            for (int64_t tap = 0; tap < convolution_extent(&c, CONV_WEIGHTS); tap++)
                add_tap(e, &c, window, tap, e->out + piece * (node_size(e->node) / c.pieces));
    }
}

static int64_t convolve_flops(const Node *node) {
    Convolution c = convolution_of(node);
    return capped(2.0 * (double)shape_size(shape_in_role(c, CONV_RESPONSE)) *
                  (double)(convolution_extent(&c, CONV_WEIGHTS) * c.inputs));
}

static int64_t convolve_reach(const Node *node) {
    Convolution c = convolution_of(node);
    return convolution_extent(&c, CONV_WEIGHTS) * c.inputs;
}

static Arrangement all_dense(int slot) { return DENSE; }

#define CONVOLUTION(op_name, its_operands)                                                                   \
    {                                                                                                        \
        op_name, KIND_LIBRARY,                                                                               \
            TAKES({"stride", ATTR_INTS}, {"dilation", ATTR_INTS}, {"padding", ATTR_INTS},                    \
                  {"size", ATTR_INTS}, {"pieces", ATTR_INT, 1}, {"epilogue", ATTR_BOOL}),                    \
            .operands = (its_operands), .infer = infer_convolve, .gradient = convolve_gradient,              \
            .simplify = simplify_convolve, .factor = convolve_factor, .narrow_operands = 2,                  \
            .library = {LAUNCH_AS_CONVOLUTION, .flops = convolve_flops, .arrangement = all_dense},           \
            .reach = convolve_reach, .evaluate = evaluate_convolve                                           \
    }

const Op convolve_ops[CONV_ROLES] = {[CONV_IMAGE] = CONVOLUTION("convolve_transposed", "weights, response"),
                                     [CONV_WEIGHTS] = CONVOLUTION("convolve_weights", "image, response"),
                                     [CONV_RESPONSE] = CONVOLUTION("convolve", "image, weights")};

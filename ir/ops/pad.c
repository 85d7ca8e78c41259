// Padding in each of PyTorch's modes. A negative width cuts off.
#include <stdlib.h>

#include "ir/ops/rules.h"

enum { WIDTHS, MODE, VALUE };
typedef enum { CONSTANT, REFLECT, REPLICATE, CIRCULAR } Mode;
static const char *const modes[] = {"constant", "reflect", "replicate", "circular", NULL};

// What goes before x along the axis, or after it.
static Node *margin(Builder *b, const Call *call, Node *x, int axis, int64_t width, bool is_after) {
    int64_t length = x->shape.dims[axis];
    Shape shape = shape_with(x->shape, axis, width);
    switch ((Mode)call->attrs[MODE].i) {
    case CONSTANT: return ir_full(b, shape, x->dtype, attr_number(&call->attrs[VALUE]));
    case REPLICATE:
        if (!length) break;
        return ir_broadcast(b, ir_slice(b, x, axis, is_after ? length - 1 : 0, is_after ? length : 1), shape);
    case REFLECT: {
        if (width >= length) break;
        int64_t start = is_after ? length - 1 - width : 1;
        return ir_flip(b, ir_slice(b, x, axis, start, start + width), axis);
    }
    case CIRCULAR:
        if (width > length) break;
        return ir_slice(b, x, axis, is_after ? 0 : length - width, is_after ? width : length);
    }
    return reject(b, "dim %d, of size %" PRId64 ", is too short for %s padding of %" PRId64, axis, length,
                  modes[call->attrs[MODE].i], width);
}

static Node *pad_axis(Builder *b, const Call *call, Node *x, int axis, int64_t before, int64_t after) {
    int64_t length = x->shape.dims[axis];
    if (llabs(before) > MAX_ELEMENTS || llabs(after) > MAX_ELEMENTS ||
        length + min64(before, 0) + min64(after, 0) < 0)
        return reject(b, "cannot pad dim %d, of size %" PRId64 ", by %" PRId64 " and %" PRId64, axis, length,
                      before, after);
    Node *kept = ir_slice(b, x, axis, max64(-before, 0), length + min64(after, 0)), *parts[3];
    Node *source = call->attrs[MODE].i == CIRCULAR ? kept : x;
    int count = 0;
    if (before > 0) parts[count++] = margin(b, call, source, axis, before, false);
    parts[count++] = kept;
    if (after > 0) parts[count++] = margin(b, call, source, axis, after, true);
    return ir_cat(b, parts, count, axis);
}

// The widths come in pairs, from the last axis back.
static Node *lower_pad(Builder *b, const Call *call) {
    const Attr *widths = &call->attrs[WIDTHS];
    Node *x = call->in[0];
    if (widths->count % 2 || widths->count > 2 * x->shape.rank)
        return reject(b, "pad must list two widths for each of the last axes, of which there are %d",
                      x->shape.rank);
    if (call->attrs[MODE].i != CONSTANT && call->attrs[VALUE].f != 0)
        return reject(b, "only constant padding has a value");
    for (int i = 0; i < widths->count && !builder_failed(b); i += 2)
        x = pad_axis(b, call, x, x->shape.rank - 1 - i / 2, widths->ints[i], widths->ints[i + 1]);
    return x;
}

static const Op op_pad = {
    "pad",
    TAKES({"pad", ATTR_INTS, .required = true}, {"mode", ATTR_WORD, .words = modes}, {"value", ATTR_NUMBER}),
    .operands = "x", .lower = lower_pad};

const Op *const pad_ops[] = {&op_pad, NULL};

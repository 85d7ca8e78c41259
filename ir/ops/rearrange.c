// Elements in another order, or more than once: flip, roll, unfold and as_strided.
#include "ir/ops/index.h"

static Node *lower_flip(Builder *b, const Call *call) {
    Node *x = call->in[0];
    Axes axes;
    if (!resolve_axes(b, &call->attrs[0], x->shape.rank, &axes)) return &b->placeholder;
    for (int axis = 0; axis < x->shape.rank && call->attrs[0].count; axis++)
        if (axes & axis_bit(axis) && x->shape.dims[axis] > 1) x = ir_flip(b, x, axis);
    return x;
}

static const Op op_flip = {"flip", TAKES({"dims", ATTR_INTS, .required = true}), .operands = "x",
                           .lower = lower_flip};

static Node *rolled(Builder *b, Node *x, int axis, int64_t shift) {
    int64_t size = x->shape.dims[axis], cut = size ? (size - shift % size) % size : 0;
    if (!cut) return x;
    return ir_cat(b, (Node *[]){ir_slice(b, x, axis, cut, size), ir_slice(b, x, axis, 0, cut)}, 2, axis);
}

// With no dims it rolls the elements as one row.
static Node *lower_roll(Builder *b, const Call *call) {
    const Attr *shifts = &call->attrs[0], *dims = &call->attrs[1];
    Node *x = call->in[0];
    if (shifts->count != max64(dims->count, 1))
        return reject(b, "roll takes a shift for each of 'dims', or one shift and no dims");
    x = dims->count ? at_least_1d(b, x) : ir_reshape(b, x, SHAPE(node_size(x)));
    for (int i = 0, axis = 0; i < shifts->count; i++) {
        if (dims->count && !resolve_axis(b, dims->ints[i], x->shape.rank, &axis)) return &b->placeholder;
        x = rolled(b, x, axis, shifts->ints[i]);
    }
    return ir_reshape(b, x, call->in[0]->shape);
}

static const Op op_roll = {"roll", TAKES({"shifts", ATTR_INTS, .required = true}, {"dims", ATTR_INTS}),
                           .operands = "x", .lower = lower_roll};

// Each element's offset under those strides. Gathering by them gives overlapping elements their gradient.
static Node *strided_places(Builder *b, Shape shape, const int64_t *strides, int64_t offset) {
    Node *places = ir_full(b, shape, I32, offset);
    for (int axis = 0; axis < shape.rank; axis++)
        if (shape.dims[axis] > 1)
            places =
                ir_add(b, places,
                       ir_with(b, &op_mul, ir_cast(b, ir_coordinates(b, shape, axis), I32), strides[axis]));
    return places;
}

enum { UNFOLD_DIMENSION, UNFOLD_SIZE, UNFOLD_STEP };

static Node *lower_unfold(Builder *b, const Call *call) {
    Node *x = at_least_1d(b, call->in[0]);
    int axis, rank = x->shape.rank;
    if (!resolve_axis(b, call->attrs[UNFOLD_DIMENSION].i, rank, &axis)) return &b->placeholder;
    int64_t length = x->shape.dims[axis], size = call->attrs[UNFOLD_SIZE].i,
            step = call->attrs[UNFOLD_STEP].i;
    if (step < 1) return reject(b, "step must be at least 1, not %" PRId64, step);
    if (size < 0 || size > length || length > INT32_MAX)
        return reject(b, "cannot take windows of %" PRId64 " from the %" PRId64 " elements of dim %d", size,
                      length, axis);
    int64_t count = (length - size) / step + 1;
    Node *windows =
        step == size
            ? ir_slice(b, x, axis, 0, count * size)
            : ir_take_slices(b, x, strided_places(b, SHAPE(count, size), (int64_t[]){step, 1}, 0), axis);
    if (!call->in[0]->shape.rank) return ir_reshape(b, windows, SHAPE(size));
    windows = ir_reshape(b, windows, shape_insert(shape_with(x->shape, axis, count), axis + 1, size));
    int64_t order[MAX_RANK];
    for (int i = 0; i < rank; i++) order[i] = i + (i > axis);
    order[rank] = axis + 1;
    return ir_permute(b, windows, order);
}

static const Op op_unfold = {
    "unfold", TAKES({"dimension", .required = true}, {"size", .required = true}, {"step", .required = true}),
    .operands = "x", .lower = lower_unfold};

enum { VIEW_SIZE, VIEW_STRIDE, VIEW_OFFSET };

static Node *lower_as_strided(Builder *b, const Call *call) {
    Node *x = call->in[0];
    const Attr *strides = &call->attrs[VIEW_STRIDE];
    int64_t offset = call->attrs[VIEW_OFFSET].i;
    Shape shape;
    if (!resolve_shape(b, &call->attrs[VIEW_SIZE], &shape)) return &b->placeholder;
    if (!shape_is_valid(shape) || strides->count != shape.rank)
        return reject(b, "as_strided needs a size and a stride for each axis");
    double last = (double)offset;
    for (int axis = 0; axis < shape.rank; axis++) {
        if (strides->ints[axis] < 0) return reject(b, "a stride cannot be negative");
        last += (double)strides->ints[axis] * (double)(shape.dims[axis] - 1);
    }
    if (!shape_size(shape)) return ir_full(b, shape, x->dtype, 0);
    if (offset < 0 || last >= (double)min64(node_size(x), INT32_MAX))
        return reject(b, "the view reaches outside the tensor's %" PRId64 " elements", node_size(x));
    Node *places = strided_places(b, shape, strides->ints, offset);
    return ir_reshape(b, ir_take_slices(b, ir_reshape(b, x, SHAPE(node_size(x))), places, 0), shape);
}

static const Op op_as_strided = {
    "as_strided",
    TAKES({"size", ATTR_INTS, .required = true}, {"stride", ATTR_INTS, .required = true}, {"storage_offset"}),
    .operands = "x", .lower = lower_as_strided};

const Op *const rearrange_ops[] = {&op_flip, &op_roll, &op_unfold, &op_as_strided, NULL};

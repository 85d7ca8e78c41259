// Indexing by whole slices: index_select, index_add and index_put.
#include "ir/ops/index.h"

Node *ir_spread_places(Builder *b, Node *places, Shape shape, int axis) {
    Shape line = shape;
    for (int i = 0; i < line.rank; i++)
        if (i != axis) line.dims[i] = 1;
    return ir_broadcast(b, ir_reshape(b, places, line), shape);
}

Node *ir_take_slices(Builder *b, Node *x, Node *places, int axis) {
    Shape shape = shape_with(x->shape, axis, node_size(places));
    return ir_gather(b, x, ir_spread_places(b, places, shape, axis), axis);
}

// Of x along the call's dim. NULL after an error.
static Node *read_places(Builder *b, const Call *call, const Node *x, int *axis) {
    Node *index = call->in[1];
    if (!require_integer(b, index, "the index") || !resolve_axis(b, call->attrs[0].i, x->shape.rank, axis))
        return NULL;
    if (index->shape.rank > 1) reject(b, "the index must have one axis");
    Node *places = ir_checked_places(b, index, x->shape.dims[*axis]);
    return builder_failed(b) ? NULL : places;
}

static Node *lower_index_select(Builder *b, const Call *call) {
    int axis;
    Node *x = at_least_1d(b, call->in[0]), *places = read_places(b, call, x, &axis);
    if (!places) return &b->placeholder;
    Node *y = ir_take_slices(b, x, places, axis);
    return call->in[0]->shape.rank ? y : ir_reshape(b, y, SCALAR_SHAPE);
}

static const Op op_index_select = {"index_select", TAKES({"dim", .required = true}), .operands = "x, index",
                                   .lower = lower_index_select};

static Node *lower_index_add(Builder *b, const Call *call) {
    int axis;
    Node *x = at_least_1d(b, call->in[0]), *places = read_places(b, call, x, &axis);
    if (!places) return &b->placeholder;
    Node *source = at_least_1d(b, ir_source_for(b, x, call->in[2]));
    Shape shape = shape_with(x->shape, axis, node_size(places));
    if (!shape_equal(source->shape, shape))
        return reject(b, "the source must have the shape %s, with a slice for each index",
                      phrase_shape(shape).text);
    const Attr *alpha = &call->attrs[1];
    if (x->dtype != F32 && !alpha->whole) return reject(b, "alpha must be whole unless x is floating point");
    if (alpha->f != 1) source = ir_with(b, &op_mul, source, attr_number(alpha));
    Node *y = ir_scatter_add(b, x, ir_spread_places(b, places, shape, axis), source, axis);
    return ir_reshape(b, y, call->in[0]->shape);
}

static const Op op_index_add = {"index_add", TAKES({"dim", .required = true}, {"alpha", ATTR_NUMBER, 1}),
                                .operands = "x, index, source", .lower = lower_index_add};

// With the indexed axes as one, the row that the indices pick. A negative index counts from its axis's end.
static Node *rows_picked(Builder *b, Shape shape, Node *const *indices, int count) {
    Node *rows = NULL;
    for (int axis = 0; axis < count; axis++) {
        if (!require_integer(b, indices[axis], "an index")) return &b->placeholder;
        int64_t size = shape.dims[axis];
        Node *index = ir_cast(b, indices[axis], I64);
        Node *is_from_end =
            ir_binary(b, &op_and, ir_with(b, &op_lt, index, 0), ir_from(b, -size, &op_le, index));
        Node *place =
            ir_checked_places(b, ir_where(b, is_from_end, ir_with(b, &op_add, index, size), index), size);
        rows = rows ? ir_add(b, ir_with(b, &op_mul, rows, size), place) : place;
    }
    return rows;
}

static Node *lower_index_put(Builder *b, const Call *call) {
    Node *x = call->in[0];
    int indexed = call->count - 2, rank = x->shape.rank;
    if (indexed < 1 || indexed > rank) return reject(b, "there are %d indices for %d axes", indexed, rank);
    int64_t height = shape_span(x->shape, 0, indexed), width = shape_span(x->shape, indexed, rank);
    if (height > INT32_MAX) return reject(b, "cannot index %" PRId64 " places", height);
    Node *rows = rows_picked(b, x->shape, call->in + 1, indexed);
    Shape picked = rows->shape, flat = SHAPE(node_size(rows), width);
    if (picked.rank + rank - indexed > MAX_USER_RANK)
        return reject(b, "what the indices pick would have more than %d axes", MAX_USER_RANK);
    for (int axis = indexed; axis < rank; axis++)
        picked = shape_insert(picked, picked.rank, x->shape.dims[axis]);
    Node *values = ir_broadcast(b, ir_source_for(b, x, call->in[call->count - 1]), picked);
    const Op *op = call->attrs[0].i ? &op_scatter_add : &op_scatter;
    Node *table = ir_reshape(b, x, SHAPE(height, width));
    table = ir_scatter(b, op, table, ir_spread_places(b, rows, flat, 0), ir_reshape(b, values, flat), 0);
    return ir_reshape(b, table, x->shape);
}

static const Op op_index_put = {"index_put", TAKES({"accumulate", ATTR_BOOL}),
                                .operands = "x, index, ..., values", .lower = lower_index_put};

const Op *const slices_ops[] = {&op_index_select, &op_index_add, &op_index_put, NULL};

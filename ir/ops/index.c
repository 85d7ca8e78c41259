// Reading at computed positions, and writing to a cache.
#include "ir/ops/index.h"

Node *ir_check_index(Builder *b, Node *ids, int64_t bound) {
    if (bound < 1 || bound > INT32_MAX) return reject(b, "cannot index an axis of size %" PRId64, bound);
    return emit(b, (Call){&op_check_index, OPERANDS(ir_cast(b, ir_positions(b, ids->shape), I32), ids),
                          ATTRS(int_attr(bound))});
}

// Checking what topk or sort gave would cost every rank a gather of all of it.
static bool are_places_within(const Node *ids, int64_t bound) {
    ids = beneath_views(ids);
    while (ids->op == &op_cast && dtype_is_integer(ids->dtype)) ids = beneath_views(ids->in[0]);
    return (ids->op == &op_select || ids->op == &op_order) && shape_last(ids->in[0]->shape) <= bound;
}

Node *ir_checked_places(Builder *b, Node *ids, int64_t bound) {
    if (!node_size(ids)) return ir_full(b, ids->shape, I32, 0);
    return are_places_within(ids, bound) ? ir_cast(b, ids, I32) : ir_check_index(b, ids, bound);
}

static bool infer_check_index(Builder *b, Node *y) {
    return require_integer(b, y->in[1], "an index") && set_type(y, I32, y->in[1]->shape);
}

static void evaluate_check_index(const Evaluation *e) {
    for (int64_t i = 0; i < node_size(e->node); i++) {
        e->out[i] = e->in[1][i];
        if (e->out[i].i >= 0 && e->out[i].i < e->node->attrs[0].i) continue;
        error_set_at(e->error, e->node->origin.pos, "index %" PRId64 " is out of range", e->out[i].i);
        return;
    }
}

static bool checks_always(const Node *y) { return y->attrs[CHECK_ALWAYS].i; }

// The positions are for the report.
const Op op_check_index = {"check_index",
                           KIND_POINTWISE,
                           TAKES({"bound"}, {"always", ATTR_BOOL}),
                           .operands = "positions, ids",
                           .infer = infer_check_index,
                           .gradient = no_gradient,
                           .evaluate = evaluate_check_index,
                           .has_effect = checks_always};

bool check_indexes(Builder *b, const Node *x, const Node *index, int axis) {
    return (index->dtype == I32 &&
            shape_equal(shape_with(index->shape, axis, x->shape.dims[axis]), x->shape)) ||
           REJECT(b, "the index does not fit the tensor");
}

int64_t selected(const Node *x, const Node *index, const Scalar *ids, int axis, int64_t i) {
    int64_t inner = shape_span(x->shape, axis + 1, x->shape.rank),
            outer = i / inner / index->shape.dims[axis];
    return (outer * x->shape.dims[axis] + ids[i].i) * inner + i % inner;
}

Node *ir_gather(Builder *b, Node *x, Node *index, int axis) {
    return emit(b, (Call){&op_gather, OPERANDS(x, index), ATTRS(int_attr(axis))});
}

static Node *lower_gather(Builder *b, const Call *call) {
    Node *x = at_least_1d(b, call->in[0]), *index = at_least_1d(b, call->in[1]);
    int axis;
    if (!require_integer(b, index, "the index") || !resolve_axis(b, call->attrs[0].i, x->shape.rank, &axis))
        return &b->placeholder;
    if (index->shape.rank != x->shape.rank)
        return reject(b, "the index must have as many axes as the tensor");
    for (int i = 0; i < index->shape.rank; i++) {
        if (i == axis || builder_failed(b)) continue;
        if (index->shape.dims[i] > x->shape.dims[i])
            return reject(b, "the index is larger than the tensor in dim %d", i);
        x = ir_slice(b, x, i, 0, index->shape.dims[i]);
    }
    return ir_reshape(b, ir_gather(b, x, ir_checked_places(b, index, x->shape.dims[axis]), axis),
                      call->in[1]->shape);
}

static bool infer_gather(Builder *b, Node *y) {
    return check_indexes(b, y->in[0], y->in[1], node_axis(y)) &&
           set_type(y, dtype_unpacked(y->in[0]->dtype), y->in[1]->shape);
}

static Node *gather_gradient(Builder *b, Node *y, Node *g, int operand) {
    return ir_scatter_add(b, ir_full(b, y->in[0]->shape, F32, 0), y->in[1], g, node_axis(y));
}

// Widening the few elements picked beats widening the table.
static Node *simplify_gather(Builder *b, const Node *y) {
    Node *narrow = narrow_behind(b, y->in[0]);
    return narrow ? ir_cast(b, ir_gather(b, narrow, y->in[1], node_axis(y)), F32) : NULL;
}

static void evaluate_gather(const Evaluation *e) {
    const Node *y = e->node;
    for (int64_t i = 0; i < node_size(y); i++)
        e->out[i] = e->in[0][selected(y->in[0], y->in[1], e->in[1], node_axis(y), i)];
}

static int gather_factor(const Node *y, int slot, int axis) {
    return slot == 0 && axis == node_axis(y) ? REDUCED : axis;
}

// Each peer must have one run of the table's rows, and be able to answer for the others with zeros.
bool table_allows(const Node *y, Split split) {
    if (split.axis != node_axis(y)) return true;
    return y->dtype == F32 && !has_segments(split) &&
           split.units * split.inner == y->in[0]->shape.dims[split.axis];
}

const Op op_gather = {"gather",
                      KIND_GATHER,
                      TAKES({"dim", .required = true}),
                      .operands = "x, index",
                      .lower = lower_gather,
                      .infer = infer_gather,
                      .gradient = gather_gradient,
                      .simplify = simplify_gather,
                      .evaluate = evaluate_gather,
                      .factor = gather_factor,
                      .allows_split = table_allows};

static Node *lower_embedding(Builder *b, const Call *call) {
    Node *ids = call->in[0], *table = call->in[1];
    if (!require_integer(b, ids, "the ids, which come first,")) return &b->placeholder;
    if (table->shape.rank != 2) return reject(b, "the table must have two axes");
    int64_t count = node_size(ids), width = table->shape.dims[1];
    Node *rows = ir_reshape(b, ir_checked_places(b, ids, table->shape.dims[0]), SHAPE(count, 1));
    Node *y = ir_gather(b, table, ir_broadcast(b, rows, SHAPE(count, width)), 0);
    int64_t padding = call->attrs[0].i, size = table->shape.dims[0];
    if (call->attrs[0].given && (padding < -size || padding >= size))
        return reject(b, "padding_idx %" PRId64 " is outside the table", padding);
    if (call->attrs[0].given && dtype_is_float(y->dtype))
        y = ir_where(b, ir_with(b, &op_eq, rows, (double)((padding + size) % size)), ir_detach(b, y), y);
    return ir_reshape(b, y, shape_insert(ids->shape, ids->shape.rank, width));
}

static const Op op_embedding = {"embedding", TAKES({"padding_idx"}), .operands = "ids, table",
                                .lower = lower_embedding};

Node *ir_write_cache(Builder *b, Node *cache, Node *index, Node *values, int axis) {
    return emit(b, (Call){&op_write_cache, OPERANDS(cache, index, values), ATTRS(int_attr(axis))});
}

static bool infer_write_cache(Builder *b, Node *y) {
    const Node *cache = y->in[0], *index = y->in[1], *values = y->in[2];
    if (cache->op != &op_cache || values->dtype != cache->dtype || !shape_equal(values->shape, index->shape))
        return REJECT(b, "write_cache needs a cache, and one value of its type for each index");
    return check_indexes(b, cache, index, node_axis(y)) && set_type(y, cache->dtype, cache->shape);
}

static void evaluate_write_cache(const Evaluation *e) {
    const Node *y = e->node;
    for (int64_t i = 0; i < node_size(y); i++) e->out[i] = e->in[0][i];
    for (int64_t i = 0; i < node_size(y->in[1]); i++)
        e->out[selected(y, y->in[1], e->in[1], node_axis(y), i)] = e->in[2][i];
}

const Op op_write_cache = {"write_cache",
                           KIND_SCATTER,
                           TAKES({"dim"}),
                           .operands = "cache, index, values",
                           .infer = infer_write_cache,
                           .gradient = not_differentiable,
                           .evaluate = evaluate_write_cache};

const Op *const index_ops[] = {&op_check_index, &op_gather, &op_embedding, &op_write_cache, NULL};

// Values that have no operands.
#include <math.h>

#include "ir/ops/rules.h"

#define TYPE_ATTRS                                                                                           \
    {"shape", ATTR_INTS, .required = true}, { "dtype", ATTR_WORD, F32, .words = element_names }

static bool infer_source(Builder *b, Node *node) {
    const Attr *shape = &node->attrs[SOURCE_SHAPE];
    return set_type(node, (DType)node->attrs[SOURCE_DTYPE].i, shape_from(shape->ints, shape->count));
}

static Node *emit_source(Builder *b, const Op *op, Shape shape, DType dtype, Attr value) {
    return emit(b, (Call){op, ATTRS(shape_attr(&shape), int_attr(dtype), value)});
}

enum { INPUT_BATCH = SOURCE_VALUE + 1, INPUT_FIRST, INPUT_RUN, INPUT_STRIDE };

BatchRows input_rows(const Node *input) {
    const Attr *attrs = input->attrs;
    return (BatchRows){attrs[INPUT_BATCH].i, attrs[INPUT_FIRST].i, attrs[INPUT_RUN].i, attrs[INPUT_STRIDE].i};
}

static bool infer_input(Builder *b, Node *node) {
    if (!infer_source(b, node)) return false;
    BatchRows rows = input_rows(node);
    if (!rows.batch) return true;
    bool are_sane = node->shape.rank && rows.first >= 0 && rows.run > 0 && rows.stride >= 0 &&
                    max64(rows.first, rows.stride) < min64(rows.batch, INT32_MAX) &&
                    node->shape.dims[0] <= min64(rows.batch, INT32_MAX);
    return (are_sane && row_in_batch(rows, node->shape.dims[0] - 1) < rows.batch) ||
           REJECT(b, "these rows are not in the batch");
}

const Op op_input = {"input", KIND_STORED,
                     TAKES(TYPE_ATTRS, {"index"}, {"of_batch", .internal = true}, {"first", .internal = true},
                           {"run", .internal = true}, {"stride", .internal = true}),
                     .infer = infer_input};
const Op op_param = {
    "param", KIND_STORED,
    TAKES({"shape", ATTR_INTS, .required = true}, {"dtype", ATTR_WORD, F32, .words = dtype_names}, {"index"}),
    .infer = infer_source};
const Op op_state = {"state", KIND_STORED, TAKES(TYPE_ATTRS, {"index"}), .infer = infer_source};
const Op op_setting = {"setting", KIND_STORED, TAKES(TYPE_ATTRS, {"index"}), .infer = infer_source};

const Op op_cache = {"cache", KIND_STORED, TAKES(TYPE_ATTRS, {"offset"}), .infer = infer_source};

Node *ir_cache(Builder *b, int64_t offset, Shape shape, DType dtype) {
    return emit_source(b, &op_cache, shape, dtype, int_attr(offset));
}

Node *ir_stored(Builder *b, const Op *op, int index, TensorSpec spec) {
    return node_name(emit_source(b, op, spec.shape, spec.dtype, int_attr(index)), spec.name);
}

Node *ir_input_rows(Builder *b, const Node *whole, BatchRows rows, int64_t runs) {
    Shape shape = shape_with(whole->shape, 0, runs * rows.run);
    Call call = {&op_input, ATTRS(shape_attr(&shape), int_attr(whole->dtype), whole->attrs[SOURCE_VALUE],
                                  int_attr(rows.batch), int_attr(rows.first), int_attr(rows.run),
                                  int_attr(rows.stride))};
    return node_name(emit(b, call), whole->name);
}

static void evaluate_constant(const Evaluation *e) {
    for (int64_t i = 0; i < node_size(e->node); i++) e->out[i].f = e->node->attrs[SOURCE_VALUE].numbers[i];
}

static bool infer_constant(Builder *b, Node *node) {
    return infer_source(b, node) &&
           ((node->dtype == F32 && node_size(node) == node->attrs[SOURCE_VALUE].count) ||
            REJECT(b, "a constant needs an f32 for each element"));
}

const Op op_constant = {"constant", KIND_STORED, TAKES(TYPE_ATTRS, {"values", ATTR_NUMBERS}),
                        .infer = infer_constant, .evaluate = evaluate_constant};

Node *ir_constant(Builder *b, const double *values, int count) {
    return emit_source(b, &op_constant, SHAPE(count), F32,
                       (Attr){.given = true, .count = count, .numbers = values});
}

Scalar full_value(const Node *node) {
    const Attr *value = &node->attrs[SOURCE_VALUE];
    return dtype_is_float(node->dtype) ? (Scalar){.f = value->f} : (Scalar){.i = value->i};
}

bool is_full_of(const Node *node, double value) {
    return node->op == &op_full && node->attrs[SOURCE_VALUE].f == value;
}

Node *ir_full_scalar(Builder *b, Shape shape, DType dtype, Scalar value) {
    return emit_source(b, &op_full, shape, dtype,
                       dtype_is_float(dtype) ? number_attr(value.f) : int_attr(value.i));
}

Node *ir_full(Builder *b, Shape shape, DType dtype, long double value) {
    Attr number = number_attr(value);
    Scalar converted = number.whole && dtype_is_integer(dtype)
                           ? scalar_cast((Scalar){.i = number.i}, I64, dtype)
                           : scalar_cast((Scalar){.f = number.f}, F32, dtype);
    return ir_full_scalar(b, shape, dtype, converted);
}

static bool require_fit(Builder *b, long double value, DType dtype) {
    long double limit = dtype == I32 ? 0x1p31 : 0x1p63, whole = truncl(value);
    return !dtype_is_integer(dtype) || (whole >= -limit && whole < limit) ||
           REJECT(b, "%.20Lg does not fit in %s", value, dtype_names[dtype]);
}

static Node *lower_full(Builder *b, const Call *call) {
    Shape shape;
    if (!resolve_shape(b, &call->attrs[SOURCE_SHAPE], &shape)) return &b->placeholder;
    if (!shape_is_valid(shape))
        return reject(b, "the shape %s has a negative size or is too large", phrase_shape(shape).text);
    DType dtype = (DType)call->attrs[SOURCE_DTYPE].i;
    long double value = attr_number(&call->attrs[SOURCE_VALUE]);
    return require_fit(b, value, dtype) ? ir_full(b, shape, dtype, value) : &b->placeholder;
}

static void evaluate_full(const Evaluation *e) {
    for (int64_t i = 0; i < node_size(e->node); i++) e->out[i] = full_value(e->node);
}

static Node *resize_full(Builder *b, const Node *y, Node *const *in, Shape shape) {
    return ir_full_scalar(b, shape, y->dtype, full_value(y));
}

const Op op_full = {"full",
                    KIND_FULL,
                    TAKES(TYPE_ATTRS, {"value", ATTR_NUMBER, .required = true}),
                    .operands = "",
                    .lower = lower_full,
                    .infer = infer_source,
                    .evaluate = evaluate_full,
                    .resize = resize_full};

static void evaluate_iota(const Evaluation *e) {
    for (int64_t i = 0; i < node_size(e->node); i++) e->out[i].i = i;
}

const Op op_iota = {"iota", KIND_IOTA, TAKES(TYPE_ATTRS), .infer = infer_source, .evaluate = evaluate_iota};

Node *ir_positions(Builder *b, Shape shape) {
    return emit_source(b, &op_iota, shape, shape_size(shape) <= INT32_MAX ? I32 : I64, (Attr){0});
}

Node *ir_coordinates(Builder *b, Shape shape, int axis) {
    Shape line = shape;
    for (int i = 0; i < line.rank; i++)
        if (i != axis) line.dims[i] = 1;
    return ir_broadcast(b, ir_positions(b, line), shape);
}

static Node *lower_arange(Builder *b, const Call *call) {
    const Attr *start = &call->attrs[0], *end = &call->attrs[1], *step = &call->attrs[2];
    DType dtype = (DType)call->attrs[3].i;
    long double first = attr_number(start), stride = attr_number(step), span = attr_number(end) - first;
    // PyTorch counts fractional steps in doubles, whose rounding can decide whether the end is reached.
    bool is_whole = start->whole && step->whole;
    long double count = is_whole ? ceill(span / stride) : ceil((end->f - start->f) / step->f);
    if (!(count >= 0 && count <= (double)MAX_ELEMENTS))
        return reject(b, "cannot count from %g to %g in steps of %g", start->f, end->f, step->f);
    if (count > 0 && !(require_fit(b, first, dtype) && require_fit(b, first + (count - 1) * stride, dtype)))
        return &b->placeholder;
    bool small = dtype != I64 && fmax(fabs(start->f), fabs(end->f)) < 0x1p30;
    DType working = !is_whole ? F32 : small ? I32 : I64;
    Node *values = ir_cast(b, ir_positions(b, SHAPE((int64_t)count)), working);
    return ir_cast(b, ir_with(b, &op_add, ir_with(b, &op_mul, values, stride), first), dtype);
}

static const Op op_arange = {"arange",
                             TAKES({"start", ATTR_NUMBER}, {"end", ATTR_NUMBER, .required = true},
                                   {"step", ATTR_NUMBER, 1},
                                   {"dtype", ATTR_WORD, I32, .words = element_names}),
                             .operands = "", .lower = lower_arange};

const Op *const source_ops[] = {&op_input,    &op_param, &op_state, &op_cache,  &op_setting,
                                &op_constant, &op_full,  &op_iota,  &op_arange, NULL};

// The experts' layers that models call, and the routed products that they lower to.
#include "ir/ops/experts.h"

#include "ir/ops/index.h"

enum { ROWS, CHOICES, INPUTS, OUTPUTS };

// x may be [rows, in], and is then the same for every choice.
static Node *ir_routed_matmul(Builder *b, Node *x, Node *weights, Node *experts, bool summed) {
    return emit(b, (Call){&op_routed_matmul, OPERANDS(x, weights, experts), ATTRS(int_attr(summed))});
}

static bool has_choices(const Node *x) { return x->shape.rank == 3; }

static bool check_routed(Builder *b, const Node *node, int slot) {
    const Node *x = node->in[slot], *experts = node->in[ROUTED_EXPERTS];
    Shape leading = has_choices(x) ? experts->shape : SHAPE(experts->shape.dims[ROWS]);
    bool fits = experts->dtype == I32 && experts->shape.rank == 2 && node_size(experts) <= INT32_MAX &&
                dtype_is_float(x->dtype) &&
                shape_equal(x->shape, shape_insert(leading, leading.rank, shape_last(x->shape)));
    return fits || REJECT(b, "%s needs floats for each row or each choice, and under 2^31 choices in i32",
                          node->op->name);
}

static bool infer_routed_matmul(Builder *b, Node *z) {
    const Node *weights = z->in[ROUTED_WEIGHTS];
    if (!check_routed(b, z, ROUTED_X) || !require_float(b, weights, "the weights")) return false;
    if (weights->shape.rank != 3 || weights->shape.dims[1] != shape_last(z->in[ROUTED_X]->shape))
        return REJECT(b, "the weights do not fit the rows");
    Shape shape = shape_insert(z->in[ROUTED_EXPERTS]->shape, 2, shape_last(weights->shape));
    return set_type(z, F32, sums_choices(z) ? shape_remove(shape, CHOICES) : shape);
}

static bool infer_routed_outer(Builder *b, Node *z) {
    return check_routed(b, z, ROUTED_X) && check_routed(b, z, ROUTED_Y) &&
           set_type(z, F32,
                    SHAPE(z->attrs[OUTER_EXPERTS].i, shape_last(z->in[ROUTED_X]->shape),
                          shape_last(z->in[ROUTED_Y]->shape)));
}

// A transposed weight's gradient is computed transposed, so that it lands in the order it is stored in.
static Node *routed_gradient(Builder *b, Node *z, Node *g, int operand) {
    Node *x = z->in[ROUTED_X], *weights = z->in[ROUTED_WEIGHTS], *experts = z->in[ROUTED_EXPERTS];
    if (x->dtype == weights->dtype) g = ir_convert(b, g, x->dtype);
    if (operand == ROUTED_X) return ir_routed_matmul(b, g, ir_mt(b, weights), experts, !has_choices(x));
    bool transposed = weights->op == &op_permute && weights->attrs[0].ints[2] == 1;
    Node *sums = emit(b, (Call){&op_routed_outer, OPERANDS(transposed ? g : x, transposed ? x : g, experts),
                                ATTRS(int_attr(weights->shape.dims[0]))});
    return transposed ? ir_mt(b, sums) : sums;
}

// The experts divide only under --ep, which passes/shard/experts.c sees to.
static int routed_factor(const Node *z, int slot, int axis) {
    int weights = z->op == &op_routed_matmul ? ROUTED_WEIGHTS : RESULT;
    if (slot == weights) return (int[]){WHOLE, INPUTS, OUTPUTS}[axis];
    if (slot == ROUTED_EXPERTS || axis < slot_shape(z, slot).rank - 1) return axis;
    return slot == ROUTED_X ? INPUTS : OUTPUTS;
}

static Node *for_each_choice(Builder *b, Node *x, const Node *experts) {
    if (has_choices(x)) return x;
    return ir_broadcast(b, ir_reshape(b, x, shape_insert(x->shape, CHOICES, 1)),
                        shape_insert(experts->shape, 2, shape_last(x->shape)));
}

// Equal nodes merge, so all of a layer's products share one sort. It is stable, which fixes the order of
// sums.
static Node *grouped(Builder *b, const Op *op, Node *x, Node *second, Node *experts, int64_t count) {
    int64_t choices = node_size(experts);
    Node *keys = ir_reshape(b, experts, SHAPE(1, choices));
    Node *exists = ir_binary(b, &op_and, ir_from(b, 0, &op_le, keys), ir_with(b, &op_lt, keys, count));
    keys = ir_where(b, exists, keys, ir_like(b, keys, count));
    Node *order = emit(b, (Call){&op_order, OPERANDS(ir_cast(b, keys, F32))});
    Node *is_earlier = ir_binary(b, &op_lt, keys, ir_positions(b, SHAPE(count + 1, 1)));
    Node *starts = ir_sum(b, ir_cast(b, is_earlier, I32), axis_bit(1));
    return emit(
        b, (Call){op, OPERANDS(for_each_choice(b, x, experts), second, ir_reshape(b, order, SHAPE(choices)),
                               ir_reshape(b, starts, SHAPE(count + 1)))});
}

static Node *decompose_routed(Builder *b, const Node *z) {
    Node *x = z->in[ROUTED_X], *second = z->in[ROUTED_WEIGHTS], *experts = z->in[ROUTED_EXPERTS];
    if (!node_size(x) || !node_size(second) || !node_size(experts)) return ir_like(b, z, 0);
    if (z->op == &op_routed_outer)
        return grouped(b, &op_grouped_outer, x, for_each_choice(b, second, experts), experts,
                       z->shape.dims[0]);
    Node *products = grouped(b, &op_grouped_matmul, x, second, experts, second->shape.dims[0]);
    return sums_choices(z) ? ir_reshape(b, ir_sum(b, products, axis_bit(CHOICES)), z->shape) : products;
}

static int64_t routed_reach(const Node *z) { return shape_last(z->in[ROUTED_X]->shape); }

const Op op_routed_matmul = {"routed_matmul",
                             TAKES({"summed", ATTR_BOOL}),
                             .operands = "x, weights, experts",
                             .infer = infer_routed_matmul,
                             .gradient = routed_gradient,
                             .decompose = decompose_routed,
                             .factor = routed_factor,
                             .narrow_operands = 2,
                             .reach = routed_reach};

const Op op_routed_outer = {"routed_outer",
                            TAKES({"experts"}),
                            .operands = "x, y, experts",
                            .infer = infer_routed_outer,
                            .gradient = not_differentiable,
                            .decompose = decompose_routed,
                            .factor = routed_factor};

// What models call

// A call's operands, with their leading axes as one.
typedef struct {
    Node *x, *weights, *experts;
    Shape choices; // as the model has them
} Layer;

static bool read_layer(Builder *b, const Call *call, Layer *layer) {
    enum { MOST_EXPERTS = 1 << 16 };
    Node *x = call->in[ROUTED_X], *weight = call->in[ROUTED_WEIGHTS], *experts = call->in[ROUTED_EXPERTS];
    bool transposed = call->attrs[EXPERTS_TRANSPOSED].i;
    if (!require_float(b, x, "x") || !require_float(b, weight, "the weight") ||
        !require_integer(b, experts, "the experts"))
        return false;
    if (weight->shape.rank != 3 || weight->shape.dims[0] > MOST_EXPERTS)
        return REJECT(b, "the weight must have the shape [experts, %s], with at most %d experts",
                      transposed ? "in, out" : "out, in", MOST_EXPERTS);
    if (!experts->shape.rank) return REJECT(b, "the experts must have the shape [..., choices]");
    Node *weights = transposed ? weight : ir_mt(b, weight);
    int last = experts->shape.rank - 1;
    int64_t rows = shape_span(experts->shape, 0, last), choices = shape_last(experts->shape);
    int64_t width = weight->shape.dims[transposed ? 1 : 2];
    Shape by_row = shape_with(experts->shape, last, width),
          by_choice = shape_insert(experts->shape, last + 1, width);
    if (!shape_equal(x->shape, by_row) && !shape_equal(x->shape, by_choice))
        return REJECT(b, "x must have the shape %s, or for each choice %s", phrase_shape(by_row).text,
                      phrase_shape(by_choice).text);
    *layer = (Layer){
        .x =
            ir_reshape(b, x, x->shape.rank == by_row.rank ? SHAPE(rows, width) : SHAPE(rows, choices, width)),
        .weights = weights,
        .experts = ir_reshape(b, ir_checked_places(b, experts, weight->shape.dims[0]), SHAPE(rows, choices)),
        .choices = experts->shape};
    return !builder_failed(b);
}

// [rows, choices, out]
static Node *chosen_biases(Builder *b, const Layer *layer, Node *bias) {
    Shape wanted = shape_remove(layer->weights->shape, 1);
    if (bias->dtype != F32 || !shape_equal(bias->shape, wanted))
        return reject(b, "the bias must be floats of the shape %s", phrase_shape(wanted).text);
    int64_t choices = node_size(layer->experts), width = shape_last(wanted);
    Node *index = ir_broadcast(b, ir_reshape(b, layer->experts, SHAPE(choices, 1)), SHAPE(choices, width));
    return ir_reshape(b, ir_gather(b, bias, index, 0), shape_insert(layer->experts->shape, 2, width));
}

static Node *lower_expert_linear(Builder *b, const Call *call) {
    enum { BIAS = ROUTED_EXPERTS + 1 };
    Layer layer;
    if (!read_layer(b, call, &layer)) return &b->placeholder;
    Node *y = ir_routed_matmul(b, layer.x, layer.weights, layer.experts, false);
    if (call->count > BIAS) y = ir_add(b, y, chosen_biases(b, &layer, call->in[BIAS]));
    return ir_reshape(b, y, shape_insert(layer.choices, layer.choices.rank, shape_last(y->shape)));
}

// The shares scale the inputs, so the backward pass need not keep each choice's result.
static Node *lower_mix_experts(Builder *b, const Call *call) {
    enum { BIAS = MIX_SHARES + 1 };
    Layer layer;
    if (!read_layer(b, call, &layer)) return &b->placeholder;
    Node *shares = call->in[MIX_SHARES];
    if (shares->dtype != F32 || !shape_equal(shares->shape, layer.choices))
        return reject(b, "the shares must be floats of the experts' shape, %s",
                      phrase_shape(layer.choices).text);
    shares = ir_reshape(b, shares, shape_insert(layer.experts->shape, 2, 1));
    Node *scaled = ir_mul(b, for_each_choice(b, layer.x, layer.experts), shares);
    Node *y = ir_routed_matmul(b, scaled, layer.weights, layer.experts, true);
    if (call->count > BIAS) {
        Node *biases = ir_mul(b, chosen_biases(b, &layer, call->in[BIAS]), shares);
        y = ir_add(b, y, ir_reshape(b, ir_sum(b, biases, axis_bit(CHOICES)), y->shape));
    }
    return ir_reshape(b, y, shape_with(layer.choices, layer.choices.rank - 1, shape_last(y->shape)));
}

const Op op_expert_linear = {"expert_linear", TAKES({"transposed", ATTR_BOOL}),
                             .operands = "x, weight, experts, bias?", .lower = lower_expert_linear};
const Op op_mix_experts = {"mix_experts", TAKES({"transposed", ATTR_BOOL}),
                           .operands = "x, weight, experts, shares, bias?", .lower = lower_mix_experts};

const Op *const experts_ops[] = {&op_expert_linear, &op_mix_experts, &op_routed_matmul, &op_routed_outer,
                                 NULL};

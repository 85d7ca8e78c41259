// Batch, instance and group norm. Each channel has a weight and a bias, and in the first two running
// statistics, whose next values are further results for a model's `updates`.
#include <math.h>

#include "ir/ops/rules.h"

enum { EPS, CHANNELS_DIM, MOMENTUM, OWN_STATISTICS, CORRECTION };
enum { NUM_GROUPS = CHANNELS_DIM + 1 };
enum { RUNNING_MEAN = 1, RUNNING_VAR, WEIGHT }; // operands; the first two are also results

// Checks the input, and each further operand, which has an element for each channel or is one number for all.
static bool find_channels(Builder *b, const Call *call, int *axis) {
    const Node *x = call->in[0];
    if (x->shape.rank < 2) return REJECT(b, "the input needs a batch and channels");
    if (!resolve_axis(b, call->attrs[CHANNELS_DIM].i, x->shape.rank, axis)) return false;
    if (!*axis) return REJECT(b, "dim 0 is the batch, and cannot be the channels");
    if (call->attrs[EPS].f < 0) return REJECT(b, "eps must not be negative");
    for (int i = 1; i < call->count; i++)
        if (call->in[i]->shape.rank && !shape_equal(call->in[i]->shape, SHAPE(x->shape.dims[*axis])))
            return REJECT(b, "operand %d must be a number, or have the shape [%" PRId64 "]", i + 1,
                          x->shape.dims[*axis]);
    return true;
}

static Node *along_channels(Builder *b, const Call *call, int operand, int axis) {
    Node *vector = call->in[operand];
    Shape shape = vector->shape;
    while (shape.rank && shape.rank < call->in[0]->shape.rank - axis) shape = shape_insert(shape, 1, 1);
    return ir_reshape(b, vector, shape);
}

static Node *scaled_and_shifted(Builder *b, const Call *call, Node *y, int weight, int axis) {
    if (call->count > weight) y = ir_mul(b, y, along_channels(b, call, weight, axis));
    return call->count > weight + 1 ? ir_add(b, y, along_channels(b, call, weight + 1, axis)) : y;
}

static Node *by_running_statistics(Builder *b, const Call *call, int axis) {
    Node *mean = ir_detach(b, along_channels(b, call, RUNNING_MEAN, axis));
    Node *variance = ir_detach(b, along_channels(b, call, RUNNING_VAR, axis));
    Node *inverse_spread = ir_from(b, 1, &op_div, ir_sqrt(b, ir_shift(b, variance, call->attrs[EPS].f)));
    return ir_mul(b, ir_sub(b, call->in[0], mean), inverse_spread);
}

// These sums merge with the norm's own. A single element says nothing of the variance, so it changes nothing.
static Node *next_statistic(Builder *b, const Call *call, int axis, Axes axes) {
    Node *x = call->in[0], *old = call->in[call->result], *mean = ir_mean(b, x, axes), *seen = mean;
    double count = (double)node_size(x) / (double)max64(node_size(mean), 1),
           momentum = call->attrs[MOMENTUM].f;
    double freedom = count - call->attrs[CORRECTION].f;
    if (freedom <= 0 || !node_size(x)) return old;
    if (call->result == RUNNING_VAR)
        seen = ir_scale(b, ir_mean(b, ir_square(b, ir_sub(b, x, mean)), axes), count / freedom);
    if (!(axes & axis_bit(0))) seen = ir_mean(b, seen, axis_bit(0));
    seen = ir_reshape(b, seen, SHAPE(x->shape.dims[axis]));
    return ir_detach(b, ir_add(b, ir_scale(b, old, 1 - momentum), ir_scale(b, seen, momentum)));
}

static bool has_running_statistics(const Call *call) { return call->count > RUNNING_MEAN; }

static Node *lower_with_statistics(Builder *b, const Call *call, bool joins_examples) {
    Node *x = call->in[0];
    const Attr *asked = &call->attrs[OWN_STATISTICS];
    int axis;
    if (!find_channels(b, call, &axis)) return &b->placeholder;
    if (call->count == RUNNING_VAR) return reject(b, "a running mean needs a running variance");
    if (!joins_examples && x->shape.rank < 3)
        return reject(b, "the input needs an axis besides the batch and the channels");
    bool uses_own = asked->given ? asked->i : b->differentiating || !has_running_statistics(call);
    if (!uses_own && !has_running_statistics(call))
        return reject(b, "there are no running statistics to use");

    Axes axes = all_axes(x) & ~axis_bit(axis) & ~(joins_examples ? 0 : axis_bit(0));
    if (call->result) return uses_own ? next_statistic(b, call, axis, axes) : call->in[call->result];
    Node *y = uses_own ? ir_normalize(b, x, axes, call->attrs[EPS].f) : by_running_statistics(b, call, axis);
    return scaled_and_shifted(b, call, y, WEIGHT, axis);
}

static Node *lower_batch_norm(Builder *b, const Call *call) { return lower_with_statistics(b, call, true); }
static Node *lower_instance_norm(Builder *b, const Call *call) {
    return lower_with_statistics(b, call, false);
}
static int64_t count_results(const Call *call) { return has_running_statistics(call) ? 3 : 1; }

#define WITH_STATISTICS(op_name, own_statistics)                                                             \
    op_name,                                                                                                 \
        TAKES({"eps", ATTR_NUMBER, 1e-5}, {"dim", ATTR_INT, 1}, {"momentum", ATTR_NUMBER, 0.1},              \
              {own_statistics, ATTR_BOOL, .computed = true}, {"correction", ATTR_NUMBER, 1}),                \
        .operands = "x, running_mean?, running_var?, weight?, bias?", .promotion = PROMOTE_TO_FLOAT,         \
        .result_count = count_results, .optional_results = true

static const Op op_batch_norm = {WITH_STATISTICS("batch_norm", "training"), .lower = lower_batch_norm};
static const Op op_instance_norm = {WITH_STATISTICS("instance_norm", "use_input_stats"),
                                    .lower = lower_instance_norm};

static Node *lower_group_norm(Builder *b, const Call *call) {
    Node *x = call->in[0];
    int axis;
    if (!find_channels(b, call, &axis)) return &b->placeholder;
    int64_t channels = x->shape.dims[axis], groups = call->attrs[NUM_GROUPS].i;
    if (groups < 1 || channels % groups)
        return reject(b, "cannot divide %" PRId64 " channels into %" PRId64 " groups", channels, groups);
    Node *grouped =
        ir_reshape(b, x, shape_insert(shape_with(x->shape, axis, channels / groups), axis, groups));
    Node *y =
        ir_normalize(b, grouped, all_axes(grouped) & ~axis_bit(0) & ~axis_bit(axis), call->attrs[EPS].f);
    return scaled_and_shifted(b, call, ir_reshape(b, y, x->shape), 1, axis);
}

static const Op op_group_norm = {
    "group_norm", TAKES({"eps", ATTR_NUMBER, 1e-5}, {"dim", ATTR_INT, 1}, {"num_groups", .required = true}),
    .operands = "x, weight?, bias?", .promotion = PROMOTE_TO_FLOAT, .lower = lower_group_norm};

const Op *const channel_norm_ops[] = {&op_batch_norm, &op_instance_norm, &op_group_norm, NULL};

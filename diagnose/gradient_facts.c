#include "diagnose/gradient_facts.h"

#include <math.h>

#include "base/hash.h"
#include "ir/builder.h"
#include "ir/update_rule.h"

GradientFacts measure_gradient(const float *gradient, const float *reference, int64_t count) {
    double squares = 0, differences = 0;
    int64_t zeros = 0, non_finite = 0;
    for (int64_t i = 0; i < count; i++) {
        double g = gradient[i], difference = reference ? g - reference[i] : 0;
        zeros += g == 0;
        non_finite += !isfinite(g);
        squares += isfinite(g) ? g * g : 0;
        differences += difference * difference;
    }
    return (GradientFacts){sqrt(squares), (double)zeros / (double)max64(count, 1), non_finite,
                           sqrt(differences)};
}

static bool rounds_back_to(float weight, float moved, DType dtype) {
    if (dtype == F32) return moved == weight;
    return dtype == BF16 ? from_bf16(to_bf16(moved)) == weight
                         : scalar_cast((Scalar){.f = moved}, F32, dtype).f == weight;
}

// Whether each element of the next weight follows from that element's own weight, gradient and state.
static bool is_elementwise(const Graph *rule, const int *uses) {
    for (int id = 0; id < rule->nodes.count; id++) {
        const Node *node = rule->nodes.items[id];
        bool spreads_a_scalar = node->op->kind == KIND_VIEW && node_size(node->base) == 1;
        if (uses[id] && node->op->kind != KIND_POINTWISE && node->op != &op_input && node->op != &op_full &&
            !spreads_a_scalar)
            return false;
    }
    return true;
}

// `inputs` has those before the state, which is zero in a first step.
static double next_weight(const Graph *rule, const int *uses, const double *inputs, Scalar *values) {
    for (int id = 0; id < rule->nodes.count; id++) {
        const Node *node = rule->nodes.items[id];
        if (!uses[id]) continue;
        Scalar operands[3];
        INVARIANT(node->count <= COUNT_OF(operands));
        for (int i = 0; i < node->count; i++) operands[i] = values[node->in[i]->id];
        if (node->op == &op_input) {
            int64_t index = node->attrs[SOURCE_VALUE].i;
            values[id].f = index < RULE_FIRST_STATE ? inputs[index] : 0;
        } else if (node->op == &op_full) {
            values[id] = full_value(node);
        } else {
            values[id] =
                node->op->kind == KIND_VIEW ? values[node->base->id] : pointwise_apply(node, operands);
        }
    }
    return values[rule->roots.items[0].value->id].f;
}

static void add_sampled_updates(GradientFacts *facts, const Variable *param, const void *weights,
                                const float *gradient, const Graph *rule, double *inputs, double clip) {
    enum { SAMPLES = 4096 };
    Arena scratch = {0};
    const int *uses = graph_count_uses(rule, &scratch);
    Scalar *values = NEW_ARRAY(&scratch, Scalar, rule->nodes.count);
    DType dtype = param->tensor.dtype;
    int64_t size = shape_size(param->tensor.shape), count = min64(size, SAMPLES);
    facts->update_unknown = !is_elementwise(rule, uses);
    for (int64_t sample = 0; sample < count && !facts->update_unknown; sample++) {
        int64_t i = size == count ? sample : (int64_t)(hash_combine(0, (uint64_t)sample) % (uint64_t)size);
        double weight = inputs[RULE_WEIGHT] = scalar_load(dtype, weights, i).f;
        inputs[RULE_GRADIENT] = gradient[i] * clip;
        double next = next_weight(rule, uses, inputs, values);
        double update = fabs(next - weight) * (double)size / (double)count;
        facts->update += update;
        facts->lost_update += rounds_back_to((float)weight, (float)next, dtype) ? update : 0;
    }
    arena_free(&scratch);
}

void measure_update(GradientFacts *facts, const Variable *param, const void *weights, const float *gradient,
                    const TrainSpec *train, double total_norm) {
    if (facts->non_finite) return;
    Graph *rule = graph_decompose(param->rule->graph, &(Error){0});
    double inputs[RULE_FIRST_STATE] = {
        [RULE_LR] = train->rates.lr, [RULE_WEIGHT_DECAY] = train->rates.weight_decay, [RULE_STEP] = 1};
    double clip = fmin(1, train->clip_norm / (total_norm + 1e-6));
    facts->update_unknown = !rule;
    if (rule) add_sampled_updates(facts, param, weights, gradient, rule, inputs, clip);
    graph_free(rule);
}

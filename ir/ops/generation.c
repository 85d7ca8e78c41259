#include "ir/ops/generation.h"

#include <math.h>
#include <stdlib.h>

#include "ir/ops/rules.h"

// Sampling

static bool has_type(const Node *x, DType dtype, Shape shape) {
    return x->dtype == dtype && shape_equal(x->shape, shape);
}

static bool infer_sample(Builder *b, Node *y) {
    const Node *logits = y->in[SAMPLE_LOGITS], *seen = y->in[SAMPLE_SEEN];
    if (logits->dtype != F32 || logits->shape.rank != 2 || !node_size(logits) ||
        logits->shape.dims[1] >= 1 << 30)
        return REJECT(b, "sample takes rows of f32 logits, from 1 to under 2^30 long");
    int64_t examples = logits->shape.dims[0], words = ceil_div(logits->shape.dims[1], SEEN_BITS);
    if (!has_type(y->in[SAMPLE_RATES_GIVEN], F32, SHAPE(SAMPLE_RATES)) ||
        !has_type(y->in[SAMPLE_DRAWS_GIVEN], I64, SHAPE(examples, SAMPLE_DRAWS)) ||
        !(is_absent(seen) || has_type(seen, I32, SHAPE(examples, words))))
        return REJECT(b, "the rates, the draws or the tokens seen do not suit the logits");
    return set_type(y, I32, SHAPE(examples));
}

static TensorSpec logprob_type(const Node *y, int result) { return (TensorSpec){NULL, F32, y->shape}; }

typedef struct {
    int64_t token;
    double logit, weight;
} Option;

static int likeliest_first(const void *left, const void *right) {
    const Option *a = left, *b = right;
    return a->logit != b->logit ? (a->logit < b->logit ? 1 : -1)
                                : (a->token > b->token) - (a->token < b->token);
}

static double total_weight(const Option *options, int64_t count) {
    double total = 0;
    for (int64_t i = 0; i < count; i++) total += options[i].weight;
    return total;
}

// They are in order of id, with their weights.
static int64_t draw_option(Option *options, int64_t count, const Scalar *draws, double min_p) {
    if (draws[SAMPLE_TOP_K].i || draws[SAMPLE_SPARE].i)
        qsort(options, (size_t)count, sizeof *options, likeliest_first);
    if (draws[SAMPLE_TOP_K].i > 0) count = min64(count, draws[SAMPLE_TOP_K].i);
    double spare = total_weight(options, count) * ldexp((double)draws[SAMPLE_SPARE].i, -63);
    for (; count > 1 && options[count - 1].weight <= spare; count--) spare -= options[count - 1].weight;
    for (int64_t i = 0; i < count; i++)
        if (options[i].weight < min_p) options[i].weight = 0;
    double left = total_weight(options, count) * ldexp((double)draws[SAMPLE_UNIFORM].i, -63);
    int64_t chosen = 0;
    for (int64_t i = 0; i < count && left >= 0; left -= options[i++].weight)
        if (options[i].weight > 0) chosen = i;
    return options[chosen].token;
}

static double penalised(const Evaluation *e, int64_t example, int64_t token, double logit) {
    const Node *seen = e->node->in[SAMPLE_SEEN];
    if (is_absent(seen)) return logit;
    uint32_t word = (uint32_t)e->in[SAMPLE_SEEN][example * shape_last(seen->shape) + token / SEEN_BITS].i;
    double penalty = word >> token % SEEN_BITS & 1 ? e->in[SAMPLE_RATES_GIVEN][SAMPLE_PENALTY].f : 1;
    return logit < 0 ? logit * penalty : logit / penalty;
}

static Scalar sample_row(const Evaluation *e, int64_t example, Option *options) {
    int64_t count = shape_last(e->node->in[SAMPLE_LOGITS]->shape), token = 0;
    const Scalar *logits = e->in[SAMPLE_LOGITS] + example * count, *rates = e->in[SAMPLE_RATES_GIVEN];
    double plain_peak = -INFINITY, plain_total = 0, sharpness = rates[SAMPLE_SHARPNESS].f;
    for (int64_t i = 0; i < count; i++) {
        options[i] = (Option){i, penalised(e, example, i, logits[i].f)};
        plain_peak = fmax(plain_peak, logits[i].f);
        if (options[i].logit > options[token].logit) token = i;
    }
    for (int64_t i = 0; i < count; i++) {
        plain_total += exp(logits[i].f - plain_peak);
        options[i].weight = exp((options[i].logit - options[token].logit) * sharpness);
    }
    if (isnan(plain_total) || !isfinite(options[token].logit))
        return e->result ? (Scalar){.f = 0} : (Scalar){.i = -1};
    if (sharpness != 0)
        token = draw_option(options, count, e->in[SAMPLE_DRAWS_GIVEN] + example * SAMPLE_DRAWS,
                            rates[SAMPLE_MIN_P].f);
    return e->result ? (Scalar){.f = logits[token].f - plain_peak - log(plain_total)} : (Scalar){.i = token};
}

static void evaluate_sample(const Evaluation *e) {
    Option *options = NEW_ARRAY(e->scratch, Option, shape_last(e->node->in[SAMPLE_LOGITS]->shape));
    for (int64_t example = 0; example < node_size(e->node); example++)
        e->out[example] = sample_row(e, example, options);
}

static int64_t sample_flops(const Node *y) { return node_size(y->in[SAMPLE_LOGITS]); }

static Arrangement sample_arrangement(int slot) { return slot > SAMPLE_LOGITS ? DENSE : ANY_STRIDES; }

const Op op_sample = {"sample",
                      KIND_LIBRARY,
                      .operands = "logits, rates, draws, seen",
                      .infer = infer_sample,
                      .gradient = not_differentiable,
                      .library = {.kernel = "sample",
                                  .flops = sample_flops,
                                  .further_results = 1,
                                  .result_type = logprob_type,
                                  .arrangement = sample_arrangement},
                      .evaluate = evaluate_sample};

// Thin products

enum { THIN_TRANSPOSED, THIN_X_FORMAT, THIN_WEIGHT_FORMAT };
enum { THIN_COLUMNS_A_BLOCK = 8 };

// In the order of the kernels' Format.
static const char *const formats[] = {"f32", "bf16", "f16", "q8_0", "q4_0", NULL};

static int64_t format_of(const Node *x) { return word_index(formats, dtype_names[x->dtype]); }

static bool infer_thin_product(Builder *b, Node *y) {
    const Node *x = y->in[0], *weights = y->in[1];
    int along = y->attrs[THIN_TRANSPOSED].i ? 1 : 0;
    if (x->shape.rank != 2 || weights->shape.rank != 2 || x->shape.dims[0] > MOST_THIN_ROWS ||
        x->shape.dims[1] != weights->shape.dims[along])
        return REJECT(b, "a thin product takes up to %d rows, and a matrix of their depth", MOST_THIN_ROWS);
    if (dtype_has_blocks(x->dtype) || format_of(x) != y->attrs[THIN_X_FORMAT].i ||
        format_of(weights) != y->attrs[THIN_WEIGHT_FORMAT].i)
        return REJECT(b, "a thin product's operands must have the formats that it names");
    return set_type(y, F32, SHAPE(x->shape.dims[0], weights->shape.dims[!along]));
}

static void evaluate_thin_product(const Evaluation *e) {
    const Node *x = e->node->in[0];
    int64_t depth = x->shape.dims[1], columns = e->node->shape.dims[1];
    bool transposed = e->node->attrs[THIN_TRANSPOSED].i;
    for (int64_t i = 0; i < node_size(e->node); i++) {
        int64_t row = i / columns, column = i % columns;
        for (int64_t k = 0; k < depth; k++) {
            Scalar weight = e->in[1][transposed ? column * depth + k : k * columns + column];
            e->out[i].f += e->in[0][row * depth + k].f * scalar_cast(weight, F32, x->dtype).f;
        }
    }
}

static int64_t thin_flops(const Node *y) {
    return capped(2.0 * (double)y->shape.dims[0] * (double)node_size(y->in[1]));
}

static int64_t thin_pieces(const Node *y) { return ceil_div(y->shape.dims[1], THIN_COLUMNS_A_BLOCK); }

static Arrangement thin_arrangement(int slot) { return slot == RESULT ? ANY_STRIDES : DENSE; }

static const Op op_thin_product = {"thin_product",
                                   KIND_LIBRARY,
                                   TAKES({"transposed", ATTR_BOOL}, {"x", ATTR_WORD, .words = formats},
                                         {"weights", ATTR_WORD, .words = formats}),
                                   .operands = "x, weights",
                                   .infer = infer_thin_product,
                                   .gradient = not_differentiable,
                                   .library = {.kernel = "thin_product",
                                               .flops = thin_flops,
                                               .pieces = thin_pieces,
                                               .arrangement = thin_arrangement},
                                   .evaluate = evaluate_thin_product};

Node *ir_thin_product(Builder *b, Node *x, Node *weights, bool transposed) {
    return emit(b, (Call){&op_thin_product, OPERANDS(x, weights),
                          ATTRS(int_attr(transposed), int_attr(format_of(x)), int_attr(format_of(weights)))});
}

const Op *const generation_ops[] = {&op_sample, &op_thin_product, NULL};

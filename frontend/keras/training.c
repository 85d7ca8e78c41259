// What model.compile() was given.
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)
#define LOSS named("loss")
#define TRUTH named("loss.truth")
#define TERM named("loss.term")

typedef enum {
    SPARSE,
    CATEGORICAL,
    BINARY,
    SQUARED,
    ABSOLUTE,
    ACCURACY,
    SPARSE_ACCURACY,
    CATEGORICAL_ACCURACY,
    BINARY_ACCURACY
} Measure;

// Two spellings for each.
static const char *const measure_names[] = {"sparsecategoricalcrossentropy",
                                            "",
                                            "categoricalcrossentropy",
                                            "",
                                            "binarycrossentropy",
                                            "bce",
                                            "meansquarederror",
                                            "mse",
                                            "meanabsoluteerror",
                                            "mae",
                                            "accuracy",
                                            "acc",
                                            "sparsecategoricalaccuracy",
                                            "",
                                            "categoricalaccuracy",
                                            "",
                                            "binaryaccuracy",
                                            "",
                                            NULL};

// Keras keeps a probability its backend.epsilon() away from 0 and 1.
static void clip_probability(Keras *k, Value out, Value x) {
    JsonTree *node = add_node(k, out, "clamp", IN(x));
    json_add_double(node, "min", 1e-7);
    json_add_double(node, "max", 0.9999999);
}

static const Json *only_item(const Json *json) {
    return json && json->kind == JSON_ARRAY && json->count == 1 ? json->items : json;
}

static int find_measure(Keras *k, const Json *json) {
    int index = *plain_name(k, json) ? word_index(measure_names, plain_name(k, json)) : -1;
    if (!is_keras_own(json))
        refuse(k, json, "the loss or metric '%s' is not Keras's own", plain_name(k, json));
    if (index < 0) refuse(k, json, "tpcc does not implement the loss or metric '%s'", plain_name(k, json));
    return index < 0 ? SQUARED : index / 2;
}

// A loss is a mean over the last axis, and then perhaps over the rest. A position counts as an example.
typedef enum { OF_THE_BATCH, FOR_EACH_EXAMPLE } Extent;

static void add_mean(Keras *k, Value out, Value x, Extent extent) {
    JsonTree *node = add_node(k, out, "mean", IN(x));
    if (extent == FOR_EACH_EXAMPLE) json_add_integer(node, "dim", -1);
}

static void binary_cross_entropy(Keras *k, Value out, Value logits, Extent extent) {
    add_node(k, TERM, "softplus", IN(logits));
    add_node(k, out, "mul", IN(logits, TRUTH));
    add_node(k, out, "sub", IN(TERM, out));
    add_mean(k, out, out, extent);
}

// Taken from before the softmax or sigmoid, as Keras does under TensorFlow. It has no name if there is none.
static Value logits_of(Keras *k, Tensor y, const Json *config, bool binary) {
    if (flag_option(k, config, "from_logits", false)) return y.value;
    return y.is_sigmoid == binary ? y.logits : (Value){0};
}

static Value log_odds(Keras *k, Tensor y) {
    Value odds = named("log odds");
    clip_probability(k, odds, y.value);
    add_node(k, TERM, "sub", IN(literal(1), odds));
    add_node(k, odds, "div", IN(odds, TERM));
    add_node(k, odds, "log", IN(odds));
    return odds;
}

// Of scores that are no softmax. Keras scales them to a sum of 1 and then clips them, so they may no longer
// have the sum that tpcc's cross_entropy would give them.
static void cross_entropy_of_scores(Keras *k, Value out, Tensor y, bool sparse, double smoothing,
                                    Extent extent) {
    Value logs = named("log probabilities");
    json_add_bool(add_along(k, logs, "sum", IN(y.value), -1), "keepdim", true);
    add_node(k, logs, "div", IN(y.value, logs));
    clip_probability(k, logs, logs);
    add_node(k, logs, "log", IN(logs));
    if (sparse) {
        add_along(k, TERM, "unsqueeze", IN(TRUTH), -1);
        add_along(k, out, "gather", IN(logs, TERM), -1);
    } else {
        add_node(k, out, "mul", IN(logs, TRUTH));
        json_add_bool(add_along(k, out, "sum", IN(out), -1), "keepdim", true);
    }
    add_mean(k, out, out, extent);
    add_node(k, out, "mul", IN(out, literal(smoothing - 1)));
    if (smoothing == 0) return;
    add_mean(k, TERM, logs, extent);
    add_node(k, TERM, "mul", IN(TERM, literal(smoothing)));
    add_node(k, out, "sub", IN(out, TERM));
}

static void add_losses(Keras *k, Value out, Measure kind, Tensor y, const Json *config, Extent extent) {
    Value logits = logits_of(k, y, config, kind == BINARY);
    double smoothing = number_option(k, config, "label_smoothing", 0);
    if (kind == BINARY) {
        binary_cross_entropy(k, out, logits.name ? logits : log_odds(k, y), extent);
    } else if (kind >= SQUARED) {
        JsonTree *node = add_node(k, out, kind == SQUARED ? "mse_loss" : "l1_loss", IN(y.value, TRUTH));
        if (extent == OF_THE_BATCH) return;
        json_add_string(node, "reduction", "none");
        add_mean(k, out, out, extent);
    } else if (logits.name) {
        JsonTree *node = add_node(k, out, "cross_entropy", IN(logits, TRUTH));
        json_add_double(node, "label_smoothing", smoothing);
        if (extent == FOR_EACH_EXAMPLE) json_add_string(node, "reduction", "none");
    } else {
        cross_entropy_of_scores(k, out, y, kind == SPARSE, smoothing, extent);
    }
}

static void add_accuracy(Keras *k, Value out, Measure kind, Tensor y, const Json *config) {
    if (kind == BINARY_ACCURACY)
        add_node(k, out, "gt", IN(y.value, literal(number_option(k, config, "threshold", 0.5))));
    else
        add_along(k, out, "argmax", IN(y.value), -1);
    if (kind == CATEGORICAL_ACCURACY) add_along(k, TERM, "argmax", IN(TRUTH), -1);
    add_node(k, out, "eq", IN(out, kind == CATEGORICAL_ACCURACY ? TERM : TRUTH));
    add_conversion(k, out, out, "f32");
    add_node(k, out, "mean", IN(out));
}

static void check_measure_options(Keras *k, const Json *json, Measure kind) {
    const Json *config = json_get(json, "config");
    const Json *reduction = json_get(config, "reduction"), *axis = json_get(config, "axis");
    const Json *dtype = json_get(config, "dtype"), *policy = json_get(json_get(dtype, "config"), "name");
    expect_options(k, config,
                   WORDS("name", "dtype", "reduction", "from_logits", "label_smoothing", "axis",
                         "ignore_class", "threshold"),
                   FORMAT("'%s'", plain_name(k, json)));
    bool is_mean = !reduction || word_index(WORDS("sumoverbatchsize", "mean"), plain_name(k, reduction)) >= 0;
    if (!is_mean || (axis && axis->number != -1) || option(k, config, "ignore_class", JSON_NUMBER))
        refuse(k, json, "tpcc imports only the default reduction, axis and ignore_class");
    if (is_set(dtype) && strcmp(plain_name(k, policy ? policy : dtype), "float32") != 0)
        refuse(k, dtype, "the dtype of a loss or metric must be float32");
    if (kind == BINARY) refuse_options(k, config, WORDS("label_smoothing"));
}

static void add_measure(Keras *k, Value out, const Json *json, Tensor y, bool sparse) {
    const Json *config = json_get(json, "config");
    Measure kind = (Measure)find_measure(k, json);
    if (kind == ACCURACY)
        kind = sparse ? SPARSE_ACCURACY : shape_last(y.shape) == 1 ? BINARY_ACCURACY : CATEGORICAL_ACCURACY;
    check_measure_options(k, json, kind);
    if (sparse != (kind == SPARSE || kind == SPARSE_ACCURACY))
        refuse(k, json, "this metric takes other targets than the loss does");
    if (kind >= ACCURACY)
        add_accuracy(k, out, kind, y, config);
    else
        add_losses(k, out, kind, y, config, OF_THE_BATCH);
}

// Data that has weights sets the dim, and the loss is then made again from each example's own.
static void add_weighted_loss(Keras *k, const Json *loss, Tensor y) {
    if (y.shape.rank < 2 || strings_find(&k->input_names, "sample_weight") >= 0) return;
    json_add_integer(k->dims, "weighted", 0);
    json_add_string(add_input(k, "sample_weight", shape_remove(y.shape, y.shape.rank - 1), "f32"), "sets",
                    "weighted");
    k->condition = "weighted";
    add_losses(k, LOSS, (Measure)find_measure(k, loss), y, json_get(loss, "config"), FOR_EACH_EXAMPLE);
    add_node(k, LOSS, "mul", IN(LOSS, named("sample_weight")));
    add_node(k, LOSS, "mean", IN(LOSS));
    k->condition = NULL;
}

static void weigh_loss(Keras *k, const Json *weight) {
    if (!weight || weight->kind == JSON_NULL) return;
    if (weight->kind != JSON_NUMBER) refuse(k, weight, "tpcc imports 'loss_weights' only as one number");
    add_node(k, LOSS, "mul", IN(LOSS, literal(weight->number)));
}

void add_training(Keras *k, const Json *compiled, Tensors outputs) {
    const Json *loss = only_item(json_get(compiled, "loss")),
               *metrics = option(k, compiled, "metrics", JSON_ARRAY);
    if (!loss || loss->kind == JSON_NULL) {
        if (is_set(compiled))
            sink_printf(k->warnings,
                        "the model was compiled with no loss, so its optimizer and metrics are left out");
        return;
    }
    Tensor y = outputs.items[0];
    refuse_options(k, compiled, WORDS("weighted_metrics"));
    // The last three say only how Keras runs.
    expect_options(k, compiled,
                   WORDS("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics", "run_eagerly",
                         "steps_per_execution", "jit_compile"),
                   "compile()");
    if (outputs.count > 1 || !y.shape.rank)
        refuse(k, loss, "tpcc imports the loss of a model with one output only");
    if (strings_find(&k->input_names, "targets") >= 0)
        refuse(k, loss, "the loss takes the input 'targets', so the model's own needs another name");
    bool sparse = find_measure(k, loss) == SPARSE;
    if (find_measure(k, loss) >= ACCURACY) refuse(k, loss, "an accuracy is no loss");
    if (k->error->status) return;
    // Keras takes one number for each example with or without an axis for it; tpcc's inputs have one shape.
    bool lone = !sparse && y.shape.rank > 1 && shape_last(y.shape) == 1;
    add_input(k, "targets", sparse || lone ? shape_remove(y.shape, y.shape.rank - 1) : y.shape,
              sparse ? "i32" : "f32");
    add_reshape(k, TRUTH, named("targets"), sparse ? shape_remove(y.shape, y.shape.rank - 1) : y.shape);
    add_measure(k, LOSS, loss, y, sparse);
    add_weighted_loss(k, loss, y);
    weigh_loss(k, only_item(json_get(compiled, "loss_weights")));
    add_penalties(k, LOSS);
    json_add_string(k->model, "loss", LOSS.name);
    JsonTree *names = json_add_list(k->model, "metrics");
    for (int i = 0; metrics && i < metrics->count; i++) {
        const Json *metric = &metrics->items[i], *config = json_get(metric, "config");
        const char *name = metric->string             ? metric->string
                           : config && config->string ? config->string
                                                      : json_get_string(config, "name");
        if (!metric->string && !strcmp(plain_name(k, metric), "accuracy"))
            refuse(k, metric, "tpcc does not implement keras.metrics.Accuracy; use \"accuracy\"");
        if (!name) name = plain_name(k, metric);
        add_measure(k, named(name), metric, y, sparse);
        json_add_string(names, NULL, name);
    }
    if (json_get(compiled, "optimizer")) add_optimizer_settings(k, json_get(compiled, "optimizer"));
}

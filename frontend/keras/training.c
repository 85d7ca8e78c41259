// What model.compile() was given.
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)
#define TRUTH "\"truth\""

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

// Keras's backend.epsilon(), within which it keeps a probability.
static const char CLIPPED[] = ", \"min\": 1e-7, \"max\": 0.9999999";

static const Json *only_item(const Json *json) {
    return json && json->kind == JSON_ARRAY && json->count == 1 ? json->items : json;
}

static int find_measure(Keras *k, const Json *json) {
    int index = *plain_name(k, json) ? word_index(measure_names, plain_name(k, json)) : -1;
    if (index < 0) refuse(k, json, "tpcc does not implement the loss or metric '%s'", plain_name(k, json));
    return index < 0 ? SQUARED : index / 2;
}

static void binary_cross_entropy(Keras *k, const char *out, const char *logits) {
    add_node(k, "\"below\"", "softplus", logits, "");
    add_node(k, out, "mul", FORMAT("%s, " TRUTH, logits), "");
    add_node(k, out, "sub", FORMAT("\"below\", %s", out), "");
    add_node(k, out, "mean", out, "");
}

// Taken from before the softmax or sigmoid where there is one, as Keras does under TensorFlow.
static const char *logits_of(Keras *k, Tensor y, const Json *config, bool binary) {
    if (flag_option(k, config, "from_logits", false)) return y.name;
    if (y.logits && y.is_sigmoid == binary) return y.logits;
    add_node(k, "\"log odds\"", "clamp", y.name, CLIPPED);
    if (binary) {
        add_node(k, "\"below\"", "sub", "1, \"log odds\"", "");
        add_node(k, "\"log odds\"", "div", "\"log odds\", \"below\"", "");
    }
    add_node(k, "\"log odds\"", "log", "\"log odds\"", "");
    return "\"log odds\"";
}

static void add_accuracy(Keras *k, const char *out, Measure kind, Tensor y, const Json *config) {
    if (kind == BINARY_ACCURACY)
        add_node(k, out, "gt",
                 FORMAT("%s, %s", y.name, number_as_text(k, number_option(k, config, "threshold", 0.5))), "");
    else
        add_node(k, out, "argmax", y.name, ", \"dim\": -1");
    if (kind == CATEGORICAL_ACCURACY) add_node(k, "\"below\"", "argmax", TRUTH, ", \"dim\": -1");
    add_node(k, out, "eq", FORMAT("%s, %s", out, kind == CATEGORICAL_ACCURACY ? "\"below\"" : TRUTH), "");
    add_node(k, out, "cast", out, ", \"dtype\": \"f32\"");
    add_node(k, out, "mean", out, "");
}

static void add_measure(Keras *k, const char *out, const Json *json, Tensor y, bool sparse) {
    const Json *config = json_get(json, "config"), *ignored = option(k, config, "ignore_class", JSON_NUMBER),
               *axis = json_get(config, "axis");
    const char *reduction = plain_name(k, json_get(config, "reduction"));
    Measure kind = (Measure)find_measure(k, json);
    if (kind == ACCURACY)
        kind = sparse ? SPARSE_ACCURACY : shape_last(y.shape) == 1 ? BINARY_ACCURACY : CATEGORICAL_ACCURACY;
    if ((*reduction && strcmp(reduction, "sumoverbatchsize") != 0 && strcmp(reduction, "mean") != 0) ||
        (axis && axis->number != -1) || ignored)
        refuse(k, json, "tpcc imports only the default reduction, axis and ignore_class");
    if (sparse != (kind == SPARSE || kind == SPARSE_ACCURACY))
        refuse(k, json, "this metric takes other targets than the loss does");
    if (kind == BINARY) refuse_options(k, config, (const char *const[]){"label_smoothing", NULL});
    if (kind >= ACCURACY)
        add_accuracy(k, out, kind, y, config);
    else if (kind >= SQUARED)
        add_node(k, out, kind == SQUARED ? "mse_loss" : "l1_loss", FORMAT("%s, " TRUTH, y.name), "");
    else if (kind == BINARY)
        binary_cross_entropy(k, out, logits_of(k, y, config, true));
    else
        add_node(k, out, "cross_entropy", FORMAT("%s, " TRUTH, logits_of(k, y, config, false)),
                 FORMAT(", \"label_smoothing\": %s",
                        number_as_text(k, number_option(k, config, "label_smoothing", 0))));
}

// Keras's Adam and SGD decouple any weight decay, and its Adam adds epsilon before correcting the bias.
static void add_optimizer_settings(Keras *k, const Json *optimizer) {
    static const char *const lacking[] = {"amsgrad",           "nesterov",  "use_ema",
                                          "clipnorm",          "clipvalue", "gradient_accumulation_steps",
                                          "loss_scale_factor", NULL};
    const char *name = plain_name(k, optimizer);
    const Json *config = json_get(optimizer, "config"), *rate = json_get(config, "learning_rate");
    bool sgd = !strcmp(name, "sgd");
    if (!sgd && strcmp(name, "adam") != 0 && strcmp(name, "adamw") != 0)
        refuse(k, optimizer, "tpcc has SGD, Adam and AdamW, not '%s'; compile the model with one of them",
               name);
    if (rate && rate->kind == JSON_OBJECT)
        refuse(k, rate, "tpcc does not import a schedule; compile with a number, and use --schedule");
    refuse_options(k, config, lacking);
    double decay = number_option(k, config, "weight_decay", strcmp(name, "adamw") ? 0 : 0.004),
           momentum = number_option(k, config, "momentum", 0),
           clip = number_option(k, config, "global_clipnorm", 0);
    if (decay != 0 && momentum != 0)
        refuse(k, optimizer, "tpcc does not implement Keras's weight decay with momentum");
    text_printf(&k->ending, ",\n  \"train\": {\"optimizer\": \"%s\", \"lr\": %s, \"weight_decay\": %s",
                sgd          ? "sgd"
                : decay != 0 ? "adamw"
                             : "adam",
                number_as_text(k, number_option(k, config, "learning_rate", sgd ? 0.01 : 0.001)),
                number_as_text(k, decay));
    if (sgd)
        text_printf(&k->ending, ", \"momentum\": %s", number_as_text(k, momentum));
    else
        text_printf(&k->ending, ", \"betas\": [%s, %s], \"eps\": %s, \"eps_first\": true",
                    number_as_text(k, number_option(k, config, "beta_1", 0.9)),
                    number_as_text(k, number_option(k, config, "beta_2", 0.999)),
                    number_as_text(k, number_option(k, config, "epsilon", 1e-7)));
    text_put(&k->ending, clip > 0 ? FORMAT(", \"clip_norm\": %s}", number_as_text(k, clip)) : "}");
}

void add_training(Keras *k, const Json *compiled, Tensors outputs) {
    const Json *loss = only_item(json_get(compiled, "loss")),
               *metrics = option(k, compiled, "metrics", JSON_ARRAY);
    if (!loss || loss->kind == JSON_NULL) return;
    Tensor y = outputs.items[0];
    refuse_options(k, compiled, (const char *const[]){"loss_weights", "weighted_metrics", NULL});
    if (outputs.count > 1 || !y.shape.rank)
        refuse(k, loss, "tpcc imports the loss of a model with one output only");
    bool sparse = find_measure(k, loss) == SPARSE;
    if (find_measure(k, loss) >= ACCURACY) refuse(k, loss, "an accuracy is no loss");
    if (k->error->status) return;
    // Keras takes one number for each example with or without an axis for it; tpcc's inputs have one shape.
    bool lone = !sparse && y.shape.rank > 1 && shape_last(y.shape) == 1;
    text_printf(&k->inputs, ",\n    \"targets\": {\"shape\": %s, \"dtype\": \"%s\"}",
                shape_as_text(k, sparse || lone ? shape_remove(y.shape, y.shape.rank - 1) : y.shape),
                sparse ? "i32" : "f32");
    add_node(k, TRUTH, "reshape", "\"targets\"",
             FORMAT(", \"shape\": %s",
                    shape_as_text(k, sparse ? shape_remove(y.shape, y.shape.rank - 1) : y.shape)));
    add_measure(k, "\"loss\"", loss, y, sparse);
    text_put(&k->ending, ",\n  \"loss\": \"loss\",\n  \"metrics\": [");
    for (int i = 0; metrics && i < metrics->count; i++) {
        const Json *metric = &metrics->items[i], *config = json_get(metric, "config");
        const char *name = metric->string             ? metric->string
                           : config && config->string ? config->string
                                                      : json_get_string(config, "name");
        if (!metric->string && !strcmp(plain_name(k, metric), "accuracy"))
            refuse(k, metric, "tpcc does not implement keras.metrics.Accuracy; use \"accuracy\"");
        name = quoted(k, name ? name : plain_name(k, metric));
        add_measure(k, name, metric, y, sparse);
        text_printf(&k->ending, "%s%s", i ? ", " : "", name);
    }
    text_put(&k->ending, "]");
    if (json_get(compiled, "optimizer")) add_optimizer_settings(k, json_get(compiled, "optimizer"));
}

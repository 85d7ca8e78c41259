// Looks over every layer before any is imported, so that one message names all that tpcc lacks.
#include <string.h>

#include "frontend/keras/keras.h"

#define FORMAT(...) arena_format(&k->arena, __VA_ARGS__)

enum { ROOM_FOR_NAMES = 2000 }; // of an Error's message

// The layers that are refused for one cause.
typedef struct {
    const char *cause;
    Strings layers;
} Objection;

typedef struct {
    Keras *k;
    VEC(Objection) objections;
    SourcePos first;
    bool lacks_a_kind;
    Map paths_by_name; // of the layers that have weights
    const char *mixed_policy;
    // What tells the training rule.
    bool is_of_early_keras, has_plain_dropout_call;
    VEC(Layer) dropouts_not_training;
} Survey;

static void object(Survey *s, const Layer *layer, const char *cause) {
    if (!s->objections.count) s->first = layer->entry->pos;
    int i = 0;
    while (i < s->objections.count && strcmp(s->objections.items[i].cause, cause) != 0) i++;
    if (i == s->objections.count) VEC_PUSH(&s->k->arena, s->objections, (Objection){cause});
    Strings *layers = &s->objections.items[i].layers;
    bool repeats = layers->count && !strcmp(layers->items[layers->count - 1], layer->path);
    if (!repeats) VEC_PUSH(&s->k->arena, *layers, layer->path);
}

// Any layer may penalise its own results.
static bool takes_setting(const LayerKind *kind, const char *key) {
    bool computes = kind->apply || kind->apply_several;
    return word_index(kind->settings, key) >= 0 ||
           (computes && !strcmp(key, "activity_regularizer") && word_index(kind->lacking, key) < 0);
}

static void survey_keys(Survey *s, const Layer *layer) {
    Keras *k = s->k;
    for (int i = 0; layer->config && layer->config->kind == JSON_OBJECT && i < layer->config->count; i++) {
        const Json *value = &layer->config->items[i];
        if (word_index(WORDS("name", "trainable", "dtype"), value->key) >= 0) continue;
        if (takes_setting(layer->kind, value->key)) {
            if (ends_with(value->key, "_regularizer") && is_set(value) && !has_regularizer(value))
                object(s, layer, FORMAT("has a '%s' that is not Keras's own L1, L2 or L1L2", value->key));
            continue;
        }
        if (is_set(value))
            object(s, layer, FORMAT("sets '%s'", value->key));
        else if (word_index(layer->kind->lacking, value->key) < 0 &&
                 strcmp(value->key, "activity_regularizer") != 0)
            sink_printf(k->warnings, "tpcc does not know '%s' of '%s', and takes it to be off", value->key,
                        layer->path);
    }
}

static void survey_dtype(Survey *s, const Layer *layer) {
    Keras *k = s->k;
    const Json *dtype = json_get(layer->config, "dtype");
    if (!is_set(dtype)) return;
    const char *name = dtype->string ? dtype->string : json_get_string(json_get(dtype, "config"), "name");
    if (!name) name = json_get_string(json_get(dtype, "config"), "mode"); // of a quantised layer
    if (!name) name = json_get_string(dtype, "class_name");
    if (!name) name = "";
    if (is_of_class(layer->entry, "InputLayer")) {
        bool is_number = !strcmp(name, "bool") || strstr(name, "int") ||
                         word_index(WORDS("float16", "bfloat16", "float32", "float64"), name) >= 0;
        if (!is_number) object(s, layer, FORMAT("has the dtype '%s'", name));
    } else if (starts_with(name, "mixed_") && is_keras_own(dtype))
        s->mixed_policy = name;
    else if (strcmp(name, "float32") != 0 || !is_keras_own(dtype))
        object(s, layer, FORMAT("has the dtype policy '%s'", name));
}

static void survey_axes(Survey *s, const Layer *layer) {
    const Json *axis = json_get(layer->config, "axis"), *attended = json_get(layer->config, "attention_axes");
    const Json *built_for = json_get(json_get(layer->entry, "build_config"), "input_shape");
    if (!strcmp(plain_name(s->k, json_get(layer->config, "data_format")), "channelsfirst"))
        object(s, layer, "has the data_format 'channels_first'");
    if (attended && attended->kind != JSON_NULL && (attended->count != 1 || attended->items->number != 1))
        object(s, layer, "has other 'attention_axes' than 1");
    if (axis && (axis->kind == JSON_NULL || axis->count > 1))
        object(s, layer, "has an 'axis' that is several");
    else if (is_of_class(layer->entry, "LayerNormalization") && is_set(built_for) &&
             !is_last_axis(axis, built_for->count))
        object(s, layer, "has an 'axis' that is not the last");
}

static bool holds_constant_tensor(const Json *json) {
    if (is_of_class(json, "__tensor__") || is_of_class(json, "__numpy__")) return !constant_number(json);
    for (int i = 0; i < json->count; i++)
        if (holds_constant_tensor(&json->items[i])) return true;
    return false;
}

static void survey_argument(Survey *s, const Layer *layer, const char *name, const Json *value) {
    Keras *k = s->k;
    bool is_known =
        word_index(layer->kind->arguments, name) >= 0 && word_index(layer->kind->lacking, name) < 0;
    if (!strcmp(name, "training")) {
        if (is_set(value)) object(s, layer, "is called with training=True");
    } else if (!is_known && is_set(value))
        object(s, layer, FORMAT("is called with '%s'", name));
    else if (holds_constant_tensor(value))
        object(s, layer, FORMAT("is given a constant tensor as '%s'", name));
    else if (!strcmp(name, "use_causal_mask") && value->count)
        object(s, layer, "is given a tensor as 'use_causal_mask'");
}

static void survey_call(Survey *s, const Layer *layer, const Json *call) {
    const Json *positional = option(s->k, call, "args", JSON_ARRAY);
    const Json *keywords = option(s->k, call, "kwargs", JSON_OBJECT);
    for (int i = 0; positional && i < positional->count; i++) {
        if (!layer->kind->arguments[i]) {
            object(s, layer, "is called with too many arguments");
            break;
        }
        survey_argument(s, layer, layer->kind->arguments[i], &positional->items[i]);
    }
    for (int i = 0; keywords && i < keywords->count; i++)
        survey_argument(s, layer, keywords->items[i].key, &keywords->items[i]);

    if (!is_of_class(layer->entry, "Dropout")) return;
    if (!json_get(keywords, "training"))
        s->has_plain_dropout_call = true;
    else if (is_set(json_get(layer->config, "rate")))
        VEC_PUSH(&s->k->arena, s->dropouts_not_training, *layer);
}

static void survey_layer(Survey *s, const Json *entry, const char *path, const char *prefix);

static void survey_activation(Survey *s, const Layer *layer) {
    Keras *k = s->k;
    const Json *given = json_get(layer->config, "activation"), *config = json_get(given, "config");
    bool is_layer = config && config->kind == JSON_OBJECT;
    const char *name = plain_name(k, given);
    if (!is_keras_own(given))
        object(s, layer, FORMAT("has the activation '%s', which is not Keras's own", name));
    else if (is_layer ? !find_kind(given) || !find_kind(given)->is_activation : !has_activation(name))
        object(s, layer, FORMAT("has the activation '%s'", name));
    else if (is_layer)
        survey_layer(s, given, layer->path, "");
}

static void survey_cell(Survey *s, const Layer *layer) {
    Keras *k = s->k;
    const Json *gating = json_get(layer->config, "recurrent_activation");
    const char *activation = plain_name(k, json_get(layer->config, "activation"));
    if (word_index(WORDS("tanh", "relu"), activation) < 0)
        object(s, layer,
               FORMAT("has the activation '%s', where a recurrent layer needs tanh or relu", activation));
    if (gating && (!is_keras_own(gating) || strcmp(plain_name(k, gating), "sigmoid") != 0))
        object(s, layer, "has another 'recurrent_activation' than sigmoid");
    if (!flag_option(k, layer->config, "reset_after", true)) object(s, layer, "turns 'reset_after' off");
}

// The JSON holds a copy of a layer for each model that has it, and does not say that they are one.
static void warn_if_shared(Survey *s, const Layer *layer, const char *name) {
    bool has_weights =
        json_get(layer->config, "kernel_initializer") || json_get(layer->config, "gamma_initializer") ||
        json_get(layer->config, "depthwise_initializer") || json_get(layer->config, "embeddings_initializer");
    if (!has_weights || s->k->live_weights) return;
    const char *other = map_get(&s->paths_by_name, name);
    if (other)
        sink_printf(s->k->warnings,
                    "'%s' and '%s' each get their own weights; if they are one layer, use from_keras", other,
                    layer->path);
    else
        map_put(&s->k->arena, &s->paths_by_name, name, (void *)layer->path);
}

static const char *name_or_blank(const Json *entry) {
    const char *name = json_get_string(json_get(entry, "config"), "name");
    return name ? name : "";
}

// `prefix` begins the paths of the layers within it.
static void survey_layer(Survey *s, const Json *entry, const char *path, const char *prefix) {
    Keras *k = s->k;
    Layer layer = {
        .entry = entry, .config = json_get(entry, "config"), .kind = find_kind(entry), .path = path};
    if (layer.kind) {
        survey_keys(s, &layer);
        survey_dtype(s, &layer);
        survey_axes(s, &layer);
        survey_activation(s, &layer);
        if (layer.kind->apply_several == apply_recurrent) survey_cell(s, &layer);
        warn_if_shared(s, &layer, name_or_blank(entry));
        const Json *calls = option(k, entry, "inbound_nodes", JSON_ARRAY);
        for (int i = 0; calls && i < calls->count; i++) survey_call(s, &layer, &calls->items[i]);
    } else {
        const char *class_name = json_get_string(entry, "class_name");
        s->lacks_a_kind = true;
        object(s, &layer,
               FORMAT("is a %s%s", class_name ? class_name : "nameless kind",
                      is_keras_own(entry) ? "" : ", which is not Keras's own"));
    }
    s->is_of_early_keras |= json_get(layer.config, "build_input_shape") ||
                            (is_of_class(entry, "InputLayer") && !json_get(layer.config, "optional"));

    for (const char *const *key = WORDS("layer", "backward_layer"); layer.kind && *key; key++) {
        const Json *wrapped = json_get(layer.config, *key);
        if (is_set(wrapped))
            survey_layer(s, wrapped, FORMAT("%.200s%.200s", prefix, name_or_blank(wrapped)), "");
    }
    const Json *layers = json_get(layer.config, "layers");
    for (int i = 0; layers && i < layers->count; i++) {
        const char *inner = FORMAT("%.200s%.200s", prefix, name_or_blank(&layers->items[i]));
        survey_layer(s, &layers->items[i], inner, FORMAT("%s.", inner));
    }
}

static void settle_training_rule(Survey *s) {
    Keras *k = s->k;
    if (k->training_rule != TRAINING_UNCLEAR) return;
    k->training_rule = s->is_of_early_keras ? TRAINING_OVERRIDDEN : TRAINING_HONOURED;
    if (s->is_of_early_keras || s->has_plain_dropout_call) return;
    for (int i = 0; i < s->dropouts_not_training.count; i++)
        object(
            s, &s->dropouts_not_training.items[i],
            "is called with training=False, which stops dropout only from Keras 3.16 on; use from_keras, or "
            "else remove that argument to drop, or set the rate to 0 not to");
}

static void report(const Survey *s) {
    Error *error = s->k->error;
    error_set_at(error, s->first, "tpcc cannot import these layers:");
    for (const Objection *objection = s->objections.items; objection < END_OF(s->objections); objection++) {
        const Strings *layers = &objection->layers;
        error_append(error, "\n  '%s' %s", layers->items[0], objection->cause);
        size_t room = ROOM_FOR_NAMES / (size_t)s->objections.count, used = 0;
        int named = 1;
        for (; named < layers->count && used < room; named++) {
            error_append(error, "%s '%s'", named == 1 ? "; likewise" : ",", layers->items[named]);
            used += strlen(layers->items[named]) + strlen(", ''");
        }
        if (named < layers->count) error_append(error, " and %d more", layers->count - named);
    }
    for (const LayerKind *kind = layer_kinds; s->lacks_a_kind && kind->name; kind++)
        error_append(error, "%s %s", kind == layer_kinds ? "\nIt has Keras's own" : ",", kind->name);
}

void survey_model(Keras *k, const Json *model) {
    Survey s = {k};
    survey_layer(&s, model, name_or_blank(model), "");
    settle_training_rule(&s);
    if (k->error->status) return;
    if (s.objections.count)
        report(&s);
    else if (s.mixed_policy)
        sink_printf(k->warnings,
                    "the dtype policy '%s' is a flag in tpcc: compile with --autocast %s, or it runs in f32",
                    s.mixed_policy, ends_with(s.mixed_policy, "bfloat16") ? "bf16" : "f16");
}

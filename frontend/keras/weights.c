// Parameters, in Keras's shapes and with its initialisers.
#include <math.h>
#include <string.h>

#include "frontend/keras/keras.h"

// A model file's `init`.
typedef struct {
    const char *kind; // NULL if tpcc has no equal
    double number;
} Initialiser;

static Initialiser drawn(bool uniform, double deviation) {
    return uniform ? (Initialiser){"uniform", deviation * sqrt(3)} : (Initialiser){"normal", deviation};
}

// A truncated normal, or an orthogonal matrix, becomes a normal of the same variance.
static Initialiser initialiser(Keras *k, const Json *given, const char *fallback, double fan_in,
                               double fan_out) {
    if (!is_keras_own(given)) return (Initialiser){0};
    const char *name = *plain_name(k, given) ? plain_name(k, given) : fallback;
    const Json *config = json_get(given, "config");
    bool uniform = ends_with(name, "uniform");
    double highest = number_option(k, config, "maxval", 0.05),
           deviation = fabs(number_option(k, config, "stddev", 0.05));
    if (!strcmp(name, "zeros") || !strcmp(name, "ones")) return (Initialiser){.kind = name};
    if (!strcmp(name, "constant")) return (Initialiser){name, number_option(k, config, "value", 0)};
    if (starts_with(name, "glorot")) return drawn(uniform, sqrt(2 / (fan_in + fan_out)));
    if (starts_with(name, "he") || starts_with(name, "lecun"))
        return drawn(uniform, sqrt((*name == 'h' ? 2 : 1) / fan_in));
    if (!strcmp(name, "orthogonal"))
        return drawn(false, fabs(number_option(k, config, "gain", 1)) / sqrt(fmax(fan_in, fan_out)));
    if (uniform && highest >= 0 && number_option(k, config, "minval", -0.05) == -highest)
        return drawn(true, highest / sqrt(3));
    if (!ends_with(name, "normal") || number_option(k, config, "mean", 0) != 0) return (Initialiser){0};
    return drawn(false, deviation * (starts_with(name, "truncated") ? 0.87962566 : 1));
}

static void add_initialiser(JsonTree *param, Initialiser init) {
    if (word_index(WORDS("zeros", "ones"), init.kind) >= 0)
        json_add_string(param, "init", init.kind);
    else
        json_add_f32(json_add_object(param, "init"), init.kind, init.number);
}

static const char *default_initialiser(const char *kind) {
    if (word_index(WORDS("kernel", "depthwise", "pointwise"), kind) >= 0) return "glorotuniform";
    if (word_index(WORDS("gamma", "moving_variance"), kind) >= 0) return "ones";
    return !strcmp(kind, "embeddings") ? "uniform" : !strcmp(kind, "recurrent") ? "orthogonal" : "zeros";
}

static Initialiser initialiser_for(Keras *k, const Layer *layer, const char *kind, Shape shape,
                                   int input_axes) {
    const Json *given = json_get(layer->config, arena_format(&k->arena, "%s_initializer", kind));
    int64_t taps = input_axes == OVER_WINDOWS ? shape_span(shape, 0, shape.rank - 2) : 1;
    if (input_axes == OVER_WINDOWS) input_axes = shape.rank - 1;
    return initialiser(k, given, default_initialiser(kind), (double)shape_span(shape, 0, input_axes),
                       (double)(taps * shape_span(shape, input_axes, shape.rank)));
}

Value add_weight(Keras *k, const Layer *layer, const char *name, const char *kind, Shape shape,
                 int input_axes) {
    const char *path = arena_format(&k->arena, "%s.%s", layer->path, name);
    const Json *live = json_get(k->live_weights, path);
    const char *tied_to = json_get_string(live, "tied_to");
    const char *full = tied_to ? tied_to : path;
    if (!shape_is_valid(shape) || !shape_size(shape))
        refuse(k, layer->entry, "the layer '%s' needs fixed sizes within tpcc's limits", layer->path);
    if (k->error->status || map_get(&k->declared, full)) return named(full);
    map_put(&k->arena, &k->declared, full, k);
    Initialiser init = initialiser_for(k, layer, kind, shape, input_axes);
    if (!init.kind && !live)
        sink_printf(k->warnings, "tpcc lacks the initialiser of \"%s\", so it must come from --weights",
                    full);
    JsonTree *param = json_add_object(k->params, full);
    add_shape(k, param, shape);
    if (init.kind) add_initialiser(param, init);
    const Json *regularizer = live ? json_get(live, "regularizer")
                                   : json_get(layer->config, arena_format(&k->arena, "%s_regularizer", kind));
    if (flag_option(k, live, "trainable", !layer->frozen))
        penalise_weight(k, regularizer, named(full));
    else
        json_add_bool(param, "trainable", false);
    if (!flag_option(k, live, "decay", true)) json_add_bool(param, "decay", false);
    return named(full);
}

// Parameters, in Keras's shapes and with its initialisers.
#include <math.h>
#include <string.h>

#include "frontend/keras/keras.h"

static const char *drawn(Keras *k, bool uniform, double deviation) {
    return arena_format(&k->arena, "{\"%s\": %.9g}", uniform ? "uniform" : "normal",
                        deviation * (uniform ? sqrt(3) : 1));
}

// A truncated normal becomes a normal of the same variance. NULL if there is no equal.
static const char *initialiser(Keras *k, const Json *given, const char *fallback, double fan_in,
                               double fan_out) {
    const char *name = *plain_name(k, given) ? plain_name(k, given) : fallback;
    const Json *config = json_get(given, "config");
    bool uniform = ends_with(name, "uniform");
    double highest = number_option(k, config, "maxval", 0.05),
           deviation = fabs(number_option(k, config, "stddev", 0.05));
    if (!strcmp(name, "zeros") || !strcmp(name, "ones")) return quoted(k, name);
    if (!strcmp(name, "constant"))
        return arena_format(&k->arena, "{\"constant\": %s}",
                            number_as_text(k, number_option(k, config, "value", 0)));
    if (starts_with(name, "glorot")) return drawn(k, uniform, sqrt(2 / (fan_in + fan_out)));
    if (starts_with(name, "he") || starts_with(name, "lecun"))
        return drawn(k, uniform, sqrt((*name == 'h' ? 2 : 1) / fan_in));
    if (uniform && highest >= 0 && number_option(k, config, "minval", -0.05) == -highest)
        return drawn(k, true, highest / sqrt(3));
    if (!ends_with(name, "normal") || number_option(k, config, "mean", 0) != 0) return NULL;
    return drawn(k, false, deviation * (starts_with(name, "truncated") ? 0.87962566 : 1));
}

const char *add_weight(Keras *k, const Layer *layer, const char *name, const char *kind, Shape shape,
                       int input_axes) {
    const char *full = quoted(k, arena_format(&k->arena, "%s.%s", layer->path, name));
    if (!shape_is_valid(shape) || !shape_size(shape))
        refuse(k, layer->entry, "the layer '%s' needs fixed sizes within tpcc's limits", layer->path);
    if (k->error->status || map_get(&k->declared, full)) return full;
    map_put(&k->arena, &k->declared, full, k);
    const char *keys[] = {arena_format(&k->arena, "%s_regularizer", kind),
                          arena_format(&k->arena, "%s_constraint", kind), NULL};
    refuse_options(k, layer->config, keys);
    const char *fallback = !strcmp(kind, "kernel")       ? "glorotuniform"
                           : !strcmp(kind, "embeddings") ? "uniform"
                           : !strcmp(kind, "gamma")      ? "ones"
                                                         : "zeros";
    const char *init = initialiser(
        k, json_get(layer->config, arena_format(&k->arena, "%s_initializer", kind)), fallback,
        (double)shape_span(shape, 0, input_axes), (double)shape_span(shape, input_axes, shape.rank));
    if (!init)
        sink_printf(k->warnings, "tpcc lacks the initialiser of %s, so it must come from --weights", full);
    text_printf(&k->params, "%s\n    %s: {\"shape\": %s%s%s%s}", k->params.length ? "," : "", full,
                shape_as_text(k, shape), init ? ", \"init\": " : "", init ? init : "",
                layer->frozen ? ", \"trainable\": false" : "");
    return full;
}

// Reading a Keras config, and writing the lines of a model file.
#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/keras/keras.h"

const char *quoted(Keras *k, const char *name) {
    Text text = {0};
    text_json_string(&text, name);
    return text_finish(&text, &k->arena).data;
}

const char *number_as_text(Keras *k, double number) {
    Text text = {0};
    text_json_number(&text, number);
    return text_finish(&text, &k->arena).data;
}

const char *shape_as_text(Keras *k, Shape shape) {
    Text text = {0};
    text_put(&text, "[");
    for (int i = 0; i < shape.rank; i++) {
        int64_t size = shape.dims[i];
        text_put(&text, i ? ", " : "");
        if (size >= 0)
            text_printf(&text, "%" PRId64, size);
        else if (size >= BATCH_AXIS - 1)
            text_put(&text, size == BATCH_AXIS ? "\"B\"" : "\"T\"");
        else
            text_printf(&text, "\"T%" PRId64 "\"", BATCH_AXIS - size);
    }
    text_put(&text, "]");
    return text_finish(&text, &k->arena).data;
}

void add_node(Keras *k, const char *out, const char *op, const char *operands, const char *attributes) {
    text_printf(&k->nodes, "%s\n    {\"out\": %s, \"op\": \"%s\", \"in\": [%s]%s}",
                k->nodes.length ? "," : "", out, op, operands, attributes);
}

void refuse(Keras *k, const Json *where, const char *format, ...) {
    char cause[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    error_set_at(k->error, where->pos, "%s", cause);
}

const Json *option(Keras *k, const Json *config, const char *key, JsonKind kind) {
    const Json *value = json_get(config, key);
    return value && value->kind != JSON_NULL &&
                   json_expect(value, kind, arena_format(&k->arena, "'%s'", key), k->error)
               ? value
               : NULL;
}

// Keras keeps some in f32, so that it writes 0.001 as 0.0010000000474974513.
double number_option(Keras *k, const Json *config, const char *key, double fallback) {
    const Json *value = option(k, config, key, JSON_NUMBER);
    if (value && !(fabs(value->number) < 0x1p100)) refuse(k, value, "'%s' is out of range", key);
    if (!value || k->error->status) return fallback;
    double short_form = strtod(arena_format(&k->arena, "%.6g", value->number), NULL);
    return (double)(float)short_form == value->number && value->number != floor(value->number)
               ? short_form
               : value->number;
}

bool flag_option(Keras *k, const Json *config, const char *key, bool fallback) {
    const Json *value = option(k, config, key, JSON_BOOL);
    return value ? value->number != 0 : fallback;
}

void refuse_options(Keras *k, const Json *config, const char *const *keys) {
    for (; *keys; keys++) {
        const Json *value = json_get(config, *keys);
        if (value && (value->string || value->count || value->number != 0))
            refuse(k, value, "tpcc does not implement Keras's '%s'", *keys);
    }
}

const char *plain_name(Keras *k, const Json *object) {
    const char *name = !object ? NULL : object->string ? object->string : json_get_string(object, "config");
    if (!name) name = json_get_string(object, "class_name");
    char *plain = arena_string(&k->arena, name ? name : ""), *end = plain;
    for (const char *c = plain; *c; c++)
        if (*c != '_') *end++ = (char)tolower((unsigned char)*c);
    *end = '\0';
    return plain;
}

// Reading what Keras wrote: settings, the names of classes and functions, and a call's arguments.
#include <ctype.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "frontend/keras/keras.h"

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

int64_t size_option(Keras *k, const Layer *layer, const char *key, int64_t fallback) {
    int64_t size = fallback;
    const Json *value = option(k, layer->config, key, JSON_NUMBER);
    if (value ? !json_count(value, &size) || size < 1 || size > INT32_MAX : !fallback)
        refuse(k, value ? value : layer->entry, "'%s' must be a positive whole number", key);
    return k->error->status ? 1 : size;
}

bool is_set(const Json *value) {
    if (!value) return false;
    if (!value->count) return value->string || value->number != 0;
    for (int i = 0; i < value->count; i++)
        if (is_set(&value->items[i])) return true;
    return false;
}

void refuse_options(Keras *k, const Json *config, const char *const *keys) {
    for (; *keys; keys++)
        if (is_set(json_get(config, *keys)))
            refuse(k, json_get(config, *keys), "tpcc does not implement Keras's '%s'", *keys);
}

void expect_options(Keras *k, const Json *config, const char *const *keys, const char *owner) {
    for (int i = 0; config && config->kind == JSON_OBJECT && i < config->count; i++) {
        const Json *value = &config->items[i];
        if (word_index(keys, value->key) >= 0) continue;
        if (is_set(value))
            refuse(k, value, "tpcc does not implement '%s' of %s", value->key, owner);
        else
            sink_printf(k->warnings, "tpcc does not know '%s' of %s, and takes it to be off", value->key,
                        owner);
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

bool is_of_class(const Json *entry, const char *name) {
    const char *own = json_get_string(entry, "class_name");
    return own && !strcmp(own, name);
}

// A class of __main__ has a null module.
bool is_keras_own(const Json *object) {
    const Json *module = json_get(object, "module");
    if (!module) return true;
    return module->string && (!strcmp(module->string, "keras") || starts_with(module->string, "keras."));
}

bool is_keras_op(const Json *object) {
    const char *module = json_get_string(object, "module");
    return module && (starts_with(module, "keras.ops") || starts_with(module, "keras.src.ops"));
}

const Json *call_argument(const LayerKind *kind, const Json *call, const char *name) {
    const Json *positional = json_get(call, "args");
    int position = word_index(kind->arguments, name);
    if (positional && position >= 0 && position < positional->count) return &positional->items[position];
    return json_get(json_get(call, "kwargs"), name);
}

const Json *constant_number(const Json *operand) {
    if (is_of_class(operand, "__tensor__")) operand = json_get(json_get(operand, "config"), "value");
    return operand && (operand->kind == JSON_NUMBER || operand->kind == JSON_BOOL) ? operand : NULL;
}

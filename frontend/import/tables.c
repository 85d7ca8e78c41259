// A family's tables from config keys to dims: those of the model, and those of each layer.
#include <ctype.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "frontend/import/importer.h"

enum { LONGEST_EXAMPLE = 128 }; // the T that a model has until its data sets it

double dim_value(Importer *im, const char *name) {
    double value = 1;
    if (!dims_get(&im->dims, name, &value))
        error_set_at(im->error, im->family->definition.pos, "the family needs the dim '%s'", name);
    return im->error->status ? 1 : value;
}

static bool is_size(const Json *dim) { return isupper((unsigned char)dim->key[0]); }

// A word stands for the number that the row's table gives it.
static Json as_number(Importer *im, const Json *row, const Json *value, JsonKind kind, const char *what) {
    const Json *words = json_get(row, "words");
    if (!words) return json_expect(value, kind, what, im->error) ? *value : json_number(1);
    const char **known = NEW_ARRAY(&im->arena, const char *, words->count + 1);
    for (int i = 0; i < words->count; i++) known[i] = words->items[i].key;
    int index;
    return json_expect_word(value, known, arena_format(&im->arena, "for import, %s", what), &index, im->error)
               ? json_number(words->items[index].number)
               : json_number(1);
}

// Of several keys the last that is there wins, and the first names the default. NULL if none is there.
static const Json *find_key(Importer *im, const Json *keys, const char **first) {
    bool several = keys->kind == JSON_ARRAY && keys->count;
    const Json *found = NULL;
    for (int i = 0; i < (several ? keys->count : 1); i++) {
        const Json *key = several ? &keys->items[i] : keys;
        if (!json_expect(key, JSON_STRING, "a key", im->error)) return NULL;
        if (!i) *first = key->string;
        map_put(&im->arena, &im->read, key->string, im);
        const Json *value = json_get(im->config, key->string);
        if (value && (value->kind != JSON_NULL || !found)) found = value;
    }
    return found;
}

// transformers writes an infinity as an object.
static Json read_item(Importer *im, const Json *row, const Json *list) {
    const char *what = arena_format(&im->arena, "'%s'", list->key);
    int64_t place;
    if (!json_expect(list, JSON_ARRAY, what, im->error)) return json_number(1);
    if (!json_count(json_get(row, "item"), &place) || place >= list->count) {
        error_set_at(im->error, list->pos, "%s is too short", what);
        return json_number(1);
    }
    const char *special = json_get_string(&list->items[place], "__float__");
    if (special && !strcmp(special, "Infinity")) return json_number(FLT_MAX);
    return as_number(im, row, &list->items[place], JSON_NUMBER, what);
}

static Json read_key(Importer *im, const Json *row, const Json *keys) {
    const char *key = "";
    const Json *value = find_key(im, keys, &key), *fallback = json_get(family_part(im, "defaults"), key);
    if (!fallback) {
        error_set_at(im->error, row->pos, "'defaults' has no '%s'", key);
        return json_number(1);
    }
    if (json_get(row, "item"))
        return read_item(im, row, value && value->kind != JSON_NULL ? value : fallback);
    if (value && value->kind == JSON_NULL && json_get(row, "null")) return *json_get(row, "null");
    if (!value || value->kind == JSON_NULL) {
        bool is_word = fallback->string && json_get(json_get(row, "words"), fallback->string);
        return is_word ? *json_get(json_get(row, "words"), fallback->string) : *fallback;
    }
    const char *what = arena_format(&im->arena, "'%s'", value->key);
    return as_number(im, row, value, fallback->kind == JSON_BOOL ? JSON_BOOL : JSON_NUMBER, what);
}

static const Json *row_for(const Importer *im, const char *member, const char *key) {
    const Json *table = family_part(im, "dims");
    for (const Json *row = table->items; row < END_OF(*table); row++)
        if (json_get_string(row, member) && !strcmp(json_get_string(row, member), key)) return row;
    return NULL;
}

// What the layers in per_layer_config have for that key. They must agree, as the layers of one type do.
static Json read_from_layers(Importer *im, const Json *layers, const char *key) {
    const Json *usual = row_for(im, "key", key), *first = layers->count ? json_get(layers->items, key) : NULL;
    for (const Json *layer = layers->items; layer < END_OF(*layers); layer++) {
        if (!json_expect(layer, JSON_OBJECT, "a layer's settings", im->error)) break;
        const Json *own = setting_in(im, layer, key, JSON_NUMBER);
        if (!own != !first || (own && own->number != first->number))
            error_set_at(im->error, layer->pos,
                         "tpcc needs the layers in 'per_layer_config' to agree on '%s'", key);
        for (const Json *other = layer->items; other < END_OF(*layer); other++)
            if (!row_for(im, "in_layers", other->key)) refuse_setting(im, other);
    }
    return first ? *first : usual ? json_string(usual->key) : json_number(0);
}

static bool holds(Importer *im, const Json *condition) {
    bool value = true;
    return eval_flag(&im->dims, condition, "a condition", &value) && value;
}

static Json read_row(Importer *im, const Json *row) {
    static const char *const keys[] = {"key", "null", "words", "item", "in_layers", "if", "else", NULL};
    if (row->kind != JSON_OBJECT) return *row;
    const Json *key = json_require(row, "key", "a row of 'dims'", im->error), *words = json_get(row, "words");
    if (!key || !json_expect_keys(row, keys, "a row of 'dims'", im->error) ||
        (words && !json_expect(words, JSON_OBJECT, "'words'", im->error)))
        return json_number(1);
    Json value = read_key(im, row, key);
    const char *in_layers = json_get_string(row, "in_layers");
    const Json *layers = in_layers ? setting_in(im, im->config, "per_layer_config", JSON_OBJECT) : NULL;
    if (layers) return read_from_layers(im, layers, in_layers);
    if (!json_get(row, "if") || holds(im, json_get(row, "if"))) return value;
    const Json *otherwise = json_require(row, "else", "a row with 'if'", im->error);
    return otherwise ? *otherwise : value;
}

static void define(Importer *im, Json *dims, const char *name, Json value) {
    json_set(&im->arena, dims, name, value);
    dims_define(&im->dims, name, json_get(dims, name));
}

// A row's key may be a list of synonyms.
static const char *spelling_in_config(const Importer *im, const Json *key) {
    if (key->string) return key->string;
    for (const Json *synonym = key->items; synonym < END_OF(*key); synonym++)
        if (json_get(im->config, synonym->string)) return synonym->string;
    return key->items[0].string;
}

// A size that is worked out from others becomes a number, so that -D changes one size at a time.
static void settle_size(Importer *im, Json *dims, const Json *row) {
    double size = dim_value(im, row->key);
    const Json *value = json_get(dims, row->key), *key = json_get(row, "key");
    if (!(size >= 1 && size <= 0x1p53 && size == floor(size)) && key)
        error_set_at(im->error, value->string ? im->config->pos : value->pos,
                     "'%s' must be a positive whole number, not %g", spelling_in_config(im, key), size);
    json_set(&im->arena, dims, row->key, json_number(size));
}

static void check_requirements(Importer *im, const Json *dims) {
    const Json *conditions = family_part(im, "requires");
    for (int i = 0; conditions && i < conditions->count; i++) {
        const Json *condition = &conditions->items[i];
        if (!json_expect(condition, JSON_STRING, "a condition", im->error) || holds(im, condition) ||
            im->error->status)
            continue;
        error_set_at(im->error, im->config->pos, "%s models need %s, but this config has",
                     im->family->model_type, condition->string);
        for (const Json *dim = dims->items; dim < END_OF(*dims); dim++)
            if ((is_size(dim) || starts_with(condition->string, dim->key)) &&
                strstr(condition->string, dim->key))
                error_append(im->error, " %s = %g", dim->key, dim_value(im, dim->key));
    }
    if (map_get(&im->dims.dims, "pad") && fabs(dim_value(im, "pad")) > dim_value(im, "V"))
        error_set_at(im->error, im->config->pos, "'pad_token_id' is outside the vocabulary");
    if (map_get(&im->dims.dims, "window") && dim_value(im, "window") < 0)
        error_set_at(im->error, im->config->pos, "a window cannot be negative");
}

void read_dims(Importer *im, Json *dims) {
    const Json *table = family_part(im, "dims");
    json_set(&im->arena, dims, "T", json_number(LONGEST_EXAMPLE));
    for (const Json *dim = dims->items; dim < END_OF(*dims); dim++) dims_define(&im->dims, dim->key, dim);
    dims_set(&im->dims, "multimodal", im->family->wrapper != NULL);
    define(im, dims, "dropout", json_number(1));
    define(im, dims, "packed", json_number(0));
    for (const Json *row = table->items; row < END_OF(*table); row++)
        define(im, dims, row->key, read_row(im, row));
    for (const Json *row = table->items; row < END_OF(*table) && !im->error->status; row++)
        if (row->kind == JSON_OBJECT && is_size(row)) settle_size(im, dims, row);
    json_set(&im->arena, dims, "T", json_number(fmin(dim_value(im, "P"), LONGEST_EXAMPLE)));
    check_requirements(im, dims);
}

// An expression over `layer`.
static Json read_list(Importer *im, const Json *row, const Json *list) {
    const char *what = arena_format(&im->arena, "each of '%s'", list->key);
    double layers = dim_value(im, "L"), first = 0;
    if (list->count < layers)
        error_set_at(im->error, list->pos, "'%s' lists %d layers, but the model has %g", list->key,
                     list->count, layers);
    Text pick = {0};
    bool all_alike = true;
    for (int i = 0; i < layers && !im->error->status; i++) {
        double value = as_number(im, row, &list->items[i], JSON_NUMBER, what).number;
        if (!i) first = value;
        all_alike &= value == first;
        text_printf(&pick, ", %s", phrase_double(value).text);
    }
    const char *choices = text_finish(&pick, &im->arena).data;
    return all_alike ? json_number(first) : json_string(arena_format(&im->arena, "pick(layer%s)", choices));
}

// An expression that is 1 for the layers in the list.
static Json read_layer_numbers(Importer *im, const Json *list) {
    Text any = {0};
    text_put(&any, "max(0, 0");
    for (const Json *layer = list->items; layer < END_OF(*list); layer++) {
        if (!json_expect(layer, JSON_NUMBER, arena_format(&im->arena, "each of '%s'", list->key), im->error))
            break;
        Phrase number = phrase_double(layer->number);
        text_printf(&any, ", layer == %s", number.text);
        if (layer->number < 0 || layer->number >= dim_value(im, "L") || layer->number != floor(layer->number))
            sink_printf(im->warnings, "'%s' lists %s, which is no layer of this model and so has no effect",
                        list->key, number.text);
    }
    text_put(&any, ")");
    return json_string(text_finish(&any, &im->arena).data);
}

static Json read_layer_row(Importer *im, const Json *row) {
    static const char *const keys[] = {"key", "words", "lists_layers", "default", NULL};
    if (row->kind != JSON_OBJECT) return *row;
    const char *what = "a row of 'per_layer'";
    const Json *key = json_require(row, "key", what, im->error), *words = json_get(row, "words"),
               *fallback = json_require(row, "default", what, im->error);
    if (!key || !fallback || !json_expect_keys(row, keys, what, im->error) ||
        !json_expect(key, JSON_STRING, "a key", im->error) ||
        (words && !json_expect(words, JSON_OBJECT, "'words'", im->error)))
        return json_number(0);
    const Json *list = setting_in(im, im->config, key->string, JSON_ARRAY);
    if (!list) return *fallback;
    return json_get(row, "lists_layers") ? read_layer_numbers(im, list) : read_list(im, row, list);
}

Json read_layer_dims(Importer *im) {
    const Json *table = family_part(im, "per_layer");
    Json dims = {JSON_OBJECT};
    if (table) json_set(&im->arena, &dims, "layer", (Json){JSON_NULL});
    for (int i = 0; table && i < table->count; i++)
        json_set(&im->arena, &dims, table->items[i].key, read_layer_row(im, &table->items[i]));
    return dims;
}

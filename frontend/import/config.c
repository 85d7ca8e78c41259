// Reading a config's settings into a template's blanks.
#include <math.h>

#include "base/template.h"
#include "frontend/import/importer.h"

void fill(Importer *im, const char *blank, const char *text) {
    fill_blank(&im->arena, &im->blanks, blank, text);
}

void fill_members(Importer *im, const char *blank, JsonTree *tree) {
    Text text = {0};
    json_print_inline(&text, tree);
    fill(im, blank, arena_substring(&im->arena, text.data + 1, text.length - 2));
    text_free(&text);
    json_free(tree);
}

double fill_number(Importer *im, const char *blank, double number) {
    fill(im, blank, arena_string(&im->arena, phrase_double(number).text));
    return number;
}

const Json *setting_in(Importer *im, const Json *object, const char *key, JsonKind kind) {
    const Json *value = json_get(object, key);
    if (object == im->config) map_put(&im->arena, &im->read, key, im);
    return value && value->kind != JSON_NULL &&
                   json_expect(value, kind, arena_format(&im->arena, "'%s'", key), im->error)
               ? value
               : NULL;
}

bool flag(Importer *im, const char *key, bool fallback) {
    const Json *value = setting(im, key, JSON_BOOL);
    return value ? value->number != 0 : fallback;
}

bool copy_flag(Importer *im, const char *key, bool fallback) {
    return fill_number(im, key, flag(im, key, fallback)) != 0;
}

double copy_number(Importer *im, const char *key, double fallback) {
    const Json *value = setting(im, key, JSON_NUMBER);
    return fill_number(im, key, value ? value->number : fallback);
}

double copy_size(Importer *im, const char *key, double fallback) {
    const Json *value = setting(im, key, JSON_NUMBER);
    int64_t size;
    if (value && (!json_count(value, &size) || !size))
        error_set_at(im->error, value->pos, "'%s' must be a positive whole number", key);
    return fill_number(im, key, value && !im->error->status ? value->number : fallback);
}

void copy_padding(Importer *im, double vocabulary, double fallback) {
    const Json *value = setting(im, "pad_token_id", JSON_NUMBER);
    if (value && (value->number >= vocabulary || value->number < -vocabulary))
        error_set_at(im->error, value->pos, "'pad_token_id' is outside the vocabulary");
    bool pads = value || (fallback >= 0 && !json_get(im->config, "pad_token_id"));
    JsonTree *table = json_new_object();
    json_add_string(table, "std", "std");
    if (pads) json_add_double(table, "padding_idx", value ? value->number : fallback);
    fill_members(im, "table_settings", table);
}

void choose_activation(Importer *im, const char *key, const char *fallback) {
    static const char *const names[] = {"gelu_new", "gelu_fast", "gelu_pytorch_tanh", "gelu", "relu", "silu",
                                        "swish",    "tanh",      "sigmoid",           NULL};
    static const char *const ops[] = {"gelu", "gelu", "gelu", "gelu",   "relu",
                                      "silu", "silu", "tanh", "sigmoid"};
    enum { TANH_FORMS = 3 };
    const Json *value = setting(im, key, JSON_STRING);
    int index = word_index(names, fallback);
    if (value && !json_expect_word(value, names, arena_format(&im->arena, "'%s'", key), &index, im->error))
        return;
    JsonTree *node = json_new_object();
    json_add_string(node, "op", ops[index]);
    if (index < TANH_FORMS) json_add_string(node, "approximate", "tanh");
    fill_members(im, "activation", node);
}

void require_multiple(Importer *im, double whole, const char *what, double part, const char *parts) {
    if (fmod(whole, part) != 0)
        error_set_at(im->error, im->config->pos, "the %s %g is not a multiple of the %g %s", what, whole,
                     part, parts);
}

void refuse_setting(Importer *im, const Json *value) {
    error_set_at(im->error, value->key_pos, "tpcc does not implement '%s'", value->key);
}

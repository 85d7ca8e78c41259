// A model file as a person would lay it out.
#include <string.h>

#include "frontend/import/importer.h"

static void print_inline(Text *out, const Json *value) {
    JsonTree *holder = json_new_list();
    json_add_value(holder, NULL, value);
    Text text = {0};
    json_print_inline(&text, holder);
    text_append(out, text.data + 1, text.length - 2); // without the holder's brackets
    text_free(&text);
    json_free(holder);
}

static bool has_lines(const Json *value, int depth) {
    static const char *const long_tables[] = {"dims", "inputs", "modules", NULL};
    if (!value->count) return false;
    return json_get(value, "nodes") || (value->key && !strcmp(value->key, "nodes")) ||
           (depth == 1 && word_index(long_tables, value->key) >= 0);
}

static void print_value(Text *out, const Json *value, int depth) {
    if (!has_lines(value, depth)) {
        print_inline(out, value);
        return;
    }
    text_put(out, value->kind == JSON_ARRAY ? "[" : "{");
    for (const Json *member = value->items; member < END_OF(*value); member++) {
        text_printf(out, "%s\n%*s", member == value->items ? "" : ",", 2 * depth + 2, "");
        if (member->key) {
            json_print_string(out, member->key);
            text_put(out, ": ");
        }
        print_value(out, member, depth + 1);
    }
    text_printf(out, "\n%*s%s", 2 * depth, "", value->kind == JSON_ARRAY ? "]" : "}");
}

void print_model(Text *out, const Json *model) {
    print_value(out, model, 0);
    text_put(out, "\n");
}

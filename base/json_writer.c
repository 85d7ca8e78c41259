#include "base/json_writer.h"

#include <cjson/cJSON.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

// cJSON's allocator can be replaced only for the whole process, so each result is checked instead.
static void *allocated(void *result) {
    if (!result) out_of_memory("writing JSON");
    return result;
}

JsonTree *json_new_object(void) { return allocated(cJSON_CreateObject()); }
JsonTree *json_new_list(void) { return allocated(cJSON_CreateArray()); }
void json_free(JsonTree *root) { cJSON_Delete(root); }

static JsonTree *add(JsonTree *parent, const char *key, cJSON *member) {
    INVARIANT(key ? cJSON_IsObject(parent) : cJSON_IsArray(parent));
    allocated(member);
    bool added = key ? cJSON_AddItemToObject(parent, key, member) : cJSON_AddItemToArray(parent, member);
    return allocated(added ? member : NULL);
}

JsonTree *json_add_object(JsonTree *parent, const char *key) {
    return add(parent, key, cJSON_CreateObject());
}
JsonTree *json_add_list(JsonTree *parent, const char *key) { return add(parent, key, cJSON_CreateArray()); }
void json_add_null(JsonTree *parent, const char *key) { add(parent, key, cJSON_CreateNull()); }
void json_add_bool(JsonTree *parent, const char *key, bool value) {
    add(parent, key, cJSON_CreateBool(value));
}

void json_add_string(JsonTree *parent, const char *key, const char *value) {
    add(parent, key, cJSON_CreateString(value));
}

// Numbers go in as their digits. cJSON's own are doubles, which would round a large count, and would print
// the f32 0.1 as 0.10000000149011612.
static void add_digits(JsonTree *parent, const char *key, const char *digits) {
    add(parent, key, cJSON_CreateRaw(digits));
}

void json_add_integer(JsonTree *parent, const char *key, int64_t value) {
    char digits[sizeof "-9223372036854775808"];
    snprintf(digits, sizeof digits, "%" PRId64, value);
    add_digits(parent, key, digits);
}

void json_add_double(JsonTree *parent, const char *key, double value) {
    if (isfinite(value))
        add_digits(parent, key, phrase_double(value).text);
    else
        json_add_null(parent, key);
}

void json_add_f32(JsonTree *parent, const char *key, double value) {
    float rounded = (float)value;
    if (isfinite(rounded))
        add_digits(parent, key, phrase_float(rounded).text);
    else
        json_add_null(parent, key);
}

void json_add_strings(JsonTree *parent, const char *key, Strings values) {
    JsonTree *list = json_add_list(parent, key);
    for (int i = 0; i < values.count; i++) json_add_string(list, NULL, values.items[i]);
}

void json_add_integers(JsonTree *parent, const char *key, const int64_t *values, int count) {
    JsonTree *list = json_add_list(parent, key);
    for (int i = 0; i < count; i++) json_add_integer(list, NULL, values[i]);
}

void json_print_compact(Text *out, const JsonTree *tree) {
    char *compact = allocated(cJSON_PrintUnformatted(tree));
    text_put(out, compact);
    cJSON_free(compact);
}

void json_print_string(Text *out, const char *string) {
    cJSON *value = allocated(cJSON_CreateStringReference(string));
    json_print_compact(out, value);
    cJSON_Delete(value);
}

// Of a whole string with its quotes, of an empty list or object, or else of one character.
static size_t token_length(const char *token) {
    if (starts_with(token, "[]") || starts_with(token, "{}")) return 2;
    if (*token != '"') return 1;
    const char *end = token + 1;
    while (*end != '"') end += *end == '\\' ? 2 : 1;
    return (size_t)(end + 1 - token);
}

static void start_line(Text *out, int depth) { text_printf(out, "\n%*s", 2 * depth, ""); }

// cJSON prints either no spaces at all, or tabs and a line for every member. People read, and scripts search
// for, text such as `"step": 1, `. So this copies the first form, and adds white space between its tokens.
static void print_spaced(Text *out, const JsonTree *tree, int levels) {
    char *compact = allocated(cJSON_PrintUnformatted(tree));
    int depth = 0;
    for (const char *token = compact; *token;) {
        size_t length = token_length(token);
        bool opens = length == 1 && strchr("[{", *token);
        bool closes = strchr("]}", *token);
        if (opens) depth++;
        bool has_lines = depth <= levels;
        if (closes) depth--;

        if (closes && has_lines) start_line(out, depth);
        text_append(out, token, length);
        if (has_lines && (opens || *token == ','))
            start_line(out, depth);
        else if (*token == ',' || *token == ':')
            text_put(out, " ");
        token += length;
    }
    cJSON_free(compact);
}

void json_print_inline(Text *out, const JsonTree *tree) { print_spaced(out, tree, 0); }
void json_print_line(Text *out, const JsonTree *tree) { json_print_indented(out, tree, 0); }

void json_print_indented(Text *out, const JsonTree *tree, int levels) {
    print_spaced(out, tree, levels);
    text_put(out, "\n");
}

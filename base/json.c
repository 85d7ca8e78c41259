#include "base/json.h"

#include <cjson/cJSON.h>
#include <errno.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/bounds.h"
#include "base/encoding.h"
#include "base/files.h"
#include "base/map.h"

// cJSON keeps no positions, so a cursor walks the text, known to be valid, in step with its tree.
typedef struct {
    Arena *arena;
    Error *error;
    const char *at;
    SourcePos pos;
    const char *token; // where the latest one began
} Cursor;

static void advance(Cursor *cursor) {
    char c = *cursor->at++;
    if (c == '\n') {
        cursor->pos.line++;
        cursor->pos.column = 1;
    } else if ((c & 0xc0) != 0x80) { // columns count characters, not UTF-8 bytes
        cursor->pos.column++;
    }
}

static bool is_space(char c) { return c && (unsigned char)c <= ' '; }

// Steps over the next key, scalar or opening bracket, and returns where it began.
static SourcePos next_token(Cursor *cursor) {
    while (is_space(*cursor->at) || (*cursor->at && strchr(",:]}", *cursor->at))) advance(cursor);
    SourcePos start = cursor->pos;
    cursor->token = cursor->at;
    char first = *cursor->at;
    advance(cursor);
    if (first == '"') {
        while (*cursor->at != '"') {
            if (*cursor->at == '\\') advance(cursor);
            advance(cursor);
        }
        advance(cursor);
    } else if (first != '[' && first != '{') {
        while (!is_space(*cursor->at) && !strchr(",]}", *cursor->at)) advance(cursor);
    }
    return start;
}

static JsonKind kind_of(const cJSON *value) {
    if (cJSON_IsBool(value)) return JSON_BOOL;
    if (cJSON_IsNumber(value)) return JSON_NUMBER;
    if (cJSON_IsString(value)) return JSON_STRING;
    if (cJSON_IsArray(value)) return JSON_ARRAY;
    return cJSON_IsObject(value) ? JSON_OBJECT : JSON_NULL;
}

// cJSON keeps only a double, so the digits are read again.
static void refine_number(const char *digits, const char *end, Json *to) {
    enum { WIDEST_ROUNDING = 1 << 10 }; // of a double up to 2^64
    to->spelled_as_integer = digits + strspn(digits, "-0123456789") == end;
    if (fabs(to->number) < 0x1p53 || fabs(to->number) > 0x1p64) return;
    long double excess = strtold(digits, NULL) - to->number;
    if (fabsl(excess) <= WIDEST_ROUNDING) to->excess = (int)roundl(excess);
}

static bool convert(Cursor *cursor, const cJSON *from, Json *to) {
    to->kind = kind_of(from);
    to->pos = next_token(cursor);
    to->number = to->kind == JSON_BOOL ? cJSON_IsTrue(from) : from->valuedouble;
    if (to->kind == JSON_NUMBER) refine_number(cursor->token, cursor->at, to);
    if (to->kind == JSON_STRING) to->string = arena_string(cursor->arena, from->valuestring);
    if (!from->child) return true;

    to->items = NEW_ARRAY(cursor->arena, Json, cJSON_GetArraySize(from));
    Map keys = {0};
    for (const cJSON *child = from->child; child; child = child->next) {
        Json *item = &to->items[to->count++];
        if (to->kind == JSON_OBJECT) {
            item->key = arena_string(cursor->arena, child->string);
            item->key_pos = next_token(cursor);
            const Json *first = map_get(&keys, item->key);
            if (first)
                return FAIL_AT(cursor->error, item->key_pos, "duplicate key '%s' (first given on line %d)",
                               item->key, first->key_pos.line);
            map_put(cursor->arena, &keys, item->key, item);
        }
        if (!convert(cursor, child, item)) return false;
    }
    return true;
}

static const char *likely_cause(const char *start, const char *at) {
    const char *before = at;
    while (before > start && is_space(before[-1])) before--;
    char previous = (char)(before > start ? before[-1] : '\0');
    if (!*at) return previous ? "the text ends too soon" : "the file is empty";
    if (*at == '/' || *at == '#') return "JSON has no comments; use a \"comment\" key";
    if ((*at == '}' || *at == ']') && previous == ',') return "a comma may not come before a closing bracket";
    if (*at == '\'' || starts_with(at, "\xe2\x80")) return "strings take straight double quotes";
    if (starts_with(at, "NaN") || starts_with(at + (*at == '-'), "Infinity"))
        return "JSON has no NaN or Infinity";
    if (starts_with(at, "True") || starts_with(at, "False") || starts_with(at, "None"))
        return "JSON writes true, false and null";
    if (at == start && starts_with(at, "version https://git-lfs"))
        return "this is a Git LFS pointer; run `git lfs pull`";
    if (previous && !strchr(",:[{", previous) && *at != '}' && *at != ']')
        return "is a comma or a colon missing?";
    return "unexpected character";
}

static void report_syntax_error(Cursor *cursor, const char *at) {
    const char *start = cursor->at;
    // Where a key should start, cJSON points one character too far.
    const char *before = at > start ? at - 1 : at;
    while (before > start && is_space(before[-1])) before--;
    if (before > start && strchr(",{", before[-1]) && strchr("}/#'\xe2", at[-1])) at--;
    while (cursor->at < at) advance(cursor);
    error_set_at(cursor->error, cursor->pos, "invalid JSON: %s", likely_cause(start, at));
}

// What cJSON would refuse with no reason, or would cut short.
static bool is_within_bounds(Cursor cursor) {
    for (int depth = 0, quoted = false; *cursor.at; advance(&cursor)) {
        char c = *cursor.at;
        if (quoted && c == '\\' && starts_with(cursor.at, "\\u0000"))
            return FAIL_AT(cursor.error, cursor.pos, "a string may not hold \\u0000");
        if (quoted && c == '\\' && cursor.at[1]) advance(&cursor);
        quoted ^= c == '"';
        depth += quoted ? 0 : (c == '[' || c == '{') - (c == ']' || c == '}');
        if (depth > DEEPEST_JSON)
            return FAIL_AT(cursor.error, cursor.pos, "lists and objects nest more than %d deep",
                           DEEPEST_JSON);
    }
    return true;
}

const Json *json_parse(Arena *arena, const char *file, Bytes text, Error *error) {
    if (text.length > LARGEST_TEXT) {
        error_set(error, STATUS_BAD_INPUT, "%s is larger than %s, the limit for JSON", file,
                  phrase_bytes(LARGEST_TEXT).text);
        return NULL;
    }
    if (!decode_text(arena, file, text, &text, error)) return NULL;
    Cursor cursor = {arena, error, text.data, {file, 1, 1}};
    if (!is_within_bounds(cursor)) return NULL;
    errno = 0;
    const char *end = cursor.at;
    cJSON *tree = cJSON_ParseWithOpts(cursor.at, &end, true);
    if (!tree) {
        if (errno == ENOMEM) error_set(error, STATUS_ENVIRONMENT, "out of memory while reading %s", file);
        report_syntax_error(&cursor, end);
        return NULL;
    }
    Json *root = NEW(arena, Json);
    bool ok = convert(&cursor, tree, root);
    cJSON_Delete(tree);
    return ok ? root : NULL;
}

const Json *json_read(Arena *arena, const char *path, Error *error) {
    Bytes text;
    return read_file(arena, path, &text, error) ? json_parse(arena, path, text, error) : NULL;
}

const Json *json_get(const Json *object, const char *key) {
    for (int i = 0; object && object->kind == JSON_OBJECT && i < object->count; i++)
        if (!strcmp(object->items[i].key, key)) return &object->items[i];
    return NULL;
}

const char *json_get_string(const Json *object, const char *key) {
    const Json *member = json_get(object, key);
    return member ? member->string : NULL;
}

bool json_count(const Json *value, int64_t *count) {
    if (!value || value->kind != JSON_NUMBER) return false;
    if (value->number < 0 || json_exact(value) > 0x1p53 || value->number != floor(value->number))
        return false;
    *count = (int64_t)value->number;
    return true;
}

bool json_expect(const Json *value, JsonKind kind, const char *what, Error *error) {
    static const char *const names[] = {"null",     "true or false", "a number",
                                        "a string", "a list",        "an object"};
    return value->kind == kind ||
           FAIL_AT(error, value->pos, "%s must be %s, not %s", what, names[kind], names[value->kind]);
}

bool json_expect_keys(const Json *object, const char *const *keys, const char *what, Error *error) {
    if (!json_expect(object, JSON_OBJECT, what, error)) return false;
    for (int i = 0; i < object->count; i++) {
        const Json *member = &object->items[i];
        if (word_index(keys, member->key) >= 0 || !strcmp(member->key, "comment")) continue;
        Suggestion near = {.wanted = member->key};
        suggest_words(&near, keys);
        return FAIL_AT(error, member->key_pos, "unknown key '%s' in %s, which takes %s%s", member->key, what,
                       phrase_words(keys).text, did_you_mean(&near).text);
    }
    return true;
}

bool json_expect_word(const Json *value, const char *const *words, const char *what, int *index,
                      Error *error) {
    if (!json_expect(value, JSON_STRING, what, error)) return false;
    *index = word_index(words, value->string);
    if (*index >= 0) return true;
    Suggestion near = {.wanted = value->string};
    suggest_words(&near, words);
    return FAIL_AT(error, value->pos, "%s must be %s, not '%s'%s", what, phrase_words(words).text,
                   value->string, did_you_mean(&near).text);
}

const Json *json_require(const Json *object, const char *key, const char *what, Error *error) {
    const Json *member = json_get(object, key);
    if (!member) error_set_at(error, object->pos, "%s needs the key '%s'", what, key);
    return member;
}

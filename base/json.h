// JSON values that remember where they were written. cJSON does the parsing.
#pragma once

#include "base/error.h"
#include "base/text.h"

typedef enum { JSON_NULL, JSON_BOOL, JSON_NUMBER, JSON_STRING, JSON_ARRAY, JSON_OBJECT } JsonKind;

typedef struct Json {
    JsonKind kind;
    SourcePos pos;
    const char *key; // of an object's member
    SourcePos key_pos;
    double number;           // 0 or 1 for a bool
    int excess;              // what a 64-bit integer has beyond `number`, which is rounded past 2^53
    bool spelled_as_integer; // with no point and no exponent
    const char *string;
    struct Json *items;
    int count;
} Json;

// Duplicate keys and text after the value are errors. `file` must outlive the result.
const Json *json_parse(Arena *arena, const char *file, Bytes text, Error *error);
const Json *json_read(Arena *arena, const char *path, Error *error);
// NULL when `object` is NULL, is no object or lacks the key.
const Json *json_get(const Json *object, const char *key);
// NULL unless the member is a string.
const char *json_get_string(const Json *object, const char *key);
// The number, which is exact if it is a 64-bit integer.
static inline long double json_exact(const Json *value) {
    return value->excess ? (long double)value->number + value->excess : value->number;
}
// True for a whole number from 0 to 2^53.
bool json_count(const Json *value, int64_t *count);

// `what` names the value in the message.
MUST_USE bool json_expect(const Json *value, JsonKind kind, const char *what, Error *error);
// An object whose keys are among the NULL-terminated `keys`, or "comment".
MUST_USE bool json_expect_keys(const Json *object, const char *const *keys, const char *what, Error *error);
// A string among the NULL-terminated `words`.
MUST_USE bool json_expect_word(const Json *value, const char *const *words, const char *what, int *index,
                               Error *error);
const Json *json_require(const Json *object, const char *key, const char *what, Error *error);

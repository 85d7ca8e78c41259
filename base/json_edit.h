// New JSON values from old ones, which they share their unchanged parts with.
#pragma once

#include "base/json.h"
#include "base/json_writer.h"

static inline Json json_number(double number) { return (Json){JSON_NUMBER, .number = number}; }
static inline Json json_string(const char *string) { return (Json){JSON_STRING, .string = string}; }

// Gives the object that member, in place of any that has the key, or else last.
void json_set(Arena *arena, Json *object, const char *key, Json value);
// json_set for each member of `other`, which may be NULL.
void json_set_all(Arena *arena, Json *object, const Json *other);
void json_append(Arena *arena, Json *list, Json value);
// json_append for each item of `other`, which may be NULL.
void json_append_all(Arena *arena, Json *list, const Json *other);
// Frees the tree.
Json json_from_tree(Arena *arena, JsonTree *tree);
// Adds a copy as the last member of `parent`, as json_writer.h's functions do.
void json_add_value(JsonTree *parent, const char *key, const Json *value);

// Writing JSON: build a tree with these functions, and print it. cJSON holds the tree and does the printing.
#pragma once

#include "base/text.h"

typedef struct cJSON JsonTree;

// A root, which owns all that is added under it. Running out of memory is fatal here, as in an arena.
JsonTree *json_new_object(void);
JsonTree *json_new_list(void);
void json_free(JsonTree *root); // accepts NULL

// Each adds a last member to `parent`. The key is NULL if that is a list. Keys and strings are copied.
JsonTree *json_add_object(JsonTree *parent, const char *key);
JsonTree *json_add_list(JsonTree *parent, const char *key);
void json_add_null(JsonTree *parent, const char *key);
void json_add_bool(JsonTree *parent, const char *key, bool value);
void json_add_string(JsonTree *parent, const char *key, const char *value);
// Exact, even beyond 2^53.
void json_add_integer(JsonTree *parent, const char *key, int64_t value);
// With the fewest digits that read back as the same double, or the same f32. NaN and infinities are null.
void json_add_double(JsonTree *parent, const char *key, double value);
void json_add_f32(JsonTree *parent, const char *key, double value);
void json_add_strings(JsonTree *parent, const char *key, Strings values);
void json_add_integers(JsonTree *parent, const char *key, const int64_t *values, int count);

// One line and its newline, as in {"step": 1, "shape": [2, 3]}.
void json_print_line(Text *out, const JsonTree *tree);
// The same, but the members of the outermost `levels` of lists and objects have a line each.
void json_print_indented(Text *out, const JsonTree *tree, int levels);
// Without the newline.
void json_print_inline(Text *out, const JsonTree *tree);
// With no spaces and no newline.
void json_print_compact(Text *out, const JsonTree *tree);
// In quotes, and escaped.
void json_print_string(Text *out, const char *string);

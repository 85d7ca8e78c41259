// Named numbers, and the expressions over them that may stand wherever a number does.
#pragma once

#include "base/json.h"
#include "base/map.h"
#include "model/shape.h"

typedef struct DimScope {
    Arena *arena;
    Error *error;
    Map dims;
    struct DimScope *parent;
} DimScope;

// Evaluated on first use, so dims may be given in any order. A later definition replaces an earlier one.
void dims_define(DimScope *scope, const char *name, const Json *definition);
void dims_set(DimScope *scope, const char *name, long double value);
bool is_dim_name(const char *text);
// Looks in this scope alone. Returns false if the dim is absent, or after an error.
MUST_USE bool dims_get(DimScope *scope, const char *name, double *value);

// Each takes a JSON number or an expression. `what` names it in messages.
MUST_USE bool eval_number(DimScope *scope, const Json *json, const char *what, double *value);
// As eval_number, but it keeps every 64-bit integer exact.
MUST_USE bool eval_exact(DimScope *scope, const Json *json, const char *what, long double *value);
MUST_USE bool eval_integer(DimScope *scope, const Json *json, const char *what, int64_t *value);
// Takes true and false as well.
MUST_USE bool eval_flag(DimScope *scope, const Json *json, const char *what, bool *value);
MUST_USE bool eval_shape(DimScope *scope, const Json *json, const char *owner, Shape *shape);

// What the front end's files share while they lower one model.
#pragma once

#include "base/bounds.h"
#include "frontend/model.h"

// A number that the model writes, or an expression's value.
typedef struct {
    long double value;
    bool overflows; // an integer that no i64 holds
} Number;

// Arithmetic on bf16 and f16 runs in f32, so a node can be wider than the type that the model sees.
typedef struct {
    Node *node;
    DType dtype;
    bool literal;  // a number in an `in` list, which takes on the other operands' type
    int param;     // if it is a parameter, its place plus one
    Number number; // of a literal
} Value;

typedef struct {
    Model *model;
    Arena *arena;
    Builder *b;
    Error *error;
    Sources *sources;
    const LowerOptions *options;
    const Variables *quantized;       // under --quantize: the parameters as they are to be held
    const Json *updates;              // the top level's; may be NULL
    Map modules;                      // definitions, by name
    Map params;                       // values, by full name
    Map inner;                        // values inside named module calls, by full name
    Map unadaptable;                  // parameters that something other than a linear layer has used
    int nodes_lowered, nodes_counted; // the model's, and the graph's that are in `elements`
    double elements;
} Lowering;

// The model's top level, or one call of a module.
typedef struct {
    const char *prefix; // of the names declared here; NULL under a call that has no name
    const char *suffix; // of its parameters' names; may be NULL
    DimScope *dims;
    Map values;
    int depth;
    DType precision;     // that an enclosing call asks for, or NO_DTYPE
    SourcePos call_site; // the innermost node outside the standard library
    const char *module;  // the innermost prefix that is not NULL
    const Json *updates; // may be NULL
    bool frozen;         // by an enclosing call
} Scope;

typedef VEC(Value) Values;

// Users know their own lines, not the standard library's.
static inline SourcePos users_position(const Scope *scope, SourcePos pos) {
    return scope->depth && starts_with(pos.file, LIBRARY_PREFIX) ? scope->call_site : pos;
}

// Of a parameter that the scope declares. The scope must have a prefix.
static inline const char *param_name(const Lowering *l, const Scope *scope, const char *key) {
    return arena_format(l->arena, "%s%s%s", scope->prefix, key, scope->suffix ? scope->suffix : "");
}

Value value_of(Builder *b, Node *node);
const Value *find_value(Lowering *l, const Scope *scope, const Json *name);
void bind_value(Lowering *l, Scope *scope, const char *name, Value value);
// Whether the node or parameter is wanted, going by its "if" key.
MUST_USE bool eval_condition(const Scope *scope, const Json *object, bool *wanted);
// Rejects a key of `node` that is neither common to all nodes nor in the NULL-terminated `known`.
MUST_USE bool check_node_keys(Lowering *l, const Json *node, const char *const *known);
// Counts a node or a call, and refuses a model that has grown past the limits.
MUST_USE bool count_growth(Lowering *l, SourcePos pos);

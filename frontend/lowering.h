// What the front end's files share while they lower one model.
#pragma once

#include "base/bounds.h"
#include "frontend/model.h"

// Arithmetic on bf16 and f16 runs in f32, so a node can be wider than the type that the model sees.
typedef struct {
    Node *node;
    DType dtype;
    bool literal; // a number in an `in` list, which takes on the other operands' type
    int param;    // if it is a parameter, its place plus one
} Value;

typedef struct {
    Model *model;
    Arena *arena;
    Builder *b;
    Error *error;
    Sources *sources;
    const LowerOptions *options;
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
    DimScope *dims;
    Map values;
    int depth;
    DType precision;     // that an enclosing call asks for, or NO_DTYPE
    SourcePos call_site; // the innermost node outside the standard library
    const char *module;  // the innermost prefix that is not NULL
    bool frozen;         // by an enclosing call
} Scope;

typedef VEC(Value) Values;

// Users know their own lines, not the standard library's.
static inline SourcePos users_position(const Scope *scope, SourcePos pos) {
    return scope->depth && starts_with(pos.file, LIBRARY_PREFIX) ? scope->call_site : pos;
}

// declarations.c
MUST_USE bool declare_inputs(Lowering *l, Scope *scope, const Json *inputs);
MUST_USE bool declare_params(Lowering *l, Scope *scope, const Json *params);
MUST_USE bool declare_training(Lowering *l, const Json *train);

const Value *add_param(Lowering *l, ParamSpec param);

// adapt.c
// Adds an adapter's product to the op's result, if --lora asks for one.
MUST_USE bool adapt_node(Lowering *l, const Op *op, Values operands, Value *result);
MUST_USE bool choose_trainable(Lowering *l);

// nodes.c
// Counts a node or a call, and refuses a model that has grown past the limits.
MUST_USE bool count_growth(Lowering *l, SourcePos pos);
MUST_USE bool lower_nodes(Lowering *l, Scope *scope, const Json *nodes);
// Whether the node or parameter is wanted, going by its "if" key.
MUST_USE bool eval_condition(const Scope *scope, const Json *object, bool *wanted);
const Value *find_value(Lowering *l, const Scope *scope, const Json *name);
void bind_value(Lowering *l, Scope *scope, const char *name, Value value);

// apply.c
Value value_of(Builder *b, Node *node);
// Promotes the operands, reads the attributes from `node`, and lowers the op.
MUST_USE bool apply_op(Lowering *l, const Scope *scope, const Op *op, const Json *node, Values operands,
                       int wanted, Values *results);
// Rejects a key of `node` that is neither common to all nodes nor in the NULL-terminated `known`.
MUST_USE bool check_node_keys(Lowering *l, const Json *node, const char *const *known);

// modules.c
MUST_USE bool collect_modules(Lowering *l, const Json *file);
MUST_USE bool call_module(Lowering *l, const Scope *caller, const Json *module, const Json *node,
                          Values operands, Values *results);

// model.c
MUST_USE bool check_format_version(const Json *file, Error *error);

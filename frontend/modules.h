// Modules: reusable pieces of graph with their own dims and parameters. Calls are expanded in place.
#pragma once

#include "frontend/lowering.h"

// A node that calls a module: once, or for as many rounds as its "repeat" says.
typedef struct {
    const Json *module, *node;
    Scope scope; // that each round starts from
    bool repeats;
    int64_t rounds;
} ModuleCall;

typedef struct {
    Scope scope;
    DimScope dims;
} ModuleRound;

// Those of the file, and of all that it includes.
MUST_USE bool collect_modules(Lowering *l, const Json *file);
MUST_USE bool read_call(Lowering *l, const Scope *caller, const Json *module, const Json *node,
                        int operand_count, ModuleCall *call);
// Checks the operands against their shape patterns, and names them.
MUST_USE bool bind_module_inputs(Lowering *l, Scope *scope, const Json *inputs, Values operands);
// Gives the module its dims, inputs and parameters. The caller then lowers its nodes.
MUST_USE bool enter_round(Lowering *l, const ModuleCall *call, int64_t round, Values operands,
                          ModuleRound *entered);
// `results` has room for the module's outputs.
MUST_USE bool leave_round(Lowering *l, const ModuleCall *call, const ModuleRound *round, Value *results);

// A model's `updates`: the values that untrainable parameters take after each training step.
#pragma once

#include "frontend/lowering.h"

// Whether the scope's updates, or the model's, name the parameter that the scope declares under `key`.
bool is_updated(const Lowering *l, const Scope *scope, const char *key);
// Once the scope's nodes are lowered. `params` is its JSON: a module updates only its own.
MUST_USE bool declare_updates(Lowering *l, const Scope *scope, const Json *params);

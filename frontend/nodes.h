// The `nodes` list: names in, an op or a module, names out.
#pragma once

#include "frontend/lowering.h"

MUST_USE bool lower_nodes(Lowering *l, Scope *scope, const Json *nodes);

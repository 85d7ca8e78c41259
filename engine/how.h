// The HOW flags, between their fields and a plan's entries. All of it follows from flags.def.
#pragma once

#include "engine/flags.h"
#include "runtime/plan.h"

// Each adds to the plan's entries, of which a later one wins.
void keep_how(Plan *plan, const How *how);
void keep_dims(Plan *plan, const DimSettings *dims);
void inherit_how(Plan *plan, const Plan *owners);
// What the plan's entries say in all, with the defaults that they imply. It lives as long as the plan.
MUST_USE bool read_how(Plan *plan, How *how, DimSettings *dims, Error *error);

// The flag's values as words: none if it was not given, and several if it repeats.
Strings how_values(const How *how, const Flag *flag, Arena *arena);
// Every flag that was given, for a program's key.
void describe_how(const How *how, Text *out);
// The ranks that the flags ask for, or 0 if they do not say. It may be too many for an integer.
double how_ranks(const How *how);
// The flags must have been checked.
Mesh mesh_of(const How *how);
Precision precision_of(const How *how);

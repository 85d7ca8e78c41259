// A plan file: a model's source and flags, and the programs compiled from them. docs/files.md has the layout.
#pragma once

#include "base/error.h"
#include "model/program.h"

enum { PLAN_FORMAT_VERSION = 1 };

typedef struct {
    const char *name;
    Bytes contents;
} PlanEntry;

typedef VEC(PlanEntry) PlanEntries;

typedef struct {
    Arena arena;
    PlanEntries files; // the model first
    PlanEntries flags; // each -D under its dim's name, and others under their own, such as "--autocast"
    const char *target;
    int64_t inference;
    VEC(Program *) programs; // owned
} Plan;

bool is_plan(Bytes file);
// Programs from a build with another PROGRAM_ABI are left out, to be rebuilt from the source.
MUST_USE bool plan_read(Plan *plan, Bytes file, const char *path, Error *error);
MUST_USE bool plan_write(Plan *plan, const char *path, Error *error);
void plan_free(Plan *plan);

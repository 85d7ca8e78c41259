// A program together with what the compiler knew as it made it: which nodes each launch computes, and where
// values lie.
#pragma once

#include "engine/engine.h"

typedef struct {
    Model *model;
    const Program *program;
    bool trains;
    Fusion *fusion;
    EmitNotes notes;
    const char **names; // of the fusion's values, by id
    Nodes *contents;    // by launch: all that it computes, in order
} Anatomy;

// Without `in_depth` it has only the first three. Free it after a failure too.
MUST_USE bool anatomy_open(Anatomy *anatomy, Engine *engine, bool in_depth, Error *error);
void anatomy_free(Anatomy *anatomy);
// The first launch at or after that time of the schedule, or else the last.
int launch_at(const Anatomy *anatomy, int time);
// The model's nodes that a launch works for, each once, as in "h.0.q (rope)" or "gradient of loss (mean)".
Strings nodes_of_launch(const Anatomy *anatomy, int launch, Arena *arena);
// Says whether the values of those names are computed in one kernel, and if not, why.
MUST_USE bool explain_fusion(const Anatomy *anatomy, const char *first, const char *second, Text *out,
                             Error *error);

// Finds where a bad value began, by running a step again with every intermediate value measured.
#pragma once

#include "engine/engine.h"

typedef struct {
    Model *model;
    Graph *step;   // forward and backward, as autodiff leaves it
    double *peaks; // by node id: the largest magnitude, which is NaN if any element is
} Trace;

// Repeats the forward and backward passes of `last`, which `request` built, on the inputs that it has just
// used. No weight changes. Free the trace after a failure too.
MUST_USE bool trace_step(Engine *engine, const Request *request, const Executable *last,
                         const StepSettings *settings, Trace *trace, Error *error);
void trace_free(Trace *trace);
// The named root's value, or NULL.
const Node *trace_root(const Trace *trace, const char *name);
// The node where a value's NaN or infinity began; NULL if the value is finite.
const Node *trace_non_finite(const Trace *trace, const Node *value);
// The node where an all-zero value became so.
const Node *trace_zero(const Trace *trace, const Node *value);
// As in "model.json:3:5: node 'y' (log) was the first to produce NaN".
const char *describe_non_finite(const Trace *trace, const Node *culprit, Arena *arena);
// "model.json:3:5: node 'y' (log)", or "model.json:2:3: the input 'x'".
const char *describe_origin(const Node *node, Arena *arena);

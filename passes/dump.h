// A dump is a graph with one line before it, which has all else that the passes depend on.
#pragma once

#include "passes/pipeline.h"

bool wants_dump(const PassContext *context, const char *pass);
// `notes`, if not NULL, follow the graph, and are freed.
void send_dump(const PassContext *context, const char *pass, const Graph *graph, Text *notes);

// It points into itself, so it must stay where it is.
typedef struct {
    Arena arena;
    Graph *graph;
    Signature signature;
    PassContext context;
    int after; // its place in pass_names
} Dump;

// Free it after a failure too.
MUST_USE bool dump_parse(Dump *dump, const char *file, const char *text, Error *error);
void dump_free(Dump *dump);

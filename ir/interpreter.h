// One graph part of the way through being interpreted, so that several can meet at their collectives.
#pragma once

#include "ir/interpret.h"

typedef struct {
    Graph *graph; // with its composites decomposed
    Feed feed;
    Error *error;
    Arena arena;
    const int *uses;        // this and the next two are by id
    const Scalar **values;  // one inside a loop is left as its last turn had it
    const Scalar **carried; // for the next turn
    int next, section_start;
    int64_t turn;
} Interpreter;

// Finish it after a failure too.
MUST_USE bool interpreter_start(Interpreter *it, const Graph *graph, Feed feed, Error *error);
// Up to the next collective, which it returns; or NULL at the end, or after an error.
const Node *interpreter_run(Interpreter *it);
// Gives that collective its value, and steps past it.
void interpreter_receive(Interpreter *it, const Scalar *received);
// Frees it. Returns the dense values of each root, in `arena`; or NULL after an error.
Scalar **interpreter_finish(Interpreter *it, Arena *arena);

// The IR as text that people read and tpcc reads back. docs/inspect.md describes it.
#pragma once

#include "base/scanner.h"
#include "ir/graph.h"
#include "model/signature.h"

// By id: how each live value is written, as in %hidden, %hidden#2 or %12.
const char **graph_names(const Graph *graph, Arena *arena);
void node_print(const Node *node, const char *const *names, Text *out);
// The signature says which inputs are batched, and how parameters train.
void graph_print(const Graph *graph, const Signature *signature, Text *out);

// Reads up to the end, or to a line "notes:". It adds the inputs, parameters and state to the signature.
Graph *graph_parse(Scanner *scanner, Signature *signature);

extern const char *const phase_names[], *const root_names[];
// The operand whose type a bare constant has, or NULL.
const Node *typical_operand(Node *const *in, int count);
// Whether the attribute can be told from the value's type, and so is not written.
bool is_implied(const char *attribute);

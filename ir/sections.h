// Loops, for the builder and the verifier.
#pragma once

#include "ir/op.h"

// The wanted one if it can be. A node that reads a loop's values is in that loop, and one that would be the
// same in every turn moves to before it. Updates come after every loop.
int choose_section(const Graph *graph, const Node *node, int wanted);
// Whether an equal node that exists already is at hand wherever `node` would be.
bool can_stand_for(const Node *existing, const Node *node);
// Puts the nodes in the order of their sections, and numbers them again.
void sort_sections(Graph *graph);
// The row that a `part` reads in that turn, or that a `stack` writes.
int64_t row_in_turn(const Node *node, int64_t turn);
// Whether it asks kernels to use that row where it lies.
bool is_in_place(const Node *node);
// What is wrong with the node's section, or NULL.
const char *section_fault(const Graph *graph, const Node *node);

// The memory pass's steps for loops.
#pragma once

#include "passes/fusion.h"

// Whether that `part` is read where it lies, or that `stack` has its value computed straight into it.
bool stays_in_rows(const Fusion *f, const Node *node);
// The `part` or `stack` in whose row of the turn the value lies, or NULL.
const Node *rows_around(const Fusion *f, const Node *value);

// What a loop reads from before it, or fills turn by turn, lives for the whole of it.
void extend_over_loops(Fusion *f);
// Computes a carry's next value straight into the carry wherever it can, so that no copy is needed.
void carry_in_place(Fusion *f);

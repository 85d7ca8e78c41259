// The memory pass's steps for loops.
#pragma once

#include "passes/fusion.h"

// What a loop reads from before it, or fills turn by turn, lives for the whole of it.
void extend_over_loops(Fusion *f);
// Computes a carry's next value straight into the carry wherever it can, so that no copy is needed.
void carry_in_place(Fusion *f);

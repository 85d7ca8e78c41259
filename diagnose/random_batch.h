// A batch for commands that are given no data.
#pragma once

#include "runtime/device.h"

// Seeded values that the model accepts: ids stay inside their tables, and what feeds a log or root is
// positive.
void fill_random_batch(Executable *executable);

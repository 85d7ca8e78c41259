// Calls that may never return. Each runs on a thread of its own, which is left behind if it is late.
#pragma once

#include "base/common.h"

typedef struct Attempt Attempt;

// The thread works on a copy of the data, which must point to nothing that the caller will free.
Attempt *attempt_start(void (*run)(void *data), const void *data, size_t bytes);
// Waits until `deadline`, on the clock of seconds_now. If the call has returned, its data is copied to
// `data`.
MUST_USE bool attempt_finish(Attempt *attempt, double deadline, void *data);

// Running other programs.
#pragma once

#include "base/arena.h"
#include "base/error.h"

// The processors that this process may run on.
int processor_count(void);
// Runs the commands, as many at once as there are processors. Their output goes to the file `log`, and
// from there into the error if one fails.
MUST_USE bool run_commands(const Strings *commands, int count, const char *log, Error *error);
// It fails only if the command cannot be started. A signal gives the status that a shell would.
MUST_USE bool run_command(const Strings *command, const char *log, int *status, Error *error);

// Warnings go to standard error.
#include <stdio.h>

#include "cli/cli.h"

void print_warning(void *context, const char *text) { fprintf(stderr, "tpcc: warning: %s\n", text); }

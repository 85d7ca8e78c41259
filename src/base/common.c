#include "base/common.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "base/error.h"

void invariant_broken(const char *file, int line, const char *what) {
    fprintf(stderr, "tpcc: internal error at %s:%d: %s\n", file, line, what);
    abort();
}

void *must_realloc(void *memory, size_t bytes) {
    void *grown = realloc(memory, bytes ? bytes : 1);
    if (!grown) {
        fprintf(stderr, "tpcc: out of memory (asked for %zu bytes)\n", bytes);
        _Exit(STATUS_ENVIRONMENT);
    }
    return grown;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

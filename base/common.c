#include "base/common.h"

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

// The only variable in the library. It has a value only while a call is in progress.
static _Thread_local FatalHandler fatal_handler;

FatalHandler on_fatal(FatalHandler handler) {
    FatalHandler replaced = fatal_handler;
    fatal_handler = handler;
    return replaced;
}

static _Noreturn void give_up(bool internal, const char *message) {
    if (fatal_handler.run) fatal_handler.run(fatal_handler.context, internal, message);
    __builtin_trap();
}

void invariant_broken(const char *file, int line, const char *what) {
    char message[1024];
    snprintf(message, sizeof message, "internal error at %s:%d: %s", file, line, what);
    give_up(true, message);
}

void *must_realloc(void *memory, size_t bytes) {
    void *grown = realloc(memory, bytes ? bytes : 1);
    if (grown) return grown;
    char message[64];
    snprintf(message, sizeof message, "out of memory (asked for %zu bytes)", bytes);
    give_up(false, message);
}

void out_of_memory(const char *doing) {
    char message[128];
    snprintf(message, sizeof message, "out of memory while %s", doing);
    give_up(false, message);
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

// Fatal errors, hangs, options, and the NVTX stand-in, which is how the runtime declares a launch's tensors.
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "sim/sim.h"

void (*describe_fault_site)(void);
Tensors marked_tensors;
bool in_timing_trial;
static Arena marks;
static int range_depth;
static atomic_bool wedged;

void fatal(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fputs("simulated GPU: ", stderr);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    if (describe_fault_site) describe_fault_site();
    _exit(SIM_FATAL_STATUS);
}

int64_t sim_option(const char *name, int64_t fallback) {
    char variable[64];
    snprintf(variable, sizeof variable, "TPCC_SIM_%s", name);
    const char *text = getenv(variable);
    return text && *text ? strtoll(text, NULL, 10) : fallback;
}

double patience_seconds(void) { return (double)sim_option("NCCL_SECONDS", 120); }

void hang(const char *where) {
    wedged = true;
    for (double start = seconds_now(); seconds_now() - start < patience_seconds();) usleep(10000);
    fatal("%s hangs, and nothing limits the wait", where);
}

void hang_if_wedged(const char *where) {
    if (wedged) hang(where);
}

__attribute__((destructor)) static void clear_up(void) { hang_if_wedged("clearing up at exit"); }

int nvtxRangePushA(const char *name);
int nvtxRangePop(void);
void nvtxMarkA(const char *text);

int nvtxRangePushA(const char *name) {
    if (sim_option("TRACE", 0)) fprintf(stderr, "range %s\n", name);
    marked_tensors.count = 0;
    in_timing_trial = !strcmp(name, "timing trial");
    return range_depth++;
}

int nvtxRangePop(void) {
    REQUIRE(range_depth > 0, "nvtxRangePop with no range open");
    marked_tensors.count = 0;
    in_timing_trial = false;
    return --range_depth;
}

// "reads 64 bytes at 0x1000 through 0x1010"
void nvtxMarkA(const char *text) {
    const char *size = strchr(text, ' '), *start = strstr(text, " at "), *pointer = strstr(text, " through ");
    if (!size || !start || !pointer) return;
    Tensor tensor = {strtoull(start + strlen(" at "), NULL, 16),
                     .pointer = strtoull(pointer + strlen(" through "), NULL, 16), .writable = text[0] != 'r',
                     .fresh = text[0] == 'f'};
    tensor.end = tensor.start + strtoull(size, NULL, 10);
    VEC_PUSH(&marks, marked_tensors, tensor);
}

// Threads that live as long as the device and share out the parts of each kernel.
#pragma once

#include "base/error.h"

enum { MOST_THREADS = 1024, MOST_PARTS = 0xffff };

typedef void KernelFunction(void *const *args, int part, int parts, float *scratch);

typedef struct {
    KernelFunction *function;
    void **args;
    int parts;
} Job;

typedef struct Pool Pool;

// The caller counts as one of the threads.
Pool *pool_new(int threads, Error *error);
void pool_free(Pool *pool);
// Returns when every part is done. Thread t works in scratch + t * scratch_stride.
void pool_run(Pool *pool, const Job *job, char *scratch, int64_t scratch_stride);

// Where programs run: the stores that they share, and the threads. So far the only device is the CPU.
#pragma once

#include "base/signature.h"
#include "runtime/cpu/pool.h"
#include "runtime/pages.h"
#include "runtime/program.h"

// A program that is ready to run on one device.
typedef struct {
    const Program *program;
    Arena arena;
    void *library;
    int library_file;
    Job *jobs; // one for each launch
    int32_t *settings;
    Fault *faults;
    double *seconds; // when not NULL, each launch adds its time here
} Executable;

// All programs of a model share one arena, since only one runs at a time.
typedef struct {
    Arena arena;
    int threads;
    Pool *pool;
    Pages weights, state, temporaries, scratch;
    int64_t scratch_stride;
    VEC(Executable *) loaded;
} Device;

typedef struct {
    int64_t step, total_steps; // steps count from 1
    uint64_t seed;
    Rates rates;
    double loss_scale;
} StepSettings;

// Bytes in memory while a program runs.
typedef struct {
    int64_t weights, state, arena, scratch, total;
} Footprint;

Footprint program_footprint(const Program *program, int threads);

// Loading may move the arena, but never the weights or the state. The device owns the result.
Executable *device_load(Device *device, const Program *program, Error *error);
// Allocates nothing. After an index out of range it fails with `*fault` set, and has changed no weight.
MUST_USE bool device_run(Device *device, Executable *executable, const StepSettings *settings, int *fault);
static inline void *device_port(const Device *device, const Port *port) {
    return device->temporaries.data + port->offset;
}
// Accepts a zeroed or half-built device.
void device_close(Device *device);

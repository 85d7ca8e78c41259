// Where programs run: a CPU or a GPU, with the stores that its programs share.
#pragma once

#include "model/program.h"
#include "model/signature.h"
#include "runtime/choices.h"
#include "runtime/pages.h"
#include "runtime/ranks/ranks.h"

// A program that is ready to run on one device. All these pointers are to the host's memory.
typedef struct Executable {
    const Program *program;
    struct Executable *refresher; // of the program's copies of weights, or NULL
    Arena arena;
    int32_t *settings;
    Fault *faults;
    char **next_inputs, **inputs, **results; // by port; on a CPU the next batch simply replaces the last
    bool has_next;                           // something has been written to `next_inputs`
    double *seconds;                         // when not NULL, each launch adds its time here
    int64_t timed_runs;
    void *own; // the device's
} Executable;

// Work for the host while a GPU is busy: it may write the same program's next inputs.
typedef struct {
    void (*run)(void *context);
    void *context;
} Errand;

typedef struct Device Device;

typedef struct {
    // Its refresher too, which some ranks may lack.
    bool (*load)(Device *device, Executable *executable, Error *error);
    // With `again`, it runs on the last inputs even if the next have been written.
    bool (*run)(Device *device, Executable *executable, bool again, Error *error);
    bool (*clear)(Device *device, Space space, int64_t bytes, Error *error);
    char *(*borrow)(Device *device, Space space, int64_t offset, int64_t bytes, bool read, Error *error);
    bool (*write_back)(Device *device, Error *error); // optional
    bool (*close)(Device *device);
    // What this rank's next program could take, asked before the weights are filled.
    bool (*room)(Device *device, int64_t *bytes, Error *error);
    // Optional: has the loaded programs follow the device's choices, which have changed.
    bool (*follow_choices)(Device *device, Error *error);
} DeviceKind;

extern const DeviceKind cpu_device, cuda_device;
extern const DeviceKind *const device_kinds[TARGET_KINDS];

// All programs of a model share one arena, since only one runs at a time.
struct Device {
    const DeviceKind *kind;
    int threads;
    Mesh mesh;
    Ranks *ranks;      // NULL for a process on its own
    bool left_in_step; // every rank has finished, so closing may wait for the others
    Sink warnings;
    Errand errand;              // the next run may take it
    int64_t changes;            // counts all that may have changed its stores
    Choices choices;            // a CPU makes none, but passes on those of a checkpoint
    const Executable *last_run; // whose copies of the weights are right; NULL once they are set another way
    Arena arena;
    VEC(Executable *) loaded;
    void *own; // the kind's
};

typedef struct {
    int64_t step, total_steps; // steps count from 1
    uint64_t seed;
    Rates rates;
    double loss_scale;
} StepSettings;

// Bytes in the device's memory while a program runs.
typedef struct {
    int64_t weights, state, arena, scratch, total;
    int64_t copies; // of weights, which `weights` counts too
} Footprint;

Footprint program_footprint(const Program *program, int threads);
// Sets the error, and returns false. `room` is a phrase such as "this machine has".
bool refuse_footprint(Footprint need, const char *room, int64_t bytes, Error *error);

// Loading may move or overwrite the arena, but never the weights or the state. All ranks load together. The
// device owns the result.
Executable *device_load(Device *device, const Program *program, Error *error);
// Goes on with the choices in a checkpoint's metadata, so that the run keeps its bits.
MUST_USE bool device_adopt_choices(Device *device, const Json *metadata, Error *error);
// Allocates nothing. It fails only if the device does: see executable_fault.
MUST_USE bool device_run(Device *device, Executable *executable, const StepSettings *settings, bool again,
                         Error *error);
// The first index check that failed in the last run, which then changed no weight; or -1.
int executable_fault(const Executable *executable);
// Where to write that input for the next run.
void *executable_input(Executable *executable, int port);
// From now on, each launch adds its time to `seconds`.
void executable_start_timing(Executable *executable);
double executable_scalar(const Executable *executable, int result);

// Fills the start of a store with zeros. One that no loaded program uses is allocated first.
MUST_USE bool device_clear(Device *device, Space space, int64_t bytes, Error *error);
// Part of a store, in the host's memory until the next call to either of these.
const char *device_read(Device *device, Space space, int64_t offset, int64_t bytes, Error *error);
// The caller must write all of it, and then call device_write_back.
char *device_write(Device *device, Space space, int64_t offset, int64_t bytes, Error *error);
MUST_USE bool device_write_back(Device *device, Error *error);
// Accepts a zeroed or half-built device. False if a library call is stuck on it, so that it was left as it
// is.
bool device_close(Device *device);

// A simulated GPU: one library that stands in for the driver, cuBLASLt, NCCL, NVTX and NVRTC's cache.
// docs/cuda.md lists what it checks.
//
// Work runs when it is submitted, on one host thread. Everything that could make a real card's result depend
// on timing is fatal.
#pragma once

#include <cuda.h>
#include <stdatomic.h>

#include "base/arena.h"

enum { SIM_FATAL_STATUS = 70 };

PRINTF_LIKE(1) _Noreturn void fatal(const char *format, ...);
#define REQUIRE(condition, ...) ((condition) ? (void)0 : fatal(__VA_ARGS__))
// If set, it adds where in a kernel things went wrong.
extern void (*describe_fault_site)(void);
// The number in the environment variable TPCC_SIM_NAME.
int64_t sim_option(const char *name, int64_t fallback);
// Every entry point that needs a context starts with one of these.
void enter_call(const char *name);
void enter_call_outside_capture(const char *name);

extern int current_device;
int card_sm(void);

// What TPCC_SIM_STALL chooses from.
typedef enum {
    NO_STALL,
    COLLECTIVE_HANGS,
    COLLECTIVE_FAILS,
    INIT_HANGS,
    FIRST_CONNECTION_HANGS,
    ABORT_HANGS, // after a collective has
    DESTROY_HANGS,
} Stall;

double patience_seconds(void);
// The calling thread blocks, and from now on so does every other call and the library's clearing up at exit.
// It is fatal if the process is still there when patience runs out.
_Noreturn void hang(const char *where);
void hang_if_wedged(const char *where);

// The libraries take memory of their own, when they first need it. Returns false if the card has too little.
// A negative count gives it back.
bool take_library_memory(int64_t bytes);

// memory.c

// What is known of one byte. An *interval* is the stretch between two barriers of one block.
typedef struct {
    uint32_t written, read; // the intervals; 0 for never
    uint16_t writer, reader;
} Shadow;

enum { MANY_THREADS = 0x7ff, ATOMIC_WRITER = 0x800, COPY_IN_FLIGHT = 0x1000 };
typedef enum { READ, WRITE, ATOMIC } Access;

// The first interval of the launch and of the block, and the current one.
typedef struct {
    uint32_t launch, block, now;
} Intervals;

extern Intervals intervals;

// A launch's tensor, as an NVTX mark declares it.
typedef struct {
    CUdeviceptr start, end, pointer;
    bool writable, fresh;
} Tensor;

typedef VEC(Tensor) Tensors;

// Within the range of that name, results are thrown away, so what was never written may be read.
extern bool in_timing_trial;

// Those marked since the last range began.
extern Tensors marked_tensors;

CUdeviceptr memory_allocate(size_t bytes);
void memory_free(CUdeviceptr address);
int64_t memory_in_use(void);
// Every access to device memory happens between these two. The second tells the stream what was touched.
void begin_work(const Tensors *tensors);
void end_work(void);
// A declared tensor's pointer gets the tensor's number in its high bits, where arithmetic leaves it be.
uint64_t with_provenance(uint64_t value);
// Checks and records the access, and returns the bytes.
char *access_global(uint64_t address, int64_t bytes, Access access, int thread);
// The same, for a library that is given an address anywhere inside a tensor.
char *access_inside(CUdeviceptr address, int64_t bytes, Access access);
void check_shadow(Shadow *shadow, int64_t bytes, Access access, int thread, uint32_t valid_from,
                  const char *space);

// streams.c

typedef struct Command {
    void (*run)(const struct Command *command);
    CUstream stream;
    Tensors tensors;
    const void *details;
    size_t details_bytes;
    atomic_int *graph_count; // if given, it counts this command for as long as a graph holds it
} Command;

// What events tell. Each command takes a microsecond, and a product more, so that a choice by time is the
// same on every run.
extern double device_seconds;
// A kernel has crashed, so every wait fails from now on.
extern bool context_is_lost;
// Runs the command, or if its stream is being captured keeps a copy.
void submit(Command command);
// The running command touched [start, end).
void note_use(CUdeviceptr start, CUdeviceptr end, bool writes);
bool is_capturing(void);
// If the stream is being captured, ending the capture will fail.
void invalidate_capture(CUstream stream);
void synchronize_everything(void);
// A transfer's host side is busy until the host has waited for it. `contents` is what a download will
// deliver.
void hold_host_memory(void *host, size_t bytes, const void *contents);
void wait_for_stream(CUstream stream);

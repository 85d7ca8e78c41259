// What the files of the CUDA device share.
#pragma once

#include "runtime/cuda/driver.h"
#include "runtime/device.h"

// Device memory that can grow, losing its contents.
typedef struct {
    GpuAddress address;
    int64_t bytes;
} GpuBlock;

// Annotations for Nsight and other tools. The functions are NULL without the NVTX library.
typedef struct {
    int (*push)(const char *name), (*pop)(void);
    void (*mark)(const char *text);
} Nvtx;

typedef enum {
    GPU_HEALTHY,
    GPU_ABORTED, // its collectives were ended, so it can only be closed
    GPU_STUCK,   // a call to NCCL has not returned, so any other might hang, and nothing is given back
} GpuHealth;

typedef struct AttentionLibrary AttentionLibrary;

typedef struct {
    Driver driver;
    LtApi lt;
    NcclApi nccl;
    Nvtx nvtx;
    Sink warnings;
    Mesh mesh;
    Ranks *ranks;
    Choices *choices; // the device's
    NcclCommunicator communicators[PEERS_COUNT];
    bool connected[PEERS_COUNT]; // it has had a collective, and so has its buffers
    double timeout;
    GpuHealth health;
    bool capturing;
    GpuContext context;
    LtHandle lt_handle;
    int lt_version[3];           // major, minor and patch, as its properties are numbered
    AttentionLibrary *attention; // NULL until a program offers cuDNN some
    GpuStream work, uploads, collectives;
    GpuBlock shared[SPACE_COUNT]; // the spaces that all programs share
    Pages window;                 // a host copy of the part of a store that is borrowed
    GpuBlock borrowed;
} Gpu;

#define CALL(gpu, ...) DRIVER_CALL(&(gpu)->driver, __VA_ARGS__)

// How much of a gemm cuBLASLt does. Our own kernels do the rest.
typedef enum { LT_DOES_ALL, LT_ADDS_BIAS, LT_ONLY_MULTIPLIES, LT_DOES_NOTHING } LtShare;

// A cuBLASLt call, ready to make.
typedef struct {
    LtOperation operation;
    LtLayout layouts[3]; // of its A, its B and the result
    LtChoice choice;
    int place; // in the heuristic's list
    LtShare wanted, share;
    unsigned launch_failure; // the status of a better algorithm that would not launch, or 0
} GemmCall;

typedef struct {
    GpuFunction function;
    GpuAddress *args, table;
    void **pointers; // to what the kernel takes
    GemmCall gemm;
    const struct DnnGraph *cudnn; // if that replaces this launch
    GpuEvent ready, done;         // of a collective
    GpuEvent began, ended;        // for profiling
} GpuLaunch;

// An Executable's own part.
typedef struct {
    GpuModule module;
    GpuFunction plain_gemm;
    GpuBlock block; // holds its own spaces, then its launches' tables and the next batch
    GpuAddress bases[SPACE_COUNT], tables, staged;
    char *pinned; // holds all that Executable points to
    GpuLaunch *launches;
    GpuReplay replay;
    GpuEvent arrived, taken; // the staged batch has been uploaded, and copied on to the arena
    bool has_staged;
} GpuProgram;

static inline int64_t settings_bytes(const Program *program) {
    return (SETTING_FIRST_RANDOM_KEY + program->random_keys) * (int64_t)sizeof(int32_t);
}

// For a choice about that problem on this card. `library` gives its version too, as in "cuDNN 91900".
PRINTF_LIKE(3) ChoiceKey gpu_choice_key(const Gpu *gpu, const char *library, const char *problem, ...);

void nvtx_open(Nvtx *nvtx);
void nvtx_push(const Nvtx *nvtx, const char *name);
void nvtx_pop(const Nvtx *nvtx);
// Marks each tensor that the launch may touch. A checker cannot otherwise tell them apart inside the arena.
void nvtx_mark_tensors(const Nvtx *nvtx, const Launch *launch, const GpuAddress *bases);

// Starts a call afresh.
MUST_USE bool gemm_describe(Gpu *gpu, const Gemm *g, GemmCall *call);
// Takes the first algorithm for the call's share that launches, among those places of the heuristic's list.
MUST_USE bool gemm_choose(Gpu *gpu, const Gemm *g, GpuLaunch *launch, int first_place, int end_place,
                          bool *found);
// Both of those, for the largest share that cuBLASLt can take.
MUST_USE bool gemm_prepare(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch);
// Changes a prepared call to the fastest way. Finding that out, once, overwrites the arena.
MUST_USE bool gemm_tune(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch);
MUST_USE bool gemm_launch(Gpu *gpu, const KernelInfo *kernel, GpuLaunch *launch, GpuFunction plain);
void gemm_release(const Gpu *gpu, GemmCall *call);

MUST_USE bool nccl_open(Gpu *gpu);
MUST_USE bool nccl_launch(Gpu *gpu, Collective collective, GpuAddress from, GpuAddress to);
MUST_USE bool nccl_wait_for_step(Gpu *gpu);
// Ends the collectives without the other ranks, and with them every program's graph.
void nccl_abort(Gpu *gpu, Device *device);
// For when all ranks are closing, and the graphs have gone.
void nccl_close(Gpu *gpu);

// Fails, with the figures, unless the program fits along with what the libraries will take for it.
MUST_USE bool has_room(Gpu *gpu, const Program *program);
MUST_USE bool room_for_any_program(Gpu *gpu, int64_t *bytes);

MUST_USE bool step_load_kernels(Gpu *gpu, Executable *executable);
// One of tpcc's own.
MUST_USE bool step_launch_kernel(Gpu *gpu, const KernelInfo *kernel, const GpuLaunch *launch);
// Resolves the program's addresses and readies its calls to libraries, making any choice that is still open.
MUST_USE bool step_prepare(Gpu *gpu, Executable *executable);
MUST_USE bool step_capture(Gpu *gpu, Executable *executable);
// Both of those again, for when a space has moved or a choice has changed.
MUST_USE bool step_bind(Gpu *gpu, Executable *executable);
// Enqueues the step: the graph, or when profiling each launch between two events.
MUST_USE bool step_start(Gpu *gpu, Executable *executable);
MUST_USE bool step_add_times(Gpu *gpu, Executable *executable);
void step_release(Gpu *gpu, Executable *executable);

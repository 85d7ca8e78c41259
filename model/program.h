// A compiled step: machine code, a list of launches, and where everything lies. Running it is walking the
// list, and going round its loops.
#pragma once

#include "model/attention.h"
#include "model/batch_rows.h"
#include "model/gemm.h"
#include "model/mesh.h"
#include "model/target.h"

// Changes whenever programs from an earlier build would no longer run correctly. They are then rebuilt.
#define PROGRAM_ABI TPCC_VERSION "/16"

typedef enum {
    SPACE_NONE,  // a null pointer
    SPACE_ARENA, // inputs, temporaries and results
    SPACE_WEIGHTS,
    SPACE_STATE,
    SPACE_CACHE,  // what generation keeps between steps
    SPACE_COPIES, // of weights, in the form that one program reads them
    SPACE_CONSTANTS,
    SPACE_SETTINGS,
    SPACE_FAULTS,
    SPACE_SCRATCH, // CUDA: one launch's, or shared with the next
    SPACE_COUNT,
} Space;

// To fill a tensor is to write it when nothing in it matters yet.
typedef enum { USE_READ, USE_WRITE, USE_FILL } Use;

typedef struct {
    Space space;
    int64_t offset;
    int64_t start, bytes; // of the tensor that it points into, for tools that check accesses
    Use use;
    int64_t advance; // bytes that it moves on with each turn of a loop. On a GPU, only a copy's do.
} Address;

// What only CUDA kernels have.
typedef struct {
    int64_t block_threads, shared_bytes;
    int64_t by_table; // it takes one pointer, to a table of its arguments
    int64_t registers, spilled_bytes;
    Gemm gemm; // for a call to cuBLASLt, which has no symbol
    AttentionLaunch attention;
} CudaKernel;

typedef struct {
    const char *symbol, *summary;
    int64_t pieces;        // CPU: the most parts that it divides into. CUDA: blocks in its grid.
    int64_t parts_each;    // CPU: the most that are worth having for each thread
    int64_t scratch_bytes; // on a CPU, for each thread
    int64_t flops, bytes;
    int64_t nanoseconds; // modelled: on one CPU thread, for deciding how to divide it, or on an H100
    CudaKernel cuda;
    Collective collective; // in place of code; its arguments are what it sends and where it receives
    int64_t copied_bytes;  // in place of code too, with the same arguments
    int64_t streams;       // CPU: it reads its large operand once, from memory
    int64_t multiplies;    // it is a matmul or attention
    // CPU: the one whose code it calls, and its multiplier's if any. Only compiling needs them, so plans do
    // not keep them.
    const char *template, *multiplier;
} KernelInfo;

static inline bool is_copy(const KernelInfo *kernel) { return kernel->copied_bytes; }
static inline bool is_collective(const KernelInfo *kernel) { return kernel->collective.total; }

static inline bool is_gemm(const KernelInfo *kernel) { return kernel->cuda.gemm.batch; }

static inline bool is_offered_to_cudnn(const KernelInfo *kernel) {
    return kernel->cuda.attention.launches && !kernel->cuda.attention.obstacle;
}

typedef struct {
    int64_t kernel;
    const char *label;
    VEC(Address) args;
    int64_t checks_end; // index checks [0, checks_end) have run by the end of this launch
    int64_t awaits;     // how many collectives must have finished before it starts
    int64_t updates;    // it changes the weights or the state
    int64_t turns;      // of its loop, or 1
    int64_t closes;     // if it is the last launch of a loop, how many launches that has
} Launch;

typedef enum { ROLE_PLAIN, ROLE_LOSS, ROLE_GRADIENT } Role;

// An input or a result, in the arena.
typedef struct {
    TensorSpec tensor;
    int64_t offset;
    int64_t bound;  // of an input: unless it is 0, random data should be from 0 to just under this
    BatchRows rows; // of an input, which may have several ports
    Role role;      // of a result
} Port;

// That of the input for all the ranks.
static inline Shape whole_shape(const Port *input) {
    return input->rows.batch ? shape_with(input->tensor.shape, 0, input->rows.batch) : input->tensor.shape;
}

// It is read in runs of this many elements. The one that begins at its element `at` lies there in the whole.
int64_t port_run(const Port *input);
int64_t port_place(const Port *input, int64_t at);

// What a kernel writes when an index is out of range. There is one for each IndexCheck.
typedef struct {
    int32_t raised, position;
    int64_t value;
} Fault;

typedef struct {
    const char *where;
    int64_t bound;
    Shape shape; // of the indices
} IndexCheck;

typedef struct Program {
    Arena arena;
    const char *key;    // which specialisation of the model this is
    const char *target; // "cpu:avx2", "cuda:sm_90"
    TargetKind kind;
    Bytes image; // a shared object or a cubin
    Bytes ptx;
    int64_t toolkit; // the major version of CUDA that compiled it, if any did
    Bytes constants;
    VEC(KernelInfo) kernels;
    VEC(Launch) launches;
    VEC(Port) inputs; // only those that it reads
    VEC(Port) results;
    VEC(IndexCheck) checks;
    Strings warnings;
    int64_t arena_bytes, cache_bytes, random_keys;
    int64_t micro_batches, recomputed_quarters;
    int64_t exchange_bytes;            // where a CPU rank receives the terms of a reduction
    int64_t scales_loss;               // so a gradient that is not finite may only have overflowed
    int64_t weight_bytes, state_bytes; // the stores that it was compiled against
    // Its copies of weights last between its own steps. After anything else, the refresher makes them again.
    int64_t copy_bytes;
    struct Program *refresher; // NULL if there are none
} Program;

static inline bool on_accelerator(const Program *program) {
    return target_traits[program->kind].is_accelerator;
}

static inline const KernelInfo *launch_kernel(const Program *program, int launch) {
    return &program->kernels.items[program->launches.items[launch].kernel];
}

// A place in a step's order of execution. A zeroed one is the start, and the end is past the last launch.
typedef struct {
    int launch;
    int64_t turn;
    bool went_back; // from the end of a turn to the start of the next
} Cursor;

Cursor program_next(const Program *program, Cursor at);
// With those of a loop counted once for each turn.
int64_t program_launches_run(const Program *program);
// The most scratch memory that a kernel needs.
int64_t program_scratch(const Program *program);
// With each of them aligned.
int64_t ports_bytes(const Port *ports, int count);
Program *program_new(void);
void program_free(Program *program);

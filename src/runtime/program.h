// A compiled step: machine code, a list of launches, and where everything lies. Running it is walking the
// list.
#pragma once

#include "base/shape.h"

// Changes whenever programs from an earlier build would no longer run correctly. They are then rebuilt.
#define PROGRAM_ABI TPCC_VERSION "/2"

typedef enum {
    SPACE_NONE,  // a null pointer
    SPACE_ARENA, // inputs, temporaries and results
    SPACE_WEIGHTS,
    SPACE_STATE,
    SPACE_CONSTANTS,
    SPACE_SETTINGS,
    SPACE_FAULTS,
    SPACE_COUNT,
} Space;

typedef struct {
    Space space;
    int64_t offset;
} Address;

typedef struct {
    const char *symbol, *summary;
    int64_t pieces;        // CPU: the most parts that it divides into. CUDA: blocks in its grid.
    int64_t block_threads; // CUDA only
    int64_t scratch_bytes; // for each CPU thread
    int64_t flops, bytes;
    int64_t nanoseconds; // a rough model of one CPU thread's time, for deciding how to divide it
} KernelInfo;

typedef struct {
    int64_t kernel;
    const char *label;
    VEC(Address) args;
    int64_t checks_end; // index checks [0, checks_end) have run by the end of this launch
} Launch;

typedef enum { ROLE_PLAIN, ROLE_LOSS, ROLE_GRADIENT } Role;

// An input or a result, in the arena.
typedef struct {
    TensorSpec tensor;
    int64_t offset;
    int64_t bound; // of an input: unless it is 0, random data should be from 0 to just under this
    Role role;     // of a result
} Port;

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

typedef struct {
    Arena arena;
    const char *key;    // which specialisation of the model this is
    const char *target; // "cpu:avx2", "cuda:sm_90"
    Bytes image;        // a shared object or a cubin
    Bytes ptx;
    Bytes constants;
    VEC(KernelInfo) kernels;
    VEC(Launch) launches;
    VEC(Port) inputs; // only those that it reads
    VEC(Port) results;
    VEC(IndexCheck) checks;
    Strings warnings;
    int64_t arena_bytes, random_keys;
    int64_t scales_loss;               // so a gradient that is not finite may only have overflowed
    int64_t weight_bytes, state_bytes; // the stores that it was compiled against
} Program;

Program *program_new(void);
void program_free(Program *program);

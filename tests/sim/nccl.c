// The stand-in for NCCL. Ranks are processes, which meet in a temporary folder: for each call every rank
// writes a file, and reads those of the others. Calls that disagree, or come in different orders, are fatal.
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/files.h"
#include "model/dtype.h"
#include "sim/sim.h"

#define RULE(condition, ...) REQUIRE(condition, "NCCL: " __VA_ARGS__)

struct ncclComm {
    ncclUniqueId folder;
    int count, rank;
    int64_t calls;
    bool connected;
    atomic_int captured_calls; // in graphs that still exist
};

enum { BUFFER_BYTES = 256 << 20 };

typedef enum { CONNECT, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, DESTROY } Kind;

// What every rank must pass alike.
typedef struct {
    int64_t kind, count, type, join, captured;
} Terms;

typedef struct {
    Terms terms;
    ncclComm_t comm;
    CUdeviceptr from, to;
} Call;

static const char *file_of(ncclComm_t comm, int64_t call, int rank, Arena *arena) {
    return arena_format(arena, "%s/%" PRId64 ".%d", comm->folder.internal, call, rank);
}

static const char *wait_for_file(const char *path, Arena *arena) {
    Bytes contents;
    for (double start = seconds_now(); !read_file(arena, path, &contents, &(Error){0}); usleep(200))
        RULE(seconds_now() - start < patience_seconds(),
             "a rank never made this call; all must make their calls in one order");
    return contents.data;
}

// Returns what each rank sent. Once all have reached this call, nobody needs the last one's files.
static const char **meet(ncclComm_t comm, Terms terms, const void *sent, int64_t bytes, Arena *arena) {
    Text text = {0};
    Error error = {0};
    text_append(&text, &terms, sizeof terms);
    text_append(&text, sent, (size_t)bytes);
    RULE(write_file(file_of(comm, ++comm->calls, comm->rank, arena), text_finish(&text, arena), &error), "%s",
         error.message);
    const char **all = NEW_ARRAY(arena, const char *, comm->count);
    for (int rank = 0; rank < comm->count; rank++) {
        all[rank] = wait_for_file(file_of(comm, comm->calls, rank, arena), arena) + sizeof terms;
        RULE(!memcmp(all[rank] - sizeof terms, &terms, sizeof terms),
             "ranks %d and %d differ in the call, its count, type or operation, or in capturing it",
             comm->rank, rank);
    }
    unlink(file_of(comm, comm->calls - 1, comm->rank, arena));
    return all;
}

static DType type_of(int64_t type) {
    static const ncclDataType_t types[] = {[BOOL] = ncclUint8,  [I32] = ncclInt32,     [I64] = ncclInt64,
                                           [F16] = ncclFloat16, [BF16] = ncclBfloat16, [F32] = ncclFloat32};
    for (DType dtype = BOOL; dtype <= F32; dtype++)
        if (types[dtype] == type) return dtype;
    fatal("NCCL: type %" PRId64 " is not simulated", type);
}

static void reduce(const Call *c, const char **all, int64_t first, char *to) {
    DType dtype = type_of(c->terms.type);
    RULE(c->terms.join == ncclSum || c->terms.join == ncclMax || c->terms.join == ncclMin,
         "the operation is not simulated");
    for (int64_t i = 0; i < c->terms.count; i++) {
        Scalar total = scalar_load(dtype, all[0], first + i);
        for (int rank = 1; rank < c->comm->count; rank++) {
            Scalar x = scalar_load(dtype, all[rank], first + i);
            if (c->terms.join == ncclSum)
                total = dtype_is_float(dtype) ? (Scalar){.f = total.f + x.f} : (Scalar){.i = total.i + x.i};
            else if ((scalar_number(x, dtype) > scalar_number(total, dtype)) == (c->terms.join == ncclMax))
                total = x;
        }
        scalar_store(dtype, to, i, total);
    }
}

static void run_call(const Command *command) {
    const Call *c = command->details;
    Kind kind = (Kind)c->terms.kind;
    int count = c->comm->count, rank = c->comm->rank;
    int64_t each = c->terms.count * dtype_bytes(type_of(c->terms.type));
    int64_t sent = kind == REDUCE_SCATTER ? each * count : each,
            received = kind == ALL_GATHER ? each * count : each;
    CUdeviceptr own = (CUdeviceptr)rank * (CUdeviceptr)each;
    RULE(!sent || !received || c->from + (CUdeviceptr)sent <= c->to ||
             c->to + (CUdeviceptr)received <= c->from ||
             c->from + (kind == REDUCE_SCATTER ? own : 0) == c->to + (kind == ALL_GATHER ? own : 0),
         "the buffers overlap, but not as an in-place call needs");
    Arena arena = {0};
    const char **all = meet(c->comm, c->terms, sent ? access_inside(c->from, sent, READ) : "", sent, &arena);
    char *result = received ? access_inside(c->to, received, WRITE) : NULL;
    for (int other = 0; result && kind == ALL_GATHER && other < count; other++)
        memcpy(result + other * each, all[other], (size_t)each);
    if (result && kind != ALL_GATHER)
        reduce(c, all, kind == REDUCE_SCATTER ? rank * c->terms.count : 0, result);
    arena_free(&arena);
}

static bool stalls(Stall stall) { return sim_option("STALL", NO_STALL) == stall; }

// Ending a communicator, in either way, begins with this.
static void wait_for_graphs(ncclComm_t comm, const char *name) {
    for (double start = seconds_now(); comm->captured_calls; usleep(200))
        RULE(seconds_now() - start < patience_seconds(),
             "%s waits for every graph that captured the communicator to be destroyed", name);
    if (comm->connected) take_library_memory(-BUFFER_BYTES);
}

// The first collective makes the connections and their buffers.
static ncclResult_t enqueue(const char *name, Terms terms, const void *from, void *to, ncclComm_t comm,
                            cudaStream_t stream) {
    enter_call(name);
    if (!comm->connected && stalls(FIRST_CONNECTION_HANGS)) hang("NCCL's first connection");
    if (!comm->connected && !take_library_memory(BUFFER_BYTES)) return ncclUnhandledCudaError;
    comm->connected = true;
    terms.captured = is_capturing();
    Call call = {terms, comm, (uintptr_t)from, (uintptr_t)to};
    submit((Command){run_call, stream, marked_tensors, &call, sizeof call, &comm->captured_calls});
    return ncclSuccess;
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the header's names are not in our style
const char *ncclGetErrorString(ncclResult_t result) { return "an error of the simulated NCCL"; }

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    *id = (ncclUniqueId){0};
    snprintf(id->internal, sizeof id->internal, "%s/tpcc-sim-XXXXXX",
             getenv("TMPDIR") ? getenv("TMPDIR") : "/tmp");
    return mkdtemp(id->internal) ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int count, ncclUniqueId id, int rank) {
    enter_call_outside_capture(__func__);
    if (stalls(INIT_HANGS)) hang(__func__);
    Arena arena = {0};
    *comm = must_realloc(NULL, sizeof **comm);
    **comm = (struct ncclComm){id, count, rank};
    const char **devices =
        meet(*comm, (Terms){CONNECT, count}, &current_device, sizeof current_device, &arena);
    for (int other = 0; other < count; other++)
        RULE(other == rank || memcmp(devices[other], &current_device, sizeof current_device) != 0,
             "two ranks cannot share a GPU");
    arena_free(&arena);
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    if (stalls(ABORT_HANGS)) hang(__func__);
    wait_for_graphs(comm, __func__);
    remove_folder(comm->folder.internal);
    free(comm);
    return ncclSuccess;
}

// The first rank clears up, once the others have said that they are done with the folder.
ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    if (stalls(DESTROY_HANGS)) hang(__func__);
    wait_for_graphs(comm, __func__);
    Arena arena = {0};
    if (comm->rank)
        RULE(write_file(file_of(comm, -1, comm->rank, &arena), (Bytes){"", 0}, &(Error){0}),
             "the folder has gone");
    for (int rank = 1; !comm->rank && rank < comm->count; rank++)
        wait_for_file(file_of(comm, -1, rank, &arena), &arena);
    if (!comm->rank) remove_folder(comm->folder.internal);
    arena_free(&arena);
    free(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *failure) {
    *failure = stalls(COLLECTIVE_FAILS) ? ncclRemoteError : ncclSuccess;
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void *from, void *to, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
    return enqueue(__func__, (Terms){ALL_GATHER, (int64_t)count, type}, from, to, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *from, void *to, size_t count, ncclDataType_t type,
                               ncclRedOp_t join, ncclComm_t comm, cudaStream_t stream) {
    return enqueue(__func__, (Terms){REDUCE_SCATTER, (int64_t)count, type, join}, from, to, comm, stream);
}

ncclResult_t ncclAllReduce(const void *from, void *to, size_t count, ncclDataType_t type, ncclRedOp_t join,
                           ncclComm_t comm, cudaStream_t stream) {
    return enqueue(__func__, (Terms){ALL_REDUCE, (int64_t)count, type, join}, from, to, comm, stream);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// The stand-in for NCCL. Ranks are processes, which meet in a temporary folder: for each call every rank
// writes a file, and reads those of the others. Calls that disagree, or come in different orders, are fatal.
#include <math.h>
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
    int64_t *sent, *received; // by peer: how many messages
    bool connected;
    atomic_int captured_calls; // in graphs that still exist
};

enum { BUFFER_BYTES = 256 << 20 };

typedef enum { CONNECT, ALL_GATHER, REDUCE_SCATTER, ALL_REDUCE, SEND, RECEIVE, DESTROY } Kind;

// What every rank must pass alike.
typedef struct {
    int64_t kind, count, type, join, captured;
} Terms;

typedef struct {
    Terms terms;
    ncclComm_t comm;
    CUdeviceptr from, to;
    int peer; // of a message
} Call;

enum { LONGEST_GROUP = 64 };

// Sends and receives that make progress together. One outside any group is a group of its own.
typedef struct {
    int count;
    Call calls[LONGEST_GROUP];
} Group;

static _Thread_local Group group;
static _Thread_local cudaStream_t group_stream;
static _Thread_local bool is_grouping;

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
            else if (dtype_is_float(dtype)) // these pass over a NaN, as NCCL's do
                total.f = (c->terms.join == ncclMax ? fmax : fmin)(total.f, x.f);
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

static const char *message_file(ncclComm_t comm, int from, int to, int64_t number, Arena *arena) {
    return arena_format(arena, "%s/%d-to-%d.%" PRId64, comm->folder.internal, from, to, number);
}

static int64_t message_bytes(const Call *c) { return c->terms.count * dtype_bytes(type_of(c->terms.type)); }

static const char *post_message(const Call *c, Arena *arena) {
    const char *path = message_file(c->comm, c->comm->rank, c->peer, ++c->comm->sent[c->peer], arena);
    Text text = {0};
    Error error = {0};
    text_append(&text, &c->terms, sizeof c->terms);
    text_append(&text, access_inside(c->from, message_bytes(c), READ), (size_t)message_bytes(c));
    RULE(write_file(path, text_finish(&text, arena), &error), "%s", error.message);
    return path;
}

static void take_message(const Call *c, Arena *arena) {
    const char *path = message_file(c->comm, c->peer, c->comm->rank, ++c->comm->received[c->peer], arena);
    const char *message = wait_for_file(path, arena);
    Terms expected = c->terms;
    expected.kind = SEND;
    RULE(!memcmp(message, &expected, sizeof expected),
         "rank %d does not receive what rank %d sends, or only one captures it", c->comm->rank, c->peer);
    memcpy(access_inside(c->to, message_bytes(c), WRITE), message + sizeof expected,
           (size_t)message_bytes(c));
    unlink(path);
}

// A send ends only when it has been received, as a large one does.
static void run_group(const Command *command) {
    const Group *g = command->details;
    Arena arena = {0};
    Strings posted = {0};
    for (const Call *c = g->calls; c < g->calls + g->count; c++)
        if (c->terms.kind == SEND) VEC_PUSH(&arena, posted, post_message(c, &arena));
    for (const Call *c = g->calls; c < g->calls + g->count; c++)
        if (c->terms.kind == RECEIVE) take_message(c, &arena);
    for (int i = 0; i < posted.count; i++)
        for (double start = seconds_now(); path_exists(posted.items[i]); usleep(200))
            RULE(seconds_now() - start < patience_seconds(), "a send was never received");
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
static bool connect_lazily(ncclComm_t comm) {
    if (!comm->connected && stalls(FIRST_CONNECTION_HANGS)) hang("NCCL's first connection");
    return comm->connected = comm->connected || take_library_memory(BUFFER_BYTES);
}

static void submit_group(void) {
    if (group.count)
        submit((Command){run_group, group_stream, marked_tensors, &group, sizeof group,
                         &group.calls[0].comm->captured_calls});
    group.count = 0;
}

static ncclResult_t enqueue_message(const char *name, Call call, cudaStream_t stream) {
    enter_call(name);
    RULE(call.peer >= 0 && call.peer < call.comm->count, "there is no such peer");
    RULE(is_grouping || call.peer != call.comm->rank, "a rank can send to itself only in a group");
    RULE(group.count < LONGEST_GROUP && (!group.count || stream == group_stream),
         "such a group is not simulated");
    if (!connect_lazily(call.comm)) return ncclUnhandledCudaError;
    call.terms.captured = is_capturing();
    group.calls[group.count++] = call;
    group_stream = stream;
    if (!is_grouping) submit_group();
    return ncclSuccess;
}

static void free_communicator(ncclComm_t comm) {
    free(comm->sent);
    free(comm->received);
    free(comm);
}

static ncclResult_t enqueue(const char *name, Terms terms, const void *from, void *to, ncclComm_t comm,
                            cudaStream_t stream) {
    enter_call(name);
    if (!connect_lazily(comm)) return ncclUnhandledCudaError;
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
    **comm = (struct ncclComm){id, count, rank, .sent = calloc((size_t)count, sizeof(int64_t)),
                               .received = calloc((size_t)count, sizeof(int64_t))};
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
    free_communicator(comm);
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
    free_communicator(comm);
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

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return enqueue_message(
        __func__, (Call){{SEND, (int64_t)count, type}, comm, .from = (uintptr_t)from, .peer = peer}, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return enqueue_message(
        __func__, (Call){{RECEIVE, (int64_t)count, type}, comm, .to = (uintptr_t)to, .peer = peer}, stream);
}

// The header gives these no prototypes.
ncclResult_t ncclGroupStart(void), ncclGroupEnd(void); // NOLINT(readability-redundant-declaration)

ncclResult_t ncclGroupStart(void) {
    RULE(!is_grouping, "groups within groups are not simulated");
    is_grouping = true;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
    RULE(is_grouping, "no group has been started");
    is_grouping = false;
    submit_group();
    return ncclSuccess;
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

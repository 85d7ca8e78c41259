// Collectives through NCCL, on a stream of their own. MPI only carries the ids that connect the
// communicators.
//
// NCCL waits for the other ranks without limit: when a communicator is made, in the first collective of each
// kind, which connects lazily, and when a communicator ends. So each of those calls has a deadline.
#include <math.h>
#include <unistd.h>

#include "model/toolkit.h"
#include "runtime/cuda/deadline.h"
#include "runtime/cuda/gpu.h"

// How long clearing up after a failure may take, unless --timeout is shorter.
static const double GRACE_SECONDS = 10;

// All that one call needs, since its thread may outlive the Gpu.
typedef struct NcclCall {
    unsigned (*make)(struct NcclCall *call);
    NcclApi nccl;
    DriverApi driver;
    GpuContext context;
    NcclCommunicator communicator;
    int count, place; // of the peers, and among them
    NcclId id;
    Collective collective;
    GpuAddress from, to;
    GpuStream stream;
    GpuReplay replay;
    unsigned result;
} NcclCall;

static NcclCall new_call(const Gpu *gpu, unsigned (*make)(NcclCall *call), Peers peers) {
    return (NcclCall){.make = make,
                      .nccl = gpu->nccl,
                      .driver = gpu->driver.api,
                      .context = gpu->context,
                      .communicator = gpu->communicators[peers],
                      .count = peers_count(gpu->mesh, peers),
                      .place = peers_place(gpu->mesh, peers),
                      .stream = gpu->collectives};
}

// If the context cannot be set, the call says so.
static void make_on_new_thread(void *data) {
    NcclCall *call = data;
    call->driver.set_context(call->context);
    call->result = call->make(call);
}

static Attempt *start_call(NcclCall call) { return attempt_start(make_on_new_thread, &call, sizeof call); }

static double grace_seconds(const Gpu *gpu) { return fmin(gpu->timeout, GRACE_SECONDS); }

static bool finish_call(Gpu *gpu, Attempt *attempt, double deadline, NcclCall *call) {
    if (attempt_finish(attempt, deadline, call)) return true;
    gpu->health = GPU_STUCK;
    return false;
}

static bool fail_timed_out(const Gpu *gpu, const char *what) {
    return FAIL_ENVIRONMENT(
        gpu->driver.error,
        "rank %d timed out: another rank did not take part in %s within %g s (see --timeout)", gpu->mesh.rank,
        what, gpu->timeout);
}

static bool nccl_succeeded(const Gpu *gpu, unsigned result, const char *what) {
    return !result ||
           FAIL_ENVIRONMENT(gpu->driver.error, "NCCL failed in %s on rank %d: %s; NCCL_DEBUG=WARN says more",
                            what, gpu->mesh.rank, gpu->nccl.error_string(result));
}

#define NCCL_CALL(gpu, function, ...) nccl_succeeded(gpu, (gpu)->nccl.function(__VA_ARGS__), #function)

static bool call_in_time(Gpu *gpu, NcclCall *call, const char *what) {
    if (!finish_call(gpu, start_call(*call), seconds_now() + gpu->timeout, call))
        return fail_timed_out(gpu, what);
    return nccl_succeeded(gpu, call->result, what);
}

static unsigned make_communicator(NcclCall *call) {
    return call->nccl.connect(&call->communicator, call->count, call->id, call->place);
}

static bool connect(Gpu *gpu, Peers peers) {
    Error *error = gpu->driver.error;
    NcclCall call = new_call(gpu, make_communicator, peers);
    bool ok = call.place
                  ? ranks_receive(gpu->ranks, peer_rank(gpu->mesh, peers, 0), &call.id, sizeof call.id, error)
                  : NCCL_CALL(gpu, new_id, &call.id);
    for (int other = 1; ok && !call.place && other < call.count; other++)
        ok = ranks_send(gpu->ranks, peer_rank(gpu->mesh, peers, other), &call.id, sizeof call.id, error);
    if (!ok || !call_in_time(gpu, &call, "making a communicator")) return false;
    gpu->communicators[peers] = call.communicator;
    return true;
}

// Where only one of fsdp and dp is used, its peers are the data peers too.
static Peers same_peers(Mesh mesh, Peers peers) {
    bool among_data_peers = peers != PEERS_TP && peers != PEERS_CP && peers != PEERS_PP;
    return among_data_peers && peers_count(mesh, peers) == peers_count(mesh, PEERS_DATA) ? PEERS_DATA : peers;
}

bool nccl_open(Gpu *gpu) {
    static const char *const names[] = {"libnccl.so.2", NULL};
    NcclApi *api = &gpu->nccl;
    const LibraryFunction functions[] = {
        NCCL_FUNCTIONS(AS_LIBRARY_FUNCTION){"ncclGetErrorString", &api->error_string}};
    void *library = open_toolkit_library(names);
    const char *missing = library ? find_functions(library, functions, COUNT_OF(functions)) : names[0];
    if (missing)
        return FAIL_ENVIRONMENT(gpu->driver.error, "cannot load NCCL (%s), which ranks on GPUs need",
                                missing);
    gpu->timeout = ranks_timeout(gpu->ranks);
    for (Peers peers = PEERS_TP; peers < PEERS_COUNT; peers++)
        if (peers_count(gpu->mesh, peers) > 1 && same_peers(gpu->mesh, peers) == peers &&
            !connect(gpu, peers))
            return false;
    return CALL(gpu, create_stream, &gpu->collectives, GPU_NON_BLOCKING);
}

// In a group they all make progress at once, so none waits for another's turn.
static unsigned enqueue_all_to_all(const NcclCall *call, unsigned type) {
    const NcclApi *nccl = &call->nccl;
    size_t each = (size_t)call->collective.each, bytes = each * (size_t)dtype_bytes(call->collective.dtype);
    unsigned result = nccl->start_group();
    if (result) return result;
    for (int peer = 0; peer < call->count && !result; peer++) {
        size_t at = (size_t)peer * bytes;
        result = nccl->send(as_pointer(call->from + at), each, type, peer, call->communicator, call->stream);
        if (!result)
            result =
                nccl->receive(as_pointer(call->to + at), each, type, peer, call->communicator, call->stream);
    }
    unsigned ended = nccl->end_group();
    return result ? result : ended;
}

static unsigned enqueue_collective(NcclCall *call) {
    static const unsigned types[] = {[BOOL] = NCCL_U8, [I32] = NCCL_I32,   [I64] = NCCL_I64,
                                     [F16] = NCCL_F16, [BF16] = NCCL_BF16, [F32] = NCCL_F32},
                          joins[] = {[JOIN_SUM] = NCCL_SUM, [JOIN_MAX] = NCCL_MAX, [JOIN_MIN] = NCCL_MIN};
    const NcclApi *nccl = &call->nccl;
    Collective c = call->collective;
    NcclCommunicator peers = call->communicator;
    GpuStream stream = call->stream;
    void *from = as_pointer(call->from), *to = as_pointer(call->to);
    unsigned type = types[c.dtype], join = joins[c.join];
    if (c.kind == SEND) return nccl->send(from, (size_t)c.total, type, (int)c.other, peers, stream);
    if (c.kind == RECEIVE) return nccl->receive(to, (size_t)c.total, type, (int)c.other, peers, stream);
    if (c.kind == ALL_TO_ALL) return enqueue_all_to_all(call, type);
    if (c.kind == ALL_REDUCE) return nccl->all_reduce(from, to, (size_t)c.total, type, join, peers, stream);
    return c.kind == ALL_GATHER ? nccl->all_gather(from, to, (size_t)c.each, type, peers, stream)
                                : nccl->reduce_scatter(from, to, (size_t)c.each, type, join, peers, stream);
}

// NCCL's gather and scatter need full shares, and the memory plan has left room for them. A short share is
// gathered in place, from where it belongs in the result.
static bool pad_shares(Gpu *gpu, NcclCall *call) {
    Collective c = call->collective;
    size_t width = (size_t)dtype_bytes(c.dtype), padding = (size_t)collective_padding(c, gpu->mesh) * width;
    if (!padding) return true;
    if (c.kind == REDUCE_SCATTER)
        return CALL(gpu, fill, call->from + (size_t)c.total * width, 0, padding, call->stream);
    size_t full = (size_t)c.each * width, own = (size_t)share_of(c.total, c.each, call->place).count * width;
    if (own == full) return true;
    GpuAddress share = call->from;
    call->from = call->to + (size_t)call->place * full;
    return (!own || CALL(gpu, copy, call->from, share, own, call->stream)) &&
           CALL(gpu, fill, call->from + own, 0, full - own, call->stream);
}

// A step is captured before it is ever profiled, and that makes all its connections.
bool nccl_launch(Gpu *gpu, Collective collective, GpuAddress from, GpuAddress to) {
    NcclCall call = new_call(gpu, enqueue_collective, same_peers(gpu->mesh, collective.over));
    call.collective = collective;
    call.from = from;
    call.to = to;
    if (!pad_shares(gpu, &call)) return false;
    gpu->connected[same_peers(gpu->mesh, collective.over)] = true;
    return gpu->capturing ? call_in_time(gpu, &call, "connecting for a collective")
                          : nccl_succeeded(gpu, enqueue_collective(&call), "a collective");
}

// A failed collective may never finish, so a plain wait could hang.
bool nccl_wait_for_step(Gpu *gpu) {
    double start = seconds_now();
    for (unsigned state; (state = gpu->driver.api.query_stream(gpu->work));) {
        if (state != GPU_NOT_READY) return driver_succeeded(&gpu->driver, state, "query_stream");
        for (int peers = 0; peers < PEERS_COUNT; peers++) {
            unsigned failure = 0;
            if (gpu->communicators[peers] &&
                (!NCCL_CALL(gpu, find_failure, gpu->communicators[peers], &failure) ||
                 !nccl_succeeded(gpu, failure, "a collective")))
                return false;
        }
        double waited = seconds_now() - start;
        if (waited > gpu->timeout) return fail_timed_out(gpu, "a step");
        if (waited > 1) usleep(1000);
    }
    return true;
}

static unsigned destroy_replay(NcclCall *call) { return call->driver.destroy_replay(call->replay); }
static unsigned abort_communicator(NcclCall *call) { return call->nccl.abort(call->communicator); }
static unsigned destroy_communicator(NcclCall *call) { return call->nccl.destroy(call->communicator); }

// An abort waits until every graph that captured its communicator has gone, and a graph that is running goes
// only when all its communicators have been aborted. So these all start at once.
void nccl_abort(Gpu *gpu, Device *device) {
    if (gpu->health != GPU_HEALTHY || !gpu->nccl.abort) return;
    gpu->health = GPU_ABORTED;
    Arena arena = {0};
    VEC(Attempt *) attempts = {0};
    for (int i = 0; i < device->loaded.count; i++) {
        GpuProgram *own = device->loaded.items[i]->own;
        NcclCall call = new_call(gpu, destroy_replay, PEERS_DATA);
        call.replay = own->replay;
        own->replay = NULL;
        if (call.replay) VEC_PUSH(&arena, attempts, start_call(call));
    }
    for (Peers peers = PEERS_TP; peers < PEERS_COUNT; peers++) {
        if (gpu->communicators[peers])
            VEC_PUSH(&arena, attempts, start_call(new_call(gpu, abort_communicator, peers)));
        gpu->communicators[peers] = NULL;
    }
    double deadline = seconds_now() + grace_seconds(gpu);
    for (int i = 0; i < attempts.count; i++) finish_call(gpu, attempts.items[i], deadline, &(NcclCall){0});
    arena_free(&arena);
}

void nccl_close(Gpu *gpu) {
    for (Peers peers = PEERS_TP; gpu->health == GPU_HEALTHY && peers < PEERS_COUNT; peers++) {
        if (!gpu->communicators[peers]) continue;
        NcclCall call = new_call(gpu, destroy_communicator, peers);
        finish_call(gpu, start_call(call), seconds_now() + gpu->timeout, &call);
    }
}

// Collectives through NCCL, on a stream of their own. MPI only carries the ids that connect the
// communicators.
#include <unistd.h>

#include "base/library.h"
#include "runtime/cuda/gpu.h"

static bool nccl_succeeded(const Gpu *gpu, unsigned result, const char *what) {
    return !result ||
           FAIL_ENVIRONMENT(gpu->driver.error, "NCCL failed in %s on rank %d: %s; NCCL_DEBUG=WARN says more",
                            what, gpu->mesh.rank, gpu->nccl.error_string(result));
}

#define NCCL_CALL(gpu, function, ...) nccl_succeeded(gpu, (gpu)->nccl.function(__VA_ARGS__), #function)

static bool connect(Gpu *gpu, Peers peers) {
    Error *error = gpu->driver.error;
    int count = peers_count(gpu->mesh, peers), place = peers_place(gpu->mesh, peers);
    NcclId id;
    bool ok = place ? ranks_receive(gpu->ranks, peer_rank(gpu->mesh, peers, 0), &id, sizeof id, error)
                    : NCCL_CALL(gpu, new_id, &id);
    for (int other = 1; ok && !place && other < count; other++)
        ok = ranks_send(gpu->ranks, peer_rank(gpu->mesh, peers, other), &id, sizeof id, error);
    return ok && NCCL_CALL(gpu, connect, &gpu->communicators[peers], count, id, place);
}

// Where only one of fsdp and dp is used, its peers are the data peers too.
static Peers same_peers(Mesh mesh, Peers peers) {
    return peers != PEERS_TP && peers_count(mesh, peers) == peers_count(mesh, PEERS_DATA) ? PEERS_DATA
                                                                                          : peers;
}

bool nccl_open(Gpu *gpu) {
    static const char *const names[] = {"libnccl.so.2", NULL};
    NcclApi *api = &gpu->nccl;
    const LibraryFunction functions[] = {
        NCCL_FUNCTIONS(AS_LIBRARY_FUNCTION){"ncclGetErrorString", &api->error_string}};
    Arena arena = {0};
    void *library = open_toolkit_library(names, &arena, NULL);
    arena_free(&arena);
    const char *missing = library ? find_functions(library, functions, COUNT_OF(functions)) : names[0];
    if (missing)
        return FAIL_ENVIRONMENT(gpu->driver.error, "cannot load NCCL (%s), which ranks on GPUs need",
                                missing);
    for (Peers peers = PEERS_TP; peers < PEERS_COUNT; peers++)
        if (peers_count(gpu->mesh, peers) > 1 && same_peers(gpu->mesh, peers) == peers &&
            !connect(gpu, peers))
            return false;
    return CALL(gpu, create_stream, &gpu->collectives, GPU_NON_BLOCKING);
}

// NCCL's own gather and scatter need equal shares. Uneven ones go as a group of rooted calls, and need no
// padding.
bool nccl_launch(Gpu *gpu, Collective c, GpuAddress from, GpuAddress to) {
    static const unsigned types[] = {[BOOL] = NCCL_U8, [I32] = NCCL_I32,   [I64] = NCCL_I64,
                                     [F16] = NCCL_F16, [BF16] = NCCL_BF16, [F32] = NCCL_F32},
                          joins[] = {[JOIN_SUM] = NCCL_SUM, [JOIN_MAX] = NCCL_MAX, [JOIN_MIN] = NCCL_MIN};
    NcclCommunicator peers = gpu->communicators[same_peers(gpu->mesh, c.over)];
    unsigned type = types[c.dtype], join = joins[c.join];
    int count = peers_count(gpu->mesh, c.over);
    GpuStream stream = gpu->collectives;
    if (c.kind == ALL_REDUCE)
        return NCCL_CALL(gpu, all_reduce, as_pointer(from), as_pointer(to), (size_t)c.total, type, join,
                         peers, stream);
    if (c.total == c.each * count)
        return c.kind == ALL_GATHER ? NCCL_CALL(gpu, all_gather, as_pointer(from), as_pointer(to),
                                                (size_t)c.each, type, peers, stream)
                                    : NCCL_CALL(gpu, reduce_scatter, as_pointer(from), as_pointer(to),
                                                (size_t)c.each, type, join, peers, stream);
    bool ok = nccl_succeeded(gpu, gpu->nccl.begin_group(), "begin_group");
    for (int root = 0; ok && root < count && share_of(c.total, c.each, root).count; root++) {
        Span share = share_of(c.total, c.each, root);
        GpuAddress offset = (GpuAddress)share.first * (GpuAddress)dtype_bytes(c.dtype);
        ok = c.kind == ALL_GATHER ? NCCL_CALL(gpu, broadcast, as_pointer(from), as_pointer(to + offset),
                                              (size_t)share.count, type, root, peers, stream)
                                  : NCCL_CALL(gpu, reduce, as_pointer(from + offset), as_pointer(to),
                                              (size_t)share.count, type, join, root, peers, stream);
    }
    return nccl_succeeded(gpu, gpu->nccl.end_group(), "end_group") && ok;
}

// A failed collective may never finish, so a plain wait could hang.
bool nccl_wait_for_step(Gpu *gpu) {
    double start = seconds_now(), timeout = ranks_timeout(gpu->ranks);
    for (unsigned state; (state = gpu->driver.api.query_stream(gpu->work));) {
        bool ok = state == GPU_NOT_READY || driver_succeeded(&gpu->driver, state, "query_stream");
        for (int peers = 0; ok && peers < PEERS_COUNT; peers++) {
            unsigned failure = 0;
            ok = !gpu->communicators[peers] ||
                 (NCCL_CALL(gpu, find_failure, gpu->communicators[peers], &failure) &&
                  nccl_succeeded(gpu, failure, "a collective"));
        }
        double waited = seconds_now() - start;
        if (ok && waited > timeout)
            ok = FAIL_ENVIRONMENT(
                gpu->driver.error,
                "rank %d timed out: another rank did not take part in a step within %g s (see --timeout)",
                gpu->mesh.rank, timeout);
        if (!ok) {
            nccl_close(gpu, false);
            return false;
        }
        if (waited > 1) usleep(1000);
    }
    return true;
}

void nccl_close(Gpu *gpu, bool in_step) {
    for (int peers = 0; peers < PEERS_COUNT; peers++) {
        if (gpu->communicators[peers])
            (in_step ? gpu->nccl.destroy : gpu->nccl.abort)(gpu->communicators[peers]);
        gpu->communicators[peers] = NULL;
    }
}

#include <dlfcn.h>
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/library.h"
#include "runtime/ranks/ranks.h"

// A handle is the address of one of Open MPI's variables, or one of MPICH's ints. Both are passed in a
// register, and an int that is written to a zeroed Handle is its value.
typedef uintptr_t Handle;
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an int must be the start of a Handle");

typedef int Transfer(const void *data, int count, Handle type, int peer, int tag, Handle world,
                     Handle *request);

// The part of MPI that is used.
struct Ranks {
    Arena arena;
    Mesh mesh;
    double timeout;
    VEC(Handle) requests;
    Handle world, byte, no_status;
    int (*init)(int *count, char ***words), (*initialized)(int *yes), (*finalized)(int *yes),
        (*size)(Handle world, int *size);
    int (*duplicate)(Handle world, Handle *copy), (*release)(Handle *copy);
    Transfer *send, *receive;
    int (*test)(Handle *request, int *done, Handle status);
};

// These return what is missing, or NULL. A program that is linked against Open MPI may have moved its
// variables into itself.
static const char *open_open_mpi(Ranks *r) {
    const LibraryFunction handles[] = {{"ompi_mpi_comm_world", &r->world}, {"ompi_mpi_byte", &r->byte}};
    if (!dlopen("libmpi.so.40", RTLD_NOW | RTLD_GLOBAL)) return dlerror();
    return find_functions(RTLD_DEFAULT, handles, COUNT_OF(handles));
}

// Intel MPI has the same ABI. Debian gives the library a name of its own.
static const char *open_mpich(Ranks *r) {
    r->world = 0x44000000;
    r->byte = 0x4c00010d;
    r->no_status = 1;
    return dlopen("libmpich.so.12", RTLD_NOW | RTLD_GLOBAL) || dlopen("libmpi.so.12", RTLD_NOW | RTLD_GLOBAL)
               ? NULL
               : dlerror();
}

static bool load_library(Ranks *r, bool is_mpich, Error *error) {
    const LibraryFunction functions[] = {{"MPI_Init", &r->init},
                                         {"MPI_Initialized", &r->initialized},
                                         {"MPI_Finalized", &r->finalized},
                                         {"MPI_Comm_dup", &r->duplicate},
                                         {"MPI_Comm_free", &r->release},
                                         {"MPI_Comm_size", &r->size},
                                         {"MPI_Isend", &r->send},
                                         {"MPI_Irecv", &r->receive},
                                         {"MPI_Test", &r->test}};
    const char *missing = is_mpich ? open_mpich(r) : open_open_mpi(r);
    if (!missing) missing = find_functions(RTLD_DEFAULT, functions, COUNT_OF(functions));
    if (!missing) return true;
    return is_mpich ? FAIL_ENVIRONMENT(error,
                                       "the launcher is that of MPICH or Intel MPI, whose library cannot be "
                                       "loaded (%s); put its folder on LD_LIBRARY_PATH",
                                       missing)
                    : FAIL_ENVIRONMENT(error, "cannot load Open MPI (%s); on Debian, install openmpi-bin",
                                       missing);
}

// Finalizing waits for the other ranks, so a process that has failed leaves it to the launcher to end them.
// Ranks that a signal stopped end together, and Slurm would otherwise kill all but the first, and report
// that.
static void finalize_at_exit(int status, void *unused) {
    int (*finalized)(int *yes), (*finalize)(void), done = true;
    if (!find_functions(RTLD_DEFAULT,
                        (LibraryFunction[]){{"MPI_Finalized", &finalized}, {"MPI_Finalize", &finalize}}, 2))
        finalized(&done);
    if ((status == STATUS_OK || status == STATUS_STOPPED) && !done) finalize();
}

// The caller may use MPI too, so our messages have a communicator of their own.
static bool connect(Ranks *r, int *size) {
    int started, ended;
    return !r->initialized(&started) && !r->finalized(&ended) && !ended &&
           (started || (!r->init(NULL, NULL) && !on_exit(finalize_at_exit, NULL))) &&
           !r->duplicate(r->world, &r->world) && !r->size(r->world, size);
}

Ranks *ranks_join(Mesh mesh, double timeout, Error *error) {
    Task task = find_task();
    if (task.foreign_launcher) {
        error_set(error, STATUS_ENVIRONMENT,
                  "these %d tasks were started by %s, but tpcc's ranks talk through MPI; use the mpirun of "
                  "Open MPI or MPICH, or srun --mpi=pmix",
                  mesh_size(mesh), task.foreign_launcher);
        return NULL;
    }
    Ranks *r = must_realloc(NULL, sizeof *r);
    *r = (Ranks){.mesh = mesh, .timeout = timeout};
    int size = 0;
    if (load_library(r, task.is_mpich, error) && (!connect(r, &size) || size != mesh_size(mesh)))
        error_set(error, STATUS_ENVIRONMENT,
                  "MPI connected %d of the %d ranks; under Slurm, try srun --mpi=pmix", size,
                  mesh_size(mesh));
    if (size == mesh_size(mesh)) return r;
    free(r);
    return NULL;
}

void ranks_leave(Ranks *r, bool in_step) {
    if (!r) return;
    int ended;
    if (in_step && !r->finalized(&ended) && !ended) r->release(&r->world);
    arena_free(&r->arena);
    free(r);
}

void ranks_rearrange(Ranks *r, Mesh mesh) {
    if (r) r->mesh = mesh;
}

Mesh ranks_mesh(const Ranks *r) { return r->mesh; }
double ranks_timeout(const Ranks *r) { return r->timeout; }

// Messages between two ranks arrive in order, so they need no tags.
bool ranks_post(Ranks *r, int peer, bool sending, const void *data, int64_t bytes, Error *error) {
    enum { LONGEST_MESSAGE = 1 << 30 };
    for (int64_t done = 0; done < bytes; done += LONGEST_MESSAGE) {
        VEC_PUSH(&r->arena, r->requests, 0);
        if ((sending ? r->send : r->receive)((const char *)data + done,
                                             (int)min64(bytes - done, LONGEST_MESSAGE), r->byte, peer, 0,
                                             r->world, &r->requests.items[r->requests.count - 1]))
            return FAIL_ENVIRONMENT(error, "rank %d cannot reach rank %d", r->mesh.rank, peer);
    }
    return true;
}

// A long wait sleeps, since ranks may outnumber the processors.
bool ranks_test(Ranks *r, bool wait, bool *done, const char *what, Error *error) {
    for (double start = wait ? seconds_now() : 0;;) {
        int arrived = true;
        for (; arrived && r->requests.count; r->requests.count -= arrived != 0)
            if (r->test(END_OF(r->requests) - 1, &arrived, r->no_status))
                return FAIL_ENVIRONMENT(error, "rank %d lost another during %s", r->mesh.rank, what);
        *done = arrived;
        if (arrived || !wait) return true;
        double waited = seconds_now() - start;
        if (waited > r->timeout)
            return FAIL_ENVIRONMENT(
                error, "rank %d timed out: another rank did not take part in %s within %g s (see --timeout)",
                r->mesh.rank, what, r->timeout);
        if (waited > 0.2)
            usleep(200);
        else
            sched_yield();
    }
}

static bool transfer(Ranks *r, int peer, bool sending, const void *data, int64_t bytes, Error *error) {
    bool done;
    return ranks_post(r, peer, sending, data, bytes, error) && ranks_test(r, true, &done, "a message", error);
}

bool ranks_send(Ranks *r, int to, const void *data, int64_t bytes, Error *error) {
    return transfer(r, to, true, data, bytes, error);
}
bool ranks_receive(Ranks *r, int from, void *data, int64_t bytes, Error *error) {
    return transfer(r, from, false, data, bytes, error);
}

bool ranks_broadcast(Ranks *r, void *data, int64_t bytes, Error *error) {
    if (r && r->mesh.rank) return ranks_receive(r, 0, data, bytes, error);
    for (int rank = 1; r && rank < mesh_size(r->mesh); rank++)
        if (!ranks_send(r, rank, data, bytes, error)) return false;
    return true;
}

bool ranks_largest(Ranks *r, int64_t *value, Error *error) {
    if (r && r->mesh.rank && !ranks_send(r, 0, value, sizeof *value, error)) return false;
    for (int64_t rank = 1, theirs; r && !r->mesh.rank && rank < mesh_size(r->mesh); rank++) {
        if (!ranks_receive(r, (int)rank, &theirs, sizeof theirs, error)) return false;
        *value = max64(*value, theirs);
    }
    return ranks_broadcast(r, value, sizeof *value, error);
}

bool ranks_merge_bits(Ranks *r, BitMerge merge, void *data, int64_t bytes, Error *error) {
    if (!r || !bytes) return true;
    if (r->mesh.rank) return ranks_send(r, 0, data, bytes, error) && ranks_broadcast(r, data, bytes, error);
    unsigned char *own = data, *theirs = must_realloc(NULL, (size_t)bytes);
    bool ok = true;
    for (int rank = 1; ok && rank < mesh_size(r->mesh); rank++) {
        ok = ranks_receive(r, rank, theirs, bytes, error);
        for (int64_t i = 0; ok && i < bytes; i++)
            own[i] = merge == BITS_OR ? own[i] | theirs[i] : own[i] ^ theirs[i];
    }
    free(theirs);
    return ok && ranks_broadcast(r, data, bytes, error);
}

bool all_ranks_succeed(Ranks *ranks, bool succeeded, Error *error) {
    if (!ranks) return succeeded;
    int own = ranks->mesh.rank;
    int64_t last_failed = succeeded ? -1 : own;
    if (!ranks_largest(ranks, &last_failed, error)) return false;
    if (last_failed < 0) return true;
    Error cause = *error;
    if (own && own == last_failed && !ranks_send(ranks, 0, &cause, sizeof cause, error)) return false;
    if (!own && last_failed && !ranks_receive(ranks, (int)last_failed, &cause, sizeof cause, error))
        return false;
    if (ranks_broadcast(ranks, &cause, sizeof cause, error) && !error->status) *error = cause;
    return false;
}

bool ranks_pool(Ranks *r, Peers over, char *data, int64_t bytes, int64_t each, Error *error) {
    int place = peers_place(r->mesh, over);
    Span own = share_of(bytes, each, place);
    for (int other = 0; other < peers_count(r->mesh, over); other++) {
        Span theirs = share_of(bytes, each, other);
        int peer = peer_rank(r->mesh, over, other);
        if (other != place && (!ranks_post(r, peer, false, data + theirs.first, theirs.count, error) ||
                               !ranks_post(r, peer, true, data + own.first, own.count, error)))
            return false;
    }
    return ranks_test(r, true, &(bool){false}, "sharing a batch", error);
}

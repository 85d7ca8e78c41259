// The other processes of a job, reached through Open MPI or MPICH, which is loaded only when there are any.
#pragma once

#include "base/error.h"
#include "model/mesh.h"

// What a launcher, such as mpirun or srun, says of this process. `size` is 0 if none started it.
typedef struct {
    int size, rank;
    int local_size, local_rank;   // on this host
    bool bound;                   // to processors of its own
    bool is_mpich;                // or like it, so the job is joined through that library
    const char *foreign_launcher; // describes one whose job cannot be joined
} Task;

Task find_task(void);

typedef struct Ranks Ranks;

// Any wait for another rank fails after `timeout` seconds.
Ranks *ranks_join(Mesh mesh, double timeout, Error *error);
// `in_step` says that all ranks are leaving.
void ranks_leave(Ranks *ranks, bool in_step);
// To another mesh of the same size. It accepts NULL.
void ranks_rearrange(Ranks *ranks, Mesh mesh);
double ranks_timeout(const Ranks *ranks);
MUST_USE bool ranks_send(Ranks *ranks, int to, const void *data, int64_t bytes, Error *error);
MUST_USE bool ranks_receive(Ranks *ranks, int from, void *data, int64_t bytes, Error *error);
// These give every rank the first one's data, or the largest of their values. They accept NULL, for a process
// on its own.
MUST_USE bool ranks_broadcast(Ranks *ranks, void *data, int64_t bytes, Error *error);
MUST_USE bool ranks_largest(Ranks *ranks, int64_t *value, Error *error);
// Gives every rank the bitwise or, or the exclusive or, of their data. It accepts NULL too.
typedef enum { BITS_OR, BITS_XOR } BitMerge;
MUST_USE bool ranks_merge_bits(Ranks *ranks, BitMerge merge, void *data, int64_t bytes, Error *error);
// Fails on every rank if `succeeded` is false on any, so that none is left waiting. The others take that
// one's error.
MUST_USE bool all_ranks_succeed(Ranks *ranks, bool succeeded, Error *error);
// Each peer has filled its share_of(bytes, each, place) of the data, and gets the rest.
MUST_USE bool ranks_pool(Ranks *ranks, Peers over, char *data, int64_t bytes, int64_t each, Error *error);

// A collective on the host's memory.
typedef struct {
    Collective collective;
    const char *from;
    char *to;
    char *inbox; // room for every other peer's terms of this rank's share
} Exchange;

// The exchanges of one step. They run in order, one at a time, whenever they are given the chance.
typedef struct {
    Exchange *exchanges;
    int started, finished;
    int round; // of the first that has not finished
} Exchanges;

// Moves them on, and returns when at least `wanted` have finished.
MUST_USE bool ranks_advance(Ranks *ranks, Exchanges *queue, int wanted, Error *error);

// For the files of this folder: messages in flight, all of which are tested together.
MUST_USE bool ranks_post(Ranks *ranks, int peer, bool sending, const void *data, int64_t bytes, Error *error);
// Sets `done` if they have all arrived. With `wait`, it does not return until they have.
MUST_USE bool ranks_test(Ranks *ranks, bool wait, bool *done, const char *what, Error *error);
Mesh ranks_mesh(const Ranks *ranks);

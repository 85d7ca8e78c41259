// Collectives on the host, made of messages between pairs. MPI's own allocate as much again as they reduce,
// and promise no order of summation. Here each share is summed by its owner, always in one order, in planned
// memory.
#include <string.h>

#include "runtime/ranks/ranks.h"

// An all-reduce scatters terms, and then moves their sums. Every other kind does one of the two.
enum { START, SCATTERING, MOVING };

typedef struct {
    const Exchange *e;
    Mesh mesh;
    int count, place;
    int64_t width;
    Span own; // in bytes
} Round;

static Span bytes_of(const Round *r, int place) {
    return share_of(r->e->collective.total * r->width, r->e->collective.each * r->width, place);
}

static char *own_result(const Round *r) {
    return r->e->to + (r->e->collective.kind == REDUCE_SCATTER ? 0 : r->own.first);
}

static bool post_transfer(Ranks *ranks, const Round *r, Error *error) {
    Collective c = r->e->collective;
    return ranks_post(ranks, peer_rank(r->mesh, c.over, (int)c.other), c.kind == SEND,
                      c.kind == SEND ? r->e->from : r->e->to, c.total * r->width, error);
}

static bool post_all_to_all(Ranks *ranks, const Round *r, Error *error) {
    const Exchange *e = r->e;
    for (int step = 1; step < r->count; step++) {
        int place = (r->place + step) % r->count, peer = peer_rank(r->mesh, e->collective.over, place);
        Span theirs = bytes_of(r, place);
        if (!ranks_post(ranks, peer, false, e->to + theirs.first, theirs.count, error) ||
            !ranks_post(ranks, peer, true, e->from + theirs.first, theirs.count, error))
            return false;
    }
    memcpy(e->to + r->own.first, e->from + r->own.first, (size_t)r->own.count);
    return true;
}

static bool post_round(Ranks *ranks, const Round *r, bool scattering, Error *error) {
    const Exchange *e = r->e;
    if (is_transfer(e->collective.kind)) return post_transfer(ranks, r, error);
    if (e->collective.kind == ALL_TO_ALL) return post_all_to_all(ranks, r, error);
    const char *own = e->collective.kind == ALL_GATHER ? e->from : own_result(r);
    for (int step = 1; step < r->count; step++) {
        int place = (r->place + step) % r->count, peer = peer_rank(r->mesh, e->collective.over, place);
        Span theirs = bytes_of(r, place);
        bool ok = scattering ? ranks_post(ranks, peer, false, e->inbox + (step - 1) * r->own.count,
                                          r->own.count, error) &&
                                   ranks_post(ranks, peer, true, e->from + theirs.first, theirs.count, error)
                             : ranks_post(ranks, peer, false, e->to + theirs.first, theirs.count, error) &&
                                   ranks_post(ranks, peer, true, own, r->own.count, error);
        if (!ok) return false;
    }
    if (e->collective.kind == ALL_GATHER) memcpy(own_result(r), own, (size_t)r->own.count);
    return true;
}

static void add_floats(float *to, const float *a, const float *b, int64_t count) {
    enum { TOGETHER = 8 };
    int64_t i = 0;
    for (float sums[TOGETHER]; i + TOGETHER <= count; i += TOGETHER) {
        for (int j = 0; j < TOGETHER; j++) sums[j] = a[i + j] + b[i + j];
        memcpy(to + i, sums, sizeof sums);
    }
    for (; i < count; i++) to[i] = a[i] + b[i];
}

// A NaN wins either way, as it does in kernels.
static Scalar joined(Collective c, Scalar a, Scalar b) {
    if (c.join == JOIN_SUM) return (Scalar){.i = (int64_t)((uint64_t)a.i + (uint64_t)b.i)};
    if (c.dtype != F32) return (c.join == JOIN_MAX) == (b.i > a.i) ? b : a;
    return isnan(b.f) || (c.join == JOIN_MAX ? b.f > a.f : b.f < a.f) ? b : a;
}

static void join_terms(const Round *r) {
    Collective c = r->e->collective;
    char *to = own_result(r);
    int64_t count = r->own.count / r->width;
    for (int step = 1; step < r->count; step++) {
        const char *sofar = step > 1 ? to : r->e->from + r->own.first,
                   *term = r->e->inbox + (step - 1) * r->own.count;
        if (c.dtype == F32 && c.join == JOIN_SUM)
            add_floats((float *)to, (const float *)sofar, (const float *)term, count);
        else
            for (int64_t i = 0; i < count; i++)
                scalar_store(c.dtype, to, i,
                             joined(c, scalar_load(c.dtype, sofar, i), scalar_load(c.dtype, term, i)));
    }
}

bool ranks_advance(Ranks *ranks, Exchanges *queue, int wanted, Error *error) {
    while (queue->finished < queue->started) {
        const Exchange *e = &queue->exchanges[queue->finished];
        Collective c = e->collective;
        Mesh mesh = ranks_mesh(ranks);
        Round r = {e, mesh, peers_count(mesh, c.over), peers_place(mesh, c.over), dtype_bytes(c.dtype)};
        r.own = bytes_of(&r, r.place);
        bool done = true;
        if (queue->round != START &&
            !ranks_test(ranks, queue->finished < wanted, &done, collective_names[c.kind], error))
            return false;
        if (!done) return true;
        if (queue->round == SCATTERING) join_terms(&r);
        bool last = queue->round == (c.kind == REDUCE_SCATTER ? SCATTERING : MOVING);
        queue->finished += last;
        queue->round = last ? START : joins_terms(c.kind) ? queue->round + 1 : MOVING;
        if (!last && !post_round(ranks, &r, queue->round == SCATTERING, error)) return false;
    }
    return true;
}

// The meaning of collectives. Each rank runs until it reaches one, and goes on when its peers have too.
#include "ir/interpreter.h"
#include "ir/op.h"

typedef struct {
    Interpreter interpreter;
    Mesh mesh;
    const Node *waits_at; // NULL once it has ended
} Rank;

// The ranks that take part in one collective.
typedef struct {
    Collective collective;
    int count;
    Rank **peers; // by place, or the sender and then the receiver
} Meeting;

static bool same_collective(Collective a, Collective b) {
    return a.kind == b.kind && a.over == b.over && a.join == b.join && a.dtype == b.dtype &&
           a.total == b.total && a.each == b.each;
}

static bool receiver_has_arrived(Rank *ranks, Rank *sender, Meeting *meeting) {
    Collective expected = meeting->collective;
    Rank *receiver = &ranks[peer_rank(sender->mesh, expected.over, (int)expected.other)];
    expected.kind = RECEIVE;
    meeting->count = 2;
    meeting->peers[0] = sender;
    meeting->peers[1] = receiver;
    return receiver->waits_at && same_collective(expected, collective_of(receiver->waits_at)) &&
           collective_of(receiver->waits_at).other == peers_place(sender->mesh, expected.over);
}

static bool peers_have_arrived(Rank *ranks, Rank *rank, Meeting *meeting) {
    Collective collective = meeting->collective = collective_of(rank->waits_at);
    if (is_transfer(collective.kind))
        return collective.kind == SEND && receiver_has_arrived(ranks, rank, meeting);
    meeting->count = peers_count(rank->mesh, collective.over);
    for (int place = 0; place < meeting->count; place++) {
        Rank *peer = meeting->peers[place] = &ranks[peer_rank(rank->mesh, collective.over, place)];
        if (!peer->waits_at || !same_collective(collective, collective_of(peer->waits_at))) return false;
    }
    return true;
}

static const Scalar *sent_by(const Rank *rank) { return rank->interpreter.values[rank->waits_at->in[0]->id]; }

// A rank with no share sends one element all the same.
static bool check_sizes(const Meeting *meeting, Error *error) {
    Collective c = meeting->collective;
    const char *name = collective_names[c.kind];
    if (c.kind != ALL_REDUCE && c.kind != SEND && meeting->count * c.each < c.total)
        return FAIL(error, "the shares of %s do not add up to the whole", name);
    for (int place = 0; place < (c.kind == SEND ? 1 : meeting->count); place++) {
        const Rank *peer = meeting->peers[place];
        int64_t due = c.kind == ALL_GATHER ? share_of(c.total, c.each, place).count : c.total;
        int64_t sent = node_size(peer->waits_at->in[0]);
        if (sent != max64(due, 1))
            return FAIL(error, "rank %d gives %s %" PRId64 " elements, not %" PRId64, peer->mesh.rank, name,
                        sent, due);
    }
    return true;
}

static const Scalar *gather_shares(const Meeting *meeting, Arena *arena) {
    Collective c = meeting->collective;
    Scalar *whole = NEW_ARRAY(arena, Scalar, c.total);
    for (int place = 0; place < meeting->count; place++) {
        Span share = share_of(c.total, c.each, place);
        memcpy(whole + share.first, sent_by(meeting->peers[place]), (size_t)share.count * sizeof *whole);
    }
    return whole;
}

// It has one element to spare, which is what a rank with no share receives.
static const Scalar *join_terms(const Meeting *meeting, Arena *arena) {
    static const Op *const joins[] = {
        [JOIN_SUM] = &op_add, [JOIN_MAX] = &op_maximum, [JOIN_MIN] = &op_minimum};
    Collective c = meeting->collective;
    DType wide = dtype_widened(c.dtype);
    Scalar *whole = NEW_ARRAY(arena, Scalar, c.total + 1);
    memcpy(whole, sent_by(meeting->peers[0]), (size_t)c.total * sizeof *whole);
    for (int place = 1; place < meeting->count; place++) {
        const Scalar *term = sent_by(meeting->peers[place]);
        for (int64_t i = 0; i < c.total; i++)
            whole[i] = joins[c.join]->scalar((Scalar[]){whole[i], term[i]}, wide);
    }
    for (int64_t i = 0; i < c.total; i++) whole[i] = scalar_cast(whole[i], wide, c.dtype);
    whole[c.total].f = NAN;
    return whole;
}

// What each peer receives, one after another.
static const Scalar *deal_shares(const Meeting *meeting, Arena *arena) {
    Collective c = meeting->collective;
    Scalar *dealt = NEW_ARRAY(arena, Scalar, meeting->count * c.total);
    for (int to = 0; to < meeting->count; to++)
        for (int from = 0; from < meeting->count; from++)
            memcpy(dealt + to * c.total + from * c.each, sent_by(meeting->peers[from]) + to * c.each,
                   (size_t)c.each * sizeof *dealt);
    return dealt;
}

static const Scalar *outcome_of(const Meeting *meeting, Arena *arena) {
    Collective c = meeting->collective;
    if (c.kind == SEND)
        return arena_copy(arena, sent_by(meeting->peers[0]), (size_t)c.total * sizeof(Scalar));
    if (c.kind == ALL_TO_ALL) return deal_shares(meeting, arena);
    return c.kind == ALL_GATHER ? gather_shares(meeting, arena) : join_terms(meeting, arena);
}

static void exchange(const Meeting *meeting, Arena *arena) {
    Collective c = meeting->collective;
    const Scalar *whole = outcome_of(meeting, arena);
    for (int place = 0; place < meeting->count; place++) {
        Rank *peer = meeting->peers[place];
        int64_t first = c.kind == REDUCE_SCATTER ? share_of(c.total, c.each, place).first : 0;
        if (c.kind == ALL_TO_ALL) first = place * c.total;
        interpreter_receive(&peer->interpreter, whole + first);
        peer->waits_at = interpreter_run(&peer->interpreter);
    }
}

static bool find_meeting(Rank *ranks, int count, Meeting *meeting) {
    for (Rank *rank = ranks; rank < ranks + count; rank++)
        if (rank->waits_at && peers_have_arrived(ranks, rank, meeting)) return true;
    return false;
}

static void run_to_the_end(Rank *ranks, int count, Arena *arena, Error *error) {
    Meeting meeting = {.peers = NEW_ARRAY(arena, Rank *, count + 1)};
    while (!error->status && find_meeting(ranks, count, &meeting) && check_sizes(&meeting, error))
        exchange(&meeting, arena);
    for (const Rank *rank = ranks; rank < ranks + count && !error->status; rank++)
        if (rank->waits_at)
            error_set(error, STATUS_BAD_INPUT, "rank %d waits for ever at %s, which its peers do not reach",
                      rank->mesh.rank, rank->waits_at->op->name);
}

bool interpret_ranks(SimulatedRank *simulated, Mesh mesh, Arena *arena, Error *error) {
    Arena scratch = {0};
    int count = mesh_size(mesh);
    Rank *ranks = NEW_ARRAY(&scratch, Rank, count);
    for (int r = 0; r < count; r++) {
        ranks[r].mesh = mesh;
        ranks[r].mesh.rank = r;
        if (interpreter_start(&ranks[r].interpreter, simulated[r].graph, simulated[r].feed, error))
            ranks[r].waits_at = interpreter_run(&ranks[r].interpreter);
    }
    run_to_the_end(ranks, count, &scratch, error);
    for (int r = 0; r < count; r++) simulated[r].results = interpreter_finish(&ranks[r].interpreter, arena);
    arena_free(&scratch);
    return !error->status;
}

// What the files that make one rank's graph share.
#pragma once

#include "passes/shard/shard.h"

enum { SMALL = 1 << 16 }; // elements, up to which a tensor travels in a bucket

// A small value that waits for others to travel with.
typedef struct {
    const Node *old;
    Spreads from, to;
    Node *value;
} Parcel;

typedef VEC(Parcel) Parcels;

typedef uint64_t Stages; // of the pipeline, a bit each

typedef struct {
    Partitioner p; // first, so that `supply` can reach the rest
    const Signature *signature;
    bool keeps_gathered, joins_lose_nan;
    const Node *current;
    int section, stage;
    const Node **last_reader; // this and the next two are by old id
    Stages *read_in;
    const Node **routing; // of what is computed where its experts are: the node that chose them
    Parcels waiting;
    int64_t waiting_size;
} Sharder;

// A tensor along the mesh axis where it is, or will be, split.
typedef struct {
    Shape whole, own;               // its shapes on either side
    Shape around_whole, around_own; // the same, around the factor
    int64_t each;                   // elements in a full share
} Pieces;

// respread.c
Node *respread(Sharder *s, const Node *old, Node *x, Spreads from, Spreads to);
Pieces pieces_of(const Sharder *s, const Node *old, Spreads spreads, int axis);
bool can_scatter(Spread from, Spread to);
Node *reduce_scatter(Sharder *s, Node *flat, Spread from, Peers over, int64_t each);
// On a flat tensor. `pending` joins terms, and `each` is a full share, or 0 for the least that will do.
Node *collective(Sharder *s, CollectiveKind kind, Peers over, const Op *pending, Node *x, int64_t total,
                 int64_t each);
// Collectives divide their outermost axis. `around` is the tensor's [before, units, after].
Node *units_first(Builder *b, Node *x, Shape around);
Node *units_back(Builder *b, Node *flat, Shape around, Shape shape);

// buckets.c
bool fits_a_bucket(Parcel parcel);
void post(Sharder *s, Parcel parcel);
void send_waiting(Sharder *s);

// ranks.c
// Of a parameter, or of one that is narrowed.
Node *own_shard(Sharder *s, const Node *old);

// own_rows.c: a Partitioner's `own_rows`.
Node *take_own_rows(Partitioner *p, const Node *old, Split split);

// timetable.c
typedef struct {
    const Node *node;
    int64_t tick;
    bool crosses; // so it is sent or received, and not computed
} Event;

typedef VEC(Event) Events;

// What this rank does, in order. It fills `read_in`.
Events make_timetable(Sharder *s, Counts turn_starts);
int stage_of(const Sharder *s, const Node *node);
bool checks_an_input(const Sharder *s, const Node *node);
void send_to_stages(Sharder *s, const Node *old, Node *part);
Node *receive_from_stage(Sharder *s, const Node *old, Spreads spreads);

// experts.c
// Of a value that is computed where its experts are: the choices that collecting it takes. Otherwise NULL.
const Node *choices_behind(const Sharder *s, const Node *old);
// Fills `routing`, and divides those nodes by groups. The batch must have been followed.
void follow_choices(Sharder *s);
static inline bool is_by_groups(Spreads spreads) { return spreads.by[BY_DATA].split.over == PEERS_EP_GROUPS; }
// The same, with each rank's own rows in place of its group's.
Spreads by_ranks(Spreads spreads);
// From each rank's own rows to its group's, which `wanted` describes.
Node *send_to_experts(Sharder *s, const Node *old, Node *x, Spreads wanted);
// The reverse, for a value of which each rank has computed only its own experts' part.
Node *collect_from_experts(Sharder *s, const Node *old, Node *x, Spreads spreads);
// A routed product, on this rank's experts. Sets how the result is spread.
Node *emit_on_own_experts(Sharder *s, const Node *old, Spreads *spreads);

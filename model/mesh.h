// Ranks, the groups that they form, and how a tensor is divided within a group.
#pragma once

#include "model/shape.h"

// A rank's peers differ from it only in that coordinate. The batch is divided over both fsdp and dp.
typedef enum {
    PEERS_NONE,
    PEERS_TP,
    PEERS_FSDP,
    PEERS_DP,
    PEERS_DATA,
    PEERS_EP,        // a group of neighbours among the data peers, which share out the experts
    PEERS_EP_GROUPS, // the ranks in the same place of every group, which serve the same experts
    PEERS_EP_SHARDS, // those of them that are fsdp peers, and so each hold a part of those experts
    PEERS_CP,
    PEERS_PP,
    PEERS_COUNT
} Peers;
extern const char *const peers_names[];

// Ranks count through tp, cp, fsdp, dp and pp in that order, so those that talk most share a host. A size of
// 0 counts as 1.
typedef struct {
    int tp, fsdp, dp;
    int rank;
    int ep; // adds no ranks
    int cp, pp;
} Mesh;

enum { MOST_RANKS = 1 << 16, MOST_STAGES = 64 };

int mesh_size(Mesh mesh);
// The ranks of one stage of the pipeline.
int stage_size(Mesh mesh);
bool has_whole_expert_groups(Mesh mesh);
int peers_count(Mesh mesh, Peers peers);
// This rank's place among them.
int peers_place(Mesh mesh, Peers peers);
int peer_rank(Mesh mesh, Peers peers, int place);
// The mesh as that peer sees it.
Mesh as_peer(Mesh mesh, Peers peers, int place);

enum { MOST_SEGMENTS = 4 };

// One factor of an axis, whose size is some number of times `units` times `inner`. Peers get whole units, so
// heads stay whole, and a fused QKV is divided segment by segment.
typedef struct {
    Peers over; // PEERS_NONE for a whole tensor
    int axis;
    int64_t units, inner;
    // If the segments differ in size, a unit's width in each. They add up to `inner`, and fill the axis.
    int32_t widths[MOST_SEGMENTS];
} Split;

static inline bool has_segments(Split split) { return split.widths[0]; }
int segment_count(Split split);

// A tensor is divided along each of these independently. A stage of the pipeline has all of it, or none.
enum { BY_TP, BY_CP, BY_DATA, MESH_AXES };
extern const Peers peers_along[MESH_AXES];

typedef struct {
    int64_t first, count;
} Span;

// Every peer but the last ones gets the same number, so any padding is at the end. The last may get none.
// A group of expert peers gets what they would as data peers.
Span share_of(int64_t total, int64_t each, int place);
Span split_share(Split split, Mesh mesh);
bool split_equal(Split a, Split b);
Shape split_shape(Shape whole, Split split, Mesh mesh);

typedef enum {
    ALL_GATHER,
    REDUCE_SCATTER,
    ALL_REDUCE,
    ALL_TO_ALL, // each peer gets its share from every peer, in their order; the shares are full
    SEND,       // this and the next concern only two peers
    RECEIVE,
    COLLECTIVE_KINDS
} CollectiveKind;
typedef enum { JOIN_SUM, JOIN_MAX, JOIN_MIN } Join;
extern const char *const collective_names[];

// On flat tensors. The peer in place p has share_of(total, each, p) of the `total` elements.
typedef struct {
    CollectiveKind kind;
    Peers over;
    Join join;
    DType dtype;
    int64_t total, each;
    int64_t other; // the place of the peer that is sent to, or received from
} Collective;

static inline bool joins_terms(CollectiveKind kind) { return kind == REDUCE_SCATTER || kind == ALL_REDUCE; }
static inline bool is_transfer(CollectiveKind kind) { return kind == SEND || kind == RECEIVE; }

// The elements that a gather or a scatter lacks, for all its shares to be full.
int64_t collective_padding(Collective collective, Mesh mesh);

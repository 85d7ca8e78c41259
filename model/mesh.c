#include "model/mesh.h"

#include <string.h>

const char *const peers_names[] = {"none",      "tp",        "fsdp", "dp", "data", "ep",
                                   "ep_groups", "ep_shards", "cp",   "pp", NULL};
const char *const collective_names[] = {"all_gather", "reduce_scatter", "all_reduce", "all_to_all",
                                        "send",       "receive",        NULL};
const Peers peers_along[MESH_AXES] = {[BY_TP] = PEERS_TP, [BY_CP] = PEERS_CP, [BY_DATA] = PEERS_DATA};

static int at_least_one(int size) { return size > 0 ? size : 1; }

// How many peers there are, and how far apart their ranks lie.
typedef struct {
    int count, stride;
} Spacing;

static Spacing spacing_of(Mesh mesh, Peers peers) {
    int tp = at_least_one(mesh.tp), cp = at_least_one(mesh.cp), fsdp = at_least_one(mesh.fsdp);
    int ep = at_least_one(mesh.ep), data = fsdp * at_least_one(mesh.dp), replica = tp * cp;
    switch (peers) {
    case PEERS_TP: return (Spacing){tp, 1};
    case PEERS_CP: return (Spacing){cp, tp};
    case PEERS_FSDP: return (Spacing){fsdp, replica};
    case PEERS_DP: return (Spacing){data / fsdp, replica * fsdp};
    case PEERS_DATA: return (Spacing){data, replica};
    case PEERS_EP: return (Spacing){ep, replica};
    case PEERS_EP_GROUPS: return (Spacing){ep > 1 ? data / ep : 1, replica * ep};
    case PEERS_EP_SHARDS: return (Spacing){ep > 1 ? fsdp / ep : 1, replica * ep};
    case PEERS_PP: return (Spacing){at_least_one(mesh.pp), replica * data};
    default: return (Spacing){1, 1};
    }
}

int peers_count(Mesh mesh, Peers peers) { return at_least_one(spacing_of(mesh, peers).count); }
int stage_size(Mesh mesh) { return spacing_of(mesh, PEERS_PP).stride; }
int mesh_size(Mesh mesh) { return stage_size(mesh) * peers_count(mesh, PEERS_PP); }

bool has_whole_expert_groups(Mesh mesh) {
    int ep = at_least_one(mesh.ep), fsdp = at_least_one(mesh.fsdp);
    return peers_count(mesh, PEERS_DATA) % ep == 0 && (fsdp % ep == 0 || ep % fsdp == 0);
}

int peers_place(Mesh mesh, Peers peers) {
    return mesh.rank / spacing_of(mesh, peers).stride % peers_count(mesh, peers);
}

int peer_rank(Mesh mesh, Peers peers, int place) {
    return mesh.rank + (place - peers_place(mesh, peers)) * spacing_of(mesh, peers).stride;
}

Mesh as_peer(Mesh mesh, Peers peers, int place) {
    mesh.rank = peer_rank(mesh, peers, place);
    return mesh;
}

Span share_of(int64_t total, int64_t each, int place) {
    int64_t first = min64(place * each, total);
    return (Span){first, min64(each, total - first)};
}

Span split_share(Split split, Mesh mesh) {
    int together = split.over == PEERS_EP_GROUPS ? peers_count(mesh, PEERS_EP) : 1;
    int64_t each = ceil_div(split.units, (int64_t)peers_count(mesh, split.over) * together) * together;
    return share_of(split.units, each, peers_place(mesh, split.over));
}

bool split_equal(Split a, Split b) {
    if (!a.over || !b.over) return a.over == b.over;
    return a.over == b.over && a.axis == b.axis && a.units == b.units && a.inner == b.inner &&
           !memcmp(a.widths, b.widths, sizeof a.widths);
}

int segment_count(Split split) {
    int count = 0;
    while (count < MOST_SEGMENTS && split.widths[count]) count++;
    return count;
}

Shape split_shape(Shape whole, Split split, Mesh mesh) {
    if (split.over)
        whole.dims[split.axis] = whole.dims[split.axis] / split.units * split_share(split, mesh).count;
    return whole;
}

int64_t collective_padding(Collective collective, Mesh mesh) {
    return collective.kind != ALL_GATHER && collective.kind != REDUCE_SCATTER
               ? 0
               : collective.each * peers_count(mesh, collective.over) - collective.total;
}

#include "model/mesh.h"

const char *const peers_names[] = {"none", "tp", "fsdp", "dp", "data", "ep", "ep_groups", "ep_shards", NULL};
const char *const collective_names[] = {"all_gather", "reduce_scatter", "all_reduce", NULL};

static int at_least_one(int size) { return size ? size : 1; }

int peers_count(Mesh mesh, Peers peers) {
    int fsdp = at_least_one(mesh.fsdp), dp = at_least_one(mesh.dp), ep = at_least_one(mesh.ep);
    if (peers >= PEERS_EP && ep == 1) return 1;
    return (int[]){
        1, at_least_one(mesh.tp), fsdp, dp, fsdp * dp, ep, fsdp * dp / ep, at_least_one(fsdp / ep)}[peers];
}

int mesh_size(Mesh mesh) { return peers_count(mesh, PEERS_TP) * peers_count(mesh, PEERS_DATA); }

bool has_whole_expert_groups(Mesh mesh) {
    int ep = at_least_one(mesh.ep), fsdp = at_least_one(mesh.fsdp);
    return peers_count(mesh, PEERS_DATA) % ep == 0 && (fsdp % ep == 0 || ep % fsdp == 0);
}

static int rank_stride(Mesh mesh, Peers peers) {
    Peers within = peers == PEERS_DP ? PEERS_FSDP : peers > PEERS_EP ? PEERS_EP : PEERS_NONE;
    return (peers == PEERS_TP ? 1 : peers_count(mesh, PEERS_TP)) * peers_count(mesh, within);
}

int peers_place(Mesh mesh, Peers peers) {
    return mesh.rank / rank_stride(mesh, peers) % peers_count(mesh, peers);
}

int peer_rank(Mesh mesh, Peers peers, int place) {
    return mesh.rank + (place - peers_place(mesh, peers)) * rank_stride(mesh, peers);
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
    return a.over == b.over && (!a.over || (a.axis == b.axis && a.units == b.units && a.inner == b.inner));
}

Shape split_shape(Shape whole, Split split, Mesh mesh) {
    if (split.over)
        whole.dims[split.axis] = whole.dims[split.axis] / split.units * split_share(split, mesh).count;
    return whole;
}

int64_t collective_padding(Collective collective, Mesh mesh) {
    return collective.kind == ALL_REDUCE
               ? 0
               : collective.each * peers_count(mesh, collective.over) - collective.total;
}

// One rank's graph: its part of each node, and the collectives that convert between spreads.
#include "passes/shard/ranks.h"

#include "ir/ops/experts.h"
#include "ir/update_rule.h"

enum {
    SMALL = 1 << 16,      // elements, up to which a tensor travels in a bucket
    BUCKET = 1 << 22,     // elements
    REGATHER_AFTER = 100, // nodes of the whole graph since a parameter's last use
    REGATHER_CHUNKS_AFTER = 400,
};

static Join join_of(const Op *reduction) {
    return reduction == &op_sum ? JOIN_SUM : reduction == &op_amax ? JOIN_MAX : JOIN_MIN;
}

Node *collective(Sharder *s, CollectiveKind kind, Peers over, const Op *pending, Node *x, int64_t total,
                 int64_t each) {
    int count = peers_count(s->p.mesh, over);
    if (count == 1) return ir_reshape(&s->p.r.b, x, SHAPE(total));
    Collective c = {kind,     over,  pending ? join_of(pending) : JOIN_SUM,
                    x->dtype, total, each ? each : ceil_div(total, count)};
    return ir_collective(&s->p.r.b, c, peers_place(s->p.mesh, over), x);
}

Node *units_first(Builder *b, Node *x, Shape around) {
    x = ir_transpose(b, ir_reshape(b, x, around), 0, 1);
    return ir_reshape(b, x, SHAPE(node_size(x)));
}

Node *units_back(Builder *b, Node *flat, Shape around, Shape shape) {
    return ir_reshape(
        b, ir_transpose(b, ir_reshape(b, flat, SHAPE(around.dims[1], around.dims[0], around.dims[2])), 0, 1),
        shape);
}

// A tensor along the mesh axis where it is, or will be, split.
typedef struct {
    Shape whole, own;               // its shapes on either side
    Shape around_whole, around_own; // the same, around the factor
    int64_t each;                   // elements in a full share
} Pieces;

static Pieces pieces_of(const Sharder *s, const Node *old, Spreads spreads, int axis) {
    Mesh mesh = s->p.mesh;
    Split split = spreads.by[axis].split;
    Pieces p = {local_shape(old->shape, whole_along(spreads, axis), mesh),
                local_shape(old->shape, spreads, mesh)};
    p.around_whole = around_factor(p.whole, spreads, axis, mesh);
    p.around_own = shape_with(p.around_whole, 1, split_share(split, mesh).count);
    p.each = shape_size(shape_with(p.around_whole, 1, ceil_div(split.units, peers_count(mesh, split.over))));
    return p;
}

static bool can_scatter(Spread from, Spread to) {
    return from.pending && is_split(to) &&
           (to.split.over == from.split.over ||
            (from.split.over == PEERS_DATA && to.split.over == PEERS_FSDP));
}

// Within the shards' group first, so that the sum over replicas moves only a shard.
static Node *reduce_scatter(Sharder *s, Node *flat, Spread from, Peers over, int64_t each) {
    flat = collective(s, REDUCE_SCATTER, over, from.pending, flat, node_size(flat), each);
    return over == from.split.over
               ? flat
               : collective(s, ALL_REDUCE, PEERS_DP, from.pending, flat, node_size(flat), 0);
}

// Makes the value whole along one mesh axis, or goes straight from pending to `to`.
static Node *resolve(Sharder *s, const Node *old, Node *x, Spreads *spreads, int axis, Spread to) {
    Builder *b = &s->p.r.b;
    Spread from = spreads->by[axis];
    if (!from.split.over || spread_equal(from, to)) return x;
    if (can_scatter(from, to) && !overlaps_others(to, *spreads, axis)) {
        spreads->by[axis] = to;
        Pieces p = pieces_of(s, old, *spreads, axis);
        return units_back(b,
                          reduce_scatter(s, units_first(b, x, p.around_whole), from, to.split.over, p.each),
                          p.around_own, p.own);
    }
    Pieces p = from.pending ? (Pieces){0} : pieces_of(s, old, *spreads, axis);
    spreads->by[axis] = (Spread){0};
    if (from.pending)
        return ir_reshape(b, collective(s, ALL_REDUCE, from.split.over, from.pending, x, node_size(x), 0),
                          x->shape);
    return units_back(b,
                      collective(s, ALL_GATHER, from.split.over, NULL, units_first(b, x, p.around_own),
                                 shape_size(p.whole), p.each),
                      p.around_whole, p.whole);
}

static Node *convert(Sharder *s, const Node *old, Node *x, Spreads from, Spreads to) {
    bool moves_rows = !spread_equal(from.by[BY_DATA], to.by[BY_DATA]);
    if (moves_rows && is_by_groups(from))
        return convert(s, old, collect_from_experts(s, old, x, from), by_ranks(from), to);
    if (moves_rows && is_by_groups(to) && from.by[BY_DATA].split.over)
        return send_to_experts(s, old, convert(s, old, x, from, by_ranks(to)), to);
    for (int axis = MESH_AXES - 1; axis >= 0; axis--) x = resolve(s, old, x, &from, axis, to.by[axis]);
    return take_share(&s->p, x, from, to);
}

// Buckets. A parcel's shares are padded to one size, so that a bucket is a matrix with a row for each peer.

static Node *padded_to(Builder *b, Node *flat, int64_t size) {
    return ir_pad(b, flat, 0, 0, size - node_size(flat));
}

static void send_bucket(Sharder *s, Parcels parcels) {
    Builder *b = &s->p.r.b;
    INVARIANT(parcels.items);
    Spread from = parcels.items[0].from.by[BY_DATA], to = parcels.items[0].to.by[BY_DATA];
    bool gathers = !from.pending, sums_all = !gathers && !to.split.over;
    int peers = sums_all ? 1 : peers_count(s->p.mesh, PEERS_FSDP);
    Pieces *pieces = NEW_ARRAY(&s->p.r.scratch, Pieces, parcels.count);
    Node **parts = NEW_ARRAY(&s->p.r.scratch, Node *, parcels.count);
    for (int i = 0; i < parcels.count; i++) {
        Parcel parcel = parcels.items[i];
        Shape flat = SHAPE(1, 1, node_size(parcel.value));
        Pieces p = pieces[i] = sums_all
                                   ? (Pieces){.own = parcel.value->shape, flat, flat, shape_size(flat)}
                                   : pieces_of(s, parcel.old, gathers ? parcel.from : parcel.to, BY_DATA);
        int rows = gathers ? 1 : peers;
        parts[i] =
            ir_reshape(b,
                       padded_to(b, units_first(b, parcel.value, gathers ? p.around_own : p.around_whole),
                                 rows * p.each),
                       SHAPE(rows, p.each));
    }
    Node *bucket = ir_cat(b, parts, parcels.count, 1);
    int64_t width = bucket->shape.dims[1], start = 0;
    bucket = gathers    ? collective(s, ALL_GATHER, PEERS_FSDP, NULL, bucket, peers * width, width)
             : sums_all ? collective(s, ALL_REDUCE, from.split.over, &op_sum, bucket, width, 0)
                        : reduce_scatter(s, bucket, from, PEERS_FSDP, width);
    bucket = ir_reshape(b, bucket, SHAPE(gathers ? peers : 1, width));
    for (int i = 0; i < parcels.count; start += pieces[i++].each) {
        Shape around = gathers ? pieces[i].around_whole : pieces[i].around_own;
        Node *flat = ir_slice(b, bucket, 1, start, start + pieces[i].each);
        flat = ir_slice(b, ir_reshape(b, flat, SHAPE(node_size(flat))), 0, 0, shape_size(around));
        remember(&s->p, parcels.items[i].old, parcels.items[i].to,
                 units_back(b, flat, around, gathers ? pieces[i].whole : pieces[i].own));
    }
}

static bool travel_alike(Parcel a, Parcel b) {
    return a.old->dtype == b.old->dtype && a.from.by[BY_DATA].pending == b.from.by[BY_DATA].pending &&
           a.from.by[BY_DATA].split.over == b.from.by[BY_DATA].split.over &&
           a.to.by[BY_DATA].split.over == b.to.by[BY_DATA].split.over;
}

static void send_waiting(Sharder *s) {
    while (s->waiting.count) {
        Parcels alike = {0};
        Parcel first = s->waiting.items[0];
        int left = 0;
        for (int i = 0; i < s->waiting.count; i++) {
            if (travel_alike(first, s->waiting.items[i]))
                VEC_PUSH(&s->p.r.scratch, alike, s->waiting.items[i]);
            else
                s->waiting.items[left++] = s->waiting.items[i];
        }
        s->waiting.count = left;
        send_bucket(s, alike);
    }
    s->waiting_size = 0;
}

// Until the bucket goes, the wanted version is known but has no value.
static void post(Sharder *s, Parcel parcel) {
    remember(&s->p, parcel.old, parcel.to, NULL);
    VEC_PUSH(&s->p.r.scratch, s->waiting, parcel);
    s->waiting_size += node_size(parcel.old);
    if (s->waiting_size >= BUCKET) send_waiting(s);
}

// Parameters

static const Variable *variable_behind(const Signature *signature, const Node *node) {
    return variable_of(signature, node->op == &op_convert ? node->in[0] : node);
}

static Spreads stored_spreads(const Variable *variable) {
    Spreads spreads;
    for (int axis = 0; axis < MESH_AXES; axis++) spreads.by[axis] = (Spread){variable->splits[axis]};
    return spreads;
}

// No kernel writes blocks, so they can be gathered only if each peer's are one run of the whole.
static bool gathers_as_blocks(const Sharder *s, Spread data) {
    int peers = peers_count(s->p.mesh, data.split.over);
    return !is_split(data) ||
           (data.split.axis == 0 && ceil_div(data.split.units, peers) * (peers - 1) < data.split.units);
}

// A parameter is narrowed before it is gathered, which halves the traffic.
Node *own_shard(Sharder *s, const Node *old) {
    Builder *b = &s->p.r.b;
    const Node *stored = old->op == &op_convert ? old->in[0] : old;
    Spreads spreads = stored_spreads(variable_behind(s->signature, old));
    if (s->p.versions[old->id]) return s->p.versions[old->id]->value;
    Origin origin = b->origin;
    b->origin = old->origin;
    Node *shard =
        ir_stored(b, stored->op, (int)stored->attrs[SOURCE_VALUE].i,
                  (TensorSpec){stored->name, stored->dtype, local_shape(old->shape, spreads, s->p.mesh)});
    shard = ir_convert(b, shard,
                       gathers_as_blocks(s, spreads.by[BY_DATA]) ? old->dtype : dtype_unpacked(old->dtype));
    b->origin = origin;
    return remember(&s->p, old, spreads, shard);
}

static bool is_read_before_updates(const Analysis *a, const Node *node) {
    for (int i = 0; i < a->users[node->id].count; i++) {
        const Node *user = a->users[node->id].items[i];
        if (narrows_a_param(user)) continue;
        if (a->provenance[user->id] == FROM_ONE_PARAM ? is_read_before_updates(a, user)
                                                      : user->phase < PHASE_CLIP)
            return true;
    }
    return false;
}

// They are gathered once, and kept.
static void post_small_params(Sharder *s) {
    const Graph *graph = s->p.a.graph;
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        bool is_param = node->op == &op_param || narrows_a_param(node);
        bool may_be_experts = s->p.mesh.ep > 1 && node->shape.rank == 3;
        if (!is_param || may_be_experts || dtype_has_blocks(node->dtype) || node_size(node) > SMALL ||
            !is_read_before_updates(&s->p.a, node))
            continue;
        Spreads from = stored_spreads(variable_behind(s->signature, node));
        if (is_split(from.by[BY_DATA]))
            post(s, (Parcel){node, from, whole_along(from, BY_DATA), own_shard(s, node)});
    }
    send_waiting(s);
}

// A large one is gathered again for the backward pass, or after a long wait, so that it is freed in between.
static bool is_regathered(const Sharder *s, const Node *old) {
    return s->p.a.provenance[old->id] == FROM_ONE_PARAM && !s->keeps_gathered && node_size(old) > SMALL;
}

static bool is_stale(Sharder *s, const Node *old) {
    const Node *last = s->last_reader[old->id];
    s->last_reader[old->id] = s->current;
    if (!last || !is_regathered(s, old)) return false;
    if (last->section != s->current->section) return true;
    int wait = s->current->id - last->id;
    if (last->in_chunk && s->current->in_chunk) return wait > REGATHER_CHUNKS_AFTER;
    return last->phase != s->current->phase || wait > REGATHER_AFTER;
}

static Node *supply(Partitioner *p, const Node *old, Spreads wanted) {
    Sharder *s = (Sharder *)p;
    if (p->a.provenance[old->id] == FROM_ONE_PARAM) {
        own_shard(s, old);
        if (is_stale(s, old)) p->versions[old->id]->next = NULL;
    }
    const Version *made = p->versions[old->id], *known = find_version(p, old, wanted),
                  *unsharded = find_version(p, old, whole_along(made->spreads, BY_DATA));
    if (known ? !known->value : unsharded && !unsharded->value) send_waiting(s);
    if (known) return known->value;
    if (unsharded) made = unsharded;

    // What is the same in every turn, and is kept, travels once before the loop.
    bool hoists = is_loop(s->section) && old->section != s->section && !is_regathered(s, old);
    int section = p->r.b.section;
    p->r.b.section = s->section - hoists;
    Node *value = convert(s, old, made->value, made->spreads, wanted);
    p->r.b.section = section;
    return remember(p, old, wanted, value);
}

// Gradients

static bool fits_a_bucket(const Node *old, Spreads from, Spreads to) {
    Spread data = from.by[BY_DATA], wanted = to.by[BY_DATA];
    return node_size(old) <= SMALL && data.pending == &op_sum && spread_equal(from.by[BY_TP], to.by[BY_TP]) &&
           (!wanted.split.over || (wanted.split.over == PEERS_FSDP && can_scatter(data, wanted)));
}

static void join_early(Sharder *s, const Node *old, Spreads wanted) {
    const Version *made = s->p.versions[old->id];
    if (find_version(&s->p, old, wanted)) return;
    if (fits_a_bucket(old, made->spreads, wanted))
        post(s, (Parcel){old, made->spreads, wanted, made->value});
    else
        supply(&s->p, old, wanted);
}

// Terms are joined as soon as they exist, so a whole gradient does not wait for the optimizer.
static void join_for_readers(Sharder *s, const Node *old) {
    const Analysis *a = &s->p.a;
    Spreads spreads = s->p.versions[old->id]->spreads;
    if (!spreads.by[BY_TP].pending && !spreads.by[BY_DATA].pending) return;
    for (int u = 0; u < a->users[old->id].count; u++) {
        const Node *user = a->users[old->id].items[u];
        for (int i = 0; i < user->count && !is_on_demand(a, user); i++)
            if (user->in[i] == old) join_early(s, old, spreads_at(a, user, i));
    }
    if (a->uses[old->id] > a->users[old->id].count && old->phase != PHASE_UPDATE)
        join_early(s, old, (Spreads){0});
}

static void begin_node(Sharder *s, const Node *old) {
    s->current = old;
    builder_follow(&s->p.r.b, old);
    s->p.r.b.section = s->section;
}

static void emit_node(Sharder *s, const Node *old) {
    Spreads spreads;
    begin_node(s, old);
    bool is_at_experts = is_routed(old) && is_by_groups(spreads_at(&s->p.a, old, ROUTED_EXPERTS));
    Node *value = is_at_experts ? emit_on_own_experts(s, old, &spreads) : emit_divided(&s->p, old, &spreads);
    // The work that led to it is then dead on this rank.
    if (old->op == &op_from_owner && old->attrs[0].i != s->p.mesh.rank) value = ir_like(&s->p.r.b, value, 0);
    remember(&s->p, old, spreads, value);
    if (!leaves_loop(old)) join_for_readers(s, old);
}

// No bucket crosses the border of a loop, and sums over its turns are joined once it has ended.
static void go_to_section(Sharder *s, int section) {
    const Graph *graph = s->p.a.graph;
    while (s->section < section) {
        s->p.r.b.section = s->section;
        send_waiting(s);
        s->section++;
        for (int id = 0; id < graph->nodes.count; id++) {
            const Node *old = graph->nodes.items[id];
            if (!s->p.a.uses[id] || !leaves_loop(old) || old->section != s->section - 1) continue;
            begin_node(s, old);
            join_for_readers(s, old);
        }
    }
    s->p.r.b.section = section;
}

// The optimizer works on shards. So does whatever leads only to a large gradient, such as its
// accumulation, except over chunks, which are quicker added up first.
static bool may_hold_a_shard(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    if (a->provenance[node->id] == FROM_ONE_PARAM || node->in_chunk) return false;
    return node->phase >= PHASE_CLIP ||
           (from_reader && a->uses[node->id] == 1 && node_size(node) > SMALL &&
            (node->op->kind == KIND_POINTWISE || node->op->kind == KIND_VIEW || node->op == &op_next));
}

static Spreads spreads_of_root(const Sharder *s, const Root *root) {
    return root->kind == ROOT_UPDATE && root->target->op != &op_cache
               ? stored_spreads(variable_behind(s->signature, root->target))
               : (Spreads){0};
}

// What one rank computes for all is a sum over the mesh, whose other terms are zeros.
static void pend_owned_values(Sharder *s) {
    Analysis *a = &s->p.a;
    for (int id = 0; id < a->graph->nodes.count; id++)
        for (int axis = 0; a->graph->nodes.items[id]->op == &op_from_owner && axis < MESH_AXES; axis++)
            if (peers_count(s->p.mesh, peers_along[axis]) > 1)
                a->by[axis][id] = (Division){{{peers_along[axis]}, &op_sum}, NEW(a->arena, Spread)};
}

static void divide_graph(Sharder *s, const Seeds *seeds) {
    Analysis *a = &s->p.a;
    const Graph *graph = a->graph;
    Flood by_tp = {BY_TP}, by_fsdp = {BY_DATA, may_hold_a_shard};
    pend_owned_values(s);
    // Parameters go first, since their splits are given.
    for (int pass = 0; pass < 2; pass++)
        for (int id = 0; id < graph->nodes.count; id++) {
            const Node *node = graph->nodes.items[id];
            if (!is_variable(node)) continue;
            Split split = variable_behind(s->signature, node)->splits[BY_TP];
            if (!pass) a->by[BY_TP][id] = (Division){{split}, NEW(a->arena, Spread)};
            if (pass && split.over) flood(a, &by_tp, (Seed){node, split});
        }
    if (peers_count(s->p.mesh, PEERS_DATA) > 1)
        follow_batch(a, seeds ? *seeds : batch_seeds(a, s->signature));
    if (s->p.mesh.ep > 1) follow_choices(s);
    for (const Root *root = graph->roots.items; root < END_OF(graph->roots); root++) {
        Split split = spreads_of_root(s, root).by[BY_DATA].split;
        if (split.over) flood(a, &by_fsdp, (Seed){root->value, split});
    }
    for (int axis = 0; axis < MESH_AXES; axis++) {
        defer_sums(a, axis);
        settle_carries(a, axis);
    }
}

static void add_roots(Sharder *s) {
    const Graph *graph = s->p.a.graph;
    for (int i = 0; i < graph->roots.count; i++) {
        Root root = graph->roots.items[i];
        bool updates = root.kind == ROOT_UPDATE;
        begin_node(s, root.value);
        s->p.r.b.phase = updates ? PHASE_UPDATE : PHASE_FORWARD;
        root.value = value_of_node(&s->p, root.value, spreads_of_root(s, &root));
        if (root.target)
            root.target = root.target->op == &op_cache ? value_of_node(&s->p, root.target, (Spreads){0})
                                                       : own_shard(s, root.target);
        graph_add_root(s->p.r.b.graph, root);
    }
}

Graph *split_among_ranks(const Graph *graph, const PassContext *context, const Seeds *seeds) {
    Sharder s = {partitioner_new(graph, context->signature->mesh, context->error), context->signature,
                 context->memory.keeps_gathered};
    Arena *scratch = &s.p.r.scratch;
    s.p.among_ranks = true;
    s.p.a = analyse(graph, scratch);
    s.p.versions = NEW_ARRAY(scratch, Version *, graph->nodes.count);
    s.p.supply = supply;
    s.last_reader = NEW_ARRAY(scratch, const Node *, graph->nodes.count);
    s.routing = NEW_ARRAY(scratch, const Node *, graph->nodes.count);
    divide_graph(&s, seeds);
    post_small_params(&s);
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *old = graph->nodes.items[id];
        if (!s.p.a.uses[id] || is_on_demand(&s.p.a, old)) continue;
        go_to_section(&s, old->section);
        emit_node(&s, old);
    }
    go_to_section(&s, last_section(graph));
    add_roots(&s);
    return rewriter_finish(&s.p.r);
}

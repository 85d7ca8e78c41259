// Expert parallelism. The ranks that share the batch form groups of --ep, and each rank of a group serves
// some of the experts. In the worst routing every row needs every rank, so a rank gets all its group's rows,
// works on the choices that are its own, and gives zeros for the rest. The results are summed on their way
// back.
//
// What lies between two of a layer's products stays where it is, as long as it keeps the choices apart.
#include "ir/ops/experts.h"

#include "passes/shard/ranks.h"

static Peers holders_of_experts(Mesh mesh) {
    return peers_count(mesh, PEERS_EP) > peers_count(mesh, PEERS_FSDP) ? PEERS_EP : PEERS_FSDP;
}

Split split_of_experts(Mesh mesh, int64_t count) { return (Split){holders_of_experts(mesh), 0, count, 1}; }

static bool is_stored_weight(const Node *x) { return x->op == &op_param || narrows_a_param(x); }

const Node *stored_experts(const Node *weights) {
    while (!is_stored_weight(weights)) {
        bool keeps_experts_first = weights->op == &op_permute && !weights->attrs[0].ints[0];
        if (!keeps_experts_first && weights->op != &op_convert && !is_widening(weights)) return NULL;
        weights = weights->in[0];
    }
    return weights;
}

// Analysis

// The backward pass may read a pinned copy.
static const Node *chooser_of(const Node *routed) {
    const Node *experts = routed->in[ROUTED_EXPERTS];
    while (experts->op == &op_pin) experts = experts->in[0];
    return experts;
}

// Whether they need nothing from the ranks that serve other experts, or from tensor-parallel peers.
static bool has_weights_in_place(const Sharder *s, const Node *product) {
    const Node *stored = stored_experts(product->in[ROUTED_WEIGHTS]);
    if (!stored) return false;
    const Node *param = stored->op == &op_param ? stored : stored->in[0], *reader = product;
    const Division *by_tp = s->p.a.by[BY_TP];
    for (int slot = ROUTED_WEIGHTS; reader != param; reader = reader->in[slot], slot = 0)
        if (!spread_equal(spread_at(&by_tp[reader->id], slot),
                          spread_at(&by_tp[reader->in[slot]->id], RESULT)))
            return false;
    return split_equal(variable_of(s->signature, param)->splits[BY_DATA],
                       split_of_experts(s->p.mesh, param->shape.dims[0]));
}

static bool runs_at_experts(const Sharder *s, const Node *routed) {
    const Node *chooser = chooser_of(routed);
    Spread rows = spread_at(&s->p.a.by[BY_DATA][routed->id], ROUTED_EXPERTS);
    if (!is_split(rows) || rows.split.axis) return false;
    for (int i = 0; i < routed->count; i++) {
        const Node *x = routed->in[i], *other = s->routing[x->id];
        bool is_by_choice = i != ROUTED_EXPERTS && (x->shape.rank == 3 || shape_last(chooser->shape) == 1);
        if (other && (other != chooser || !is_by_choice)) return false;
    }
    return routed->op == &op_routed_outer || has_weights_in_place(s, routed);
}

// Whether the result, like that operand, starts with the choices, and each of them depends only on its own.
static bool keeps_choices_apart(const Node *node, int slot, int64_t choices, Arena *arena) {
    OpKind kind = node->op->kind;
    if (node->op == &op_reshape) return true;
    if (kind != KIND_POINTWISE && kind != KIND_COMPOSITE && kind != KIND_VIEW && kind != KIND_CAT &&
        kind != KIND_REDUCE)
        return false;
    Shape shape = node->in[slot]->shape;
    for (int axis = 0; axis < min64(shape.rank, node->shape.rank); axis++) {
        Split each = {PEERS_DATA, axis, shape.dims[axis], 1};
        Division d;
        if (node->shape.dims[axis] != each.units) return false;
        if (each.units > 1 && !(divide(node, slot, each, arena, &d) && spread_equal(d.out, (Spread){each})))
            return false;
        if (shape_span(shape, 0, axis + 1) == choices) return true;
    }
    return false;
}

// Its rows must go on matching the choices, which the other mesh axes may have split.
static bool keeps_other_splits(const Analysis *a, const Node *node, int slot) {
    for (int axis = 0; axis < BY_DATA; axis++) {
        Spread made = spread_at(&a->by[axis][node->in[slot]->id], RESULT),
               wanted = spread_at(&a->by[axis][node->id], slot);
        if ((is_split(made) || is_split(wanted)) && !spread_equal(made, wanted)) return false;
    }
    return true;
}

// A broadcast is made for each reader, so one that cannot stay is marked with itself, to keep them away too.
static const Node *inherit_routing(const Sharder *s, const Node *node) {
    const Node *chooser = NULL;
    bool stays = is_split(spread_at(&s->p.a.by[BY_DATA][node->id], RESULT)) || node->op == &op_expand;
    for (int i = 0; i < node->count; i++) {
        const Node *own = s->routing[node->in[i]->id];
        if (!own) continue;
        stays = stays && own != node->in[i] && (!chooser || own == chooser) && node->op != &op_check_index &&
                node->section == node->in[i]->section && keeps_other_splits(&s->p.a, node, i) &&
                keeps_choices_apart(node, i, node_size(own), s->p.a.arena);
        chooser = own;
    }
    return stays || !chooser ? chooser : node->op == &op_expand ? node : NULL;
}

static void divide_by_groups(Division *d, const Node *node) {
    for (int i = 0; d->in && i < node->count; i++)
        if (is_split(d->in[i])) d->in[i].split.over = PEERS_EP_GROUPS;
    if (is_split(d->out) && !sums_choices(node)) d->out.split.over = PEERS_EP_GROUPS;
}

void follow_choices(Sharder *s) {
    Analysis *a = &s->p.a;
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        Division *d = &a->by[BY_DATA][id];
        if (!a->uses[id] || (is_routed(node) && !runs_at_experts(s, node))) continue;
        if (!is_routed(node))
            s->routing[id] = inherit_routing(s, node);
        else if (node->op == &op_routed_matmul && !sums_choices(node))
            s->routing[id] = chooser_of(node);
        if (is_routed(node) || s->routing[id]) divide_by_groups(d, node);
        if (node->op == &op_routed_outer) d->out = (Spread){split_of_experts(s->p.mesh, node->shape.dims[0])};
    }
}

// Rows

Spreads by_ranks(Spreads spreads) {
    spreads.by[BY_DATA].split.over = PEERS_DATA;
    return spreads;
}

// A value's rows in a group, and in this rank of it.
typedef struct {
    Shape of_group, own;
    Shape around_group, around_own;
    int64_t each; // elements in a full share
} Rows;

static Rows rows_of(const Sharder *s, const Node *old, Spreads spreads) {
    Mesh mesh = s->p.mesh;
    Split split = spreads.by[BY_DATA].split;
    Shape whole = local_shape(old->shape, whole_along(spreads, BY_DATA), mesh),
          around = around_factor(whole, spreads, BY_DATA, mesh);
    return (Rows){local_shape(old->shape, spreads, mesh), local_shape(old->shape, by_ranks(spreads), mesh),
                  shape_with(around, 1, split_share(split, mesh).count),
                  shape_with(around, 1, split_share(by_ranks(spreads).by[BY_DATA].split, mesh).count),
                  shape_size(shape_with(around, 1, ceil_div(split.units, peers_count(mesh, PEERS_DATA))))};
}

Node *send_to_experts(Sharder *s, const Node *old, Node *x, Spreads wanted) {
    Builder *b = &s->p.r.b;
    Rows r = rows_of(s, old, wanted);
    x = collective(s, ALL_GATHER, PEERS_EP, NULL, units_first(b, x, r.around_own), shape_size(r.of_group),
                   r.each);
    return units_back(b, x, r.around_group, r.of_group);
}

static Node *sum_back(Sharder *s, const Node *old, Node *x, Spreads spreads) {
    Builder *b = &s->p.r.b;
    Rows r = rows_of(s, old, spreads);
    x = collective(s, REDUCE_SCATTER, PEERS_EP, &op_sum, units_first(b, x, r.around_group), node_size(x),
                   r.each);
    return units_back(b, x, r.around_own, r.own);
}

// Experts

static int64_t experts_a_shard(Mesh mesh, int64_t count) {
    return ceil_div(count, peers_count(mesh, holders_of_experts(mesh)));
}

// A rank serves the shards that the ranks in its place of each group hold, in their order. It is -1 for an
// expert that another serves.
static int64_t served_as(Mesh mesh, int64_t count, int64_t expert) {
    int64_t each = experts_a_shard(mesh, count), shard = expert / each, ranks = peers_count(mesh, PEERS_EP);
    return shard % ranks == peers_place(mesh, PEERS_EP) ? shard / ranks * each + expert % each : -1;
}

static int64_t count_served(Mesh mesh, int64_t count) {
    int64_t served = 0;
    for (int64_t expert = 0; expert < count; expert++) served += served_as(mesh, count, expert) >= 0;
    return served;
}

static int64_t expert_count(const Node *routed) {
    return (routed->op == &op_routed_outer ? routed : routed->in[ROUTED_WEIGHTS])->shape.dims[0];
}

static Node *own_choices(Sharder *s, const Node *routed) {
    Builder *b = &s->p.r.b;
    int64_t count = expert_count(routed);
    double *places = NEW_ARRAY(&s->p.r.scratch, double, count);
    for (int64_t expert = 0; expert < count; expert++)
        places[expert] = (double)served_as(s->p.mesh, count, expert);
    Node *experts =
        value_of_node(&s->p, routed->in[ROUTED_EXPERTS], spreads_at(&s->p.a, routed, ROUTED_EXPERTS));
    Node *flat = ir_reshape(b, experts, SHAPE(node_size(experts)));
    return ir_reshape(b, ir_cast(b, ir_gather(b, ir_constant(b, places, (int)count), flat, 0), I32),
                      experts->shape);
}

static const Node *product_behind(const Sharder *s, const Node *old) {
    while (!is_routed(old)) {
        int i = 0;
        while (!s->routing[old->in[i]->id]) i++;
        old = old->in[i];
    }
    return old;
}

const Node *choices_behind(const Sharder *s, const Node *old) {
    return s->routing[old->id] ? product_behind(s, old)->in[ROUTED_EXPERTS] : NULL;
}

// Other experts' choices may hold anything by now. Ranks add only wide types.
Node *collect_from_experts(Sharder *s, const Node *old, Node *x, Spreads spreads) {
    Builder *b = &s->p.r.b;
    Node *is_own = ir_from(b, 0, &op_le, own_choices(s, product_behind(s, old)));
    int64_t choices = node_size(is_own);
    Node *terms = ir_reshape(b, ir_cast(b, x, x->dtype == BOOL ? I32 : dtype_widened(x->dtype)),
                             SHAPE(choices, choices ? node_size(x) / choices : 0));
    terms = ir_keep_if(b, ir_reshape(b, is_own, SHAPE(choices, 1)), terms);
    return ir_cast(b, sum_back(s, old, ir_reshape(b, terms, x->shape), spreads), x->dtype);
}

static Node *gather_served(Sharder *s, const Node *stored) {
    Mesh mesh = s->p.mesh;
    Node *shard = own_shard(s, stored);
    int64_t count = stored->shape.dims[0], size = shape_span(shard->shape, 1, 3);
    Shape served = shape_with(shard->shape, 0, count_served(mesh, count));
    Spreads kept = {.by[BY_DATA].split.over = PEERS_EP_SHARDS};
    const Version *known = find_version(&s->p, stored, kept);
    if (known && s->keeps_gathered && known->value->section == s->section) return known->value;
    Node *flat = collective(s, ALL_GATHER, PEERS_EP_SHARDS, NULL, shard, shape_size(served),
                            experts_a_shard(mesh, count) * size);
    return remember(&s->p, stored, kept, ir_reshape(&s->p.r.b, flat, served));
}

static Node *served_weights(Sharder *s, const Node *weights) {
    if (is_stored_weight(weights)) return gather_served(s, weights);
    Node *operand = served_weights(s, weights->in[0]);
    return weights->op == &op_permute ? emit_like(&s->p.r.b, weights, &operand)
                                      : ir_convert(&s->p.r.b, operand, weights->dtype);
}

// Every group has a term of each expert's gradient.
static Node *sum_into_shard(Sharder *s, Node *terms, int64_t count) {
    Mesh mesh = s->p.mesh;
    Split split = split_of_experts(mesh, count);
    Shape shard = shape_with(terms->shape, 0, split_share(split, mesh).count);
    Node *flat = collective(s, REDUCE_SCATTER, PEERS_EP_SHARDS, &op_sum, terms, node_size(terms),
                            experts_a_shard(mesh, count) * shape_span(shard, 1, 3));
    flat = collective(s, ALL_REDUCE, split.over == PEERS_EP ? PEERS_EP_GROUPS : PEERS_DP, &op_sum, flat,
                      node_size(flat), 0);
    return ir_reshape(&s->p.r.b, flat, shard);
}

Node *emit_on_own_experts(Sharder *s, const Node *old, Spreads *spreads) {
    Partitioner *p = &s->p;
    bool is_outer = old->op == &op_routed_outer;
    Node *in[ROUTED_EXPERTS + 1];
    in[ROUTED_EXPERTS] = own_choices(s, old);
    in[ROUTED_X] = value_of_node(p, old->in[ROUTED_X], spreads_at(&p->a, old, ROUTED_X));
    in[ROUTED_Y] = is_outer ? value_of_node(p, old->in[ROUTED_Y], spreads_at(&p->a, old, ROUTED_Y))
                            : served_weights(s, old->in[ROUTED_WEIGHTS]);
    *spreads = spreads_at(&p->a, old, RESULT);
    if (is_outer) {
        int64_t count = expert_count(old);
        Node own = node_with_attr(old, OUTER_EXPERTS, int_attr(count_served(p->mesh, count)), &p->r.scratch);
        return sum_into_shard(s, emit_like(&p->r.b, &own, in), count);
    }
    Node *products = emit_like(&p->r.b, old, in);
    if (!sums_choices(old)) return products;
    Spreads of_group = *spreads;
    of_group.by[BY_DATA].split.over = PEERS_EP_GROUPS;
    return sum_back(s, old, products, of_group);
}

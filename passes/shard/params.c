// Chooses how parameters are stored on a mesh. All programs of a model then work from that choice.
//
// For tensor parallelism it tries factors in turn: the heads of each op that has them, and then the axes of
// the parameters, longest first. A factor is kept only if it passes through every op that it meets, and meets
// no other. The only collectives that it then costs are the sums where it is reduced over.
#include <stdlib.h>

#include "ir/ops/experts.h"
#include "passes/shard/shard.h"

typedef struct {
    Analysis a;
    Signature *signature;
    Arena *names;
} Chooser;

static Variable *spec_of(const Chooser *c, const Node *param) {
    return &c->signature->params.items[param->attrs[SOURCE_VALUE].i];
}

static const Node *defied_annotation(const Chooser *c, const Flood *f) {
    for (int i = 0; i < f->divided.count; i++) {
        const Node *node = f->divided.items[i];
        if (node->op == &op_param && spec_of(c, node)->annotated &&
            spec_of(c, node)->tp_axis != c->a.by[BY_TP][node->id].out.split.axis)
            return node;
    }
    return NULL;
}

static const char *describe_obstacle(const Chooser *c, const Node *obstacle, bool taken, Seed seed) {
    const char *what = seed.node->op == &op_param
                           ? arena_format(c->names, "axis %d of %s", seed.split.axis, seed.node->name)
                           : "a split by heads";
    const char *label = obstacle->origin.label ? obstacle->origin.label : obstacle->op->name;
    if (obstacle->op == &op_param && spec_of(c, obstacle)->annotated)
        return arena_format(c->names, "%s goes against the annotation on %s", what, label);
    return arena_format(c->names,
                        taken ? "%s reaches %s, which is split another way" : "%s cannot pass through %s",
                        what, label);
}

static bool cuts_blocks(DType dtype, Shape shape, Split split) {
    bool are_whole = split.inner % BLOCK_ELEMENTS == 0;
    for (int i = 0; i < segment_count(split); i++) are_whole &= split.widths[i] % BLOCK_ELEMENTS == 0;
    return dtype_has_blocks(dtype) && split.over && split.axis == shape.rank - 1 && !are_whole;
}

static const Node *param_with_cut_blocks(const Chooser *c, const Flood *f) {
    for (int i = 0; i < f->divided.count; i++) {
        const Node *node = f->divided.items[i];
        if (cuts_blocks(node->dtype, node->shape, c->a.by[BY_TP][node->id].out.split)) return node;
    }
    return NULL;
}

// A factor that would cut a parameter's blocks is tried again in units that are twice as large.
static void try_factor(Chooser *c, Seed seed, bool finds_segments) {
    Division *by = c->a.by[BY_TP];
    if (by[seed.node->id].in || seed.split.units < 2) return;
    Flood f = {BY_TP, .strict = true, .finds_segments = finds_segments};
    flood(&c->a, &f, seed);
    const Node *obstacle = f.obstacle ? f.obstacle : defied_annotation(c, &f);
    const Node *cut = obstacle ? NULL : param_with_cut_blocks(c, &f);
    if (!obstacle && !cut) return;
    const char *reason = cut ? arena_format(c->names, "a split would cut the blocks of %s", cut->name)
                             : describe_obstacle(c, obstacle, by[obstacle->id].in, seed);
    for (int i = 0; i < f.divided.count; i++) {
        const Node *node = f.divided.items[i];
        by[node->id] = (Division){0};
        if (node->op == &op_param && !spec_of(c, node)->why_whole) spec_of(c, node)->why_whole = reason;
    }
    if (!cut || seed.split.units % 2) return;
    seed.split.units /= 2;
    seed.split.inner *= 2;
    try_factor(c, seed, finds_segments);
}

static void try_heads(Chooser *c, const Node *node) {
    Mesh mesh = c->signature->mesh;
    for (int axis = 0; axis < node->shape.rank; axis++) {
        int64_t heads = node->op->heads(node, axis);
        if (!heads) continue;
        // One unit a rank leaves the heads within it for --cp to share out.
        int64_t units = mesh.cp > 1 && heads % mesh.tp == 0 ? mesh.tp : heads;
        Seed seed = {node, {PEERS_TP, axis, units, node->shape.dims[axis] / units}};
        try_factor(c, seed, false);
        try_factor(c, seed, true);
    }
}

static int longest_first(const void *left, const void *right) {
    const Seed *a = left, *b = right;
    if (a->split.units != b->split.units) return a->split.units > b->split.units ? -1 : 1;
    return a->node->id != b->node->id ? a->node->id - b->node->id : a->split.axis - b->split.axis;
}

static void choose_tp(Chooser *c) {
    const Graph *graph = c->a.graph;
    Seeds axes = {0};
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!c->a.uses[id]) continue;
        if (node->op->heads) try_heads(c, node);
        for (int axis = 0; node->op == &op_param && node->shape.rank > 1 && axis < node->shape.rank; axis++)
            VEC_PUSH(c->a.arena, axes, (Seed){node, {PEERS_TP, axis, node->shape.dims[axis], 1}});
    }
    if (axes.count) qsort(axes.items, (size_t)axes.count, sizeof(Seed), longest_first);
    for (int i = 0; i < axes.count; i++) try_factor(c, axes.items[i], false);
    for (int id = 0; id < graph->nodes.count; id++)
        if (graph->nodes.items[id]->op == &op_param)
            spec_of(c, graph->nodes.items[id])->splits[BY_TP] = c->a.by[BY_TP][id].out.split;
}

// In whole blocks, if the parameter has them along that axis.
static Split split_of_axis(const Variable *param, Peers over, int axis) {
    Split finest = {over, axis, param->tensor.shape.dims[axis], 1};
    return cuts_blocks(param->tensor.dtype, param->tensor.shape, finest)
               ? (Split){over, axis, finest.units / BLOCK_ELEMENTS, BLOCK_ELEMENTS}
               : finest;
}

static void settle_tp(Variable *param) {
    Split *split = &param->splits[BY_TP];
    if (param->annotated && !split->over && param->tp_axis >= 0 && shape_size(param->tensor.shape))
        *split = split_of_axis(param, PEERS_TP, param->tp_axis);
    if (split->over)
        param->why_whole = NULL;
    else if (param->annotated)
        param->why_whole = "its annotation says so";
    else if (!param->why_whole)
        param->why_whole = "no split matrix shares an axis with it";
}

// The first axis that gives every peer a share, or else the longest; never the one that tensor parallelism
// has.
static Split choose_shard(const Variable *param, int peers) {
    Shape shape = param->tensor.shape;
    Split best = {.units = 1};
    for (int axis = 0; axis < shape.rank && best.units < peers && shape_size(shape); axis++)
        if (split_of_axis(param, PEERS_FSDP, axis).units > best.units &&
            !(param->splits[BY_TP].over && param->splits[BY_TP].axis == axis))
            best = split_of_axis(param, PEERS_FSDP, axis);
    return best.over ? best : (Split){0};
}

static bool share_out_experts(const Graph *forward, Signature *signature, Error *error) {
    bool has_experts = false;
    for (int id = 0; id < forward->nodes.count; id++) {
        const Node *node = forward->nodes.items[id];
        const Node *stored = node->op == &op_routed_matmul ? stored_experts(node->in[ROUTED_WEIGHTS]) : NULL;
        if (!stored) continue;
        Variable *param =
            &signature->params.items[(stored->count ? stored->in[0] : stored)->attrs[SOURCE_VALUE].i];
        Split by_tp = param->splits[BY_TP];
        if (by_tp.over && !by_tp.axis)
            return FAIL(error, "--ep cannot share out '%s', whose experts its 'tp' splits",
                        param->tensor.name);
        param->splits[BY_DATA] = split_of_experts(signature->mesh, stored->shape.dims[0]);
        has_experts = true;
    }
    return has_experts ||
           FAIL(error,
                "--ep needs experts, and no parameter is the weight of an expert_linear or a mix_experts");
}

bool choose_param_splits(const Graph *forward, Signature *signature, Error *error) {
    Mesh mesh = signature->mesh;
    if (mesh.tp > 1) {
        Graph *graph = expand_mixing_ops(forward, &(PassContext){.error = error});
        if (!graph) return false;
        Arena scratch = {0};
        choose_tp(&(Chooser){analyse(graph, &scratch), signature, forward->names});
        arena_free(&scratch);
        graph_free(graph);
    }
    if (mesh.pp > 1) choose_param_stages(forward, signature);
    for (Variable *param = signature->params.items; param < END_OF(signature->params); param++) {
        if (mesh.tp > 1) settle_tp(param);
        if (mesh.fsdp > 1) param->splits[BY_DATA] = choose_shard(param, mesh.fsdp);
    }
    return mesh.ep < 2 || share_out_experts(forward, signature, error);
}

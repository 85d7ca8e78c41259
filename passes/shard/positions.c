// Divides a sequence by its positions: everywhere under --cp, and under --tp wherever nothing else is split.
//
// Attention and recurrences need every position, so under --cp they are divided by heads instead. Each rank
// then has as much causal work as any other, and masks, packed documents and states need no care. A causal
// convolution is divided by channels.
#include "ir/ops/gated.h"
#include "passes/shard/shard.h"

enum { MIXER_RANK = 4 }; // batch, then heads and positions in either order, and size

// The axis of a mixer's heads, or 0 for any other node.
static int axis_of_heads(const Node *node) {
    if (node->op->kind != KIND_LIBRARY || !node->op->heads || node->shape.rank != MIXER_RANK) return 0;
    return node->op->heads(node, 1) ? 1 : node->op->heads(node, 2) ? 2 : 0;
}

static bool has_positions(const Analysis *a, const Node *node) {
    bool is_given =
        a->provenance[node->id] == FROM_INPUTS && (node->op == &op_input || node->op == &op_slice);
    return is_given && (dtype_is_float(node->dtype) ? node->shape.rank == 3 : node->shape.rank > 1);
}

// An even split has one unit a rank, which leaves the factor within it to --tp and to chunks.
static Split split_of_positions(Mesh mesh, Peers over, int axis, int64_t length) {
    int cp = peers_count(mesh, PEERS_CP);
    if (length % cp) return (Split){over, axis, length, 1};
    return over == PEERS_CP ? (Split){over, axis, cp, length / cp} : (Split){over, axis, length / cp, 1};
}

static void flood_positions(Analysis *a, Mesh mesh, Peers over) {
    Flood f = {BY_CP, may_hold_examples};
    for (Node **at = a->graph->nodes.items; at < END_OF(a->graph->nodes); at++) {
        const Node *node = *at;
        int heads = axis_of_heads(node), axis = heads == 1 ? 2 : 1;
        if (!a->uses[node->id] || !(heads || has_positions(a, node)) || node->shape.dims[axis] < 2) continue;
        flood(a, &f, (Seed){node, split_of_positions(mesh, over, axis, node->shape.dims[axis])});
    }
}

static bool is_further_result(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    return node == f->context || (node->op->kind == KIND_RESULT && node->in[0] == f->context);
}

// Among the heads that tensor parallelism leaves to a rank.
static void divide_by_heads(Analysis *a, const Node *mixer) {
    int axis = axis_of_heads(mixer);
    int64_t heads = mixer->shape.dims[axis], together = heads / mixer->op->heads(mixer, axis);
    Spread by_tp = spread_at(&a->by[BY_TP][mixer->id], RESULT);
    if (is_split(by_tp) && by_tp.split.axis == axis) heads = by_tp.split.inner;
    if (heads > together && heads % together == 0)
        flood(a, &(Flood){BY_CP, is_further_result, .context = mixer},
              (Seed){mixer, {PEERS_CP, axis, heads / together, together}});
}

// A causal convolution, or the padding that its gradient begins with.
static bool shifts_positions(const Analysis *a, const Node *node) {
    bool pads = node->op == &op_cat && node_axis(node) == 1 && node->phase == PHASE_BACKWARD;
    return (node->op == &op_causal_taps || pads) && node->shape.rank == 3 && node->shape.dims[2] > 1 &&
           a->provenance[node->id] == COMPUTED;
}

static bool has_same_origin(const Analysis *a, const Flood *f, const Node *node, bool from_reader) {
    const Node *seed = f->context;
    return node->origin.label == seed->origin.label && node->phase == seed->phase && node->shape.rank == 3 &&
           may_hold_examples(a, f, node, from_reader);
}

static void divide_by_channels(Analysis *a, const Node *shifter) {
    flood(a, &(Flood){BY_CP, has_same_origin, .context = shifter},
          (Seed){shifter, {PEERS_CP, 2, shifter->shape.dims[2], 1}});
}

bool follow_context(Analysis *a, Mesh mesh) {
    for (Node **node = a->graph->nodes.items; node < END_OF(a->graph->nodes); node++) {
        if (!a->uses[(*node)->id]) continue;
        if (axis_of_heads(*node)) divide_by_heads(a, *node);
        if (shifts_positions(a, *node)) divide_by_channels(a, *node);
    }
    flood_positions(a, mesh, PEERS_CP);
    for (int id = 0; id < a->graph->nodes.count; id++)
        if (a->by[BY_CP][id].in) return true;
    return false;
}

// The same graph, with nothing divided but the positions, all through it.
static const Division *find_positions(const Analysis *a, Mesh mesh) {
    Analysis alone = *a;
    for (int axis = 0; axis < MESH_AXES; axis++)
        alone.by[axis] = NEW_ARRAY(a->arena, Division, a->graph->nodes.count);
    flood_positions(&alone, mesh, PEERS_TP);
    return alone.by[BY_CP];
}

// A sum that is one number for each position, as in a loss, is not worth scattering.
void follow_sequence(Analysis *a, Mesh mesh) {
    const Division *positions = find_positions(a, mesh);
    Flood f = {BY_TP, may_hold_examples};
    for (int id = 0; id < a->graph->nodes.count; id++) {
        const Node *node = a->graph->nodes.items[id];
        Spread spread = positions[id].out;
        bool is_wide =
            is_split(spread) &&
            spread.split.inner * shape_span(node->shape, spread.split.axis + 1, node->shape.rank) > 1;
        if (is_wide && a->by[BY_TP][id].out.pending == &op_sum) flood(a, &f, (Seed){node, spread.split});
    }
}

// Every split that an op's rule allows, forced on each node of each op case's forward and backward passes.
// The ranks' graphs run in the interpreter, and each must end with the results of the whole graph.
#include <stdio.h>

#include "ir/op_cases.h"
#include "passes/shard/shard.h"
#include "support/simulation.h"

// With four ranks, factors of 2, 3, 5, 6 and 9 leave the last one empty.
enum { FEWEST = 2, MOST = 4 };

typedef VEC(const Op *) Ops;

typedef struct {
    Ops split, left_a_rank_empty;
    int splits, runs;
} Coverage;

// One way to divide one node: that split of an operand, or of the result.
typedef struct {
    const Node *node;
    int slot;
    Split split;
    bool tried[MOST + 1]; // by the number of ranks
} Way;

typedef VEC(Way) Ways;

static bool has_op(Ops ops, const Op *op) {
    for (int i = 0; i < ops.count; i++)
        if (ops.items[i] == op) return true;
    return false;
}

static void add_op(Ops *ops, const Op *op) {
    if (!has_op(*ops, op)) VEC_PUSH(&test_arena, *ops, op);
}

// What comes straight from sources is made as its readers want it. Behind a pin it has a division of its own.
static Node *pin_source(Rewriter *r, const Node *old, Node **in) {
    Node *node = node_name(emit_like(&r->b, old, in), old->name);
    return old->op == &op_input || old->op == &op_param ? ir_pin(&r->b, node, true) : node;
}

static Graph *with_pinned_sources(const Graph *graph, Error *error) {
    Rewriter r = rewriter_new(graph, error);
    rewrite_nodes(&r, pin_source);
    for (int i = 0; i < graph->roots.count; i++) {
        Root root = rewritten_root(&r, i);
        if (root.target) root.target = root.target->in[0];
        graph_add_root(r.b.graph, root);
    }
    return rewriter_finish(&r);
}

static void open_case(Simulation *s, const OpCase *c) {
    const char *path = op_case_model(c);
    Goal goal = strstr(read_text(path), "\"loss\"") ? GOAL_GRADIENTS : GOAL_FORWARD;
    EngineOptions options = {.path = path, .target = "cpu", .how.param_dtype = c->options.storage};
    simulation_open(s, &options, c->options.training ? GOAL_TRAIN : goal); // which turns dropout on
    s->context.goal = goal;
    Graph *step = build_step(s->model->builder.graph, &s->context);
    Graph *expanded = step ? expand_mixing_ops(step, &s->context) : NULL;
    s->step = expanded ? with_pinned_sources(expanded, &s->error) : NULL;
    graph_free(step);
    graph_free(expanded);
    simulation_run_whole(s);
}

static const Node *node_at(const Node *node, int slot) { return slot == RESULT ? node : node->in[slot]; }

static int64_t least_factor(int64_t size) {
    int64_t factor = 2;
    while (size % factor) factor++;
    return factor;
}

// An axis is divided as a whole, by an outer factor and by an inner one.
static void add_ways(Ways *ways, const Node *node, int slot, int axis, Arena *arena) {
    int64_t size = node_at(node, slot)->shape.dims[axis];
    if (size < 2) return;
    int64_t least = least_factor(size);
    const Split splits[] = {
        {PEERS_DATA, axis, size, 1}, {PEERS_DATA, axis, least, size / least}, {PEERS_DATA, axis, least, 1}};
    for (int i = 0; i < (least == size ? 1 : COUNT_OF(splits)); i++)
        if (divide(node, slot, splits[i], arena, &(Division){0}))
            VEC_PUSH(arena, *ways, (Way){node, slot, splits[i]});
}

// As in x * x, where one value cannot lead to two splits.
static bool repeats_an_operand(const Node *node, int slot) {
    for (int earlier = 0; earlier < slot; earlier++)
        if (node->in[earlier] == node->in[slot]) return true;
    return false;
}

static Ways legal_ways(const Graph *graph, Arena *arena) {
    Analysis a = analyse(graph, arena);
    Ways ways = {0};
    for (int id = 0; id < graph->nodes.count; id++) {
        const Node *node = graph->nodes.items[id];
        if (!a.uses[id] || is_on_demand(&a, node) || node->op == &op_check_index) continue;
        // A further result divides as its op does, and an empty one is not computed.
        if (node->op->kind == KIND_RESULT || !node_size(node)) continue;
        for (int slot = RESULT; slot < node->count; slot++)
            for (int axis = 0; axis < node_at(node, slot)->shape.rank && !repeats_an_operand(node, slot);
                 axis++)
                add_ways(&ways, node, slot, axis, arena);
    }
    return ways;
}

// Whether the rank has that op, with only its share in that place. Views may have merged, or vanished.
static bool shows_in_graph(const Graph *graph, Mesh mesh, const Way *way) {
    Shape share = split_shape(node_at(way->node, way->slot)->shape, way->split, mesh);
    for (Node **node = graph->nodes.items; node < END_OF(graph->nodes); node++) {
        if (way->node->op->kind == KIND_VIEW && node_size(*node) == shape_size(share)) return true;
        if ((*node)->op == way->node->op && way->slot < (*node)->count &&
            shape_equal(node_at(*node, way->slot)->shape, share))
            return true;
    }
    return false;
}

// A split spreads to the neighbouring nodes, so one run tries many.
static void tick_off(Ways ways, const Analysis *a, const Graph *of_first_rank, int ranks,
                     Coverage *coverage) {
    const Mesh first = {.dp = ranks}, last = {.dp = ranks, .rank = ranks - 1};
    for (Way *way = ways.items; way < END_OF(ways); way++) {
        Spread chosen = spread_at(&a->by[BY_DATA][way->node->id], way->slot);
        if (way->tried[ranks] || !spread_equal(chosen, (Spread){way->split})) continue;
        if (!shows_in_graph(of_first_rank, first, way)) continue;
        way->tried[ranks] = true;
        coverage->splits++;
        add_op(&coverage->split, way->node->op);
        if (!split_share(way->split, last).count) add_op(&coverage->left_a_rank_empty, way->node->op);
    }
}

// The pass follows the split as it would a batch. Returns what went wrong, or NULL.
static const char *force(Simulation *s, const Way *way, int ranks, Ways ways, Coverage *coverage) {
    Seeds seeds = {.items = &(Seed){node_at(way->node, way->slot), way->split}, .count = 1};
    Graph *graphs[MOST] = {0};
    for (int rank = 0; rank < ranks; rank++) {
        s->model->signature.mesh = (Mesh){.dp = ranks, .rank = rank};
        graphs[rank] = split_among_ranks(s->step, &s->context, &(MicroBatches){seeds});
        if (graphs[rank]) continue;
        while (rank--) graph_free(graphs[rank]);
        return FORMAT("%s", s->error.message);
    }
    Arena arena = {0};
    Analysis a = analyse(s->step, &arena);
    follow_batch(&a, seeds);
    tick_off(ways, &a, graphs[0], ranks, coverage);
    arena_free(&arena);
    coverage->runs++;
    const char *fault = simulation_fault(s, graphs, 1e-9);
    return way->tried[ranks] ? fault : "the split did not happen";
}

static const char *describe(const Way *way, int ranks) {
    const char *place = way->slot == RESULT ? "the result" : FORMAT("operand %d", way->slot);
    return FORMAT("%s over %d ranks, with axis %d of %s in %" PRId64 " units of %" PRId64,
                  way->node->op->name, ranks, way->split.axis, place, way->split.units, way->split.inner);
}

static const char *first_fault(Simulation *s, Coverage *coverage) {
    Arena arena = {0};
    Ways ways = legal_ways(s->step, &arena);
    const char *fault = NULL;
    for (int ranks = FEWEST; ranks <= MOST; ranks++)
        for (const Way *way = ways.items; way < END_OF(ways) && !fault; way++) {
            fault = way->tried[ranks] ? NULL : force(s, way, ranks, ways, coverage);
            if (fault) fault = FORMAT("%s: %s", describe(way, ranks), fault);
        }
    arena_free(&arena);
    return fault;
}

// Whether the op can be in the pass's input, and is divided by a decision of its own.
static bool must_be_split(const Op *op) {
    static const char *const exempt[] = {"expand",
                                         "random", // are made as each reader wants them, like the sources
                                         "check_index", // is whole on every rank, so that all stop together
                                         "to_owner",
                                         "from_owner", // never divide
                                         "result",     // divides as its op does
                                         "grouped_matmul",
                                         "grouped_outer", // are made after sharding, from routed ones
                                         "copy",
                                         "convert",
                                         "round_randomly",
                                         "cached_attention",
                                         "binade",
                                         "sample",
                                         "thin_product",
                                         "fp8_matmul",
                                         "pack_fp8",
                                         "write_cache", // only passes make these
                                         "gemm",
                                         "fused_matmul",
                                         "strided",
                                         "mask_blocks", // come after sharding
                                         NULL};
    if (!op->infer || !op->operands || !*op->operands || op->mixes_elements) return false;
    return op->kind != KIND_COLLECTIVE && op->kind != KIND_LOOP && word_index(exempt, op->name) < 0;
}

static void every_legal_split_gives_the_whole_result(void **state) {
    Coverage coverage = {0};
    for (const OpCase *c = op_cases; c < op_cases + op_case_count; c++) {
        Simulation s;
        open_case(&s, c);
        const char *fault = first_fault(&s, &coverage);
        if (fault) fail_test(FORMAT("%s of %s: %s", c->op, c->sources, fault));
        simulation_close(&s);
    }
    for (int i = 0; op_at(i); i++) {
        const Op *op = op_at(i);
        if (must_be_split(op) && !has_op(coverage.left_a_rank_empty, op))
            fail_test(FORMAT("no case splits %s%s", op->name,
                             has_op(coverage.split, op) ? " so that a rank is left empty" : ""));
    }
    printf("%d splits of %d ops, in %d runs\n", coverage.splits, coverage.split.count, coverage.runs);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_legal_split_gives_the_whole_result),
    };
    return RUN_TESTS(tests);
}

// Collectives in the interpreter, against values worked out by hand.
#include "ir/build.h"
#include "ir/interpret.h"
#include "support/support.h"

enum { MOST = 4 };

// Rank r sends 10 r, 10 r + 1 and so on.
static Graph *sender(Collective c, Mesh mesh, int64_t count) {
    Error error = {0};
    Builder b = builder_new(&test_arena, &error);
    Node *x = ir_shift(&b, ir_cast(&b, ir_positions(&b, SHAPE(count)), F32), 10 * mesh.rank);
    graph_add_root(b.graph, (Root){ROOT_RESULT, "y", ir_collective(&b, c, peers_place(mesh, c.over), x)});
    Graph *graph = builder_finish(&b);
    EXPECT(graph, &error);
    return graph;
}

// Each rank's result in brackets, or the error.
static const char *outcome(Mesh mesh, Graph *const *graphs) {
    Error error = {0};
    SimulatedRank ranks[MOST] = {0};
    int count = mesh_size(mesh);
    for (int r = 0; r < count; r++)
        if (!graphs[r]) fail_test("a rank has no graph");
    for (int r = 0; r < count; r++) ranks[r].graph = graphs[r];
    bool ok = interpret_ranks(ranks, mesh, &test_arena, &error);
    Text text = {0};
    text_put(&text, error.message);
    for (int r = 0; r < count; r++) {
        if (ok) text_put(&text, "[");
        for (int64_t i = 0; ok && i < node_size(graphs[r]->roots.items[0].value); i++)
            text_printf(&text, i ? " %g" : "%g", ranks[r].results[0][i].f);
        if (ok) text_put(&text, "]");
        graph_free(graphs[r]);
    }
    return text_finish(&text, &test_arena).data;
}

static const char *exchanged(Collective c, Mesh mesh) {
    Graph *graphs[MOST] = {0};
    for (mesh.rank = 0; mesh.rank < mesh_size(mesh); mesh.rank++) {
        Span share = share_of(c.total, c.each, peers_place(mesh, c.over));
        graphs[mesh.rank] = sender(c, mesh, c.kind == ALL_GATHER ? share.count : c.total);
    }
    return outcome(mesh, graphs);
}

static void shares_may_be_uneven_or_empty(void **state) {
    const Mesh mesh = {.tp = 3};
    assert_string_equal(exchanged((Collective){ALL_GATHER, PEERS_TP, JOIN_SUM, F32, 3, 2}, mesh),
                        "[0 1 10][0 1 10][0 1 10]");
    assert_string_equal(exchanged((Collective){REDUCE_SCATTER, PEERS_TP, JOIN_SUM, F32, 3, 2}, mesh),
                        "[30 33][36][]");
}

static void only_peers_take_part(void **state) {
    const Mesh mesh = {.tp = 2, .dp = 2};
    assert_string_equal(exchanged((Collective){ALL_REDUCE, PEERS_TP, JOIN_MAX, F32, 1, 1}, mesh),
                        "[10][10][30][30]");
    assert_string_equal(exchanged((Collective){ALL_REDUCE, PEERS_DP, JOIN_MIN, F32, 1, 1}, mesh),
                        "[0][10][0][10]");
}

static void ranks_that_disagree_are_reported(void **state) {
    const Mesh first = {.tp = 2}, second = {.tp = 2, .rank = 1};
    const Collective sum = {ALL_REDUCE, PEERS_TP, JOIN_SUM, F32, 2, 1};
    const Collective gather = {ALL_GATHER, PEERS_TP, JOIN_SUM, F32, 2, 1};
    expect_contains(outcome(first, (Graph *[MOST]){sender(sum, first, 2), sender(gather, second, 1)}),
                    "rank 0 waits for ever at all_reduce");
    expect_contains(outcome(first, (Graph *[MOST]){sender(sum, first, 2), sender(sum, second, 3)}),
                    "rank 1 gives all_reduce 3 elements, not 2");
}

static void one_rank_cannot_be_interpreted_alone(void **state) {
    Error error = {0};
    Graph *graph = sender((Collective){ALL_REDUCE, PEERS_TP, JOIN_SUM, F32, 2, 1}, (Mesh){.tp = 2}, 2);
    assert_null(interpret(graph, (Feed){0}, &test_arena, &error));
    expect_contains(error.message, "without the other ranks");
    graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(shares_may_be_uneven_or_empty),
        cmocka_unit_test(only_peers_take_part),
        cmocka_unit_test(ranks_that_disagree_are_reported),
        cmocka_unit_test(one_rank_cannot_be_interpreted_alone),
    };
    return RUN_TESTS(tests);
}

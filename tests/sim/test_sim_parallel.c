// The CUDA kernels that share one long row or chain among many threads, on the simulated GPU. It stops at any
// two threads that touch one element without an order, so passing also shows that the order of each sum is
// fixed.
#include <string.h>

#include "support/oracle.h"

// Holds the model to the interpreter, and counts the launches that have those words in its step.
static void expect_launches(const char *sources, const char *nodes, const char *words, int expected) {
    expect_agreement(small_model(sources, nodes), (OracleOptions){.skip_slopes = true});
    int count = 0;
    for (const char *at = shell(0, "tpcc inspect model.json --launches"); (at = strstr(at, words)); at++)
        count++;
    assert_int_equal(count, expected);
}

#define EMBEDDING "{'out': 'y', 'op': 'embedding', 'in': ['ids', 'table']}"

static void a_short_scatter_is_one_launch(void **state) {
    expect_launches("ids:i64<3:101 table:50,132", EMBEDDING, "scatter_add", 1);
}

// One launch sorts 1,024 rows and the next merges those. Each level of sums takes 32 times as many as the
// last.
static void a_long_scatter_is_sorted_and_summed_by_segment(void **state) {
    expect_launches("ids:i64<3:301 table:50,132", EMBEDDING, "scatter_add", 1 + 2);
    expect_launches("ids:i32<5000:1024 table:5000,4", EMBEDDING, "scatter_add", 1 + 2);
    expect_launches("ids:i32<1:1025 table:2,7", EMBEDDING, "scatter_add", 2 + 3);
    // Two thirds are padding, and the rest are common and rare words.
    expect_launches(
        "a:i32<3:2101 b:i32<9:2101 c:i32<9:2101 table:70,6",
        "{'out': 'ids', 'op': 'mul', 'in': ['b', 'c']}, {'out': 'pads', 'op': 'gt', 'in': ['a', 0]},"
        "{'out': 'ids', 'op': 'where', 'in': ['pads', 17, 'ids']}," EMBEDDING,
        "scatter_add", 2 + 3);
}

static void each_row_of_a_gather_has_its_own_segments(void **state) {
    expect_launches("ids:i32<9:3,203 x:3,9", "{'out': 'y', 'op': 'gather', 'in': ['x', 'ids'], 'dim': 1}",
                    "scatter_add", 1 + 2);
}

// Rounding to bf16 makes ties. Some elements become NaN, and some minus infinity.
#define AWKWARD                                                                                              \
    "{'out': 'nan', 'op': 'log', 'in': [-1]}, {'out': 'never', 'op': 'log', 'in': [0]},"                     \
    "{'out': 'c', 'op': 'eq', 'in': ['kind', 0]}, {'out': 'h', 'op': 'where', 'in': ['c', 'nan', 'x']},"     \
    "{'out': 'c', 'op': 'eq', 'in': ['kind', 1]}, {'out': 'h', 'op': 'where', 'in': ['c', 'never', 'h']},"

static void expect_positions(const char *shape, const char *op, const char *words, int launches) {
    expect_launches(FORMAT("x:bf16:%s kind:i32<900:%s", shape, shape),
                    FORMAT(AWKWARD "{'out': ['values', 'y'], 'in': ['h'], %s}", op), words, launches);
}

static void topk_merges_the_best_of_each_run(void **state) {
    expect_positions("2,9001", "'op': 'topk', 'k': 16", " select [", 2);
    expect_positions("2,4099", "'op': 'topk', 'k': 7, 'largest': false", " select [", 2);
    expect_positions("1,16401", "'op': 'topk', 'k': 50", " select [", 3);
    expect_positions("1,2050", "'op': 'topk', 'k': 1500, 'largest': false", " select [", 2);
    expect_positions("67,60", "'op': 'topk', 'k': 4", " select [", 1);
}

static void sort_merges_runs(void **state) {
    expect_positions("2,2051", "'op': 'sort', 'descending': true", " order [", 2);
    expect_positions("1100,1", "'op': 'sort'", " order [", 1);
    expect_launches("i:i64<40:2,1027",
                    "{'out': 'h', 'op': 'mul', 'in': ['i', -10000000000]},"
                    "{'out': ['values', 'y'], 'op': 'sort', 'in': ['h'], 'descending': true}",
                    " order [", 2);
}

// A gradient is a second running sum.
static void cumsum_is_shared_among_threads_and_blocks(void **state) {
    const char *node = "{'out': 'y', 'op': 'cumsum', 'in': ['x'], 'dim': 1}";
    expect_launches("x:i32<9:37,45", node, "scan", 1);
    expect_launches("x:i64<9:3,4099", node, "scan", 2);
    expect_launches("x:i32<9:2,9001,9", node, "scan", 2);
    expect_launches("x:2,300,3", node, "scan", 2 * 1);
    expect_launches("x:1,2049", node, "scan", 2 * 2);
}

// NVRTC 13.0 never finishes some forms of it.
static void cumsum_compiles_beside_another_loop(void **state) {
    write_json("model.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2, 40], 'dtype': 'i64'}, 'w': {'shape': "
                             "[7], 'dtype': 'f32'}},"
                             "'nodes': [{'out': 'y', 'op': 'cumsum', 'in': ['x'], 'dim': 1}, {'out': 'z', "
                             "'op': 'exp', 'in': ['w']}],"
                             "'outputs': ['y', 'z']}");
    expect_contains(shell(0, "timeout 60 " TPCC_COMMAND " inspect model.json --target cuda:sm_90 --launches"),
                    "batch of 2");
}

// The label's pack and the row's end take a loop of their own.
static void a_label_may_be_anywhere_in_a_long_row(void **state) {
    expect_launches("x:6,17004",
                    "{'out': 'labels', 'op': 'arange', 'end': 17004, 'step': 3400},"
                    "{'out': 'y', 'op': 'cross_entropy', 'in': ['x', 'labels'], 'reduction': 'none'}",
                    "amax", 1);
    expect_contains(shell(0, "tpcc inspect model.json --dump-ir emit"), "marked && eq_i32");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_short_scatter_is_one_launch),
        cmocka_unit_test(a_long_scatter_is_sorted_and_summed_by_segment),
        cmocka_unit_test(each_row_of_a_gather_has_its_own_segments),
        cmocka_unit_test(topk_merges_the_best_of_each_run),
        cmocka_unit_test(sort_merges_runs),
        cmocka_unit_test(cumsum_is_shared_among_threads_and_blocks),
        cmocka_unit_test(cumsum_compiles_beside_another_loop),
        cmocka_unit_test(a_label_may_be_anywhere_in_a_long_row),
    };
    return RUN_TESTS(tests);
}

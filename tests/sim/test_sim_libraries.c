// What NVRTC and cuBLASLt do on a real card, and tpcc must live with: a cache, lazy loading and bad
// algorithms.
#include <string.h>

#include "support/support.h"

#define BENCH "tpcc bench m.json --target cuda --steps 1 --json"

static int write_model(void **state) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [4, 8]}},"
                         "'params': {'w': {'shape': [8, 8], 'init': {'normal': 1}},"
                         "           'b': {'shape': [8], 'init': 'ones'}},"
                         "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'w', 'b']},"
                         "          {'out': 'y', 'op': 'relu', 'in': ['y']},"
                         "          {'out': 'loss', 'op': 'mean', 'in': ['y']}],"
                         "'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 0.1}}");
    return 0;
}

static double registers(const char *machine) {
    return json_figure(shell(0, "%s tpcc inspect m.json --target cuda --json", machine), "registers");
}

static void registers_are_reported_with_and_without_a_cache_in_nvrtc(void **state) {
    assert_true(registers("TPCC_CACHE_DIR=$PWD/cache TPCC_SIM_NVRTC=12080") > 0);
    assert_true(registers("TPCC_CACHE_DIR=$PWD/cache TPCC_SIM_NVRTC=12090") > 0);
    assert_true(registers("TPCC_CACHE_DIR=$PWD/cache TPCC_SIM_NVRTC=13000") > 0);
}

// The second run finds the empty log in tpcc's own cache.
static void kernels_run_without_the_report_of_ptxas(void **state) {
    shell(0, "TPCC_CACHE_DIR=$PWD/silent TPCC_SIM_PTXAS_REPORT=0 " BENCH);
    shell(0, "TPCC_CACHE_DIR=$PWD/silent " BENCH);
    assert_false(registers("TPCC_CACHE_DIR=$PWD/silent") > 0);
}

static double last_loss(const char *machine, const char *warning) {
    const char *printed = shell(0, "%s " BENCH, machine);
    if (warning) expect_contains(printed, warning);
    assert_int_equal(strstr(printed, "warning") != NULL, warning != NULL);
    return json_figure(strchr(printed, '{'), "last_loss");
}

static void an_algorithm_that_fails_to_launch_gives_way_to_the_next(void **state) {
    double want = last_loss("", NULL);
    assert_true(want > 0);
    expect_near(last_loss("TPCC_SIM_LT_BROKEN=2", "failed to launch (status 13), so a later one is used"),
                want, 0);
    expect_near(last_loss("TPCC_SIM_LT_BROKEN=3", "failed to launch (status 13), so a much slower kernel"),
                want, 1e-5 * want);
}

// Whatever the card's size, a step is either refused with its figures, or runs at full speed.
static void room_is_left_for_lazily_loaded_kernels(void **state) {
    expect_contains(shell(3, "TPCC_SIM_MEMORY=%d " BENCH, 100 << 20),
                    "for CUDA's libraries and the step's graph");
    last_loss(FORMAT("TPCC_SIM_MEMORY=%d", 300 << 20), NULL);
}

static void room_is_left_for_the_graph(void **state) {
    write_json("plain.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [4]}}, 'outputs': ['y'],"
                             "'nodes': [{'out': 'y', 'op': 'relu', 'in': ['x']}]}");
    const char *plan = shell(0, "tpcc inspect plain.json --target cuda --json");
    int needed = (int)json_figure(plan, "peak_bytes");
    expect_contains(shell(3, "TPCC_SIM_MEMORY=%d tpcc bench plain.json --target cuda", needed + 2048),
                    "out of memory: a step needs");
    shell(0, "TPCC_SIM_MEMORY=%d tpcc bench plain.json --target cuda --steps 1", needed + 32768);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(registers_are_reported_with_and_without_a_cache_in_nvrtc, write_model),
        cmocka_unit_test_setup(kernels_run_without_the_report_of_ptxas, write_model),
        cmocka_unit_test_setup(an_algorithm_that_fails_to_launch_gives_way_to_the_next, write_model),
        cmocka_unit_test_setup(room_is_left_for_lazily_loaded_kernels, write_model),
        cmocka_unit_test(room_is_left_for_the_graph),
    };
    return RUN_TESTS(tests);
}

// The first run's choice among ways to compute a product. The simulated second algorithm has other bits than
// the first, as do our epilogues, so the weights tell which way was taken.
#include <stdlib.h>
#include <string.h>

#include "support/support.h"

static int write_model(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 64}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 4096]}},"
               "'params': {'w': {'shape': [64, 4096], 'init': {'normal': 0.02}, 'trainable': false},"
               "           'b': {'shape': [64], 'init': 'ones'}, 'u': {'shape': [1, 64], 'init': 'ones'}},"
               "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'w', 'b']},"
               "          {'out': 'y', 'op': 'relu', 'in': ['y']},"
               "          {'out': 'y', 'op': 'linear', 'in': ['y', 'u']},"
               "          {'out': 'y', 'op': 'sin', 'in': ['y']},"
               "          {'out': 'loss', 'op': 'mean', 'in': ['y']}],"
               "'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 0.1}}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(64, 4096), random_values(64L * 4096, 0, 1)});
    return 0;
}

// Each named cache is a machine of its own. Returns the trace of the libraries' calls.
static const char *train(const char *cache, const char *machine, const char *folder, const char *flags) {
    return shell(0,
                 "TPCC_CACHE_DIR=$PWD/%s TPCC_SIM_TRACE=1 %s tpcc train m.plan --data x.safetensors -o %s %s",
                 cache, machine, folder, flags);
}

static bool was_timed(const char *trace) { return strstr(trace, "range timing trial"); }

static void expect_same_bits(const char *a, const char *b, bool same) {
    shell(!same, "tpcc diff %s/model.safetensors %s/model.safetensors", a, b);
    shell(0, "tpcc diff %s/model.safetensors %s/model.safetensors --tolerance 1e-2", a, b);
}

static void the_fastest_algorithm_is_found_once_and_kept(void **state) {
    shell(0, "tpcc compile m.json --target cuda -o m.plan");
    assert_true(was_timed(train("usual.cache", "", "usual", "--steps 2")));
    train("close.cache", "TPCC_SIM_LT_GAIN=2", "close", "--steps 2");
    expect_same_bits("usual", "close", true);
    train("fast.cache", "TPCC_SIM_LT_GAIN=4", "fast", "--steps 2");
    expect_same_bits("usual", "fast", false);

    assert_false(was_timed(train("fast.cache", "", "again", "--steps 2")));
    expect_same_bits("fast", "again", true);
    assert_true(was_timed(train("fast.cache", "TPCC_SIM_LT_VERSION=130100", "newer", "--steps 2")));
    expect_same_bits("usual", "newer", true);

    train("fast.cache", "", "moved", "--steps 1");
    train("usual.cache", "", "moved", "--steps 2 --resume");
    expect_same_bits("fast", "moved", true);
}

static void a_slow_epilogue_gives_way_to_a_kernel(void **state) {
    const char *bench = "tpcc bench m.json --target cuda --steps 1 --json";
    const char *fused = shell(0, "TPCC_CACHE_DIR=$PWD/fused %s", bench);
    const char *apart = shell(0, "TPCC_CACHE_DIR=$PWD/apart TPCC_SIM_LT_EPILOGUE_COST=10 %s", bench);
    assert_null(strstr(apart, "warning"));
    expect_near(json_figure(apart, "last_loss"), json_figure(fused, "last_loss"), 1e-5);
    const char *count = "TPCC_SIM_TRACE=1 TPCC_CACHE_DIR=$PWD/%s %s 2>&1 | grep -c cuLaunchKernel";
    assert_true(strtol(shell(0, count, "apart", bench), NULL, 10) >
                strtol(shell(0, count, "fused", bench), NULL, 10));
}

static void a_choice_that_no_longer_launches_draws_a_warning(void **state) {
    const char *bench = "TPCC_CACHE_DIR=$PWD/broken tpcc bench m.json --target cuda --steps 1 --json";
    double want = json_figure(shell(0, "TPCC_SIM_LT_GAIN=10 %s", bench), "last_loss");
    const char *printed = shell(0, "TPCC_SIM_LT_BROKEN=2 %s", bench);
    expect_contains(printed, "no longer launches");
    expect_near(json_figure(strchr(printed, '{'), "last_loss"), want, 1e-3);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(the_fastest_algorithm_is_found_once_and_kept, write_model),
        cmocka_unit_test_setup(a_slow_epilogue_gives_way_to_a_kernel, write_model),
        cmocka_unit_test_setup(a_choice_that_no_longer_launches_draws_a_warning, write_model),
    };
    return RUN_TESTS(tests);
}

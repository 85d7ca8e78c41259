// Attention through the simulated cuDNN: its numbers, the first-run check, and each way that it can go wrong.
#include <stdlib.h>
#include <string.h>

#include "support/oracle.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 -D H=2 -D F=8 -D T=12 -D B=2 --autocast bf16"
#define TRAIN "tpcc train gpt.plan --data \"$SOURCE/scripts/build\" --lr 0.01 --quiet"

// What TPCC_SIM_CUDNN_FAULT plants.
enum {
    WRONG_ROW = 1,
    BITS_VARY,
    ROW_UNWRITTEN,
    NO_ENGINE_BUILDS,
    LAUNCH_FAILS,
    WANTS_MORE_WORKSPACE,
    CANNOT_START,
    FIRST_ENGINE_FAILS,
    KERNEL_CRASHES,
};

static int occurrences(const char *text, const char *part) {
    int count = 0;
    for (const char *at = text; (at = strstr(at, part)); at++) count++;
    return count;
}

// Its q, k and v come from products, as in a model, and so their gradients are halves.
static const char *attending(const char *sources, const char *attributes) {
    return small_model(sources, FORMAT("{'out': 'q', 'op': 'linear', 'in': ['x', 'wq']},"
                                       "{'out': 'k', 'op': 'linear', 'in': ['z', 'wk']},"
                                       "{'out': 'v', 'op': 'linear', 'in': ['z', 'wv']},"
                                       "{'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v']%s}",
                                       attributes));
}

// A warning would mean that tpcc's own kernels had stepped in.
static void expect_cudnn_agrees(const char *model, const char *type, const char *policy) {
    const char *flags = FORMAT("%s --autocast %s --attention %s", model, type, policy);
    assert_int_equal(occurrences(shell(0, "tpcc inspect %s --json", flags), "\"cudnn\""), 2);
    assert_null(strstr(shell(0, "tpcc bench %s --steps 1", flags), "warning"));
    expect_agreement(model, (OracleOptions){.autocast = type,
                                            .attention = policy,
                                            .tolerance = strcmp(type, "f16") ? 2e-2 : 3e-3,
                                            .skip_slopes = true});
}

static void its_graphs_give_the_interpreters_numbers(void **state) {
    const char *grouped = "x:2,4,9,8 z:2,2,21,8 wq:16,8 wk:16,8 wv:8,8",
               *square = "x:1,2,19,8 z:1,2,19,8 wq:8,8 wk:8,8 wv:8,8";
    expect_cudnn_agrees(attending(grouped, ", 'causal': true"), "f16", "repeatable");
    expect_cudnn_agrees(attending(square, ", 'scale': 0.7"), "bf16", "fastest");
}

static void so_do_windows_and_packed_operands(void **state) {
    shell(0, "tpcc import %s -o windowed.json",
          write_json("config.json",
                     "{'model_type': 'phi3', 'vocab_size': 16, 'hidden_size': 16, 'intermediate_size': 8,"
                     "'num_hidden_layers': 1, 'num_attention_heads': 2, 'num_key_value_heads': 1,"
                     "'sliding_window': 5, 'pad_token_id': 0, 'eos_token_id': 1}"));
    shell(0, "tpcc compile windowed.json -D B=2 -D T=13 -o windowed.plan --autocast f16");
    expect_contains(shell(0, "tpcc inspect windowed.plan"), "in a window of 5: cuDNN");
    expect_cudnn_agrees("windowed.plan", "f16", "repeatable");
}

static int compile_plans(void **state) {
    if (path_exists("gpt.plan")) return 0;
    shell(0, "tpcc compile " GPT " -o gpt.plan");
    shell(0, "TPCC_CACHE_DIR=$PWD/good " TRAIN " --steps 2 -o by-cudnn --log cudnn.log");
    shell(0, "TPCC_CACHE_DIR=$PWD/good TPCC_SIM_CUDNN=91002 " TRAIN " --steps 2 -o by-tpcc --log tpcc.log");
    return 0;
}

static bool same_weights(const char *run, const char *other) {
    return !strcmp(shell(0, "cksum <%s/model.safetensors", run),
                   shell(0, "cksum <%s/model.safetensors", other));
}

static void each_fault_ends_in_a_warning_and_the_results_of_tpccs_kernels(void **state) {
    static const struct {
        int fault;
        const char *warning;
    } faults[] = {
        {WRONG_ROW, "failed its check: part of its gradient differs from tpcc's by"},
        {BITS_VARY, "failed its check: two runs gave different bits"},
        {ROW_UNWRITTEN, "failed its check: part of its output is unwritten"},
        {NO_ENGINE_BUILDS, "has no plan for it: cuDNN failed in finalize, with status 3000: a planted fault"},
        {LAUNCH_FAILS, "failed to launch it: cuDNN failed in execute, with status 5000"},
        {WANTS_MORE_WORKSPACE, "has no plan for it: it wants 1.0 GiB of workspace"},
        {CANNOT_START, "slower kernels, as --attention own would ask, because cuDNN failed in create"},
    };
    assert_false(same_weights("by-cudnn", "by-tpcc"));
    for (int i = 0; i < COUNT_OF(faults); i++) {
        expect_contains(
            shell(0, "TPCC_CACHE_DIR=$PWD/cache%d TPCC_SIM_CUDNN_FAULT=%d " TRAIN " --steps 2 -o fault%d", i,
                  faults[i].fault, i),
            faults[i].warning);
        assert_true(same_weights(FORMAT("fault%d", i), "by-tpcc"));
    }
    assert_true(relative_error(log_column("tpcc.log", "grad_norm", 2),
                               log_column("cudnn.log", "grad_norm", 2), 2, 0) < 1e-2);
}

static void an_old_or_missing_library_is_named(void **state) {
    expect_contains(shell(0, "TPCC_SIM_CUDNN=91002 " TRAIN " --steps 2 -o old"),
                    "cuDNN 9.10.2 is too old: tpcc needs cuDNN 9.15.1");
    expect_contains(shell(0, "TPCC_SIM_CUDNN=91002 tpcc inspect gpt.plan"),
                    "on this machine tpcc's kernels would run");
    shell(0, "mkdir -p hollow/lib && cc -shared -x c /dev/null -o hollow/lib/libcudnn.so.9");
    expect_contains(shell(0, "CUDA_PATH=$CUDA_HOME CUDA_HOME=$PWD/hollow " TRAIN " --steps 2 -o missing"),
                    "because cuDNN is missing");
    assert_true(same_weights("missing", "by-tpcc"));
    assert_null(
        strstr(shell(0, "TPCC_SIM_CUDNN=91002 tpcc bench " GPT " --attention own --steps 1"), "warning"));
}

static void an_engine_that_does_not_build_gives_way_to_the_next(void **state) {
    assert_null(strstr(shell(0, "TPCC_SIM_CUDNN_FAULT=%d " TRAIN " --steps 2 -o second", FIRST_ENGINE_FAILS),
                       "warning"));
    assert_true(same_weights("second", "by-cudnn"));
}

// One for each pass, since each has a verdict of its own.
static void a_kernel_that_crashes_costs_one_run(void **state) {
    const char *run = "TPCC_CACHE_DIR=$PWD/crash TPCC_SIM_CUDNN_FAULT=%d " TRAIN " --steps 2 -o crashed";
    for (int pass = 0; pass < 2; pass++)
        expect_contains(shell(3, run, KERNEL_CRASHES),
                        "in cuDNN's attention; the next run will use tpcc's own");
    expect_contains(shell(0, run, KERNEL_CRASHES), "that was in an earlier run");
    assert_true(same_weights("crashed", "by-tpcc"));
}

static int executions(const char *machine) {
    return occurrences(shell(0, "%s TPCC_SIM_TRACE=1 tpcc bench gpt.plan --steps 1", machine),
                       "call cudnnBackendExecute");
}

// Each of the two passes is launched once on trial and once into the step's graph, and twice more by a check.
static void a_verdict_is_kept_by_version_but_a_failure_to_run_is_not(void **state) {
    assert_int_equal(executions("TPCC_CACHE_DIR=$PWD/kept TPCC_SIM_CUDNN_FAULT=4"), 0);
    assert_int_equal(executions("TPCC_CACHE_DIR=$PWD/kept"), 8);
    assert_int_equal(executions("TPCC_CACHE_DIR=$PWD/kept"), 4);
    assert_int_equal(executions("TPCC_CACHE_DIR=$PWD/kept TPCC_SIM_CUDNN=92000 TPCC_SIM_CUDNN_FAULT=1"), 4);
    expect_contains(shell(0, "TPCC_CACHE_DIR=$PWD/kept TPCC_SIM_CUDNN=92000 tpcc bench gpt.plan --steps 1"),
                    "cuDNN 9.20.0 failed its check: that was in an earlier run");
}

static void a_resumed_run_keeps_its_kernels_and_so_its_bits(void **state) {
    shell(0, "TPCC_CACHE_DIR=$PWD/first TPCC_SIM_CUDNN_FAULT=%d " TRAIN " --steps 1 -o resumed",
          LAUNCH_FAILS);
    expect_contains(shell(0, "TPCC_CACHE_DIR=$PWD/empty " TRAIN " --steps 2 --resume -o resumed"),
                    "before the checkpoint");
    assert_true(same_weights("resumed", "by-tpcc"));

    shell(0, "TPCC_CACHE_DIR=$PWD/good " TRAIN " --steps 1 -o sound && cp -r sound moved");
    assert_null(
        strstr(shell(0, "TPCC_CACHE_DIR=$PWD/other " TRAIN " --steps 2 --resume -o sound"), "warning"));
    assert_true(same_weights("sound", "by-cudnn"));
    // What the checkpoint trusted is checked again here.
    expect_contains(
        shell(0, "TPCC_CACHE_DIR=$PWD/bad TPCC_SIM_CUDNN_FAULT=%d " TRAIN " --steps 2 --resume -o moved",
              WRONG_ROW),
        "failed its check");
}

static void a_fault_on_one_rank_moves_them_all(void **state) {
#ifndef SIM_HAS_NCCL
    print_message("skipped: the simulated GPU has no NCCL\n");
    skip();
#endif
    if (lacks_mpi()) skip();
    shell(0, "tpcc compile " GPT " --dp 2 -o ranks.plan");
    const char *job = "mpirun --allow-run-as-root --oversubscribe -n 2 sh -c "
                      "'TPCC_CACHE_DIR=$PWD/%s$OMPI_COMM_WORLD_RANK %s " TPCC_COMMAND
                      " train ranks.plan --data " SOURCE_FOLDER "/scripts/build --steps 2 --quiet -o %s'";
    expect_contains(shell(0, job, "host", "TPCC_SIM_CUDNN_FAULT=$OMPI_COMM_WORLD_RANK", "one-bad"),
                    "that was on another rank");
    shell(0, job, "old-host", "TPCC_SIM_CUDNN=91002", "both-old");
    assert_true(same_weights("one-bad", "both-old"));
}

static void expect_own_kernels(const char *model, const char *flags, const char *reason) {
    const char *report = shell(0, "tpcc inspect %s %s", model, flags);
    expect_contains(report, FORMAT("tpcc's own, because %s", reason));
}

static void inspect_says_which_runs_and_plans_the_workspace(void **state) {
    const char *text = shell(0, "tpcc inspect gpt.plan --launches"),
               *json = shell(0, "tpcc inspect gpt.plan --json");
    expect_contains(text, "1 of attention backward [2, 2, 12, 12, 8]: cuDNN, repeatable, in");
    expect_contains(text, "this machine has cuDNN 9.19.0");
    expect_near(json_figure(json, "cudnn_version"), 91900, 0);
    const char *long_rows = shell(0, "tpcc inspect " GPT " -D T=4096 --json");
    assert_true(json_figure(long_rows, "scratch_bytes") > 2.0 * 2 * 2 * 4096 * 4096);
    expect_own_kernels(GPT, "-D T=32768", "cuDNN's workspace would be too large");
    expect_own_kernels(GPT, "-D H=4", "cuDNN does not take its head size");
}

int main(void) {
#ifndef SIM_HAS_CUDNN
    print_message("skipped: the simulated GPU has no cuDNN, for want of cudnn.h\n");
    return EXIT_SKIPPED;
#endif
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(its_graphs_give_the_interpreters_numbers),
        cmocka_unit_test(so_do_windows_and_packed_operands),
        cmocka_unit_test_setup(each_fault_ends_in_a_warning_and_the_results_of_tpccs_kernels, compile_plans),
        cmocka_unit_test_setup(an_old_or_missing_library_is_named, compile_plans),
        cmocka_unit_test_setup(an_engine_that_does_not_build_gives_way_to_the_next, compile_plans),
        cmocka_unit_test_setup(a_verdict_is_kept_by_version_but_a_failure_to_run_is_not, compile_plans),
        cmocka_unit_test_setup(a_resumed_run_keeps_its_kernels_and_so_its_bits, compile_plans),
        cmocka_unit_test_setup(a_kernel_that_crashes_costs_one_run, compile_plans),
        cmocka_unit_test(a_fault_on_one_rank_moves_them_all),
        cmocka_unit_test_setup(inspect_says_which_runs_and_plans_the_workspace, compile_plans),
    };
    return RUN_TESTS(tests);
}

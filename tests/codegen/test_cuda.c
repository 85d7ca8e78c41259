// What the CUDA back end compiles, with no GPU: cubins, spills, launches and traffic. test_sim_*.c run it.
//
// `test_cuda MODEL` compiles that model for each architecture. Each model is a test with its own time limit.
#include <elf.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "base/json.h"
#include "codegen/cuda/nvrtc.h"
#include "support/support.h"

static void expect_cubins(const char *model, int sm, const char *flags) {
    shell(0, "tpcc compile '%s' --target cuda:sm_%d %s -o cuda.plan", model, sm, flags);
    Error error = {0};
    Plan plan = {0};
    Bytes file;
    EXPECT(read_file(&plan.arena, "cuda.plan", &file, &error) && plan_read(&plan, file, "cuda.plan", &error),
           &error);
    assert_int_equal(plan.programs.count, 2);
    for (int p = 0; p < plan.programs.count; p++) {
        const Program *program = plan.programs.items[p];
        assert_memory_equal(program->image.data, ELFMAG, SELFMAG);
        assert_int_equal(((const Elf64_Ehdr *)program->image.data)->e_machine, EM_CUDA);
        expect_contains(program->ptx.data, FORMAT(".target sm_%d", sm));
        assert_true(program->kernels.count > 0);
        for (int k = 0; k < program->kernels.count; k++) {
            const KernelInfo *kernel = &program->kernels.items[k];
            const char *section = FORMAT(".text.%s", kernel->symbol);
            if (!kernel->cuda.block_threads) continue;
            if (kernel->cuda.spilled_bytes || kernel->cuda.registers < 1)
                fail_test(FORMAT("%s %s on sm_%d spills in %s", model, flags, sm, kernel->summary));
            assert_non_null(memmem(program->image.data, program->image.length, section, strlen(section) + 1));
        }
    }
    plan_free(&plan);
}

static double figure_of(const Json *object, const char *key) { return json_get(object, key)->number; }

// All of its time if its grid is small. Otherwise, what it takes beyond a launch at the card's full rates.
static double idle_microseconds(const Json *launch) {
    enum { MULTIPROCESSORS = 132 };
    double time = figure_of(launch, "modelled_h100_us");
    double at_peak = fmax(figure_of(launch, "bytes") / 3.35e6, figure_of(launch, "flops") / 989e6);
    return figure_of(launch, "blocks") < MULTIPROCESSORS / 2.0 ? time : time - 2 - at_peak;
}

// The modelled share of a step that our worst kernel, over all its launches, leaves most of the card idle
// for.
static double worst_idle_share(const char *model, const char *flags) {
    Error error = {0};
    shell(0, "tpcc inspect '%s' --target cuda:sm_90 %s --launches --json >step.json", model, flags);
    const Json *step = json_read(&test_arena, "step.json", &error);
    EXPECT(step, &error);
    const Json *schedule = json_get(step, "schedule"), *end = schedule->items + schedule->count;
    double worst = 0;
    for (const Json *kernel = schedule->items; kernel < end; kernel++) {
        const char *name = json_get_string(kernel, "kernel");
        double idle = 0;
        for (const Json *launch = kernel; launch < end && !starts_with(name, "matmul"); launch++)
            if (json_get(launch, "blocks") && !strcmp(name, json_get_string(launch, "kernel")))
                idle += figure_of(launch, "turns") * idle_microseconds(launch);
        worst = fmax(worst, idle);
    }
    return worst / (1000 * figure_of(step, "modelled_h100_ms"));
}

static void the_model_compiles_without_spills(void **state) {
    const char *model = *state, *name = path_name(model);
    bool takes_sequences = !strstr(name, "mlp") && !strstr(name, "grpo");
    for (int sm = 80; sm <= 100; sm += 10) {
        expect_cubins(model, sm, "");
        expect_cubins(model, sm, takes_sequences ? "--autocast bf16 -D B=16 -D T=1024" : "--autocast bf16");
    }
    // The others' whole steps are as short as a few dozen launches.
    if (takes_sequences && !strstr(name, "mini"))
        assert_true(worst_idle_share(model, "--autocast bf16 -D B=16 -D T=1024") < 0.01);
    if (strstr(name, "llama-135m")) expect_cubins(model, 90, "--autocast fp8 -D B=16 -D T=1024");
    if (strstr(name, "retnet")) expect_cubins(model, 90, "--autocast f16 --param-dtype bf16 -D distill=1");
}

static const char *inspect_gpt2(const char *flags) {
    return shell(0,
                 "tpcc inspect \"$SOURCE/models/gpt2-124m.json\" --target cuda:sm_90 --autocast bf16 -D B=16 "
                 "-D T=1024 %s",
                 flags);
}

// docs/cuda.md explains the count.
static void gpt2_keeps_to_its_launches_and_traffic(void **state) {
    const double stream = 16 * 1024 * 768, logits = 16 * 1024 * 50257.0, parameters = 124439808;
    const double count = (25 * 12 + 25 * 16 + 12) * stream + 6 * logits + 34 * parameters;
    const char *plan = inspect_gpt2("--json");
    assert_in_range(json_figure(plan, "launches"), 1, 280);
    assert_in_range(json_figure(plan, "other_traffic_bytes"), 0.9 * count, 1.05 * count);
    // Each layer saves 36 bytes for an element of the stream, and the logits' gradient overwrites them.
    assert_true(json_figure(plan, "arena_bytes") < 1.1 * (12 * 36 * stream + 2 * logits));
}

static void llama_keeps_to_its_launches(void **state) {
    const char *plan =
        shell(0, "tpcc inspect \"$SOURCE/models/llama-135m.json\" --target cuda:sm_90 --autocast bf16 "
                 "-D B=16 -D T=1024 --json");
    assert_in_range(json_figure(plan, "launches"), 1, 850);
}

static void inspect_lists_each_launch(void **state) {
    const char *list = inspect_gpt2("--launches");
    expect_contains(list, "MB      GFLOP     blocks  registers  modelled us");
    expect_contains(list, "316.4854          -   cuBLASLt        322.0  matmul [4096, 50304, 768] NT bf16");
    // Two reads and one write, of 2 bytes each, for a quarter of the logits.
    expect_contains(list, "1235.1");
    expect_contains(list, "      4,096 "); // a block for each of their rows
    expect_contains(inspect_gpt2("--launches --json"), "\"modelled_h100_us\"");
    expect_contains(inspect_gpt2("--dump-ir epilogues"), "activation=gelu_slope");
}

static void the_modelled_time_counts_small_grids_and_serial_chains(void **state) {
    const char *model =
        "{'tpcc': 1, 'inputs': {'x': {'shape': [%s]}, 'ids': {'shape': [%s], 'dtype': 'i32'}},"
        "'params': {'w': {'shape': [8, 4096]}}, 'nodes': [%s], 'outputs': ['y']%s}";
    const char *softmax = "{'out': 'y', 'op': 'softmax', 'in': ['x'], 'dim': 1}";
    write_json("few.json", arena_format(&test_arena, model, "2, 100000", "1", softmax, ""));
    assert_true(worst_idle_share("few.json", "") > 0.9);
    write_json("many.json", arena_format(&test_arena, model, "4096, 100000", "1", softmax, ""));
    assert_true(worst_idle_share("many.json", "") < 0.01);
    // This grid is large, but if the ids are all one, each column has a chain of 128.
    const char *lookup =
        "{'out': 'y', 'op': 'embedding', 'in': ['ids', 'w']}, {'out': 'loss', 'op': 'sum', 'in': ['y']}";
    write_json("chain.json", arena_format(&test_arena, model, "1", "128", lookup, ", 'loss': 'loss'"));
    assert_true(worst_idle_share("chain.json", "") > 0.5);
}

// Qwen's is longer than a row that a CPU takes whole.
static void a_large_vocabulary_keeps_its_loss_in_one_kernel(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'inputs': {'ids': {'shape': [256], 'dtype': 'i32'}}, 'params': {'x': {'shape': "
               "[256, 151936]}},"
               "'nodes': [{'out': 'loss', 'op': 'cross_entropy', 'in': ['x', 'ids']}], 'loss': 'loss'}");
    expect_contains(shell(0, "tpcc inspect m.json --target cuda:sm_90 --launches"),
                    "rows [256, 151936]: amax sub exp sum eq");
}

static void wide_accesses_and_tensor_cores_reach_the_ptx(void **state) {
    expect_cubins(SOURCE_FOLDER "/models/gpt2-124m.json", 90, "--autocast bf16 -D B=16 -D T=1024");
    static const char *const wanted[] = {"ld.global.v4", "st.global.v4", "shfl.sync",
                                         "mma.sync",     "ldmatrix",     "cp.async"};
    for (int i = 0; i < COUNT_OF(wanted); i++) shell(0, "grep -q %s cuda.plan", wanted[i]);
    shell(1, "grep -qE '[[:space:]](atom|red)[.].*f32' cuda.plan");
}

// Each family's smallest published size, packed, which takes the most registers.
static void every_family_compiles_without_spills(void **state) {
    Strings configs = find_sources("tests/files/published/*.json");
    for (int i = 0; i < configs.count; i++) {
        const char *report =
            shell(0,
                  "tpcc import '%s' -o m.json && tpcc inspect m.json --json --target cuda:sm_90 "
                  "--autocast bf16 -D B=1 -D T=4096 -D packed=1",
                  configs.items[i]);
        if (json_figure(strchr(report, '{'), "spilled_bytes") != 0)
            fail_test(FORMAT("%s spills", configs.items[i]));
    }
}

int main(int count, char **words) {
    Nvrtc nvrtc;
    Error error = {0};
    if (!nvrtc_open(&nvrtc, &error)) {
        printf("skipped: %s\n", error.message);
        return EXIT_SKIPPED;
    }
    if (count > 1) {
        const struct CMUnitTest one_model[] = {
            cmocka_unit_test_prestate(the_model_compiles_without_spills, words[1])};
        return RUN_TESTS(one_model);
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(gpt2_keeps_to_its_launches_and_traffic),
        cmocka_unit_test(llama_keeps_to_its_launches),
        cmocka_unit_test(every_family_compiles_without_spills),
        cmocka_unit_test(inspect_lists_each_launch),
        cmocka_unit_test(the_modelled_time_counts_small_grids_and_serial_chains),
        cmocka_unit_test(a_large_vocabulary_keeps_its_loss_in_one_kernel),
        cmocka_unit_test(wide_accesses_and_tensor_cores_reach_the_ptx),
    };
    return RUN_TESTS(tests);
}

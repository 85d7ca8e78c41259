// What the CUDA back end compiles, with no GPU: cubins, spills, launches and traffic. test_sim_*.c run it.
//
// `test_cuda MODEL` compiles that model for each architecture. Each model is a test with its own time limit.
#include <elf.h>
#include <stdio.h>
#include <string.h>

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
            if (is_gemm(kernel)) continue;
            if (kernel->cuda.spilled_bytes || kernel->cuda.registers < 1)
                fail_test(FORMAT("%s %s on sm_%d spills in %s", model, flags, sm, kernel->summary));
            assert_non_null(memmem(program->image.data, program->image.length, section, strlen(section) + 1));
        }
    }
    plan_free(&plan);
}

static void the_model_compiles_without_spills(void **state) {
    const char *model = *state, *name = path_name(model);
    bool takes_sequences = !strstr(name, "mlp") && !strstr(name, "grpo");
    for (int sm = 80; sm <= 100; sm += 10) {
        expect_cubins(model, sm, "");
        expect_cubins(model, sm, takes_sequences ? "--autocast bf16 -D B=16 -D T=1024" : "--autocast bf16");
    }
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
    assert_in_range(json_figure(plan, "launches"), 1, 420);
    assert_in_range(json_figure(plan, "other_traffic_bytes"), 0.9 * count, 1.2 * count);
    // Each layer saves 36 bytes for an element of the stream, and the logits' gradient overwrites them.
    assert_true(json_figure(plan, "arena_bytes") < 1.1 * (12 * 36 * stream + 2 * logits));
}

static void inspect_lists_each_launch(void **state) {
    const char *list = inspect_gpt2("--launches");
    expect_contains(list, "MB      GFLOP  registers  modelled us");
    expect_contains(list, "316.4854   cuBLASLt        322.0  matmul [4096, 50304, 768] NT bf16");
    // Two reads and one write, of 2 bytes each, for a quarter of the logits.
    expect_contains(list, "1235.1");
    expect_contains(inspect_gpt2("--launches --json"), "\"modelled_h100_us\"");
    expect_contains(inspect_gpt2("--dump-ir epilogues"), "activation=gelu_slope");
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
        cmocka_unit_test(every_family_compiles_without_spills),
        cmocka_unit_test(inspect_lists_each_launch),
        cmocka_unit_test(wide_accesses_and_tensor_cores_reach_the_ptx),
    };
    return RUN_TESTS(tests);
}

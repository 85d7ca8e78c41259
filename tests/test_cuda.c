// Kernels compile to cubins, with no GPU. Nothing here runs them.
#include <elf.h>
#include <stdio.h>
#include <string.h>

#include "codegen/cuda/nvrtc.h"
#include "support/support.h"

static void expect_cubins(const char *model, int sm, const char *flags) {
    shell(0, "tpcc compile \"$SOURCE/%s\" --target cuda:sm_%d %s -o cuda.plan", model, sm, flags);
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
            const char *section = FORMAT(".text.%s", program->kernels.items[k].symbol);
            assert_non_null(memmem(program->image.data, program->image.length, section, strlen(section) + 1));
        }
    }
    plan_free(&plan);
}

static void every_model_compiles(void **state) {
    static const char *const models[] = {"mlp", "gpt-mini", "gpt2-124m", "llama-135m"};
    for (int i = 0; i < COUNT_OF(models); i++) expect_cubins(FORMAT("models/%s.json", models[i]), 90, "");
}

static void every_family_of_ops_compiles(void **state) {
    static const char *const families[] = {"attention", "elementwise", "extremes", "reductions", "shapes"};
    for (int i = 0; i < COUNT_OF(families); i++)
        expect_cubins(FORMAT("tests/golden/cases/ops-%s/model.json", families[i]), 80, "");
}

static void low_precision_and_selection_compile(void **state) {
    expect_cubins("models/gpt-mini.json", 90, "--autocast f16");
    expect_cubins("models/retnet-350m.json", 80, "--autocast bf16 --param-dtype bf16 -D distill=1");
    write_json("topk.json", "{'tpcc': 1, 'params': {'x': {'shape': [3, 999]}}, 'nodes': [{'out': ['y', "
                            "'at'], 'op': 'topk', 'in': ['x'], 'k': 5}], 'outputs': ['y']}");
    shell(0, "tpcc compile topk.json --target cuda:sm_90");
}

static void a_cuda_plan_can_be_inspected_but_not_run(void **state) {
    expect_cubins("models/mlp.json", 90, "");
    expect_contains(shell(0, "tpcc inspect cuda.plan"), "cuda:sm_90");
    expect_contains(shell(3, "tpcc bench cuda.plan"), "cannot run on it");
    shell(0, "tpcc bench cuda.plan --target cpu --steps 1");
}

int main(void) {
    Nvrtc nvrtc;
    Error error = {0};
    if (!nvrtc_open(&nvrtc, &error)) {
        printf("skipped: %s\n", error.message);
        return EXIT_SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_model_compiles),
        cmocka_unit_test(every_family_of_ops_compiles),
        cmocka_unit_test(low_precision_and_selection_compile),
        cmocka_unit_test(a_cuda_plan_can_be_inspected_but_not_run),
    };
    return RUN_TESTS(tests);
}

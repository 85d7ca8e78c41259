// The command against results from PyTorch in float64, and against faulty models. See golden/README.md.
#include <stdlib.h>
#include <string.h>

#include "support/support.h"

static void check_cases(const char *pattern, const char *flags) {
    shell(0, "tpcc test \"$SOURCE/tests/golden/\"%s %s", pattern, flags);
}

static void cases_match_pytorch(void **state) { check_cases("cases/*", ""); }

static void models_match_under_autocast(void **state) {
    check_cases("cases/model-*", "--autocast bf16");
    check_cases("cases/model-*", "--autocast f16");
}

static void models_match_on_other_instructions(void **state) {
    check_cases("cases/model-[gl]*", "--autocast bf16 --target cpu:emulated");
}

static int native_lanes(void) {
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx512f")) return 16;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return 8;
#endif
    return 4;
}

// These run the code paths of other instruction sets, though not their instructions.
static void cases_match_on_other_vector_widths(void **state) {
    const char *given = getenv("TPCC_CFLAGS"), *flags = FORMAT("%s", given ? given : "-Og");
    for (int lanes = 4; lanes <= 16; lanes *= 2) {
        if (lanes == native_lanes()) continue;
        setenv("TPCC_CFLAGS", FORMAT("-DLANES=%d %s", lanes, flags), 1);
        check_cases("cases/*", "");
        check_cases("cases/model-llama", lanes == 4 ? "--autocast f16" : "--autocast bf16");
    }
    unsetenv("TPCC_CFLAGS");
}

// Each rank compiles kernels of its own, so every case takes one of the meshes and not all.
static void cases_match_when_divided(void **state) {
    check_cases("cases/ops-[asr]*", "--fsdp 2 --tp 2");
    check_cases("cases/model-gpt", "--tp 2 --recompute all");
    check_cases("cases/model-llama", "--fsdp 2 --tp 2");
    check_cases("cases/model-grpo", "--fsdp 3");
    check_cases("cases/model-batch-statistics", "--dp 2 --fsdp 2");
    check_cases("cases/model-post-norm", "--fsdp 2 --autocast bf16");
    check_cases("cases/model-retnet-distill", "--micro-batches 3");
    check_cases("cases/model-mlp*", "--dp 2 --micro-batches 2");
}

static void faulty_models_are_refused(void **state) {
    Strings models = find_sources("tests/golden/rejects/*.json");
    for (int i = 0; i < models.count; i++) {
        const char *path = models.items[i], *message = shell(2, "tpcc compile '%s' -o refused.plan", path);
        char *words = (char *)read_text(FORMAT("%.*ssays", (int)(strlen(path) - strlen("json")), path));
        assert_false(path_exists("refused.plan"));
        assert_true(starts_with(message, FORMAT("%s:", path)));
        for (const char *line; (line = strtok_r(words, "\n", &words));) expect_contains(message, line);
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest divided[] = {cmocka_unit_test(cases_match_when_divided)};
    if (count > 1 && !strcmp(arguments[1], "--divided"))
        return lacks_mpi() ? EXIT_SKIPPED : RUN_TESTS(divided);
    if (count > 1 && !strcmp(arguments[1], "--any-target")) cmocka_set_skip_filter("*_on_other_*");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cases_match_pytorch),
        cmocka_unit_test(models_match_under_autocast),
        cmocka_unit_test(models_match_on_other_instructions),
        cmocka_unit_test(cases_match_on_other_vector_widths),
        cmocka_unit_test(faulty_models_are_refused),
    };
    return RUN_TESTS(tests);
}

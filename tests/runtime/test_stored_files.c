// What release 0.1.0 wrote opens, resumes and merges, with that release's own results.
#include "support/support.h"

#define TRAIN "tpcc train --data data.safetensors --threads 1 --quiet"
#define LORA "--lora fc --lora head --lora-rank 2"

static int copy_the_files(void **state) {
    shell(0, "cp -r \"$SOURCE\"/tests/files/release-0.1.0/. . && chmod -R u+w .");
    return 0;
}

static void expect_same_weights(const char *folder, const char *expected) {
    shell(0, "tpcc diff %s/model.safetensors expected/%s/model.safetensors --tolerance 1e-5", folder,
          expected);
}

static void a_plan_resumes_a_checkpoint_without_its_sources(void **state) {
    shell(0, "rm model.json parts.json && " TRAIN " model.plan --steps 6 --resume -o run");
    expect_same_weights("run", "run");
}

static void a_lora_run_resumes_only_at_its_own_scale(void **state) {
    const char *resume = TRAIN " model.json --weights run " LORA " --steps 6 --resume -o lora";
    expect_contains(shell(2, "%s", resume), "--lora-rank was 1.5, but is now 2");
    shell(0, "%s --lora-alpha 3", resume);
    expect_same_weights("lora", "lora");
}

static void a_lora_run_and_its_kept_checkpoint_merge(void **state) {
    shell(0, "tpcc merge lora -o last && tpcc merge lora/checkpoint-0000000002.safetensors -o earlier");
    expect_same_weights("last", "merged");
    expect_same_weights("earlier", "merged-2");
    expect_contains(shell(2, "cp lora/checkpoint.safetensors alone && tpcc merge alone -o other"),
                    "does not record its adapters' scale");
}

static void a_checkpoint_serves_as_weights(void **state) {
    shell(0, TRAIN " model.json --weights run/checkpoint.safetensors --steps 0 -o copy && "
                   "tpcc diff copy/model.safetensors run/model.safetensors");
}

static void a_golden_case_passes(void **state) { expect_contains(shell(0, "tpcc test case"), "1 passed"); }

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(a_plan_resumes_a_checkpoint_without_its_sources, copy_the_files),
        cmocka_unit_test_setup(a_lora_run_resumes_only_at_its_own_scale, copy_the_files),
        cmocka_unit_test_setup(a_lora_run_and_its_kept_checkpoint_merge, copy_the_files),
        cmocka_unit_test_setup(a_checkpoint_serves_as_weights, copy_the_files),
        cmocka_unit_test_setup(a_golden_case_passes, copy_the_files),
    };
    return RUN_TESTS(tests);
}

// --ranks and --machine.
#include "support/support.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\" --target cpu -D L=4 -D B=16"

static const char *best_flags(const char *flags) {
    const char *text = shell(0, "tpcc inspect " GPT " --json %s", flags);
    const Json *report = json_parse(&test_arena, "inspect", (Bytes){text, strlen(text)}, &(Error){0});
    return json_get_string(json_get(json_get(report, "search"), "best")->items, "flags");
}

static void a_slow_link_makes_a_pipeline_best(void **state) {
    shell(0, "echo '{\"within_host\": 2e7}' >slow.json");
    shell(0, "echo '{\"within_host\": 1e12}' >fast.json");
    expect_contains(best_flags("-D T=32 --ranks 2 --machine slow.json"), "--pp 2");
    assert_null(strstr(best_flags("-D T=32 --ranks 2 --machine fast.json"), "--pp"));
}

static void the_choice_fits_and_its_flags_pin_it(void **state) {
    const char *limited = "--ranks 2 --memory-limit 16M";
    double chosen = json_figure(shell(0, "tpcc inspect " GPT " --json %s", limited), "peak_bytes");
    assert_true(chosen <= 16 << 20);
    assert_true(json_figure(shell(0, "tpcc inspect " GPT " --json --ranks 2"), "peak_bytes") > 16 << 20);
    assert_true(json_figure(shell(0, "tpcc inspect " GPT " --json %s", best_flags(limited)), "peak_bytes") ==
                chosen);
    expect_contains(shell(0, "tpcc inspect " GPT " --ranks 2"), "Times are modelled");
}

static void given_flags_stay(void **state) {
    const char *flags = best_flags("--ranks 4 --tp 2 --recompute 1/2");
    expect_contains(flags, "--tp 2");
    expect_contains(flags, "--recompute 1/2");
}

static void what_cannot_be_is_refused(void **state) {
    expect_contains(shell(2, "tpcc inspect " GPT " --ranks 4 --tp 3"), "no multiple of the 3");
    expect_contains(shell(3, "tpcc inspect " GPT " --ranks 2 --memory-limit 1M"),
                    "the least that was planned needs");
    shell(0, "echo '{\"flop\": 1}' >m.json");
    expect_contains(shell(2, "tpcc inspect " GPT " --ranks 2 --machine m.json"), "flops");
    shell(0, "echo '{\"flops\": 0}' >m.json");
    expect_contains(shell(2, "tpcc inspect " GPT " --ranks 2 --machine m.json"), "must be a positive number");
    shell(0, "echo '{\"host_ranks\": 1.5}' >m.json");
    expect_contains(shell(2, "tpcc inspect " GPT " --ranks 2 --machine m.json"), "must be a whole number");
    expect_contains(shell(2, "tpcc inspect " GPT " --machine m.json"), "--machine needs --ranks");
}

// Each example depends on the others, so every plan with micro-batches is refused.
static void one_refused_plan_does_not_end_the_search(void **state) {
    const char *model = "\"$SOURCE/tests/golden/cases/model-batch-statistics/model.json\" --target cpu";
    expect_contains(shell(2, "tpcc inspect %s --micro-batches 2", model), "mixes the examples");
    assert_null(strstr(shell(0, "tpcc inspect %s --ranks 3", model), "--micro-batches"));
}

static void running_ranks_measure_and_agree(void **state) {
    if (lacks_mpi()) skip();
    const char *train = "tpcc train " GPT " -D T=16 --data \"$SOURCE/README.md\" --steps 2";
    shell(0, "%s -o alone", train);
    expect_contains(shell(0, "%s --ranks 2 -o ranks", train), "--ranks 2 chose --");
    expect_tensor("ranks/model.safetensors", read_tensor("alone/model.safetensors", "wte.weight"), 1e-4);
    const char *generate = "tpcc generate " GPT " -D T=16 --weights alone --tokens 84,104 --max-tokens 2";
    write_json("fixed.json",
               "{'flops': 1e9, 'memory_bandwidth': 1e10, 'within_host': 1e12, 'latency': 1e-9}");
    expect_contains(shell(0, "%s -D B=1 --ranks 2 --machine fixed.json", generate),
                    "--ranks 2 chose --tp 2\n");
    expect_contains(shell(0, "%s --cp 2", generate), "generation splits no positions");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_slow_link_makes_a_pipeline_best),
        cmocka_unit_test(the_choice_fits_and_its_flags_pin_it),
        cmocka_unit_test(given_flags_stay),
        cmocka_unit_test(what_cannot_be_is_refused),
        cmocka_unit_test(one_refused_plan_does_not_end_the_search),
        cmocka_unit_test(running_ranks_measure_and_agree),
    };
    return RUN_TESTS(tests);
}

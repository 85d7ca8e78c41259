// What the compiler plans for a mesh or a memory limit: shares, collectives and bytes. Nothing runs.
#include <stdlib.h>
#include <string.h>

#include "support/support.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\""

static const Json *inspect(const char *model, const char *flags) {
    Error error = {0};
    const char *text = shell(0, "tpcc inspect %s %s --json", model, flags);
    const Json *report = json_parse(&test_arena, "output", (Bytes){text, strlen(text)}, &error);
    EXPECT(report, &error);
    return report;
}

static double figure(const char *flags, const char *key) {
    return json_get(inspect(GPT, flags), key)->number;
}

static int collectives(const char *model, const char *flags, const char *kind) {
    return (int)json_get(json_get(inspect(model, flags), "collectives"), kind)->number;
}

static void the_shards_add_up_to_the_parameters(void **state) {
    const Json *report = inspect("\"$SOURCE/models/opt-125m-postnorm.json\"", "--fsdp 4"),
               *ranks = json_get(report, "ranks");
    int64_t total = 0;
    for (int i = 0; i < ranks->count; i++) total += (int64_t)json_get(&ranks->items[i], "parameters")->number;
    assert_int_equal(total, 162302545);
    assert_int_equal(json_get(report, "parameters")->number, total);
    // A quarter of 16 bytes a parameter, and the vocabulary's matrices while they are whole.
    assert_true(json_get(report, "peak_bytes")->number < 0.4 * 16 * (double)total);
}

static void a_layer_scatters_four_times_under_tp(void **state) {
    static const char *const models[] = {
        GPT, "\"$SOURCE/models/llama-135m.json\" -D D=96 -D H=6 -D KV=2 -D F=64 -D T=8"};
    for (int i = 0; i < COUNT_OF(models); i++) {
        // Two of the gathers repeat the forward pass's.
        static const struct {
            const char *kind;
            int count;
        } each_layer[] = {{"reduce_scatter", 4}, {"all_gather", 6}, {"all_reduce", 0}};
        for (int k = 0; k < COUNT_OF(each_layer); k++)
            assert_int_equal(collectives(models[i], "--tp 2 -D L=3", each_layer[k].kind) -
                                 collectives(models[i], "--tp 2 -D L=2", each_layer[k].kind),
                             each_layer[k].count);
    }
}

static void fsdp_gathers_twice_unless_told_to_keep(void **state) {
    int twice = collectives(GPT, "-D D=384 -D L=2 --fsdp 2", "all_gather"),
        once = collectives(GPT, "-D D=384 -D L=2 --fsdp 2 --keep-gathered", "all_gather");
    assert_int_equal(once, 2 * 4 + 1 + 1); // the matrices, the table, and a bucket of all the rest
    assert_in_range(twice, 2 * once - 1, 2 * once);
    assert_true(figure("-D D=384 -D L=2 --fsdp 2", "arena_bytes") <
                figure("-D D=384 -D L=2 --fsdp 2 --keep-gathered", "arena_bytes"));
}

static void an_annotation_overrides_the_choice(void **state) {
    const char *model =
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 4]}}, 'params': {'w': {'shape': [6, 4]%s}}, 'nodes': "
        "[{'out': 'y', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'y', 'op': '%s', 'in': ['y'], 'dim': 1}], "
        "'outputs': ['y']}";
    static const char *const cases[][3] = {
        {"", "sum", "tp on axis 0"},
        {", 'tp': -1", "sum", "tp on axis 1"},
        {", 'tp': 'replicated'", "sum", "not split by tp: its annotation says so"},
        {", 'tp': 0", "cumsum", "tp on axis 0"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_contains(
            shell(0, "tpcc inspect %s --tp 2", write_json("m.json", FORMAT(model, cases[i][0], cases[i][1]))),
            cases[i][2]);
    expect_contains(shell(2, "tpcc inspect %s", write_json("m.json", FORMAT(model, ", 'tp': 2", "sum"))),
                    "'tp' names axis 2");
}

static void recomputing_and_micro_batches_save_memory(void **state) {
    double whole = figure("", "arena_bytes");
    assert_true(figure("--recompute all", "arena_bytes") < 0.6 * whole);
    assert_true(figure("--micro-batches 4", "arena_bytes") < 0.4 * whole);
}

static void a_memory_limit_is_met_or_explained(void **state) {
    assert_int_equal(figure("--memory-limit 1GiB", "micro_batches"), 1);
    assert_true(figure("--memory-limit 30MB", "peak_bytes") <= 30e6);
    double with_half = figure("--micro-batches 1 --recompute 1/2", "peak_bytes");
    assert_true(figure(FORMAT("--micro-batches 1 --memory-limit %.0f", with_half), "peak_bytes") ==
                with_half);
    const char *refusal = shell(3, "tpcc compile " GPT " --memory-limit 8M");
    expect_contains(refusal, "does not fit in --memory-limit 8.0 MiB");
    expect_contains(refusal, "optimizer state");
    expect_contains(shell(2, "tpcc compile " GPT " --memory-limit lots"), "such as 24GiB");
}

// The weights and their optimizer alone are over this limit.
static void a_refusal_gives_the_least_and_flags_that_fit(void **state) {
    const char *model = GPT " -D L=2 -D B=4 -D T=32";
    double least = INFINITY;
    for (int i = 0; i < 6; i++) {
        const char *flags = FORMAT("--micro-batches %d --recompute %s", 1 << i % 3, i / 3 ? "all" : "none");
        least = fmin(least, json_get(inspect(model, flags), "peak_bytes")->number);
    }
    expect_contains(shell(3, "tpcc compile %s --memory-limit 1K", model),
                    FORMAT("a rank needs %s:", phrase_bytes((int64_t)least).text));

    double limit = json_get(inspect(model, "--param-dtype bf16"), "peak_bytes")->number;
    limit = fmin(limit, least - 1);
    const char *refusal = shell(3, "tpcc compile %s --memory-limit %.0f", model, limit);
    expect_contains(refusal, "it fits with --param-dtype bf16\n");
    expect_contains(refusal, "it fits with --fsdp");
    static const char advice[] = "it fits with ";
    for (const char *at = refusal; (at = strstr(at, advice));) {
        at += strlen(advice);
        const char *flags = FORMAT("%.*s --memory-limit %.0f", (int)strcspn(at, "\n"), at, limit);
        assert_true(json_get(inspect(model, flags), "peak_bytes")->number <= limit);
    }
}

static void micro_batches_are_refused_where_examples_mix(void **state) {
    expect_contains(shell(2, "tpcc compile \"$SOURCE/tests/golden/cases/model-batch-statistics/model.json\" "
                             "--micro-batches 3"),
                    "'mean1'");
}

static void an_empty_parameter_trains_in_micro_batches_on_a_mesh(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 4}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 0]}}, 'params': "
               "{'a': {'shape': [2]},"
               "'empty': {'shape': [0]}}, 'nodes': [{'out': 'y', 'op': 'mul', 'in': ['x', 'empty']},"
               "{'out': 'y', 'op': 'sum', 'in': ['y']}, {'out': 'y', 'op': 'add', 'in': ['y', 'a']},"
               "{'out': 'loss', 'op': 'mean', 'in': ['y']}], 'loss': 'loss'}");
    expect_contains(shell(0, "tpcc inspect m.json --dp 2 --micro-batches 2"), "2 ranks");
}

static void an_empty_result_is_joined_from_micro_batches(void **state) {
    write_json("m.json", "{'tpcc': 1, 'dims': {'B': 4}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 2]}}, "
                         "'params': {'a': {'shape': [2]}},"
                         "'nodes': [{'out': 'y', 'op': 'mul', 'in': ['x', 'a']},"
                         "{'out': 'y', 'op': 'slice', 'in': ['y'], 'dim': 1, 'end': 0}], 'outputs': ['y']}");
    expect_contains(shell(0, "tpcc inspect m.json --micro-batches 2"), "forward pass");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_shards_add_up_to_the_parameters),
        cmocka_unit_test(a_layer_scatters_four_times_under_tp),
        cmocka_unit_test(fsdp_gathers_twice_unless_told_to_keep),
        cmocka_unit_test(an_annotation_overrides_the_choice),
        cmocka_unit_test(recomputing_and_micro_batches_save_memory),
        cmocka_unit_test(a_memory_limit_is_met_or_explained),
        cmocka_unit_test(a_refusal_gives_the_least_and_flags_that_fit),
        cmocka_unit_test(micro_batches_are_refused_where_examples_mix),
        cmocka_unit_test(an_empty_parameter_trains_in_micro_batches_on_a_mesh),
        cmocka_unit_test(an_empty_result_is_joined_from_micro_batches),
    };
    return RUN_TESTS(tests);
}

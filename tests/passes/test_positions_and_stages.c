// --cp, --pp, and the split by position under --tp, on real ranks and in plans. The golden cases hold their
// arithmetic on more meshes, in the interpreter.
#include "support/support.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=2 -D T=14 -D B=4"
#define TRAIN "--data \"$SOURCE/README.md\" --quiet --overwrite"

static void expect_same_weights(const char *got, const char *wanted, double tolerance) {
    got = FORMAT("%s/model.safetensors", got);
    wanted = FORMAT("%s/model.safetensors", wanted);
    Strings names = tensor_names(wanted);
    for (int i = 0; i < names.count; i++)
        if (ends_with(names.items[i], "weight"))
            expect_tensor(got, read_tensor(wanted, names.items[i]), tolerance);
}

static void a_run_moves_from_stages_to_positions_to_one_rank(void **state) {
    if (lacks_mpi()) skip();
    shell(0, "tpcc train " GPT " " TRAIN " --steps 4 -o alone");
    static const char *const legs[] = {"--pp 2 --micro-batches 3", "--cp 2", "--tp 2", ""};
    for (int i = 0; i < COUNT_OF(legs); i++)
        shell(0, "tpcc train " GPT " --data \"$SOURCE/README.md\" --steps %d %s --resume -o moved", i + 1,
              legs[i]);
    expect_same_weights("moved", "alone", 1e-4);
}

static void a_pipeline_generates_alike(void **state) {
    if (lacks_mpi()) skip();
    shell(0, "tpcc train " GPT " " TRAIN " --steps 2 -o run");
    const char *generate =
        "tpcc generate " GPT " --weights run --tokens 84,104,101 --max-tokens 6 --temperature 1";
    assert_string_equal(shell(0, "%s --pp 2", generate), shell(0, "%s", generate));
    // The head is all of the second stage, which then has no cache.
    const char *wide =
        "tpcc generate \"$SOURCE/models/gpt-mini.json\" -D L=1 -D V=4096 -D T=14 --weights wide "
        "--tokens 84,104,101 --max-tokens 6 --temperature 1";
    shell(0, "tpcc train \"$SOURCE/models/gpt-mini.json\" -D L=1 -D V=4096 -D T=14 -D B=2 " TRAIN
             " --steps 1 -o wide");
    assert_string_equal(shell(0, "%s --pp 2 --repetition-penalty 1.3", wide),
                        shell(0, "%s --repetition-penalty 1.3", wide));
}

// The first stage does not read the targets.
static void every_stage_stops_at_a_bad_label(void **state) {
    if (lacks_mpi()) skip();
    const double ids[] = {1, 2}, targets[] = {1, 999};
    write_tensors(
        "bad.safetensors",
        (TestTensor[]){{"input_ids", I32, SHAPE(1, 2), ids}, {"targets", I32, SHAPE(1, 2), targets}}, 2);
    expect_contains(shell(2, "tpcc run \"$SOURCE/models/gpt-mini.json\" -D L=2 --inputs bad.safetensors --pp "
                             "2 -o out.safetensors"),
                    "index 999 is out of range");
}

static const Json *inspect(const char *model, const char *flags) {
    const char *text =
        shell(0, "tpcc inspect \"$SOURCE/models/%s.json\" --json --target cpu %s", model, flags);
    return json_parse(&test_arena, "inspect", (Bytes){text, strlen(text)}, &(Error){0});
}

static double of_rank(const Json *report, int rank, const char *key) {
    return json_get(&json_get(report, "ranks")->items[rank], key)->number;
}

static double activations(const char *model, const char *flags) {
    return of_rank(inspect(model, flags), 0, "activation_bytes");
}

// With one example, --dp 2 divides nothing.
static void each_rank_keeps_only_its_positions(void **state) {
    double whole = activations("llama-135m", "-D B=1 -D T=16384 --dp 2");
    assert_true(activations("llama-135m", "-D B=1 -D T=16384 --cp 4") < 0.35 * whole);
    assert_true(activations("llama-135m", "-D B=1 -D T=16384 --tp 3") < 0.36 * whole);
    double hybrid = activations("hybrid-mini", "-D B=1 -D T=16384 --dp 2");
    assert_true(activations("hybrid-mini", "-D B=1 -D T=16384 --cp 4") < 0.35 * hybrid);
}

static void stages_are_even_and_keep_few_micro_batches(void **state) {
    const Json *report = inspect("llama-135m", "-D L=8 -D V=256 -D B=8 -D T=2048 --pp 2 --micro-batches 8");
    double balance = of_rank(report, 0, "parameters") / of_rank(report, 1, "parameters");
    assert_true(balance > 0.9 && balance < 1.1);
    double with_four = activations("llama-135m", "-D L=8 -D V=256 -D B=4 -D T=2048 --pp 2 --micro-batches 4");
    assert_true(of_rank(report, 0, "activation_bytes") < 1.02 * with_four);
}

static void each_quarter_that_is_recomputed_saves_memory(void **state) {
    static const char *const steps[] = {"none", "1/4", "1/2", "3/4", "all"};
    double before = INFINITY;
    for (int i = 0; i < COUNT_OF(steps); i++) {
        const Json *report =
            inspect("llama-135m", FORMAT("-D L=16 -D V=256 -D T=2048 --recompute %s", steps[i]));
        assert_string_equal(json_get_string(report, "recompute"), steps[i]);
        assert_true(json_get(report, "arena_bytes")->number < before);
        before = json_get(report, "arena_bytes")->number;
    }
}

static void a_model_without_positions_is_warned_of(void **state) {
    expect_contains(shell(0, "tpcc inspect \"$SOURCE/models/mlp.json\" --cp 2"), "no positions to split");
}

// No node reads `unused`, so nothing else says which stage it is in.
static void an_average_is_updated_in_its_own_stage(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'inputs': {'x': {'shape': [8, 999]}}, 'params': {'a': {'shape': [999, 999]},"
               "'unused': {'shape': [3]}, 'b': {'shape': [999, 999]}},"
               "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'a']},"
               "{'out': 'y', 'op': 'linear', 'in': ['y', 'b']}, {'out': 'loss', 'op': 'mean', 'in': ['y']}],"
               "'loss': 'loss', 'train': {'ema': 0.7}}");
    const char *report = shell(0, "tpcc inspect m.json --pp 2");
    expect_contains(report, "send to stage 1 of f32[7992]");
    assert_null(strstr(report, "of f32[3]"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_run_moves_from_stages_to_positions_to_one_rank),
        cmocka_unit_test(a_pipeline_generates_alike),
        cmocka_unit_test(every_stage_stops_at_a_bad_label),
        cmocka_unit_test(each_rank_keeps_only_its_positions),
        cmocka_unit_test(stages_are_even_and_keep_few_micro_batches),
        cmocka_unit_test(each_quarter_that_is_recomputed_saves_memory),
        cmocka_unit_test(a_model_without_positions_is_warned_of),
        cmocka_unit_test(an_average_is_updated_in_its_own_stage),
    };
    return RUN_TESTS(tests);
}

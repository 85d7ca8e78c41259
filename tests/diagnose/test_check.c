// Planted faults: the gradient doctor must diagnose each, and training must name the node behind a NaN.
#include <math.h>
#include <string.h>

#include "support/support.h"

// Two layers, with `between` on line 3. It must leave a value named h, and may use the parameter `extra`.
static void write_model(const char *between, const char *extra_init, const char *train) {
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'include': ['std/nn'], 'dims': {'B': 16}, 'batch': 'B', 'inputs': {'x': "
                      "{'shape': ['B', 8]}, 'y': {'shape': ['B'], 'dtype': 'i32'}},\n"
                      "'params': {%s}, 'nodes': [{'out': 'h', 'op': 'Linear', 'name': 'first', 'in': ['x'], "
                      "'Out': 32},\n%s\n"
                      "{'out': 'z', 'op': 'Linear', 'name': 'second', 'in': ['h'], 'Out': 4}, {'out': "
                      "'loss', 'op': 'cross_entropy', 'in': ['z', 'y']}],"
                      "'loss': 'loss', 'train': {'lr': %s}}",
                      extra_init ? FORMAT("'extra': {'shape': [32], 'init': %s}", extra_init) : "", between,
                      train));
}

// Returns the report as text, having checked that the first finding in JSON is of that kind.
static const char *check(int status, const char *flags, const char *kind) {
    const char *text = shell(status, "tpcc check m.json --json %s", flags);
    Error error = {0};
    const Json *report = json_parse(&test_arena, "report", (Bytes){text, strlen(text)}, &error);
    EXPECT(report, &error);
    const Json *findings = json_get(report, "findings");
    assert_string_equal(findings->count ? json_get_string(findings->items, "kind") : "none", kind);
    assert_int_equal(json_get(report, "gradients_flow")->number, !status);
    assert_int_equal(json_get(json_get(report, "parameters")->items, "setups")->count, 4);
    return strstr(shell(status, "tpcc check m.json %s", flags), "Diagnosis");
}

static void a_healthy_model_gets_flags_to_use(void **state) {
    write_model("{'out': 'h', 'op': 'tanh', 'in': ['h']},", NULL, "0.01");
    expect_contains(check(0, "", "none"), "gradients flow in all four set-ups.\nUse --autocast bf16. To save "
                                          "more memory, add --param-dtype bf16");
    expect_contains(check(0, "--autocast f16", "none"), "Use --autocast f16");
}

static void the_node_that_cuts_the_path_is_named(void **state) {
    static const char *const cuts[][2] = {
        {"{'out': 'h', 'op': 'detach', 'in': ['h']},",
         "m.json:3:1: node 'h' (detach) cuts the path to the loss: it detaches\n    parameters: "
         "first.weight, first.bias\n"},
        {"{'out': 'i', 'op': 'cast', 'in': ['h'], 'dtype': 'i32'}, {'out': 'h', 'op': 'add', 'in': ['i', "
         "0.5]},",
         "m.json:3:1: node 'i' (cast) cuts the path to the loss: it goes through integer"},
        {"{'out': 'i', 'op': 'argmax', 'in': ['h'], 'dim': 1, 'keepdim': true}, {'out': 'h', 'op': 'sin', "
         "'in': ['i']},",
         "m.json:3:1: node 'i' (argmax) cuts the path"},
        {"{'out': 'h', 'op': 'tanh', 'in': ['x']},", "the loss does not depend on the nodes that use it"},
    };
    for (int i = 0; i < COUNT_OF(cuts); i++) {
        write_model(cuts[i][0], NULL, "0.01");
        expect_contains(check(1, "", "unreachable"), cuts[i][1]);
    }
    write_model("", "'ones'", "0.01");
    expect_contains(check(1, "", "unreachable"), "no node uses it\n    parameters: extra\n");
}

static void a_dead_relu_is_found(void **state) {
    write_model("{'out': 'h', 'op': 'sub', 'in': ['h', 100]}, {'out': 'dead', 'op': 'relu', 'in': ['h']}, "
                "{'out': 'h', 'op': 'mul', 'in': ['dead', 2]},",
                NULL, "0.01");
    const char *diagnosis = check(1, "", "zero");
    expect_contains(diagnosis, "node 'dead' (relu) passes no gradient back: it is dead or saturated for "
                               "every element of this batch\n    parameters: first.weight, first.bias\n");
    expect_contains(diagnosis,
                    "node 'dead' (relu) gives only zeros on this batch\n    parameters: second.weight\n");
    expect_contains(diagnosis, "no flag will help");
}

static void a_layer_that_starts_at_zero_is_no_fault(void **state) {
    write_model("{'out': 'g', 'op': 'mul', 'in': ['h', 'extra']}, {'out': 'h', 'op': 'add', 'in': ['g', 1]},",
                "'zeros'", "0.01");
    expect_contains(check(0, "", "zero_at_first"), "the parameter 'extra' is all zeros");
}

static void f16_underflow_is_found(void **state) {
    write_model("{'out': 'g', 'op': 'mul', 'in': ['h', 1e-12]}, {'out': 'h', 'op': 'add', 'in': ['g', 1]},",
                NULL, "0.01");
    const char *diagnosis = check(1, "--autocast f16", "underflow");
    expect_contains(diagnosis, "node 'first.y' (linear) has a gradient that underflows f16");
    expect_contains(diagnosis, "Try --autocast bf16");
    shell(0, "tpcc check m.json");
    write_model("{'out': 'g', 'op': 'cast', 'in': ['h'], 'dtype': 'f16'}, {'out': 'h', 'op': 'cast', 'in': "
                "['g'], 'dtype': 'f32'},"
                "{'out': 'h', 'op': 'mul', 'in': ['h', 1e-7]}, {'out': 'h', 'op': 'add', 'in': ['h', 1]},",
                NULL, "0.01");
    expect_contains(check(1, "", "underflow"), "node 'g' (cast) has a gradient that underflows f16");
}

static void updates_below_bf16_are_found(void **state) {
    write_model("", NULL, "1e-6");
    const char *diagnosis = check(0, "", "lost_updates");
    expect_contains(diagnosis, "below bf16's resolution, and round-to-nearest would lose it");
    expect_contains(diagnosis, "parameters: first.weight, second.weight\n");
    expect_contains(diagnosis, "Keep the parameters in f32");
}

static void the_first_node_to_leave_the_finite_is_named(void **state) {
    static const char *const faults[][2] = {
        {"{'out': 'bad', 'op': 'log', 'in': ['h']}, {'out': 'h', 'op': 'tanh', 'in': ['bad']},",
         "m.json:3:1: node 'bad' (log) was the first to produce NaN"},
        {"{'out': 'h', 'op': 'add', 'in': ['h', 500]}, {'out': 'bad', 'op': 'exp', 'in': ['h']}, {'out': "
         "'h', 'op': 'sin', 'in': ['bad']},",
         "node 'bad' (exp) was the first to produce infinity"},
        {"{'out': 'flat', 'op': 'mul', 'in': ['h', 0]}, {'out': 'h', 'op': 'sqrt', 'in': ['flat']},",
         "node 'h' (sqrt) was the first to produce infinity, in its gradient"},
        {"{'out': 'no', 'op': 'gt', 'in': ['h', 99]}, {'out': 'h', 'op': 'where', 'in': ['no', 'h', "
         "-1e999]}, {'out': 'h', 'op': 'softmax', 'in': ['h'], 'dim': 1},",
         "node 'h' (softmax) was the first to produce NaN"},
    };
    double *x = random_values(128, 0, 1);
    WRITE_TENSORS("data.safetensors", {"x", F32, SHAPE(16, 8), x},
                  {"y", I32, SHAPE(16), random_values(16, 4, 2)});
    for (int i = 0; i < COUNT_OF(faults); i++) {
        write_model(faults[i][0], NULL, "0.01");
        expect_contains(shell(1, "tpcc train m.json --data data.safetensors --steps 1 -o run"), faults[i][1]);
        assert_false(path_exists("run/model.safetensors"));
        expect_contains(shell(1, "tpcc check m.json --data data.safetensors"), faults[i][1]);
    }
    write_model("", NULL, "0.01");
    x[100] = NAN;
    WRITE_TENSORS("data.safetensors", {"x", F32, SHAPE(16, 8), x},
                  {"y", I32, SHAPE(16), random_values(16, 4, 2)});
    expect_contains(
        shell(
            1,
            "tpcc train m.json -D B=5 --data data.safetensors --steps 9 --no-shuffle --autocast f16 -o run"),
        "step 3: the loss is");
    expect_contains(read_text("printed"), "the input 'x' holds NaN");
}

static void a_small_retnet_distils_on_a_random_batch(void **state) {
    expect_contains(
        shell(0,
              "tpcc check \"$SOURCE/models/retnet-350m.json\" -D V=300 -D D=48 -D L=1 -D K=8 -D distill=1"),
        "gradients flow in all four set-ups");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_healthy_model_gets_flags_to_use),
        cmocka_unit_test(the_node_that_cuts_the_path_is_named),
        cmocka_unit_test(a_dead_relu_is_found),
        cmocka_unit_test(a_layer_that_starts_at_zero_is_no_fault),
        cmocka_unit_test(f16_underflow_is_found),
        cmocka_unit_test(updates_below_bf16_are_found),
        cmocka_unit_test(the_first_node_to_leave_the_finite_is_named),
        cmocka_unit_test(a_small_retnet_distils_on_a_random_batch),
    };
    return RUN_TESTS(tests);
}

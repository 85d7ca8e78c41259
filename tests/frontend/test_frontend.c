// Modules, dims, type promotion and the wording of errors.
#include <string.h>

#include "support/support.h"

static Engine engine;
static Error error;

// Returns NULL after an error, which stays in `error`.
static Model *try_lowering(const char *members) {
    engine_close(&engine);
    error = (Error){0};
    EXPECT(engine_open(&engine, &(EngineOptions){write_json("m.json", FORMAT("{'tpcc': 1,\n%s}", members))},
                       &error),
           &error);
    return engine.resident = engine_lower(&engine, &(Request){GOAL_FORWARD}, &error);
}

static Model *lower(const char *members) {
    Model *model = try_lowering(members);
    EXPECT(model, &error);
    return model;
}

static void expect_refusal(const char *members, const char *message) {
    assert_null(try_lowering(members));
    assert_int_equal(error.status, STATUS_BAD_INPUT);
    expect_contains(error.message, message);
}

static void expect_params(const Model *model, const char *expected) {
    const char *listed = "";
    for (int i = 0; i < model->signature.params.count; i++) {
        const TensorSpec *param = &model->signature.params.items[i].tensor;
        listed = FORMAT("%s%s%s%s", listed, i ? " " : "", param->name, phrase_shape(param->shape).text);
    }
    assert_string_equal(listed, expected);
}

#define X "'include': ['std/nn'], 'inputs': {'x': {'shape': [2, 3]}},\n"

static void modules_name_their_parameters_by_nesting_and_round(void **state) {
    expect_params(
        lower(
            X
            "'modules': {'Block': {'dims': {'N': null}, 'inputs': ['x'], 'outputs': ['x'],"
            "'nodes': [{'out': 'x', 'op': 'Linear', 'name': 'fc', 'in': ['x'], 'Out': 'N', 'bias': 'N-4'}]}},"
            "'nodes': [{'out': 'y', 'op': 'Block', 'name': 'h', 'repeat': 2, 'index': 'i', 'N': '4+i', 'in': "
            "['x']}], 'outputs': ['h.0.fc.y']"),
        "h.0.fc.weight[4, 3] h.1.fc.weight[5, 4] h.1.fc.bias[5]");
    expect_params(lower(X "'nodes': [{'out': 'y', 'op': 'LayerNorm', 'name': 'n', 'repeat': 0, 'in': "
                          "['x']}], 'outputs': ['y']"),
                  "");
}

static void one_name_twice_shares_the_parameters(void **state) {
    const char *twice = X "'nodes': [{'out': 'y', 'op': 'Linear', 'name': 'fc', 'in': ['x'], 'Out': %d}, "
                          "{'out': 'y', 'op': 'Linear', 'name': 'fc', 'in': ['y'], 'Out': 3}]";
    expect_params(lower(FORMAT(twice, 3)), "fc.weight[3, 3] fc.bias[3]");
    expect_refusal(FORMAT(twice, 5), "'fc.weight' is f32[3, 5] here, but was first declared as f32[5, 3]");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'LayerNorm', 'in': ['x']}]",
                   "give the module's call a \"name\"");
}

static void includes_are_relative_and_travel_in_the_plan(void **state) {
    shell(0, "mkdir -p lib/deep");
    write_json("lib/a.json", "{'tpcc': 1, 'include': ['deep/b.json', './a.json']}");
    write_json("lib/deep/b.json",
               "{'tpcc': 1, 'include': ['../a.json'], 'modules': {'Twice': {'inputs': ['x'], 'outputs': "
               "['y'], 'nodes': [{'out': 'y', 'op': 'add', 'in': ['x', 'x']}]}}}");
    lower("'include': ['lib/a.json'], 'dims': {'N': 1}, 'inputs': {'x': {'shape': ['N']}}, 'nodes': [{'out': "
          "'y', 'op': 'Twice', 'in': ['x']}], 'outputs': ['y']");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2), VALUES(1, 2)});
    shell(
        0,
        "tpcc compile m.json && rm -r lib m.json && tpcc run m.plan --inputs x.safetensors -o y.safetensors");
    expect_tensor("y.safetensors", (TestTensor){"y", F32, SHAPE(2), VALUES(2, 4)}, 0);
    expect_refusal("'include': ['std/nope']",
                   "m.json:2:13: the standard library has no 'std/nope'; it has 'std/conv' 'std/distill'");
}

static void runaway_expansion_is_refused(void **state) {
    expect_refusal(X "'modules': {'A': {'inputs': ['x'], 'outputs': ['x'], 'nodes': [{'out': 'x', 'op': 'A', "
                     "'in': ['x']}]}},"
                     "'nodes': [{'out': 'y', 'op': 'A', 'in': ['x']}]",
                   "does 'A' call itself?");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'LayerNorm', 'name': 'n', 'repeat': 1e9, 'in': ['x']}]",
                   "'repeat' must be from 0 to");
}

static void dims_are_expressions_in_any_order(void **state) {
    expect_params(lower("'dims': {'A': 'sqrt(B) * -(1 - 3)', 'B': '0.1*30*3', 'C': 32.0}, 'params': {'w': "
                        "{'shape': ['A', 'C/3*3', 2.0]}}"),
                  "w[6, 32, 2]");
    expect_refusal("'dims': {'A': 'B+1', 'B': 'A'}", "is defined in terms of itself");
    expect_refusal("'dims': {'A': '1/(2-2)'}", "division by zero in the expression '1/(2-2)'");
    expect_refusal("'dims': {'A': '2**3'}", "a number or a dim is missing");
    expect_refusal("'dims': {'Width': 1, 'A': 'width'}", "unknown dim 'width'; did you mean 'Width'?");
}

static void types_promote_as_in_pytorch(void **state) {
    static const struct {
        const char *op, *operands;
        DType result;
    } cases[] = {
        {"add", "'i', 1", I32},         {"add", "'i', 1.0", I32},
        {"add", "'i', 0.5", F32},       {"div", "'i', 2", F32},
        {"add", "'i', 'l0'", I32},      {"add", "'b', 1", I64},
        {"mul", "'b', 'b'", BOOL},      {"mul", "'h', 0.5", BF16},
        {"mul", "'h', 'f0'", BF16},     {"mul", "'h', 'g'", F32},
        {"mul", "'i', 'h'", BF16},      {"sum", "'i'", I64},
        {"sum", "'h'", BF16},           {"exp", "'i'", F32},
        {"argmax", "'h'", I64},         {"where", "'b', 1, 0", I64},
        {"where", "'b', 'h', 0", BF16}, {"add", "'i', 1e10", I64},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const Model *model = lower(FORMAT(
            "'inputs': {'i': {'shape': [2], 'dtype': 'i32'}, 'l0': {'shape': [], 'dtype': 'i64'}, 'b': "
            "{'shape': [2], 'dtype': 'bool'},"
            "'h': {'shape': [2], 'dtype': 'bf16'}, 'g': {'shape': [2], 'dtype': 'f16'}, 'f0': {'shape': []}},"
            "'nodes': [{'out': 'y', 'op': '%s', 'in': [%s]}], 'outputs': ['y']",
            cases[i].op, cases[i].operands));
        assert_string_equal(dtype_names[model->builder.graph->roots.items[0].value->dtype],
                            dtype_names[cases[i].result]);
    }
}

static void errors_give_the_place_the_node_and_the_shapes(void **state) {
    assert_null(try_lowering(
        X "'params': {'é': {'shape': [4]}}, 'nodes': [{'out': 'y', 'op': 'add', 'in': ['x', 'é']}]"));
    assert_string_equal(
        error.message,
        "m.json:3:44: node 'y' (add): shapes [2, 3] and [4] do not broadcast\n  x: f32[2, 3]\n  é: f32[4]");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'SplitHeads', 'in': ['x'], 'Heads': 2}]",
                   "m.json:3:11: node 'y' (SplitHeads): the input 'x' must have 3 axes, not 2");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'Linear', 'name': 'fc', 'in': ['x'], 'Out': 1.5}]",
                   "m.json:3:11: note: in node 'y' (Linear)");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'Linear', 'name': 'fc', 'in': ['x'], 'Ot': 1}]",
                   "did you mean 'Out'?");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'softmax', 'in': ['x']}]",
                   "the attribute 'dim' is missing");
    expect_refusal(X "'nodes': [{'out': 'y', 'op': 'add', 'in': ['x']}]",
                   "'in' has 1 operand, but the op takes (x, y)");
    expect_refusal(X "'nodes': [{'out': ['a', 'b'], 'op': 'split', 'in': ['x'], 'sizes': 1, 'dim': 1}]",
                   "it gives 3 results, but 'out' names 2");
    expect_refusal("'train': {'optimizer': 'adam', 'momentum': 0.9}", "adam does not take 'momentum'");
    expect_refusal("'ouputs': []", "did you mean 'outputs'?");
}

static void syntax_errors_name_their_cause(void **state) {
    expect_refusal("'dims': {'A': 1,}",
                   "m.json:2:17: invalid JSON: a comma may not come before a closing bracket");
    expect_refusal("// sizes\n'dims': {}", "m.json:2:1: invalid JSON: JSON has no comments");
    expect_refusal("'dims': {} 'name': 'a'", "m.json:2:12: invalid JSON: is a comma or a colon missing?");
    expect_refusal("'dims': {}} {", "invalid JSON");
}

// Wrong operands of every rank and type get an error or a valid graph, and never a crash.
static void no_op_crashes_on_unsuitable_operands(void **state) {
    static const char *const operands[] = {"'s'", "'v'", "'m'", "'t'", "'e'", "'i'", "'b'", "2"};
    enum { KINDS = COUNT_OF(operands) };
    int accepted = 0, refused = 0;
    for (int o = 0; op_at(o); o++) {
        const Op *op = op_at(o);
        if (!op->lower) continue;
        int least, most;
        op_operand_range(op, &least, &most);
        for (int trial = 0; trial < 120; trial++) {
            const double *draw = random_values(16, (int64_t)KINDS * 3, (uint64_t)trial);
            const char *node = FORMAT("'op': '%s', 'in': [", op->name);
            for (int i = 0, count = (int)min64(least + (int)draw[15] % 3, most); i < count; i++)
                node = FORMAT("%s%s%s", node, i ? ", " : "", operands[(int)draw[trial % 2 ? i : 0] % KINDS]);
            node = FORMAT("%s]", node);
            for (int a = 0; a < op->attr_count; a++) {
                const AttrSpec *spec = &op->attrs[a];
                if (spec->internal || (!spec->required && (int)draw[8 + a] % 2)) continue;
                node = spec->words ? FORMAT("%s, '%s': '%s'", node, spec->name, spec->words[1])
                                   : FORMAT("%s, '%s': %d", node, spec->name, (int)draw[4 + a] % 5 - 2);
            }
            Model *model =
                try_lowering(FORMAT("'params': {'s': {'shape': []}, 'v': {'shape': [2]}, 'm': {'shape': [2, "
                                    "2]}, 't': {'shape': [1, 2, 3, 2]}, 'e': {'shape': [2, 2, 0, 2]}},"
                                    "'inputs': {'i': {'shape': [2], 'dtype': 'i32'}, 'b': {'shape': [2, 2], "
                                    "'dtype': 'bool'}}, 'nodes': [{'out': 'y', %s},"
                                    "{'out': 'z', 'op': 'sin', 'in': ['y']}, {'out': 'loss', 'op': 'sum', "
                                    "'in': ['z']}], 'loss': 'loss'",
                                    node));
            Fusion *fusion =
                model ? run_pipeline(model->builder.graph,
                                     &(PassContext){&model->signature, GOAL_TRAIN, .error = &error})
                      : NULL;
            EXPECT(fusion || !model, &error);
            fusion_free(fusion);
            *(model ? &accepted : &refused) += 1;
        }
    }
    assert_true(accepted > 2000 && refused > 500);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(modules_name_their_parameters_by_nesting_and_round),
        cmocka_unit_test(one_name_twice_shares_the_parameters),
        cmocka_unit_test(includes_are_relative_and_travel_in_the_plan),
        cmocka_unit_test(runaway_expansion_is_refused),
        cmocka_unit_test(dims_are_expressions_in_any_order),
        cmocka_unit_test(types_promote_as_in_pytorch),
        cmocka_unit_test(errors_give_the_place_the_node_and_the_shapes),
        cmocka_unit_test(syntax_errors_name_their_cause),
        cmocka_unit_test(no_op_crashes_on_unsuitable_operands),
    };
    return RUN_TESTS(tests);
}

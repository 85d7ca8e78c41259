// A dim is changed only where the model stays the same model.
#include <math.h>
#include <string.h>

#include "ir/calls.h"
#include "runtime/buckets.h"
#include "support/support.h"

enum { VOCABULARY = 10, LENGTH = 16, BATCH = 3 };

// `nodes` change x, which is [B, T, 10]. They have t, which is [T, 1] and counts, and the parameter w.
static void write_model(const char *nodes) {
    write_json(
        "m.json",
        FORMAT(
            "{'tpcc': 1, 'dims': {'B': %d, 'T': %d, 'Half': 'T/2', 'Rows': 'B*T'}, 'batch': 'B',"
            "'inputs': {'input_ids': {'shape': ['B', 'T'], 'dtype': 'i32'}},"
            "'params': {'e': {'shape': [10, 10], 'init': {'normal': 1}},"
            "'w': {'shape': [10], 'init': {'normal': 3}},"
            "'table': {'shape': [64, 10], 'init': {'normal': 1}}}, 'nodes': ["
            "{'out': 'x', 'op': 'embedding', 'in': ['input_ids', 'e']},"
            "{'out': 't', 'op': 'arange', 'end': 'T', 'dtype': 'f32'},"
            "{'out': 't', 'op': 'unsqueeze', 'in': ['t'], 'dim': 1}, %s,"
            "{'out': 'p', 'op': 'mul', 'in': ['p', 'w']}, {'out': 'logits', 'op': 'add', 'in': ['x', 'p']},"
            "{'out': 'unused', 'op': 'div', 'in': ['logits', {'expr': 'Rows'}]}]}",
            BATCH, LENGTH, nodes));
}

// What stands in the way of that setting, or "".
static const char *obstacle(const char *nodes, const char *dim, const char *value) {
    write_model(nodes);
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &(EngineOptions){"m.json", .target = "cpu"}, &error), &error);
    Request request = {GOAL_FORWARD, .window = 1};
    Model *own = engine_lower(&engine, &request, &error);
    VEC_PUSH(&test_arena, request.bound, (DimSetting){dim, value});
    Model *other = engine_lower(&engine, &request, &error);
    EXPECT(own && other, &error);
    bool same = check_same_model(own->builder.graph, other->builder.graph, dim, ONE_AXIS, &error);
    model_free(own);
    model_free(other);
    engine_close(&engine);
    return same ? "" : FORMAT("%s", error.message);
}

#define FRACTION "{'out': 'p', 'op': 'div', 'in': ['t', {'expr': 'T'}]}"
#define BY_BATCH "{'out': 'p', 'op': 'div', 'in': ['t', {'expr': 'Rows/T'}]}"

static void each_use_of_a_dim_as_a_number_is_named(void **state) {
    static const char *const cases[][2] = {
        {FRACTION, "node 'p' (div) takes a number that depends on T"},
        {"{'out': 'p', 'op': 'clamp', 'in': ['t'], 'max': 'Half'}", "(clamp) takes a number"},
        {"{'out': 'p', 'op': 'full', 'shape': ['T', 1], 'value': 'T'}", "takes a number"},
        {"{'out': 'p', 'op': 'rope', 'in': ['x'], 'theta': '100*T'}", "(rope) takes a number"},
        {"{'out': 'p', 'op': 'slice', 'in': ['table'], 'start': '-T'}", "(slice) takes a number"},
        {"{'out': 'p', 'op': 'slice', 'in': ['t'], 'start': -1}", "(slice) mixes or moves elements along T"},
        {"{'out': 'p', 'op': 'mean', 'in': ['t']}", "(mean) mixes"},
        {"{'out': 'p', 'op': 'softmax', 'in': ['t'], 'dim': 0}", "(softmax) mixes"},
        {"{'out': 'p', 'op': 'full', 'shape': ['T'], 'value': 1}, {'out': 'p', 'op': 'matmul', 'in': ['p', "
         "'t']}",
         "(matmul) mixes"},
        {"{'out': 'p', 'op': 'arange', 'end': 'Half'}, {'out': 'p', 'op': 'cat', 'in': ['p', 'p']},"
         "{'out': 'p', 'op': 'unsqueeze', 'in': ['p'], 'dim': 1}",
         "(cat) mixes"},
        {"{'out': 'p', 'op': 'arange', 'end': 'Rows'}, {'out': 'p', 'op': 'reshape', 'in': ['p'], 'shape': "
         "['B', 'T', 1]}",
         "(reshape) arranges"},
        {"{'out': 'p', 'op': 'sin', 'in': ['t']}, {'out': 'p', 'op': 'neg', 'in': ['p'], 'if': 'T-16'}",
         "has a place in the model that depends on T"},
        {"{'out': 'p', 'op': 'slice', 'in': ['x'], 'dim': 2, 'end': 'T/8'}, {'out': 'p', 'op': 'sum', 'in': "
         "['p'], 'dim': 2, 'keepdim': true}",
         "(slice) has several axes"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) expect_contains(obstacle(cases[i][0], "T", "64"), cases[i][1]);
    expect_contains(obstacle(BY_BATCH, "B", "1"), "(div) takes a number that depends on B");
}

static void a_dim_that_is_only_a_size_may_change(void **state) {
    static const char *const models[] = {
        "{'out': 'p', 'op': 'slice', 'in': ['table'], 'end': 'T'}",
        "{'out': 'p', 'op': 'cumsum', 'in': ['t'], 'dim': 0}",
        "{'out': 'p', 'op': 'mul', 'in': ['t', 'w']}, {'out': 'p', 'op': 'layer_norm', 'in': ['p']}",
        "{'out': 'p', 'op': 'rope', 'in': ['x']}",
        "{'out': 'p', 'op': 'full', 'shape': ['Rows'], 'value': 2}, {'out': 'p', 'op': 'reshape', 'in': "
        "['p'], 'shape': ['B', 'T', 1]}",
        "{'out': 'p', 'op': 'expand', 'in': ['t'], 'shape': ['B', 'T', 1]}, {'out': 'p', 'op': 'reshape', "
        "'in': ['p'], 'shape': ['Rows']},"
        "{'out': 'p', 'op': 'sin', 'in': ['p']}, {'out': 'p', 'op': 'reshape', 'in': ['p'], 'shape': ['B', "
        "'T', 1]}",
    };
    for (int i = 0; i < COUNT_OF(models); i++) {
        assert_string_equal(obstacle(models[i], "T", "64"), "");
        assert_string_equal(obstacle(models[i], "B", "1"), "");
    }
}

// The first token after the prompt 1, 2, 3 must have the log-probability that a run on a whole batch gives
// it.
static void expect_generation_as_run(const char *flags) {
    double ids[BATCH * LENGTH] = {1, 2, 3};
    WRITE_TENSORS("in.safetensors", {"input_ids", I32, SHAPE(BATCH, LENGTH), ids});
    shell(0, "tpcc run m.json --inputs in.safetensors --outputs logits -o run.safetensors");
    const double *logits = read_tensor("run.safetensors", "logits").values + 2L * VOCABULARY;
    double total = 0, largest = -INFINITY;
    for (int v = 0; v < VOCABULARY; v++) {
        total += exp(logits[v]);
        largest = fmax(largest, logits[v]);
    }
    shell(0, "tpcc generate m.json --tokens 1,2,3 %s -o got.safetensors", flags);
    expect_near(read_tensor("got.safetensors", "logprobs").values[0], largest - log(total), 1e-5);
}

static void generation_keeps_the_models_own_dims_or_refuses(void **state) {
    write_model(FRACTION);
    expect_generation_as_run("--max-tokens 2");
    expect_generation_as_run("");
    const char *refusal = shell(2, "tpcc generate m.json --tokens 1,2,3 --max-tokens 100");
    expect_contains(refusal, "need 102 positions");
    expect_contains(refusal, "node 'p' (div) takes a number that depends on T");
    write_model(BY_BATCH);
    expect_generation_as_run("--max-tokens 100");
}

static void short_rows_are_cut_only_if_the_model_stays_the_same(void **state) {
    const char *model = "{'tpcc': 1, 'dims': {'B': 1, 'T': 32}, 'batch': 'B', 'inputs': {'input_ids': "
                        "{'shape': ['B', 'T'], 'dtype': 'i32'}},"
                        "'params': {'w': {'shape': [], 'init': 'ones'}}, 'nodes': [{'out': 'y', 'op': 'mul', "
                        "'in': ['input_ids', 'w']},"
                        "{'out': 'y', 'op': 'sum', 'in': ['y']}, {'out': 'loss', 'op': 'div', 'in': ['y', "
                        "%s]}], 'loss': 'loss'}";
    double ids[32] = {8, 8};
    WRITE_TENSORS("rows.safetensors", {"input_ids", I32, SHAPE(1, 32), ids},
                  {LENGTHS_TENSOR, I32, SHAPE(1), VALUES(2)});
    const char *train =
        "tpcc train m.json --data rows.safetensors --steps 1 --log log.jsonl --overwrite -o run";
    write_json("m.json", FORMAT(model, "{'expr': 'T'}"));
    expect_contains(shell(0, "%s", train),
                    "takes a number that depends on T, so short rows keep their padding");
    expect_near(log_column("log.jsonl", "loss", 1)[0], 0.5, 1e-6);
    write_json("m.json", FORMAT(model, "32"));
    assert_null(strstr(shell(0, "%s", train), "padding"));
    expect_near(log_column("log.jsonl", "loss", 1)[0], 0.5, 1e-6);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_use_of_a_dim_as_a_number_is_named),
        cmocka_unit_test(a_dim_that_is_only_a_size_may_change),
        cmocka_unit_test(generation_keeps_the_models_own_dims_or_refuses),
        cmocka_unit_test(short_rows_are_cut_only_if_the_model_stays_the_same),
    };
    return RUN_TESTS(tests);
}

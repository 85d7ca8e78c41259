// Input past a limit is refused in little memory, and input within them fits. With --long, the largest sizes
// too.
#include <stdio.h>
#include <string.h>

#include "support/support.h"

// AddressSanitizer needs more address space than any cap allows.
#ifdef TPCC_SANITIZED
#define CAPPED ""
#else
#define CAPPED "ulimit -v 1000000; "
#endif

static void expect_refusal(const char *model, const char *why) {
    write_json("m.json", model);
    expect_contains(shell(2, CAPPED "tpcc inspect m.json --target cpu"), why);
}

static const char *with_modules(const char *modules, const char *call) {
    return FORMAT("{'tpcc': 1, 'params': {'x': {'shape': [2]}}, 'modules': {%s}, 'nodes': [{'out': 'x', "
                  "'in': ['x'], %s}], 'outputs': ['x']}",
                  modules, call);
}

static const char *module(const char *name, const char *node) {
    return FORMAT("'%s': {'inputs': ['x'], 'outputs': ['x'], 'nodes': [%s]}", name,
                  node ? FORMAT("{'out': 'x', 'in': ['x'], %s}", node) : "");
}

static const char *repeated(const char *text, int count) {
    Text all = {0};
    for (int i = 0; i < count; i++) text_put(&all, text);
    return text_finish(&all, &test_arena).data;
}

static void runaway_models_are_refused(void **state) {
    const char *outer = module("Outer", "'op': 'Inner', 'repeat': 100000"),
               *call = "'op': 'Outer', 'repeat': 100000, 'name': 'a'";
    expect_refusal(with_modules(module("M", "'op': 'M'"), "'op': 'M'"), "does 'M' call itself?");
    expect_refusal(with_modules(module("M", NULL), "'op': 'M', 'repeat': 1e9"), "from 0 to 100000");
    expect_refusal(with_modules(FORMAT("%s, %s", outer, module("Inner", NULL)), call),
                   "more than 500000 nodes");
    expect_refusal(with_modules(FORMAT("%s, %s", outer, module("Inner", "'op': 'softplus'")), call),
                   "the model expands to");
    expect_refusal(with_modules(module("M", "'op': 'neg'"),
                                FORMAT("'op': 'M', 'repeat': 100000, 'name': '%s'", repeated("long", 9000))),
                   "more than 512.0 MiB");
    expect_refusal(repeated("[", 100000), "nest more than 200 deep");
    expect_refusal(FORMAT("{'tpcc': 1, 'dims': {'D': '%s1'}}", repeated("(", 100000)),
                   "at most 4096 characters");
    expect_refusal(FORMAT("{'tpcc': 1, 'dims': {'D': '%s1'}}", repeated("(", 1000)), "too deep");
    expect_refusal(FORMAT("{'tpcc': 1, 'params': {'x': {'shape': [1099511627776]}}, 'modules': {%s}, "
                          "'nodes': [{'out': 'x', 'in': ['x'], 'op': 'M', 'repeat': 20000}]}",
                          module("M", "'op': 'sin'")),
                   "2^54 elements");
    expect_contains(shell(2, "truncate -s 5G huge.json; " CAPPED "tpcc inspect huge.json"),
                    "larger than 128.0 MiB");
}

static void a_chain_of_100000_nodes_gets_through_the_passes(void **state) {
    static const char *const ops[] = {"'op': 'tanh'", "'op': 'neg'",
                                      "'op': 'transpose', 'dim0': 0, 'dim1': 1"};
    for (int i = 0; i < COUNT_OF(ops); i++) {
        write_json("m.json", FORMAT("{'tpcc': 1, 'params': {'w': {'shape': [2, 3]}}, 'modules': {%s}, "
                                    "'nodes': [{'out': 'x', 'in': ['w'], 'op': 'M', 'repeat': 100000},"
                                    "{'out': 'loss', 'op': 'sum', 'in': ['x']}], 'loss': 'loss'}",
                                    module("M", ops[i])));
        shell(0, CAPPED "tpcc inspect m.json --target cpu");
    }
}

static double peak_megabytes(const char *command) {
    shell(0, "/usr/bin/time -o peak.json -f '{\"kb\": %%M}' '%s' %s", TPCC_COMMAND, command);
    return json_figure(read_text("peak.json"), "kb") / 1024;
}

static void data_larger_than_memory_streams(void **state) {
    shell(0, "mkdir shards && truncate -s 3G shards/a.bin shards/b.bin");
    const char *train = "train \"$SOURCE/models/gpt-mini.json\" --target cpu --threads 1 -D L=1 -D D=16 -D "
                        "T=16 --data shards --quiet --overwrite -o run";
    shell(0, CAPPED "tpcc %s --steps 300", train);
}

static void memory_is_flat_over_100000_steps(void **state) {
    shell(0, "truncate -s 50M tokens.bin");
    const char *train = "train \"$SOURCE/models/gpt-mini.json\" --target cpu -D L=1 -D D=4 -D T=4 -D B=2 "
                        "--data tokens.bin --quiet --overwrite --log log --save-every 1000 -o run";
    shell(0, "tpcc %s --steps 1", train);
    double early = peak_megabytes(FORMAT("%s --steps 2000", train)),
           late = peak_megabytes(FORMAT("%s --steps 100000", train));
    printf("peak RSS: %.1f MiB after 2,000 steps, and %.1f MiB after 100,000\n", early, late);
    log_column("log", "loss", 100000);
    assert_true(late < early + 1);
}

// An outer product of small whole numbers, so that every sum is exact.
static void a_tensor_may_have_more_than_2_to_the_31_elements(void **state) {
    enum { ROWS = 65539, COLUMNS = 32768 };
    double *u = NEW_ARRAY(&test_arena, double, ROWS), *v = NEW_ARRAY(&test_arena, double, COLUMNS),
           *rows = NEW_ARRAY(&test_arena, double, ROWS), *columns = NEW_ARRAY(&test_arena, double, COLUMNS),
           u_total = 0, v_total = 0;
    for (int i = 0; i < ROWS; i++) u_total += u[i] = i % 5 + 1;
    for (int j = 0; j < COLUMNS; j++) v_total += v[j] = j % 7 + 1;
    for (int i = 0; i < ROWS; i++) rows[i] = u[i] * v_total;
    for (int j = 0; j < COLUMNS; j++) columns[j] = v[j] * u_total;
    WRITE_TENSORS("in.safetensors", {"u", F32, SHAPE(ROWS, 1), u}, {"v", F32, SHAPE(1, COLUMNS), v},
                  {"last", I32, SHAPE(1), VALUES(ROWS - 1)});
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'inputs': {'u': {'shape': [%d, 1]}, 'v': {'shape': [1, %d]}, 'last': "
                      "{'shape': [1], 'dtype': 'i32'}}, 'nodes': ["
                      "{'out': 'big', 'op': 'matmul', 'in': ['u', 'v']}, {'out': 'rows', 'op': 'sum', 'in': "
                      "['big'], 'dim': 1}, {'out': 'columns', 'op': 'sum', 'in': ['big'], 'dim': 0},"
                      "{'out': 'picked', 'op': 'embedding', 'in': ['last', 'big']}, {'out': 'ones', 'op': "
                      "'full', 'shape': [%d], 'value': 1},"
                      "{'out': 'again', 'op': 'matmul', 'in': ['big', 'ones']}], 'outputs': ['rows', "
                      "'columns', 'picked', 'again']}",
                      ROWS, COLUMNS, COLUMNS));
    assert_true(json_figure(shell(0, "tpcc inspect m.json --target cpu --json"), "arena_bytes") > 0x1p33);
    shell(0, "tpcc run m.json --target cpu --inputs in.safetensors -o out.safetensors");
    expect_tensor("out.safetensors", (TestTensor){"rows", F32, SHAPE(ROWS), rows}, 0);
    expect_tensor("out.safetensors", (TestTensor){"again", F32, SHAPE(ROWS), rows}, 0);
    expect_tensor("out.safetensors", (TestTensor){"columns", F32, SHAPE(COLUMNS), columns}, 0);
    for (int j = 0; j < COLUMNS; j++) v[j] *= u[ROWS - 1];
    expect_tensor("out.safetensors", (TestTensor){"picked", F32, SHAPE(1, COLUMNS), v}, 0);
}

int main(int count, char **words) {
    const struct CMUnitTest tests[] =
        {
            cmocka_unit_test(runaway_models_are_refused),
            cmocka_unit_test(a_chain_of_100000_nodes_gets_through_the_passes),
            cmocka_unit_test(data_larger_than_memory_streams),
        },
                            long_tests[] = {
                                cmocka_unit_test(memory_is_flat_over_100000_steps),
                                cmocka_unit_test(a_tensor_may_have_more_than_2_to_the_31_elements),
                            };
    if (count > 1 && !strcmp(words[1], "--long")) return RUN_TESTS(long_tests);
    puts("skipped: 100,000 steps and a tensor of 8 GiB, which take minutes; run test_limits --long");
    return RUN_TESTS(tests);
}

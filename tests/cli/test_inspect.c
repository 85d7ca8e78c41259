// The views of a plan, profiles and plots, and plans that run without a compiler.
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "runtime/curve.h"
#include "support/support.h"

#define MLP "\"$SOURCE/models/mlp.json\""
#define HOSTILE "</script><b>\\'x*/&lt;\\\\"

static const Json *parse(const char *text) {
    Error error = {0};
    const Json *json = json_parse(&test_arena, "output", (Bytes){text, strlen(text)}, &error);
    EXPECT(json, &error);
    return json;
}

static void it_says_why_values_are_not_fused(void **state) {
    static const char *const cases[][2] = {{"h,a", "are fused, in launch 0"},
                                           {"a,y", "a matmul starts a kernel of its own"},
                                           {"y,total", "a matmul hands its epilogue only tiles"},
                                           {"y,turned", "reads the first in another order"}};
    write_json("m.json",
               "{'tpcc': 1, 'inputs': {'x': {'shape': [8, 8]}}, 'nodes': [{'out': 'h', 'op': 'matmul', 'in': "
               "['x', 'x']}, {'out': 'a', 'op': 'relu', 'in': ['h']},"
               "{'out': 'y', 'op': 'matmul', 'in': ['a', 'x']}, {'out': 'total', 'op': 'sum', 'in': ['y'], "
               "'dim': 1}, {'out': 't', 'op': 'transpose', 'in': ['y'], 'dim0': 0, 'dim1': 1},"
               "{'out': 'turned', 'op': 'exp', 'in': ['t']}], 'outputs': ['total']}");
    for (int i = 0; i < COUNT_OF(cases); i++) {
        if (i == COUNT_OF(cases) - 1) shell(0, "sed -i 's/\\[.total.]/[\"turned\"]/' m.json");
        expect_contains(shell(0, "tpcc inspect m.json --why %s", cases[i][0]), cases[i][1]);
    }
}

static void the_memory_map_has_no_overlap(void **state) {
    const Json *plan = parse(shell(0, "tpcc inspect " MLP " --memory --json")),
               *buffers = json_get(plan, "buffers");
    double peak = json_get(plan, "peak_launch")->number, alive = 0;
    for (const Json *a = buffers->items; a < END_OF(*buffers); a++) {
        if (json_get(a, "first")->number > peak || json_get(a, "last")->number < peak) continue;
        assert_true(json_get(a, "offset")->number >= alive);
        alive += json_get(a, "bytes")->number;
    }
    assert_true(alive == json_get(plan, "most_alive_bytes")->number &&
                alive > 0.9 * json_get(plan, "arena_bytes")->number);
}

static void a_hostile_name_stays_text(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'name': '" HOSTILE
               "', 'include': ['std/nn'], 'inputs': {'x': {'shape': [2, 3]}}, 'nodes': [{'out': '" HOSTILE
               "', 'op': 'Linear', "
               "'name': '" HOSTILE "', 'in': ['x'], 'Out': 2}, {'out': 'loss', 'op': 'sum', 'in': ['" HOSTILE
               "']}], 'loss': 'loss'}");
    parse(shell(0, "tpcc inspect m.json --html page.html --json --kernels --memory --schedule"));
    shell(0, "[ $(grep -o '</script>' page.html | wc -l) = 2 ] && ! grep -q '<b>' page.html");
    shell(0, "tpcc bench m.json --steps 1 --profile && tpcc inspect m.json --dump-dir d && for f in d/*; do "
             "tpcc opt $f -o again && cmp again $f || exit 1; done");
    parse(read_text("m.trace.json"));
    shell(0, "sed '1,/^notes:/d' d/*emit.ir >kernels && [ -s kernels ] && ! grep script kernels");
    expect_contains(shell(0, "tpcc inspect m.json --dot"), "</script><b>\\\"x*/&amp;lt;\\\\");
}

static void a_profile_has_ceilings_and_a_trace(void **state) {
    const Json *report = parse(shell(0, "tpcc bench " MLP " --steps 2 --json --trace t.json 2>said"));
    assert_true(json_get(report, "peak_gflop_per_s")->number > 0 &&
                json_get(report, "peak_gb_per_s")->number > 0);
    assert_true(json_get(json_get(report, "kernels")->items, "share_of_ceiling")->number > 0);
    assert_int_equal(json_get(parse(read_text("t.json")), "traceEvents")->count,
                     1 + json_figure(shell(0, "tpcc inspect " MLP " --json"), "launches"));
    expect_contains(shell(0, "ln -s \"$SOURCE/tests/golden/cases/model-mlp\"/* .; tpcc train model.json "
                             "--weights weights.safetensors --data data.safetensors --eval-data "
                             "data.safetensors --steps 3 --profile -o run"),
                    "GFLOP/s");
    parse(read_text("run/trace.json"));
    expect_contains(read_text("run/loss.svg"), "evaluation loss");
}

static void the_curve_keeps_means_as_it_grows(void **state) {
    Curve *curve = NEW(&test_arena, Curve), *again = NEW(&test_arena, Curve);
    Text text = {0};
    for (int64_t step = 1; step <= 1000; step++) curve_add(curve, TRAINING_LOSS, step, (double)step);
    assert_int_equal(curve->doublings, 2);
    assert_true(curve->points[TRAINING_LOSS][1].sum == 5 + 6 + 7 + 8 &&
                curve->points[TRAINING_LOSS][249].count == 4);
    curve_encode(curve, &text);
    curve_decode(again, text.data);
    assert_memory_equal(again->points, curve->points, sizeof curve->points);
    text_free(&text);
}

#define NO_COMPILER "PATH=/absent TPCC_CC=absent TPCC_CACHE_DIR=empty "

static void an_inference_plan_needs_no_compiler(void **state) {
    shell(0, "tpcc compile " MLP " --inference -D B=8 -D D=3 --target cpu --also-batch 2 -o m.plan");
    expect_contains(shell(0, NO_COMPILER "tpcc inspect m.plan"), "logits from x[8, 3]\n");
    static const int64_t rows[] = {17, 21, 3, 10};
    for (int i = 0; i < COUNT_OF(rows); i++) {
        WRITE_TENSORS("in", {"x", F32, SHAPE(rows[i], 3), random_values(rows[i] * 3, 0, 1)},
                      {"y", I32, SHAPE(rows[i]), random_values(rows[i], 10, 1)});
        shell(0, NO_COMPILER "tpcc run m.plan --inputs in --outputs logits -o got && tpcc run m.plan "
                             "--inputs in --outputs logits -o want && tpcc diff got want --tolerance 1e-6");
        // The loss would count the padding.
        if (rows[i] % 8 > 2)
            expect_contains(shell(3, NO_COMPILER "tpcc run m.plan --inputs in -o got"),
                            FORMAT("--also-batch %d", (int)(rows[i] % 8)));
        else
            shell(0, NO_COMPILER "tpcc run m.plan --inputs in -o got");
    }
}

static void a_batch_is_not_padded_if_that_would_show(void **state) {
    static const char *const nodes[] = {"'op': 'softmax', 'in': ['x'], 'dim': 0",
                                        "'op': 'mul', 'in': ['x', {'expr': 'B'}]"};
    WRITE_TENSORS("in", {"x", F32, SHAPE(3), VALUES(1, 2, 3)});
    for (int i = 0; i < COUNT_OF(nodes); i++) {
        write_json("m.json", FORMAT("{'tpcc': 1, 'dims': {'B': 4}, 'batch': 'B', 'inputs': {'x': {'shape': "
                                    "['B']}}, 'nodes': [{'out': 'y', %s}], 'outputs': ['y']}",
                                    nodes[i]));
        expect_contains(
            shell(3, "tpcc compile m.json --inference && " NO_COMPILER "tpcc run m.plan --inputs in -o got"),
            "--also-batch 3");
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_says_why_values_are_not_fused),
        cmocka_unit_test(the_memory_map_has_no_overlap),
        cmocka_unit_test(a_hostile_name_stays_text),
        cmocka_unit_test(a_profile_has_ceilings_and_a_trace),
        cmocka_unit_test(the_curve_keeps_means_as_it_grows),
        cmocka_unit_test(an_inference_plan_needs_no_compiler),
        cmocka_unit_test(a_batch_is_not_padded_if_that_would_show),
    };
    return RUN_TESTS(tests);
}

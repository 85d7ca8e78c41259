// Counted loops: in the IR by themselves, and as micro-batches.
#include <string.h>

#include "codegen/emit.h"
#include "ir/interpret.h"
#include "passes/dump.h"
#include "support/support.h"

// A pair that swaps, as in Fibonacci's numbers, and a state that only a later turn and the stack need.
static const char RECURRENCES[] = "step\n"
                                  "  %at: i32[5] = iota\n"
                                  "  %xs: f32[5] = cast %at\n"
                                  "loop 5 {\n"
                                  "  %x: f32[] = part %xs\n"
                                  "  %a: f32[] = carry 0:f32[]\n"
                                  "  %b: f32[] = carry 1:f32[]\n"
                                  "  %h: f32[] = carry 1:f32[]\n"
                                  "  %sum: f32[] = add %a, %b\n"
                                  "  %last_a: f32[] = next %a, %b\n"
                                  "  %last_b: f32[] = next %b, %sum\n"
                                  "  %twice: f32[] = add %h, %h\n"
                                  "  %new_h: f32[] = add %twice, %x\n"
                                  "  %last_h: f32[] = next %h, %new_h\n"
                                  "  %hs: f32[5] = stack %h turns=5\n"
                                  "}\n"
                                  "loop 2 {\n"
                                  "  %p: f32[] = carry %last_a\n"
                                  "  %product: f32[] = mul %p, %last_b\n"
                                  "  %last_p: f32[] = next %p, %product\n"
                                  "}\n"
                                  "results:\n"
                                  "  result a = %last_a\n"
                                  "  result p = %last_p\n"
                                  "  result hs = %hs\n";

static void loops_carry_and_stack_their_values(void **state) {
    const double expected[][5] = {{5}, {5 * 8 * 8}, {1, 2, 5, 12, 27}};
    Error error = {0};
    Engine engine;
    Dump dump;
    const char *empty_model = write_json("m.json", "{'tpcc': 1}");
    EXPECT(engine_open(&engine, &(EngineOptions){.path = empty_model, .will_run = true}, &error), &error);
    EXPECT(dump_parse(&dump, "loops.ir", RECURRENCES, &error), &error);
    dump.context.only_sizes = false;
    dump.context.target = engine.target.kind;
    Scalar **interpreted = interpret(dump.graph, (Feed){0}, &test_arena, &error);
    Fusion *fusion = plan_step(dump.graph, &dump.context);
    Program *program = program_new();
    EXPECT(interpreted && fusion && emit_program(fusion, engine.target, &dump.context, program), &error);
    Executable *executable = device_load(engine.device, program, &error);
    for (int again = 0; again < 2; again++) {
        EXPECT(executable && device_run(engine.device, executable, &(StepSettings){0}, false, &error),
               &error);
        for (int r = 0; r < COUNT_OF(expected); r++)
            for (int i = 0; i < min64(shape_size(program->results.items[r].tensor.shape), 5); i++) {
                expect_near(interpreted[r][i].f, expected[r][i], 0);
                expect_near(scalar_load(F32, executable->results[r], i).f, expected[r][i], 0);
            }
    }
    engine_close(&engine);
    program_free(program);
    fusion_free(fusion);
    dump_free(&dump);
}

static void a_loop_that_breaks_the_rules_is_refused(void **state) {
    static const char *const cases[][2] = {
        {"loop 2 {\n %x: i32[] = part %at\n}\n %y: i32[] = neg %x\nresults:\n", "only through next or stack"},
        {"loop 2 {\n %x: i32[] = part %at\n}\nresults:\n result x = %x\n", "is inside a loop"},
        {"loop 3 {\n %x: i32[] = part %at\n}\nresults:\n", "one row for each turn"},
        {" %x: i32[] = part %at\nresults:\n", "must be inside a loop"},
        {"loop 2 {\n %x: i32[] = part %at\n %c: i32[] = carry %x\n}\nresults:\n", "from before the loop"},
        {"loop 2 {\n %x: i32[] = part %at\n %n: i32[] = next %x, %x\n}\nresults:\n", "must be a carry"},
        {"loop 2 {\n", "closing brace"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Error error = {0};
        Dump dump;
        assert_false(
            dump_parse(&dump, "bad.ir", FORMAT("step\n %%at: i32[2] = iota\n%s", cases[i][0]), &error));
        expect_contains(error.message, cases[i][1]);
        dump_free(&dump);
    }
}

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D T=8"

static const char *inspected(const char *flags) { return shell(0, "tpcc inspect " GPT " --json %s", flags); }

// Each turn has two examples, so the kernels are the same.
static void the_plan_does_not_grow_with_the_turns(void **state) {
    const char *few = inspected("-D B=7 --micro-batches 4"),
               *many = inspected("-D B=511 --micro-batches 256");
    double planned = json_figure(few, "planned_launches");
    expect_near(json_figure(many, "planned_launches"), planned, 0);
    assert_true(json_figure(many, "launches") > 40 * json_figure(few, "launches"));
    assert_true(json_figure(many, "flops") > 40 * json_figure(few, "flops"));
    const char *schedule = shell(0, "tpcc inspect " GPT " --launches -D B=7 --micro-batches 4");
    expect_contains(schedule, "are a loop of 3 turns");
    assert_null(strstr(schedule, "copy of 262144 bytes")); // a weight's gradient grows in place
}

static void the_text_of_a_loop_reads_back(void **state) {
    shell(0, "tpcc inspect " GPT " -D B=7 --micro-batches 4 --dump-dir dumps --html page.html");
    shell(
        0,
        "for f in dumps/*-shard.ir dumps/*-legalize.ir; do grep -q '^loop 3 {' $f && tpcc opt $f | cmp - $f "
        "|| exit 1; done");
    shell(0, "tpcc opt dumps/*-chunk.ir --passes shard | grep -q '^loop 3 {'");
}

static void expect_what_one_batch_gives(void) {
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(7, 300), random_values(2100, 0, 1)});
    const char *ways[] = {"", "--micro-batches 4", "--micro-batches 7", "--micro-batches 4 --fsdp 3",
                          "--micro-batches 3 --tp 2"};
    for (int i = 0; i < COUNT_OF(ways) - (lacks_mpi() ? 2 : 0); i++) {
        shell(0, "tpcc run m.json --inputs x.safetensors --grads -o out%d %s", i, ways[i]);
        shell(0, "tpcc train m.json --data x.safetensors --steps 2 --quiet --overwrite -o run%d %s", i,
              ways[i]);
        shell(0, "tpcc diff out0 out%d --tolerance 1e-5 && tpcc diff run0 run%d --tolerance 1e-5", i, i);
    }
}

// With dropout, an example's own parameters, rows picked from the batch, a maximum and whole-number outputs.
static void turns_give_what_one_batch_does(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 7}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 300]}}, 'params': {"
        "'w': {'shape': [300, 300], 'init': {'normal': 0.1}}, 'own': {'shape': ['B', 300], 'init': "
        "{'normal': 1}}, 'apart': {'shape': [3], 'init': 'ones'}}, 'nodes': ["
        "{'out': 'h', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'h', 'op': 'add', 'in': ['h', 'own']},"
        "{'out': 'h', 'op': 'dropout', 'in': ['h'], 'p': 0.25}, {'out': 'h', 'op': 'sin', 'in': ['h']},"
        "{'out': 'guess', 'op': 'argmax', 'in': ['h'], 'dim': 1}, {'out': 'top', 'op': 'amax', 'in': ['h']},"
        "{'out': 'across', 'op': 'transpose', 'in': ['h'], 'dim0': 0, 'dim1': 1},"
        "{'out': 'ids', 'op': 'arange', 'start': 1, 'end': 'B', 'step': 2},"
        "{'out': 'picked', 'op': 'embedding', 'in': ['ids', 'h']},"
        "{'out': 'loss', 'op': 'mean', 'in': ['h']}, {'out': 'extra', 'op': 'sum', 'in': ['apart']},"
        "{'out': 'loss', 'op': 'add', 'in': ['loss', 'extra']}], 'outputs': ['guess', 'across', 'picked'],"
        "'loss': 'loss', 'metrics': ['top'], 'train': {'optimizer': 'sgd', 'lr': 1, 'weight_decay': 0.1}}");
    expect_what_one_batch_gives();
}

static void a_weight_of_many_uses_keeps_one_running_sum(void **state) {
    const char *use =
        "{'out': 'x', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'x', 'op': 'sin', 'in': ['x']},";
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'dims': {'B': 7}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 300]}}, "
                      "'params': {'w': {'shape': [300, 300], 'init': {'normal': 0.1}}}, 'nodes': [%s%s%s%s"
                      "{'out': 'loss', 'op': 'mean', 'in': ['x']}], 'loss': 'loss', "
                      "'train': {'optimizer': 'sgd', 'lr': 1}}",
                      use, use, use, use));
    assert_string_equal(
        shell(0, "tpcc inspect m.json --micro-batches 7 --dump-ir shard | grep -cF '[300, 300] = carry'"),
        "1\n");
    expect_what_one_batch_gives();
}

static void what_is_only_reported_may_mix_the_examples(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 7}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 300]}}, "
               "'params': {'w': {'shape': [4, 300], 'init': {'normal': 0.1}}}, 'nodes': ["
               "{'out': 'y', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'spread', 'op': 'std', 'in': ['y']},"
               "{'out': 'place', 'op': 'argmax', 'in': ['y']},"
               "{'out': 'shares', 'op': 'softmax', 'in': ['y'], 'dim': 0},"
               "{'out': 'likeness', 'op': 'linear', 'in': ['y', 'y']},"
               "{'out': 'y', 'op': 'sin', 'in': ['y']}, {'out': 'loss', 'op': 'mean', 'in': ['y']}], "
               "'outputs': ['spread', 'place', 'shares', 'likeness'], 'loss': 'loss', 'metrics': ['spread'], "
               "'train': {'optimizer': 'sgd', 'lr': 1}}");
    expect_what_one_batch_gives();
}

// The loss is divided by the total weight of the batch's labels, which every gradient therefore needs.
static void class_weights_are_totalled_before_the_turns(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'dims': {'B': 7}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 300]}}, "
               "'params': {'w': {'shape': [300, 300], 'init': {'normal': 0.1}}, "
               "'worth': {'shape': [300], 'init': {'normal': 1}, 'trainable': false}}, 'nodes': ["
               "{'out': 'y', 'op': 'linear', 'in': ['x', 'w']},"
               "{'out': 'labels', 'op': 'argmax', 'in': ['x'], 'dim': 1},"
               "{'out': 'worth', 'op': 'exp', 'in': ['worth']},"
               "{'out': 'loss', 'op': 'cross_entropy', 'in': ['y', 'labels', 'worth']}], 'loss': 'loss', "
               "'train': {'optimizer': 'sgd', 'lr': 1}}");
    expect_contains(shell(0, "tpcc inspect m.json --micro-batches 7 --dump-ir shard"),
                    "f32[1, 300] = matmul");
    expect_what_one_batch_gives();
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(loops_carry_and_stack_their_values),
        cmocka_unit_test(a_loop_that_breaks_the_rules_is_refused),
        cmocka_unit_test(the_plan_does_not_grow_with_the_turns),
        cmocka_unit_test(the_text_of_a_loop_reads_back),
        cmocka_unit_test(turns_give_what_one_batch_does),
        cmocka_unit_test(a_weight_of_many_uses_keeps_one_running_sum),
        cmocka_unit_test(what_is_only_reported_may_mix_the_examples),
        cmocka_unit_test(class_weights_are_totalled_before_the_turns),
    };
    return RUN_TESTS(tests);
}

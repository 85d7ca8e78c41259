// The IR's text: it reads back, and each file of passes/ holds a pass to a before and an after.
#include <string.h>

#include "codegen/emit.h"
#include "diagnose/opt.h"
#include "support/support.h"

static void keep_dump(void *text, const char *pass, const char *dump) { text_put(text, dump); }

static void expect_same_text(const char *got, const char *want, const char *what) {
    size_t same = 0;
    while (got[same] && got[same] == want[same]) same++;
    if (got[same] == want[same]) return;
    while (same && got[same - 1] != '\n') same--;
    fail_test(FORMAT("%s gives\n%.300s\nand not\n%.300s", what, got + same, want + same));
}

static void read_back(void *seen, const char *pass, const char *dump) {
    Text again = {0};
    Error error = {0};
    EXPECT(run_passes_on_text(pass, dump, &(Strings){0}, (DumpSink){keep_dump, &again}, (Sink){0}, &error),
           &error);
    expect_same_text(again.data, dump, pass);
    text_free(&again);
    *(unsigned *)seen |= 1U << word_index(pass_names, pass);
}

// Returns a bit for each pass that was dumped.
static unsigned round_trip(EngineOptions options, Request request) {
    unsigned seen = 0;
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &options, &error), &error);
    Model *model = engine_lower(&engine, &request, &error);
    EXPECT(model, &error);
    PassContext context = engine_pass_context(&engine, model, request.goal, &error);
    context.dump = "all";
    context.dumps = (DumpSink){read_back, &seen};
    context.only_sizes = true;
    context.window = (Window){request.window, 0, model->signature.inputs.count - 1};
    Fusion *fusion = run_pipeline(model->builder.graph, &context);
    Program *program = program_new();
    EXPECT(fusion && emit_program(fusion, engine.target, &context, program), &error);
    program_free(program);
    fusion_free(fusion);
    model_free(model);
    engine_close(&engine);
    return seen;
}

static void every_dump_of_every_model_reads_back(void **state) {
    Strings models = find_sources("models/*.json");
    unsigned seen = 0;
    for (int i = 0; i < models.count; i++) {
        const char *path = models.items[i];
        seen |= round_trip((EngineOptions){path, .target = "cpu"}, (Request){GOAL_TRAIN});
        seen |=
            round_trip((EngineOptions){path, .target = "cuda:sm_90",
                                       .how = {.autocast = "bf16", .fsdp = 2, .tp = 2, .recompute = "all"}},
                       (Request){GOAL_TRAIN});
        if (strstr(read_text(path), "\"targets\"") && !strstr(path, "postnorm"))
            seen |= round_trip((EngineOptions){path, .target = "cpu"}, (Request){.window = 1});
    }
    seen |= round_trip((EngineOptions){SOURCE_FOLDER "/models/gpt-mini.json", .target = "cuda:sm_90",
                                       .how = {.quantize = "q4_0"}},
                       (Request){.window = 1, .batch = 2, .samples = true, .penalises = true});
    for (int sm = 80; sm <= 90; sm += 10)
        seen |= round_trip((EngineOptions){SOURCE_FOLDER "/models/mlp.json",
                                           .target = FORMAT("cuda:sm_%d", sm), .how = {.autocast = "fp8"}},
                           (Request){GOAL_TRAIN});
    seen |= round_trip((EngineOptions){SOURCE_FOLDER "/models/gpt-mini.json", .target = "cpu",
                                       .how = {.cp = 2, .pp = 2, .micro_batches = 2}},
                       (Request){GOAL_TRAIN});
    for (int i = 0; pass_names[i]; i++) assert_true(seen & 1U << i);
    Strings cases = find_sources("tests/golden/cases/ops-*/model.json");
    for (int i = 0; i < cases.count; i++)
        round_trip((EngineOptions){cases.items[i], .target = "cpu"}, (Request){GOAL_GRADIENTS});
}

// So the text holds all that the passes use.
static void a_pass_on_one_dump_gives_the_next(void **state) {
    shell(0, "tpcc inspect \"$SOURCE/tests/golden/cases/model-retnet-distill/model.json\" --autocast bf16 "
             "--param-dtype bf16 --dump-dir dumps");
    shell(0, "before=; for after in dumps/*.ir; do pass=${after#*-}; [ -z $before ] || { tpcc opt $before "
             "--passes ${pass%%.ir} -o next.ir && cmp next.ir $after; } || exit 1; before=$after; done");
    shell(0, "tpcc opt - --passes autocast,autodiff -o twice.ir <dumps/00-lower.ir && cmp twice.ir "
             "dumps/05-autodiff.ir");
}

// A file's first line names them, as in "; decompose,legalize: what it shows".
static const char *passes_of(const char *text) {
    return FORMAT("%.*s", (int)strcspn(text + 2, ":"), text + 2);
}

// The after begins at the heading. The before of `lower` is a model.
static void expect_after(const char *path) {
    const char *text = read_text(path), *after = strstr(text, "; ---- after");
    const char *passes = passes_of(text);
    assert_non_null(after);
    shell(0, "sed '/^; ---- after/,$d' '%s' >before", path);
    if (!strcmp(passes, "lower"))
        shell(0, "sed 1d before >model.json && tpcc inspect model.json --target cpu --inference --dump-dir "
                 "lowered && cp lowered/00-lower.ir after");
    else
        shell(0, "tpcc opt before --passes %s -o after", passes);
    expect_same_text(read_text("after"), after, path);
}

static void passes_give_their_afters(void **state) {
    Strings files = find_sources("tests/passes/*.ir");
    for (int i = 0; i < files.count; i++) expect_after(files.items[i]);
}

static void every_pass_has_a_before_and_an_after(void **state) {
    for (const char *const *pass = pass_names; *pass; pass++) {
        const char *path = FORMAT(SOURCE_FOLDER "/tests/passes/%s.ir", *pass);
        if (!path_exists(path)) fail_test(FORMAT("the pass %s needs the file %s", *pass, path));
        expect_contains(FORMAT(",%s,", passes_of(read_text(path))), FORMAT(",%s,", *pass));
    }
}

static void faulty_text_is_refused_at_its_line(void **state) {
    static const char *const cases[][3] = {
        {"%y: f32[2] = add %x", "", "t.ir:2:20: add takes (x, y)"},
        {"%y: f32[2] = exp %z", "", "t.ir:2:19: %z is not defined"},
        {"%y: f32[3] = exp %x", "", "t.ir:2:1: exp gives f32[2] here"},
        {"%y: f32[2] = expp %x", "", "did you mean 'exp'"},
        {"%y: f32[1] = sum %x dim=[4]", "", "has no such axis"},
        {"%x: f32[2] = neg %x", "", "defined twice"},
        {"%y: f32[2] = result %x index=1", "", "input has no such result"},
        {"%y: f32[2] = relu %x", "--passes legalize", "needs decompose"},
        {"%y: f32[2] = neg %x", "--passes fuse", "needs legalize"},
        {"%y: f32[2] = neg %x", "--passes autodiff", "needs a loss"},
        {"%y: f32[2] = neg %x", "--passes simplfy", "not 'simplfy'"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_json("t.ir",
                   FORMAT("%%x: f32[2] = input index=0\n%s\nresults:\n result y = %%y\n", cases[i][0]));
        expect_contains(shell(2, "tpcc opt t.ir %s", cases[i][1]), cases[i][2]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_dump_of_every_model_reads_back),
        cmocka_unit_test(a_pass_on_one_dump_gives_the_next),
        cmocka_unit_test(passes_give_their_afters),
        cmocka_unit_test(every_pass_has_a_before_and_an_after),
        cmocka_unit_test(faulty_text_is_refused_at_its_line),
    };
    return RUN_TESTS(tests);
}

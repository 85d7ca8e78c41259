// The real cuDNN, with no GPU: it must build a plan, within the planned workspace, for every graph that the
// shipped models and families give it. Nothing is executed.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#include "codegen/emit.h"
#include "runtime/cuda/cudnn.h"
#include "support/support.h"

#ifndef IDLE_DRIVER
#define IDLE_DRIVER "the toolkit's stub of the driver"
#endif

static Cudnn cudnn;
static VEC(AttentionProblem) planned;

// As an H100 describes itself, but for the architecture and its shared memory.
static void pretend_card(int sm, int shared_bytes) {
    enum {
        CARD = 38,
        CARD_JSON = 2702,
        AS_TEXT = 24
    }; // CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR and its attribute
    const char *json =
        shell(0, "sed 's/: 900,/: %d0,/; s/232448/%d/' \"$SOURCE/tests/cudnn/h100.json\"", sm, shared_bytes);
    if (cudnn.card) cudnn.api.destroy_descriptor(cudnn.card);
    assert_int_equal(cudnn.api.create_descriptor(CARD, &cudnn.card), 0);
    assert_int_equal(cudnn.api.set(cudnn.card, CARD_JSON, AS_TEXT, (int64_t)strlen(json), json), 0);
    assert_int_equal(cudnn.api.finalize(cudnn.card), 0);
    planned.count = 0;
}

static void expect_plan(const char *model, const KernelInfo *kernel) {
    const AttentionProblem *problem = &kernel->cuda.attention.problem;
    for (int i = 0; i < planned.count; i++)
        // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): equal bits are what matter
        if (!memcmp(&planned.items[i], problem, sizeof *problem)) return;
    VEC_PUSH(&test_arena, planned, *problem);
    Error error = {0};
    DnnGraph graph = {&cudnn, &error};
    if (!plan_attention(&graph, problem))
        fail_test(FORMAT("%s: %s: %s", model, kernel->summary, error.message));
    print_message("%s: %s wants %" PRId64 " bytes of %" PRId64 "\n", path_name(model), kernel->summary,
                  graph.workspace_bytes, kernel->scratch_bytes);
    assert_in_range(graph.workspace_bytes, 0, kernel->scratch_bytes);
    // The estimate must not be far too high either.
    if (problem->repeatable && problem->queries % 128 == 0 && problem->keys % 128 == 0)
        assert_in_range(attention_workspace(problem), 0, graph.workspace_bytes + (1 << 20));
    dnn_free(&graph);
}

typedef struct {
    const char *target, *autocast, *policy;
    DimSetting dims[3];
    Goal goal;
} Variant;

// Returns how many of the step's attention kernels are offered to cuDNN. Their own code is not compiled.
static int expect_plans(const char *path, Variant variant) {
    EngineOptions options = {
        path, .target = variant.target ? variant.target : "cuda:sm_90",
        .how = {.autocast = variant.autocast ? variant.autocast : "bf16", .attention = variant.policy}};
    for (int i = 0; i < COUNT_OF(variant.dims) && variant.dims[i].name; i++)
        VEC_PUSH(&test_arena, options.dims, variant.dims[i]);
    Engine engine;
    Error error = {0};
    EXPECT(engine_open(&engine, &options, &error), &error);
    Model *model = engine_lower(&engine, &(Request){variant.goal}, &error);
    EXPECT(model, &error);
    PassContext context = engine_pass_context(&engine, model, variant.goal, &error);
    context.only_sizes = true;
    Program *program = program_new();
    Fusion *fusion = run_pipeline(model->builder.graph, &context);
    EXPECT(fusion && emit_program(fusion, engine.target, &context, program), &error);
    int offered = 0;
    for (const KernelInfo *kernel = program->kernels.items; kernel < END_OF(program->kernels); kernel++) {
        if (!is_offered_to_cudnn(kernel) || kernel->cuda.attention.place) continue;
        expect_plan(path, kernel);
        offered++;
    }
    program_free(program);
    fusion_free(fusion);
    model_free(model);
    engine_close(&engine);
    return offered;
}

static int expect_plans_to_train_and_evaluate(const char *path, Variant variant) {
    variant.goal = GOAL_FORWARD;
    expect_plans(path, variant);
    variant.goal = GOAL_TRAIN;
    return expect_plans(path, variant);
}

static int on_an_h100(void **state) {
    if (!cudnn.card) pretend_card(90, 227 << 10);
    return 0;
}

static void every_shipped_model_has_its_plans(void **state) {
    static const char *const without_attention[] = {"mlp.json", "retnet-350m.json", NULL};
    Strings models = find_sources("models/*.json");
    for (int i = 0; i < models.count; i++) {
        int offered = expect_plans_to_train_and_evaluate(models.items[i], (Variant){0});
        assert_int_equal(offered == 0, word_index(without_attention, path_name(models.items[i])) >= 0);
    }
}

// The published config of its smallest size if there is one among the tests' files, and else its defaults,
// without dropout.
static const char *config_of(const char *family) {
    const char *type = FORMAT("\"model_type\": \"%s\"", family);
    Strings published = find_sources("tests/files/published/*.json");
    for (int i = 0; i < published.count; i++)
        if (strstr(read_text(published.items[i]), type)) return published.items[i];
    return write_json("config.json",
                      FORMAT("{%s%s}", type, strcmp(family, "gpt2") ? "" : ", 'attn_pdrop': 0"));
}

// The batch is long enough for all but the widest windows to hide something.
static void every_family_has_its_plans(void **state) {
    Strings families = find_sources("models/families/*.json");
    for (int i = 0; i < families.count; i++) {
        const char *name = path_name(families.items[i]),
                   *family = FORMAT("%.*s", (int)strcspn(name, "."), name);
        shell(0, "tpcc import '%s' -o %s", config_of(family), name);
        const char *length = strcmp(family, "gpt2") ? "2048" : "1024";
        int offered =
            expect_plans_to_train_and_evaluate(name, (Variant){.dims = {{"B", "2"}, {"T", length}}});
        // They cap their scores, have sinks, and have no attention.
        bool is_beyond_cudnn = word_index((const char *[]){"gemma2", "gpt_oss", "mamba2", NULL}, family) >= 0;
        if ((offered == 0) != is_beyond_cudnn)
            fail_test(FORMAT("%s offers cuDNN %d kernels", family, offered));
    }
}

#define LLAMA SOURCE_FOLDER "/models/llama-135m.json"
#define ONE_LAYER .dims = {{"L", "1"}, {"B", "3"}, {"T", "1000"}}

static void so_have_f16_and_the_fastest_backward_pass(void **state) {
    assert_int_equal(
        expect_plans(LLAMA, (Variant){.autocast = "f16", .policy = "fastest", ONE_LAYER, GOAL_TRAIN}), 2);
}

static void so_has_an_ampere_card(void **state) {
    pretend_card(80, 163 << 10);
    assert_int_equal(expect_plans(LLAMA, (Variant){"cuda:sm_80", ONE_LAYER, GOAL_TRAIN}), 2);
    assert_int_equal(expect_plans(LLAMA, (Variant){"cuda:sm_80", .policy = "fastest", ONE_LAYER, GOAL_TRAIN}),
                     2);
}

int main(void) {
    Error error = {0};
    if (!dlopen(IDLE_DRIVER, RTLD_NOW)) error_set(&error, STATUS_ENVIRONMENT, "%s is missing", IDLE_DRIVER);
    if (error.status || !cudnn_load(&cudnn, &error)) {
        printf("skipped: %s\n", error.message);
        return EXIT_SKIPPED;
    }
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup(every_shipped_model_has_its_plans, on_an_h100),
        cmocka_unit_test_setup(every_family_has_its_plans, on_an_h100),
        cmocka_unit_test_setup(so_have_f16_and_the_fastest_backward_pass, on_an_h100),
        cmocka_unit_test(so_has_an_ampere_card),
    };
    return RUN_TESTS(tests);
}

// libtpcc, through its header and its shared library. With --as-rank it runs under mpirun, and expects the
// same results.
#include <math.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <tpcc.h>
#include <unistd.h>

#include "runtime/ranks/ranks.h"
#include "support/support.h"

static tpcc_context *context;
static char program[4096];

#define OK(call) ((call) ? fail_test(tpcc_message(context)) : (void)0)
#define REFUSED(call, message)                                                                               \
    do {                                                                                                     \
        assert_int_equal(call, TPCC_BAD_INPUT);                                                              \
        expect_contains(tpcc_message(context), message);                                                     \
    } while (0)

// y is x w, and the loss is its mean.
static tpcc_plan *compile_line(const char *const *flags) {
    tpcc_plan *plan;
    tpcc_destroy(context);
    context = tpcc_create();
    write_json("line.json", "{'tpcc': 1, 'dims': {'B': 1}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', "
                            "3]}}, 'params': {'unused': {'shape': [5], 'init': 'zeros'}, "
                            "'w': {'shape': [3], 'init': 'ones'}}, 'nodes': [{'out': 'y', 'op': 'matmul', "
                            "'in': ['x', 'w']}, {'out': 'loss', 'op': 'mean', 'in': ['y']}], "
                            "'loss': 'loss', 'train': {'optimizer': 'sgd', 'momentum': 0.5}}");
    OK(tpcc_compile(context, "line.json", flags, &plan));
    return plan;
}

static void expect_floats(const float *got, const double *want, int count) {
    for (int i = 0; i < count; i++) expect_near(got[i], want[i], 1e-6);
}

static void expect_w(const double *want) {
    float w[3];
    OK(tpcc_read(context, &(tpcc_tensor){"w", w, TPCC_F32, 1, {3}}));
    expect_floats(w, want, 3);
}

static void count_warning(void *count, const char *text) { ++*(int *)count; }

static void runs_and_steps_use_the_callers_buffers(void **state) {
    tpcc_plan *plan = compile_line(TPCC_FLAGS("--lr", "1"));
    int64_t x[] = {1, 2, 3, 3, 4, 5};
    float y[2], gradient[3], loss;
    int warnings = 0;
    tpcc_on_warning(context, count_warning, &warnings);
    OK(tpcc_load(context, NULL));
    OK(tpcc_write(context, &(tpcc_tensor){"w", (int32_t[]){1, 0, 2}, TPCC_I32, 1, {3}}));
    OK(tpcc_bind(plan, &(tpcc_tensor){"x", x, TPCC_I64, 2, {2, 3}}));
    tpcc_tensor results[] = {{"y", y}, {"grad.w", gradient}};
    for (int i = 0; i < 2; i++) OK(tpcc_describe(plan, &results[i]));
    OK(tpcc_run(plan, results, 2));
    expect_floats(y, VALUES(7, 13), 2);
    expect_floats(gradient, VALUES(2, 3, 4), 3);
    assert_int_equal(warnings, !tpcc_rank(context));

    x[0] = 5;
    OK(tpcc_step(plan, &(tpcc_tensor){"loss", &loss}, 1));
    assert_true(loss == 12);
    expect_w(VALUES(-3, -3, -2));
    OK(tpcc_bind(plan, &(tpcc_tensor){"x", (float[]){0, 0, INFINITY}, TPCC_F32, 2, {1, 3}}));
    assert_int_equal(tpcc_step(plan, NULL, 0), TPCC_DIVERGED);
    expect_w(VALUES(-3, -3, -2));
    assert_string_equal(tpcc_param_name(context, 1), "w");
    assert_null(tpcc_param_name(context, 2));
    tpcc_on_warning(context, NULL, NULL);
}

// The second model has w alone, so it would lay it out elsewhere.
static void plans_share_weights_by_name(void **state) {
    tpcc_plan *trainer = compile_line(TPCC_FLAGS("--lr", "0.5")), *sampler;
    write_json("bigram.json", "{'tpcc': 1, 'dims': {'B': 1, 'T': 2}, 'batch': 'B', 'inputs': {'input_ids': "
                              "{'shape': ['B', 'T'], 'dtype': 'i32'}}, 'params': {'w': {'shape': [3]}}, "
                              "'nodes': [{'out': 'x', 'op': 'unsqueeze', 'in': ['input_ids'], 'dim': 2}, "
                              "{'out': 'logits', 'op': 'mul', 'in': ['x', 'w']}]}");
    OK(tpcc_compile(context, "bigram.json", NULL, &sampler));
    OK(tpcc_load(context, NULL));
    OK(tpcc_bind(trainer, &(tpcc_tensor){"x", (float[]){2, 2, -2}, TPCC_F32, 2, {1, 3}}));
    int32_t tokens[2][2];
    float logprobs[2][2];
    uint8_t mask[2][2];
    const tpcc_prompt prompts[] = {{(int32_t[]){1}, 1}, {(int32_t[]){1, 0}, 2}};
    for (int turn = 0; turn < 2; turn++) {
        OK(tpcc_generate(sampler, prompts, 2, &(tpcc_sampling){.stop = (int32_t[]){0}, 1},
                         &(tpcc_completions){2, *tokens, *logprobs, *mask}));
        assert_int_equal(tokens[0][0], 2 * turn);
        expect_near(logprobs[0][0], turn ? 2 - log(2 + exp(2)) : -log(3), 1e-6);
        assert_memory_equal(mask, ((uint8_t[]){1, (uint8_t)turn, 1, 0}), sizeof mask);
        OK(tpcc_step(trainer, NULL, 0));
    }
    REFUSED(tpcc_compile(context, SOURCE_FOLDER "/models/mlp.json", NULL, &sampler),
            "the first plan has no parameter");
    REFUSED(tpcc_compile(context, "bigram.json", TPCC_FLAGS("--tp", "3"), &sampler),
            "the first one's device, mesh and threads");
}

static void what_is_saved_loads_again(void **state) {
    float x[] = {1, 2, 3};
    for (int turn = 0; turn < 2; turn++) {
        tpcc_plan *plan = compile_line(TPCC_FLAGS("--lr", "2", "--warmup", "2"));
        OK(tpcc_bind(plan, &(tpcc_tensor){"x", x, TPCC_F32, 2, {1, 3}}));
        OK(turn ? tpcc_load_checkpoint(context, "checkpoint") : tpcc_load(context, NULL));
        OK(tpcc_step(plan, NULL, 0));
        OK(tpcc_save_checkpoint(context, "checkpoint"));
        OK(tpcc_save(context, "saved"));
        OK(tpcc_save_plan(plan, "line.plan"));
    }
    OK(tpcc_load(context, NULL));
    OK(tpcc_load(context, TPCC_FLAGS("--weights", "saved")));
    expect_w(VALUES(-3, -7, -11)); // 1 - x - 2 (1.5 x)
    shell(0, "tpcc inspect line.plan");
}

static Bytes contents_of(const char *path) {
    Error error = {0};
    Bytes contents;
    EXPECT(read_file(&test_arena, path, &contents, &error), &error);
    return contents;
}

// Each has other values for the parameters, and its fault in what is read last.
static void write_faulty_files(const char *prefix) {
    Error error = {0};
    Bytes early = contents_of("early"), start = contents_of("start/model.safetensors");
    ((char *)early.data)[early.length - 1] ^= 1;
    strstr(start.data + 8, "\"F32\",\"shape\":[3]")[2] = '_';
    EXPECT(write_file(FORMAT("%s-short", prefix), (Bytes){early.data, early.length - 1}, &error) &&
               write_file(FORMAT("%s-corrupt", prefix), early, &error) &&
               write_file(FORMAT("%s-mistyped", prefix), start, &error),
           &error);
    WRITE_TENSORS(FORMAT("%s-misshapen", prefix), {"unused", F32, SHAPE(5), VALUES(9, 9, 9, 9, 9)},
                  {"w", F32, SHAPE(2), VALUES(9, 9)});
}

static void a_failed_load_changes_nothing(void **state) {
    tpcc_plan *plan = compile_line(TPCC_FLAGS("--lr", "2", "--warmup", "2"));
    OK(tpcc_bind(plan, &(tpcc_tensor){"x", (float[]){1, 2, 3}, TPCC_F32, 2, {1, 3}}));
    OK(tpcc_load(context, NULL));
    OK(tpcc_save(context, "start"));
    OK(tpcc_save_checkpoint(context, "early"));
    OK(tpcc_write(context, &(tpcc_tensor){"unused", (float[]){1, 2, 3, 4, 5}, TPCC_F32, 1, {5}}));
    OK(tpcc_step(plan, NULL, 0));
    OK(tpcc_save_checkpoint(context, "before"));
    const char *prefix = FORMAT("rank%d", tpcc_rank(context));
    write_faulty_files(prefix);
    static const char *const names[] = {"absent", "short", "mistyped", "misshapen"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        const char *path = FORMAT("%s-%s", prefix, names[i]);
        assert_int_equal(tpcc_load(context, TPCC_FLAGS("--weights", path)), TPCC_BAD_INPUT);
        assert_int_equal(tpcc_load_checkpoint(context, path), TPCC_BAD_INPUT);
    }
    REFUSED(tpcc_load_checkpoint(context, FORMAT("%s-corrupt", prefix)), "fails its checksum");
    assert_int_equal(tpcc_load_checkpoint(context, tpcc_rank(context) ? "early" : "absent"), TPCC_BAD_INPUT);
    REFUSED(tpcc_write(context, &(tpcc_tensor){"w", (float[]){9, 9}, TPCC_F32, 1, {2}}), "[3] in the model");
    OK(tpcc_save_checkpoint(context, "after"));
    Bytes before = contents_of("before"), after = contents_of("after");
    assert_int_equal(after.length, before.length);
    assert_memory_equal(after.data, before.data, before.length);
}

static void no_call_replaces_an_input(void **state) {
    tpcc_plan *plan = compile_line(NULL);
    OK(tpcc_load(context, NULL));
    OK(tpcc_save(context, "hf"));
    write_json("hf/config.json", "{'model_type': 'gpt2'}");
    shell(0, "ln -s hf link && ln line.json twin");
    OK(tpcc_load(context, TPCC_FLAGS("--weights", "hf")));
    static const char *const inputs[] = {"./line.json", "twin", "link/model.safetensors",
                                         "hf/../hf/config.json"};
    for (int i = 0; i < COUNT_OF(inputs); i++) {
        REFUSED(tpcc_save_plan(plan, inputs[i]), "would replace");
        REFUSED(tpcc_save_checkpoint(context, inputs[i]), "would replace");
    }
    OK(tpcc_save(context, "link"));
    compile_line(NULL);
    for (int i = 2; i < COUNT_OF(inputs); i++)
        REFUSED(tpcc_import(context, "hf", NULL, inputs[i]), "would replace");
}

static void an_evaluation_spans_batches(void **state) {
    tpcc_plan *plan = compile_line(NULL);
    OK(tpcc_load(context, NULL));
    float x[] = {1, 1, 1, 2, 2, 2, 6, 6, 6};
    OK(tpcc_bind(plan, &(tpcc_tensor){"x", x, TPCC_F32, 2, {2, 3}}));
    OK(tpcc_evaluate(plan));
    OK(tpcc_bind(plan, &(tpcc_tensor){"x", x + 6, TPCC_F32, 2, {1, 3}}));
    OK(tpcc_evaluate(plan));
    const tpcc_score *scores;
    size_t count;
    OK(tpcc_take_scores(plan, &scores, &count));
    assert_int_equal(count, 1);
    assert_string_equal(scores[0].name, "loss");
    expect_near(scores[0].value, 9, 1e-6);
    OK(tpcc_take_scores(plan, &scores, &count));
    assert_int_equal(count, 0);
}

static void misuse_is_refused(void **state) {
    tpcc_plan *plan = compile_line(NULL), *other;
    float x[4] = {0};
    REFUSED(tpcc_step(plan, NULL, 0), "call tpcc_load first");
    REFUSED(tpcc_load(context, TPCC_FLAGS("--wieghts", "x")),
            "tpcc_load has no flag --wieghts; did you mean '--weights'");
    OK(tpcc_load(context, NULL));
    REFUSED(tpcc_step(plan, NULL, 0), "'x' is needed, but not bound");
    REFUSED(tpcc_bind(plan, &(tpcc_tensor){"z", x}), "no input 'z'");
    REFUSED(tpcc_bind(plan, &(tpcc_tensor){"x", x, TPCC_F32, 2, {-1, 3}}), "no valid type, rank or shape");
    REFUSED(tpcc_bind(plan, NULL), "is NULL");
    OK(tpcc_bind(plan, &(tpcc_tensor){"x", x, TPCC_F32, 2, {1, 4}}));
    REFUSED(tpcc_step(plan, NULL, 0), "[1, 3] in the model, but [1, 4]");
    REFUSED(tpcc_step(plan, &(tpcc_tensor){"y", x}, 1), "'y' is not among the results");
    REFUSED(tpcc_read(context, &(tpcc_tensor){"w", x, TPCC_F32, 1, {2}}), "[3] in the model");
    assert_int_equal(tpcc_step(NULL, NULL, 0), TPCC_BAD_INPUT);
    tpcc_destroy(context);
    context = tpcc_create();
    REFUSED(tpcc_compile(context, "line.json", TPCC_FLAGS("--fsdp", "2"), &other), "through mpirun");
    REFUSED(tpcc_save(context, "x"), "call tpcc_compile first");
}

static void running_out_of_memory_is_a_status(void **state) {
    int status;
    pid_t child = fork();
    if (!child) {
        tpcc_plan *plan;
        tpcc_context *own = tpcc_create();
        setrlimit(RLIMIT_DATA, &(struct rlimit){1, 1});
        bool refused = tpcc_compile(own, SOURCE_FOLDER "/models/llama-135m.json",
                                    TPCC_FLAGS("-DL=3000", "--target=cpu"), &plan) == TPCC_ENVIRONMENT &&
                       strstr(tpcc_message(own), "out of memory (asked for") &&
                       tpcc_load(own, NULL) == TPCC_ENVIRONMENT;
        tpcc_destroy(own);
        _exit(refused ? 42 : 1);
    }
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, W_EXITCODE(42, 0));
}

static void it_exports_only_its_own_names_and_keeps_quiet(void **state) {
    const char *folder = path_folder(&test_arena, TPCC_COMMAND);
    for (int i = 0; i < 2; i++) {
        shell(0, "nm %s --defined-only '%s/libtpcc.%s' | grep ' [A-Za-z] ' >names && grep -q tpcc_step names",
              i ? "-g" : "-D", folder, i ? "a" : "so");
        shell(1, "grep -v ' tpcc_' names");
    }
    shell(0, "nm -u '%s/libtpcc.a' >needed", folder);
    shell(1,
          "grep -E ' (exit|_exit|_Exit|abort|stdout|stderr|printf|puts|perror|signal|setenv|rand)$' needed");
    // Constants that hold pointers are in .data.rel.ro.
    assert_string_equal(shell(0,
                              "objdump -t '%s/libtpcc.a' | grep -E ' "
                              "[.]t?(data|bss)([.]rel|[.]rel[.]local)?\t0*[1-9a-f]' | sed 's/.* //'",
                              folder),
                        "fatal_handler\n");
}

static void a_caller_under_mpi_is_sharded(void **state) {
    if (lacks_mpi()) skip();
    shell(0, "mpirun --allow-run-as-root --oversubscribe -n 2 '%s' --as-rank", program);
    expect_contains(shell(0, "tpcc inspect line.plan"), "2 ranks: fsdp 2");
}

static int act_as_rank(void) {
    runs_and_steps_use_the_callers_buffers(NULL);
    plans_share_weights_by_name(NULL);
    a_failed_load_changes_nothing(NULL);
    an_evaluation_spans_batches(NULL);
    what_is_saved_loads_again(NULL);
    assert_int_equal(tpcc_rank(context), find_task().rank);
    tpcc_destroy(context);
    return 0;
}

int main(int count, char **arguments) {
    if (count > 1 && !strcmp(arguments[1], "--as-rank")) return act_as_rank();
    if (readlink("/proc/self/exe", program, sizeof program - 1) < 0) return 1;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(running_out_of_memory_is_a_status),
        cmocka_unit_test(runs_and_steps_use_the_callers_buffers),
        cmocka_unit_test(plans_share_weights_by_name),
        cmocka_unit_test(what_is_saved_loads_again),
        cmocka_unit_test(a_failed_load_changes_nothing),
        cmocka_unit_test(no_call_replaces_an_input),
        cmocka_unit_test(an_evaluation_spans_batches),
        cmocka_unit_test(misuse_is_refused),
        cmocka_unit_test(it_exports_only_its_own_names_and_keeps_quiet),
        cmocka_unit_test(a_caller_under_mpi_is_sharded),
    };
    int failed = RUN_TESTS(tests);
    tpcc_destroy(context);
    return failed;
}

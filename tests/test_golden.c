// The command against results from PyTorch in float64, and against faulty models. See golden/README.md.
#include <glob.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "support/support.h"

typedef struct {
    double value, gradient, update;
} Tolerance;

static const Tolerance FULL = {1e-4, 2e-4, 5e-3}, HALF = {3e-2, 2e-1, 4e-1};

static Strings find(const char *pattern) {
    glob_t found;
    Strings paths = {0};
    assert_int_equal(glob(FORMAT("%s/tests/golden/%s", SOURCE_FOLDER, pattern), 0, NULL, &found), 0);
    for (size_t i = 0; i < found.gl_pathc; i++)
        VEC_PUSH(&test_arena, paths, arena_string(&test_arena, found.gl_pathv[i]));
    globfree(&found);
    return paths;
}

static void expect_close(const char *folder, TestTensor got, TestTensor want, double tolerance,
                         double floor) {
    if (!shape_equal(got.shape, want.shape))
        fail_test(FORMAT("%s: '%s' has the shape %s", folder, want.name, phrase_shape(got.shape).text));
    double error = relative_error(got.values, want.values, shape_size(want.shape), floor);
    if (error > tolerance) fail_test(FORMAT("%s: '%s' has the relative error %g", folder, want.name, error));
}

typedef VEC(double) Numbers;

static void collect(Numbers *all, TestTensor tensor) {
    for (int64_t i = 0; i < shape_size(tensor.shape); i++) VEC_PUSH(&test_arena, *all, tensor.values[i]);
}

static void check_run(const char *folder, Tolerance allowed) {
    const char *expected = FORMAT("%s/expected.safetensors", folder);
    shell(0,
          "tpcc run case.plan --weights '%s/weights.safetensors' --inputs '%s/inputs.safetensors' --grads -o "
          "got.safetensors",
          folder, folder);
    Strings names = tensor_names(expected);
    Numbers gradients = {0};
    for (int i = 0; i < names.count; i++)
        if (starts_with(names.items[i], "grad.")) collect(&gradients, read_tensor(expected, names.items[i]));
    for (int i = 0; i < names.count; i++) {
        TestTensor got = read_tensor("got.safetensors", names.items[i]),
                   want = read_tensor(expected, names.items[i]);
        if (starts_with(want.name, "grad."))
            expect_close(folder, got, want, allowed.gradient,
                         0.05 * root_mean_square(gradients.items, gradients.count));
        else
            expect_close(folder, got, want, allowed.value, shape_size(want.shape) == 1 ? 0.1 : 1e-3);
    }
}

static TestTensor update_of(const char *folder, const char *trained, const char *name) {
    TestTensor after = read_tensor(trained, name),
               before = read_tensor(FORMAT("%s/weights.safetensors", folder), name);
    assert_true(shape_equal(after.shape, before.shape));
    for (int64_t i = 0; i < shape_size(after.shape); i++) ((double *)after.values)[i] -= before.values[i];
    return after;
}

static void check_training(const char *folder, Tolerance allowed) {
    const char *expected = FORMAT("%s/expected-train.safetensors", folder);
    shell(0,
          "tpcc train case.plan --weights '%s/weights.safetensors' --data '%s/data.safetensors' --epochs 2 "
          "--no-shuffle --log log --overwrite -o trained",
          folder, folder);
    Strings names = tensor_names(expected);
    Error error = {0};
    const Json *model = json_read(&test_arena, FORMAT("%s/model.json", folder), &error);
    EXPECT(model, &error);
    Numbers updates = {0};
    for (int i = 0; i < names.count; i++)
        if (!starts_with(names.items[i], "log."))
            collect(&updates, update_of(folder, expected, names.items[i]));
    for (int i = 0; i < names.count; i++) {
        const char *name = names.items[i];
        if (starts_with(name, "log.")) {
            TestTensor want = read_tensor(expected, name), got = want;
            got.values = log_column("log", name + strlen("log."), (int)want.shape.dims[0]);
            expect_close(folder, got, want, ends_with(name, "loss") ? allowed.value : allowed.gradient, 0.1);
            continue;
        }
        TestTensor want = update_of(folder, expected, name);
        const Json *trainable = json_get(json_get(json_get(model, "params"), name), "trainable");
        bool frozen = trainable && trainable->number == 0;
        expect_close(folder, update_of(folder, "trained/model.safetensors", name), want,
                     frozen ? 0 : allowed.update, 0.2 * root_mean_square(updates.items, updates.count));
    }
}

static void check_cases(const char *pattern, const char *flags) {
    Tolerance allowed = strstr(flags, "--autocast") ? HALF : FULL;
    Strings folders = find(pattern);
    for (int i = 0; i < folders.count; i++) {
        shell(0, "tpcc compile '%s/model.json' -o case.plan %s", folders.items[i], flags);
        check_run(folders.items[i], allowed);
        if (path_exists(FORMAT("%s/data.safetensors", folders.items[i])))
            check_training(folders.items[i], allowed);
    }
}

static void cases_match_pytorch(void **state) { check_cases("cases/*", ""); }

static void models_match_under_autocast(void **state) {
    check_cases("cases/model-*", "--autocast bf16");
    check_cases("cases/model-*", "--autocast f16");
}

// These run the code paths of other instruction sets, though not their instructions.
static void cases_match_at_other_vector_widths(void **state) {
    for (int lanes = 4; lanes <= 16; lanes *= 4) {
        setenv("TPCC_CFLAGS", FORMAT("-DLANES=%d -O1", lanes), 1);
        check_cases("cases/ops-[aers]*[ns]", "");
        check_cases("cases/model-llama", lanes == 4 ? "--autocast f16" : "--autocast bf16");
    }
    unsetenv("TPCC_CFLAGS");
}

// Each rank compiles kernels of its own, so every case takes one of the meshes and not all.
static void cases_match_when_divided(void **state) {
    check_cases("cases/ops-[asr]*", "--fsdp 2 --tp 2");
    check_cases("cases/model-gpt", "--tp 2 --recompute all");
    check_cases("cases/model-llama", "--fsdp 2 --tp 2");
    check_cases("cases/model-grpo", "--fsdp 3");
    check_cases("cases/model-batch-statistics", "--dp 2 --fsdp 2");
    check_cases("cases/model-post-norm", "--fsdp 2 --autocast bf16");
    check_cases("cases/model-retnet-distill", "--micro-batches 3");
    check_cases("cases/model-mlp*", "--dp 2 --micro-batches 2");
}

static void faulty_models_are_refused(void **state) {
    Strings models = find("rejects/*.json");
    for (int i = 0; i < models.count; i++) {
        const char *path = models.items[i], *message = shell(2, "tpcc compile '%s' -o refused.plan", path);
        char *words = (char *)read_text(FORMAT("%.*ssays", (int)(strlen(path) - strlen("json")), path));
        assert_false(path_exists("refused.plan"));
        assert_true(starts_with(message, FORMAT("%s:", path)));
        for (const char *line; (line = strtok_r(words, "\n", &words));) expect_contains(message, line);
    }
}

int main(int count, char **arguments) {
    const struct CMUnitTest divided[] = {cmocka_unit_test(cases_match_when_divided)};
    if (count > 1 && !strcmp(arguments[1], "--divided"))
        return lacks_mpi() ? EXIT_SKIPPED : RUN_TESTS(divided);
    if (count > 1 && !strcmp(arguments[1], "--any-target")) cmocka_set_skip_filter("*vector_widths");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cases_match_pytorch),
        cmocka_unit_test(models_match_under_autocast),
        cmocka_unit_test(cases_match_at_other_vector_widths),
        cmocka_unit_test(faulty_models_are_refused),
    };
    return RUN_TESTS(tests);
}

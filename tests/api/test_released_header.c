// A program that was built with release 0.1.0's header calls each of its functions in today's library.
#include "files/release-0.1.0/tpcc.h"
#include "support/support.h"

#define SUCCEEDS(call) ((call) == TPCC_OK ? (void)0 : fail_test(tpcc_message(context)))

static void count_warning(void *user, const char *text) { ++*(int *)user; }
static int always_stop(void *user) { return 1; }

// The loss is the mean of w * x, so a step of SGD takes lr * mean(x) from w.
static void training_works_as_released(void **state) {
    write_json(
        "line.json",
        "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'x': {'shape': ['B']}},"
        "'params': {'w': {'shape': [], 'init': 'ones'}, 'unused': {'shape': [], 'init': 'ones'}},"
        "'nodes': [{'out': 'y', 'op': 'mul', 'in': ['x', 'w']}, {'out': 'loss', 'op': 'mean', 'in': ['y']}],"
        "'outputs': ['y'], 'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 1}}");
    tpcc_context *context = tpcc_create();
    tpcc_plan *plan;
    int warnings = 0;
    float x[] = {1, 2, 6}, y[3], w = 2, loss;
    tpcc_tensor weight = {"w", &w, TPCC_F32}, result = {"y", y};
    tpcc_on_warning(context, count_warning, &warnings);
    SUCCEEDS(tpcc_compile(context, "line.json", TPCC_FLAGS("--seed", "1"), &plan));
    SUCCEEDS(tpcc_load(context, NULL));
    assert_int_equal(tpcc_rank(context), 0);
    assert_string_equal(tpcc_param_name(context, 0), "w");
    assert_string_equal(tpcc_name(plan, TPCC_LOSS, 0), "loss");
    assert_string_equal(tpcc_name(plan, TPCC_TRAINABLE, 1), "unused");

    SUCCEEDS(tpcc_write(context, &weight));
    SUCCEEDS(tpcc_bind(plan, &(tpcc_tensor){"x", x, TPCC_F32, 1, {3}}));
    SUCCEEDS(tpcc_describe(plan, &result));
    assert_int_equal(result.shape[0], 3);
    SUCCEEDS(tpcc_run(plan, &result, 1));
    expect_near(y[2], 12, 0);
    SUCCEEDS(tpcc_save_checkpoint(context, "before.safetensors"));
    SUCCEEDS(tpcc_set_lr(plan, 0.25));
    SUCCEEDS(tpcc_set_steps_left(plan, 5));
    SUCCEEDS(tpcc_step(plan, &(tpcc_tensor){"loss", &loss, TPCC_F32}, 1));
    expect_near(loss, 6, 0);
    assert_true(warnings > 0);

    SUCCEEDS(tpcc_save(context, "after"));
    expect_near(read_tensor("after/model.safetensors", "w").values[0], 1.25, 0);
    SUCCEEDS(tpcc_save_plan(plan, "line.plan"));
    SUCCEEDS(tpcc_load_checkpoint(context, "before.safetensors"));
    w = 0;
    SUCCEEDS(tpcc_read(context, &weight));
    expect_near(w, 2, 0);
    assert_int_equal(tpcc_compile(context, "absent.json", NULL, &plan), TPCC_BAD_INPUT);
    tpcc_destroy(context);
}

static void generation_works_as_released(void **state) {
    write_json("config.json",
               "{'model_type': 'gpt2', 'n_embd': 8, 'n_head': 2, 'n_layer': 1, 'vocab_size': 9}");
    tpcc_context *context = tpcc_create();
    tpcc_plan *plan;
    SUCCEEDS(tpcc_import(context, ".", NULL, "gpt.json"));
    SUCCEEDS(tpcc_compile(context, "gpt.json", NULL, &plan));
    SUCCEEDS(tpcc_load(context, TPCC_FLAGS("--seed", "1")));
    int32_t tokens[3];
    uint8_t mask[3];
    const int32_t every_token[] = {0, 1, 2, 3, 4, 5, 6, 7, 8};
    const tpcc_prompt prompt = {every_token, 2};
    const tpcc_completions completions = {3, tokens, NULL, mask};
    SUCCEEDS(tpcc_generate(plan, &prompt, 1, &(tpcc_sampling){1, 4, 0.9, 7, every_token, 9}, &completions));
    assert_memory_equal(mask, ((uint8_t[]){1, 0, 0}), sizeof mask);
    tpcc_on_poll(context, always_stop, NULL);
    assert_int_equal(tpcc_generate(plan, &prompt, 1, &(tpcc_sampling){0}, &completions), TPCC_STOPPED);
    assert_non_null(tpcc_version());
    tpcc_destroy(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(training_works_as_released),
                                       cmocka_unit_test(generation_works_as_released)};
    return RUN_TESTS(tests);
}

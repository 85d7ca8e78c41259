// tpcc_train, with each source of rows.
#include <string.h>
#include <tpcc.h>

#include "support/support.h"

enum { ROWS = 7 };
static float x[ROWS][2] = {{1, 2}, {3, -1}, {0, 4}, {-2, 1}, {5, 5}, {1, 0}, {2, -3}};
static const tpcc_tensor all_rows = {"x", x, TPCC_F32, 2, {ROWS, 2}};

typedef struct {
    tpcc_context *context;
    tpcc_plan *plan;
    float batch[ROWS][2];
    int64_t steps, stop_at;
} Training;

#define OK(run, call) ((call) ? fail_test(tpcc_message((run)->context)) : (void)0)

static void open_run(Training *run) {
    *run = (Training){.context = tpcc_create()};
    write_json(
        "bowl.json",
        "{'tpcc': 1, 'dims': {'B': 2}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 2]}}, "
        "'params': {'w': {'shape': [2], 'init': 'ones'}}, 'nodes': [{'out': 'y', 'op': 'matmul', "
        "'in': ['x', 'w']}, {'out': 'z', 'op': 'mul', 'in': ['y', 'y']}, {'out': 'loss', 'op': 'mean', "
        "'in': ['z']}], 'loss': 'loss', 'train': {'optimizer': 'adam', 'lr': 0.1}}");
    OK(run, tpcc_compile(run->context, "bowl.json", TPCC_FLAGS("--seed", "3", "--schedule", "linear"),
                         &run->plan));
    OK(run, tpcc_load(run->context, NULL));
}

static void expect_the_commands_weights(Training *run) {
    double values[ROWS * 2];
    for (int i = 0; i < ROWS * 2; i++) values[i] = x[i / 2][i % 2];
    WRITE_TENSORS("rows.safetensors", {"x", F32, SHAPE(ROWS, 2), values});
    shell(0, "tpcc train bowl.json --data rows.safetensors --epochs 3 --seed 3 --schedule linear -o "
             "by-command --overwrite");
    float w[2];
    OK(run, tpcc_read(run->context, &(tpcc_tensor){"w", w, TPCC_F32, 1, {2}}));
    expect_tensor("by-command/model.safetensors", (TestTensor){"w", F32, SHAPE(2), VALUES(w[0], w[1])}, 0);
    tpcc_destroy(run->context);
}

static int bind_rows(void *user, const int64_t *rows, size_t count, int64_t epoch) {
    Training *run = user;
    for (size_t i = 0; i < count; i++) memcpy(run->batch[i], x[rows[i]], sizeof x[0]);
    return (int)tpcc_bind(run->plan, &(tpcc_tensor){"x", run->batch, TPCC_F32, 2, {(int64_t)count, 2}});
}

static void each_source_gives_the_commands_weights(void **state) {
    const tpcc_data sources[] = {{.tensors = &all_rows, .count = 1}, {.bind_rows = bind_rows, .rows = ROWS}};
    Training run;
    for (int i = 0; i < COUNT_OF(sources); i++) {
        open_run(&run);
        OK(&run,
           tpcc_train(run.plan, TPCC_FLAGS("--epochs", "3"), &(tpcc_training){sources[i], .user = &run}));
        expect_the_commands_weights(&run);
    }
    open_run(&run);
    OK(&run, tpcc_train(run.plan, TPCC_FLAGS("--epochs", "3", "--data", "rows.safetensors"), NULL));
    expect_the_commands_weights(&run);
}

static int count_steps(void *user, const tpcc_event *event) {
    Training *run = user;
    run->steps += event->moment == TPCC_AFTER_STEP;
    assert_int_equal(tpcc_step(run->plan, NULL, 0), TPCC_BAD_INPUT);
    return 0;
}

static int was_signalled(void *user) {
    const Training *run = user;
    return run->steps == run->stop_at;
}

static void a_stopped_run_resumes_in_another_context(void **state) {
    Training run;
    const char *const *flags = TPCC_FLAGS("--epochs", "3", "-o", "run", "--resume");
    tpcc_training training = {
        .data = {.tensors = &all_rows, .count = 1}, .on_event = count_steps, .user = &run};
    open_run(&run);
    run.stop_at = 5;
    tpcc_on_poll(run.context, was_signalled, &run);
    assert_int_equal(tpcc_train(run.plan, flags, &training), TPCC_STOPPED);
    tpcc_destroy(run.context);

    open_run(&run);
    OK(&run, tpcc_train(run.plan, flags, &training));
    assert_int_equal(run.steps, 7);
    expect_the_commands_weights(&run);
}

static void expect_refused(Training *run, const char *const *flags, tpcc_data data, const char *message) {
    assert_int_equal(tpcc_train(run->plan, flags, &(tpcc_training){.data = data}), TPCC_BAD_INPUT);
    expect_contains(tpcc_message(run->context), message);
}

static void misuse_is_refused(void **state) {
    Training run;
    open_run(&run);
    tpcc_data data = {.tensors = &all_rows, .count = 1};
    expect_refused(&run, NULL, data, "either --steps or --epochs");
    expect_refused(&run, TPCC_FLAGS("--steps", "1"), (tpcc_data){0}, "needs --data");
    expect_refused(&run, TPCC_FLAGS("--steps", "1", "--data", "a.npz"), data, "just one of");
    expect_refused(&run, TPCC_FLAGS("--steps", "1", "--resume"), data, "give it a folder");
    expect_refused(&run, TPCC_FLAGS("--steps", "1", "--log", "bowl.json"), data, "bowl.json");
    tpcc_destroy(run.context);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_source_gives_the_commands_weights),
        cmocka_unit_test(a_stopped_run_resumes_in_another_context),
        cmocka_unit_test(misuse_is_refused),
    };
    return RUN_TESTS(tests);
}

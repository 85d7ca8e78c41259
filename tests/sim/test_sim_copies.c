// The copies of weights that last between steps on a GPU: they cost a step nothing, and are never stale.
#include <string.h>

#include "runtime/weights.h"
#include "support/support.h"

// A narrowed weight, one that is padded, a cat of a trained and a frozen one, and a bias.
static const char *write_model(void) {
    return write_json(
        "m.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [3, 5]}}, 'params': {"
        "'a': {'shape': [7, 5], 'init': {'normal': 1}}, 'b': {'shape': [7], 'init': {'normal': 1}},"
        "'c': {'shape': [2, 7], 'init': {'normal': 1}},"
        "'d': {'shape': [1, 7], 'init': {'normal': 1}, 'trainable': false},"
        "'head': {'shape': [1001, 3], 'init': {'normal': 1}}}, 'nodes': ["
        "{'out': 'h', 'op': 'linear', 'in': ['x', 'a', 'b']},"
        "{'out': 'both', 'op': 'cat', 'in': ['c', 'd']}, {'out': 'h', 'op': 'linear', 'in': ['h', 'both']},"
        "{'out': 'y', 'op': 'linear', 'in': ['h', 'head']}, {'out': 'y', 'op': 'sin', 'in': ['y']},"
        "{'out': 'loss', 'op': 'mean', 'in': ['y']}],"
        "'loss': 'loss', 'train': {'optimizer': 'adamw', 'lr': 0.1}}");
}

typedef struct {
    Engine engine;
    Error error;
    Executable *train;
} Trial;

static void load_weights(Trial *t, uint64_t seed) {
    EXPECT(weights_load(&t->engine.resident->signature, &(WeightSource){.seed = seed}, t->engine.device,
                        (Sink){0}, &t->error),
           &t->error);
}

static void open_trial(Trial *t, const char *autocast, const char *storage) {
    *t = (Trial){0};
    EngineOptions options = {write_model(), .target = "cuda", .will_run = true,
                             .how = {.autocast = autocast, .param_dtype = storage}};
    EXPECT(engine_open(&t->engine, &options, &t->error), &t->error);
    t->train = engine_load(&t->engine, &(Request){GOAL_TRAIN}, &t->error);
    EXPECT(t->train, &t->error);
    load_weights(t, 1);
}

static Executable *load_forward(Trial *t) {
    Executable *forward = engine_load(&t->engine, &(Request){GOAL_FORWARD, .summary = true}, &t->error);
    EXPECT(forward, &t->error);
    return forward;
}

static double loss_of(Trial *t, Executable *executable, float input) {
    float *x = executable_input(executable, 0);
    for (int i = 0; i < 15; i++) x[i] = input / (float)(i + 1);
    StepSettings settings = {1, 1, .rates = t->engine.resident->signature.train.rates, .loss_scale = 1};
    EXPECT(device_run(t->engine.device, executable, &settings, false, &t->error), &t->error);
    return executable_scalar(executable, 0);
}

static const char *read_copies(Trial *t) {
    int64_t bytes = t->train->program->copy_bytes;
    const char *copies = device_read(t->engine.device, SPACE_COPIES, 0, bytes, &t->error);
    EXPECT(copies, &t->error);
    return arena_copy(&test_arena, copies, (size_t)bytes);
}

static void clear_copies(Trial *t) {
    EXPECT(device_clear(t->engine.device, SPACE_COPIES, t->train->program->copy_bytes, &t->error), &t->error);
}

// A step whose loss is NaN is skipped.
static void updates_leave_what_a_refresh_would(void **state) {
    static const char *const precisions[][2] = {{"bf16"}, {"bf16", "bf16"}};
    for (int p = 0; p < COUNT_OF(precisions); p++) {
        Trial t;
        open_trial(&t, precisions[p][0], precisions[p][1]);
        clear_copies(&t);
        double first = loss_of(&t, t.train, 1);
        assert_true(isnan(loss_of(&t, t.train, NAN)));
        assert_true(loss_of(&t, t.train, 1) != first);
        assert_true(isnan(loss_of(&t, t.train, NAN)));
        const char *updated = read_copies(&t);
        clear_copies(&t);
        EXPECT(device_run(t.engine.device, t.train->refresher, &(StepSettings){0}, false, &t.error),
               &t.error);
        assert_memory_equal(updated, read_copies(&t), (size_t)t.train->program->copy_bytes);
        engine_close(&t.engine);
    }
}

// Were they made again, the zeros would be gone.
static void steps_in_a_row_make_no_copies(void **state) {
    Trial t;
    open_trial(&t, "bf16", NULL);
    Executable *forward = load_forward(&t);
    assert_true(loss_of(&t, forward, 1) != 0);
    clear_copies(&t);
    assert_true(loss_of(&t, forward, 1) == 0);
    const Program *step = t.train->program;
    for (const Launch *launch = step->launches.items; launch < END_OF(step->launches); launch++)
        for (const Address *arg = launch->args.items; arg < END_OF(launch->args); arg++)
            assert_true(launch->updates || arg->space != SPACE_WEIGHTS);
    const int elements[] = {7 * 5, 7, 3 * 7, 1024 * 3};
    int64_t bytes = 0;
    for (int i = 0; i < COUNT_OF(elements); i++)
        bytes += round_up(dtype_size(BF16, elements[i]), TENSOR_ALIGNMENT);
    assert_int_equal(step->copy_bytes, bytes);
    assert_int_equal(step->refresher->launches.count, 1);
    assert_int_equal(program_footprint(step, 1).weights, step->weight_bytes + bytes);
    engine_close(&t.engine);
}

static void other_changes_of_the_weights_are_seen(void **state) {
    Trial t;
    open_trial(&t, "bf16", NULL);
    Executable *forward = load_forward(&t);
    double first = loss_of(&t, forward, 1);
    expect_near(loss_of(&t, t.train, 1), first, 0);
    double trained = loss_of(&t, forward, 1);
    assert_true(trained != first);
    expect_near(loss_of(&t, t.train, 1), trained, 0);
    load_weights(&t, 1);
    expect_near(loss_of(&t, t.train, 1), first, 0);
    EXPECT(device_clear(t.engine.device, SPACE_WEIGHTS, t.train->program->weight_bytes, &t.error), &t.error);
    expect_near(loss_of(&t, t.train, 1), 0, 0);
    engine_close(&t.engine);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(updates_leave_what_a_refresh_would),
        cmocka_unit_test(steps_in_a_row_make_no_copies),
        cmocka_unit_test(other_changes_of_the_weights_are_seen),
    };
    return RUN_TESTS(tests);
}

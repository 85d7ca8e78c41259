// The CUDA device on the simulated GPU: what it asks of the driver, and what it says when it cannot run.
#include <string.h>

#include "support/support.h"

#define MLP "\"$SOURCE/models/mlp.json\""
#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 -D H=1 -D T=8 -D B=2"
#define TEXT "\"$SOURCE/scripts/build\""

static void expect_refusal(const char *machine, const char *cause) {
    expect_contains(shell(3, "%s tpcc bench " MLP " --target cuda", machine), cause);
}

static void what_the_machine_lacks_is_named(void **state) {
    expect_refusal("CUDA_VISIBLE_DEVICES=", "finds no GPU");
    expect_refusal("TPCC_SIM_DRIVER=11040", "driver is too old: it supports CUDA 11.4");
    expect_refusal("TPCC_SIM_SM=75", "is sm_75, and tpcc needs sm_80");
    expect_refusal("TPCC_SIM_MEMORY=1000000", "out of memory: a step needs");
    shell(0, "mkdir none && echo >none/libcuda.so.1");
    expect_refusal("LD_LIBRARY_PATH=none", "there is no NVIDIA driver");
    expect_contains(shell(3, "CUDA_VISIBLE_DEVICES= tpcc compile " MLP " --target cuda"),
                    "name an architecture");
}

static void a_driver_older_than_the_toolkit_is_named(void **state) {
    if (strstr(shell(0, "tpcc compile " MLP " && grep -a '^.version' mlp.plan"), ".version 8")) {
        print_message("skipped: every supported driver runs what CUDA 12 compiles\n");
        skip();
    }
    expect_refusal("TPCC_SIM_DRIVER=12040", "supports CUDA 12.4, but the kernels are compiled by CUDA");
}

static void the_default_is_the_gpu_and_passing_it_over_is_not_silent(void **state) {
    expect_contains(shell(0, "TPCC_SIM_SM=86 tpcc inspect " MLP), "cuda:sm_86");
    const char *old = shell(0, "TPCC_SIM_SM=70 tpcc inspect " MLP),
               *none = shell(0, "CUDA_VISIBLE_DEVICES= tpcc inspect " MLP);
    expect_contains(old, "warning: using the processor, because the GPU is not supported");
    expect_contains(none, "on cpu:");
    assert_null(strstr(none, "warning"));
}

static void a_plan_runs_on_other_cards(void **state) {
    shell(0, "tpcc compile " MLP " --target cuda:sm_90");
    expect_contains(shell(0, "TPCC_SIM_SM=100 tpcc bench mlp.plan --steps 1"), "on cuda:sm_90");
    expect_contains(shell(0, "TPCC_SIM_SM=80 tpcc bench mlp.plan --steps 1"), "rebuilding its kernels");
    expect_contains(shell(3, "TPCC_SIM_SM=80 tpcc bench mlp.plan --target cuda:sm_90"),
                    "cannot run code for cuda:sm_90");
    expect_contains(shell(3, "CUDA_VISIBLE_DEVICES= tpcc bench mlp.plan"), "add --target cpu");
    expect_contains(shell(0, "tpcc bench mlp.plan --target cpu --steps 1"), "thread");
}

// sm_86 has the least shared memory.
static void the_largest_tiles_fit_the_smallest_card(void **state) {
    shell(0, "TPCC_SIM_SM=86 tpcc bench " GPT " -D D=128 --autocast bf16 --steps 1");
}

// After the first step, the next batch is always on its way before the host waits.
static void a_step_is_one_graph_and_the_next_batch_overlaps_it(void **state) {
    const char *calls = shell(
        0, "TPCC_SIM_TRACE=1 tpcc train " GPT " --data " TEXT " --steps 4 --quiet -o traced 2>&1 | "
           "sed -n '/^range step/,$p' | grep -Ev 'Event|DtoD' | sed 's/^call cu//; s/_v2//' | tr '\\n' ' '");
    const char *step = "range step GraphLaunch range upload MemcpyHtoDAsync pinned MemcpyHtoDAsync pinned "
                       "StreamSynchronize StreamSynchronize ";
    expect_contains(calls,
                    FORMAT("StreamSynchronize %s%srange step GraphLaunch StreamSynchronize", step, step));
    assert_null(strstr(calls, "LaunchKernel"));
    assert_null(strstr(calls, "Alloc"));
}

// With batches fetched early, a short last one, evaluation between steps, and overflows that are redone.
static void training_follows_the_processor(void **state) {
    enum { STEPS = 8 };
    shell(0, "printf 'to be, or not.' >text");
    for (int gpu = 0; gpu < 2; gpu++)
        shell(0,
              "tpcc train " GPT
              " -D T=1 --target %s --autocast f16 --data text --eval-data text --eval-every 2 "
              "--steps %d --lr 0.01 --log log%d -o run%d",
              gpu ? "cuda" : "cpu", STEPS, gpu, gpu);
    assert_true(log_column("log1", "loss_scale", STEPS)[4] < 65536);
    assert_true(relative_error(log_column("log1", "loss", STEPS), log_column("log0", "loss", STEPS), STEPS,
                               0) < 1e-3);
    assert_true(relative_error(log_column("log1", "eval_loss", STEPS), log_column("log0", "eval_loss", STEPS),
                               STEPS, 0) < 1e-3);
    shell(0, "tpcc train " GPT " -D T=1 --target cpu --autocast f16 --data text --steps 9 --resume -o run1");
}

static void a_bad_index_changes_no_weight(void **state) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'ids': {'shape': [2], 'dtype': 'i32'}}, 'params': {'table': "
                         "{'shape': [1, 1]}},"
                         "'nodes': [{'out': 'y', 'op': 'embedding', 'in': ['ids', 'table']}, {'out': 'loss', "
                         "'op': 'sum', 'in': ['y']}],"
                         "'loss': 'loss', 'train': {'optimizer': 'sgd', 'lr': 1}}");
    Engine engine;
    Error error = {0};
    EXPECT(engine_open(&engine, &(EngineOptions){"m.json", .target = "cuda", .will_run = true}, &error),
           &error);
    Executable *executable = engine_load(&engine, &(Request){GOAL_TRAIN}, &error);
    EXPECT(executable, &error);
    *(float *)device_write(engine.device, SPACE_WEIGHTS, 0, sizeof(float), &error) = 5;
    EXPECT(device_write_back(engine.device, &error), &error);
    for (int32_t id = 1; id >= 0; id--) {
        memcpy(executable_input(executable, 0), (int32_t[]){0, id}, 2 * sizeof id);
        StepSettings settings = {1, 1, .rates = engine.resident->signature.train.rates};
        assert_int_equal(engine_step(&engine, executable, &settings, &(Error){0}), !id);
        expect_near(*(const float *)device_read(engine.device, SPACE_WEIGHTS, 0, sizeof(float), &error),
                    id ? 5 : 3, 0);
    }
    engine_close(&engine);
}

static void tf32_is_opt_in(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 1]}}, 'params': {'w': {'shape': [1, 1], 'init': 'ones'}},"
        "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'w']}], 'outputs': ['y']}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 1), VALUES(1.0001)});
    shell(0, "tpcc compile m.json && tpcc run m.plan --inputs x.safetensors -o exact && tpcc compile m.plan "
             "--tf32 -o fast.plan && "
             "tpcc run fast.plan --inputs x.safetensors -o rounded");
    expect_near(read_tensor("exact", "y").values[0], 1.0001F, 0);
    expect_near(read_tensor("rounded", "y").values[0], 1, 0);
    expect_contains(shell(2, "tpcc inspect m.json --tf32 --target cpu"), "--tf32 needs a GPU");
}

static void profiling_times_each_kernel(void **state) {
    const char *report = shell(0, "tpcc bench " MLP " --steps 2 --profile");
    expect_contains(report, "matmul [32, 128, 64] NT f32 + bias + relu");
    assert_null(strstr(report, "inf"));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(what_the_machine_lacks_is_named),
        cmocka_unit_test(a_driver_older_than_the_toolkit_is_named),
        cmocka_unit_test(the_default_is_the_gpu_and_passing_it_over_is_not_silent),
        cmocka_unit_test(a_plan_runs_on_other_cards),
        cmocka_unit_test(the_largest_tiles_fit_the_smallest_card),
        cmocka_unit_test(a_step_is_one_graph_and_the_next_batch_overlaps_it),
        cmocka_unit_test(training_follows_the_processor),
        cmocka_unit_test(a_bad_index_changes_no_weight),
        cmocka_unit_test(tf32_is_opt_in),
        cmocka_unit_test(profiling_times_each_kernel),
    };
    return RUN_TESTS(tests);
}

// Properties of running a step: no allocation, planned memory, the same bits however it is threaded.
#include <stdatomic.h>
#include <string.h>
#include <sys/types.h>

#include "support/support.h"
#include "train/train.h"

static atomic_int allocations;

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's --wrap chooses these names
#define COUNTED(name, parameters, arguments)                                                                 \
    void *__real_##name parameters;                                                                          \
    void *__wrap_##name parameters;                                                                          \
    void *__wrap_##name parameters {                                                                         \
        allocations++;                                                                                       \
        return __real_##name arguments;                                                                      \
    }
COUNTED(malloc, (size_t bytes), (bytes))
COUNTED(calloc, (size_t count, size_t bytes), (count, bytes))
COUNTED(realloc, (void *old, size_t bytes), (old, bytes))
COUNTED(mmap, (void *at, size_t bytes, int access, int flags, int file, off_t offset),
        (at, bytes, access, flags, file, offset))
// NOLINTEND(bugprone-reserved-identifier)

#define GPT "\"$SOURCE/models/gpt-mini.json\""

static bool count_since_first_step(void *context, const StepReport *report) {
    if (report->step == 1)
        allocations = 0;
    else
        *(int *)context = allocations;
    return false;
}

static void a_step_allocates_nothing(void **state) {
    Error error = {0};
    Engine engine;
    int counted = -1;
    TrainJob job = {.options = {.folder = "run", .steps = 4},
                    .data.path = SOURCE_FOLDER "/train/train.c",
                    .hooks = {.on_step = count_since_first_step, .context = &counted}};
    EXPECT(engine_open(&engine, &(EngineOptions){SOURCE_FOLDER "/models/gpt-mini.json", .will_run = true},
                       &error) &&
               train(&engine, &job, &error),
           &error);
    assert_int_equal(counted, 0);
    assert_true(allocations > 0); // saving does, which shows that the counting works
    engine_close(&engine);

    // Nor can the kernels, which link to no allocator.
    EXPECT(engine_open(&engine, &(EngineOptions){SOURCE_FOLDER "/models/gpt-mini.json"}, &error), &error);
    const Program *program = engine_program(&engine, &(Request){GOAL_TRAIN}, &error);
    EXPECT(program, &error);
    assert_non_null(memmem(program->image.data, program->image.length, "kernel0", strlen("kernel0")));
    assert_null(memmem(program->image.data, program->image.length, "alloc", strlen("alloc")));
    engine_close(&engine);
}

static void peak_memory_is_what_the_plan_says(void **state) {
#ifdef __SANITIZE_ADDRESS__
    print_message("skipped: AddressSanitizer adds memory of its own\n");
    skip();
#endif
    const char *flags = GPT " -D V=30000 -D D=256 -D L=2 --json";
    double planned = json_figure(shell(0, "tpcc inspect %s", flags), "peak_bytes") / (1 << 20);
    assert_true(planned > 200);
    expect_near(json_figure(shell(0, "tpcc bench %s --steps 1", flags), "peak_rss_mb"), planned,
                0.05 * planned + 30);
}

static void threads_do_not_change_the_bits(void **state) {
    shell(0, "echo '{\"model_type\": \"gpt2\", \"n_embd\": 136, \"n_head\": 4, \"n_layer\": 1, "
             "\"vocab_size\": 1001}' >config.json && tpcc import . -o dropout.json");
    static const char *const models[] = {"dropout.json -D B=7 -D T=127",
                                         "\"$SOURCE/models/llama-135m.json\" -D L=1 -D V=257 -D T=99 -D "
                                         "F=801 --autocast bf16 --param-dtype bf16"};
    static const int threads[] = {1, 1, 2, 3, 7, 64};
    for (int m = 0; m < COUNT_OF(models); m++) {
        for (int i = 0; i < COUNT_OF(threads); i++) {
            shell(0,
                  "tpcc train %s --data \"$SOURCE/train/train.c\" --steps 3 --seed 9 --threads %d --log "
                  "run%d/log --overwrite -o run%d",
                  models[m], threads[i], i, i);
            shell(0, "diff -r run0 run%d", i);
        }
        shell(0, "tpcc train %s --data \"$SOURCE/train/train.c\" --steps 3 --seed 10 --overwrite -o other",
              models[m]);
        shell(1, "cmp run0/model.safetensors other/model.safetensors");
    }
}

static void cached_kernels_and_plans_need_no_compiler(void **state) {
    shell(0, "mkdir bin && printf '#!/bin/sh\\ntest ! -e banned && exec cc \"$@\"\\n' >bin/guard && chmod +x "
             "bin/guard");
    const char *setup = "export TPCC_CC=bin/guard TPCC_CACHE_DIR=cache;";
    shell(0, "%s tpcc compile \"$SOURCE/models/mlp.json\" && touch banned", setup);
    shell(0, "%s tpcc bench \"$SOURCE/models/mlp.json\" --steps 1", setup);
    expect_contains(shell(3, "%s tpcc bench mlp.plan -D B=5 --steps 1", setup), "TPCC_CC");
    shell(0, "TPCC_CC=absent TPCC_CACHE_DIR=empty tpcc bench mlp.plan --steps 1");
    shell(0,
          "%s rm banned; for entry in cache/*; do echo damage >>$entry; done; tpcc bench "
          "\"$SOURCE/models/mlp.json\" --steps 1",
          setup);
}

static void a_model_beyond_the_machine_is_refused_before_it_starts(void **state) {
    write_json("huge.json", "{'tpcc': 1, 'params': {'w': {'shape': [1000000, 1000000]}}, 'nodes': [{'out': "
                            "'loss', 'op': 'var', 'in': ['w']}], 'loss': 'loss'}");
    expect_contains(shell(3, "tpcc bench huge.json"), "out of memory: a step needs");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_step_allocates_nothing),
        cmocka_unit_test(peak_memory_is_what_the_plan_says),
        cmocka_unit_test(threads_do_not_change_the_bits),
        cmocka_unit_test(cached_kernels_and_plans_need_no_compiler),
        cmocka_unit_test(a_model_beyond_the_machine_is_refused_before_it_starts),
    };
    return RUN_TESTS(tests);
}

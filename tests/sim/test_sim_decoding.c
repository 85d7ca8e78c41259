// Decoding's own kernels on the simulated GPU: keys split across blocks, sampling, and thin products.
#include <string.h>

#include "engine/sampler.h"
#include "support/support.h"

static void open_engine(Engine *engine, How how) {
    Error error = {0};
    EXPECT(engine_open(engine, &(EngineOptions){"m.json", .target = "cuda", .will_run = true, .how = how},
                       &error),
           &error);
}

static Executable *load(Engine *engine, Request request) {
    Error error = {0};
    Executable *executable = engine_load(engine, &request, &error);
    EXPECT(executable, &error);
    return executable;
}

static KernelInfo first_of_two_launches(const Program *program, const char *summary) {
    KernelInfo first = {0};
    int count = 0;
    for (int i = 0; i < program->launches.count; i++)
        if (strstr(launch_kernel(program, i)->summary, summary) && !count++)
            first = *launch_kernel(program, i);
    assert_int_equal(count, 2);
    return first;
}

// Attention

enum { HEADS = 6, KEY_HEADS = 2, HEAD_SIZE = 24, CAPACITY = 581, SPANS = 10, WORDS = 11 };
enum { MIXED = 2 * HEADS * HEAD_SIZE, CACHED = 2 * 2 * CAPACITY * KEY_HEADS * HEAD_SIZE };

// Tables give the queries, keys and values, so that no product hides an error in them.
static void write_attention_model(void) {
    Text nodes = {0};
    for (const char *x = "qkv"; *x; x++)
        text_printf(
            &nodes,
            "{'out': '%c', 'op': 'Embedding', 'name': '%c', 'in': ['input_ids'], 'Count': %d, 'Width': %d, "
            "'std': 1}, {'out': '%c', 'op': 'SplitHeads', 'in': ['%c'], 'Heads': %d},",
            *x, *x, WORDS, (*x == 'q' ? HEADS : KEY_HEADS) * HEAD_SIZE, *x, *x,
            *x == 'q' ? HEADS : KEY_HEADS);
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'include': ['std/nn'], 'dims': {'B': 2, 'T': %d}, 'batch': 'B', 'inputs': "
                      "{'input_ids': {'shape': ['B', 'T'], 'dtype': 'i32'}}, 'nodes': [%s {'out': 'x', 'op': "
                      "'attention', 'in': ['q', 'k', 'v'], 'causal': true}, {'out': 'logits', 'op': "
                      "'MergeHeads', 'in': ['x']}]}",
                      CAPACITY, text_finish(&nodes, &test_arena).data));
}

static void fill_store(Engine *engine, Space space, DType dtype, int64_t bytes) {
    Error error = {0};
    int64_t count = bytes / dtype_bytes(dtype);
    const double *values = random_values(count, 0, 3);
    char *memory = device_write(engine->device, space, 0, bytes, &error);
    for (int64_t i = 0; memory && i < count; i++)
        scalar_store(dtype, memory, i, (Scalar){.f = 2 * values[i]});
    EXPECT(memory && device_write_back(engine->device, &error), &error);
}

// One step on a random cache, whose two examples are at the end of the last span and the start of the second.
static const double *attend(Engine *engine, DType cached) {
    Executable *step = load(engine, (Request){GOAL_FORWARD, .window = 1});
    const Program *program = step->program;
    fill_store(engine, SPACE_WEIGHTS, F32, program->weight_bytes);
    fill_store(engine, SPACE_CACHE, cached, program->cache_bytes);
    for (int port = 0; port < program->inputs.count; port++) {
        bool is_tokens = !strcmp(program->inputs.items[port].tensor.name, TOKENS_INPUT);
        memcpy(executable_input(step, port), is_tokens ? (int32_t[]){3, 7} : (int32_t[]){CAPACITY - 1, 64},
               2 * sizeof(int32_t));
    }
    Error error = {0};
    EXPECT(engine_step(engine, step, &(StepSettings){0}, &error), &error);
    double *mixed = NEW_ARRAY(&test_arena, double, MIXED);
    for (int i = 0; i < MIXED; i++) mixed[i] = ((const float *)step->results[0])[i];
    return mixed;
}

static void spans_of_keys_join_to_the_processors_result(void **state) {
    write_attention_model();
    for (DType cached = BF16; cached <= F32; cached++) {
        How how = {.autocast = cached == BF16 ? "bf16" : NULL};
        Engine gpu, cpu;
        Error error = {0};
        open_engine(&gpu, how);
        EXPECT(engine_open(&cpu, &(EngineOptions){"m.json", .target = "cpu", .will_run = true, .how = how},
                           &error),
               &error);
        expect_near(relative_error(attend(&gpu, cached), attend(&cpu, cached), MIXED, 0), 0,
                    cached == BF16 ? 5e-3 : 2e-6);

        const Program *program = load(&gpu, (Request){GOAL_FORWARD, .window = 1})->program;
        int64_t cache = dtype_size(cached, CACHED);
        KernelInfo split = first_of_two_launches(program, "attention");
        assert_int_equal(split.pieces, 2 * KEY_HEADS * SPANS);
        assert_in_range(split.bytes, cache, cache + cache / 10);
        assert_in_range(program->cache_bytes, cache, cache + cache / 100);
        engine_close(&gpu);
        engine_close(&cpu);
    }
}

// Sampling

// Long enough for a thread's shortlist to overflow.
enum { VOCABULARY = 4501 };
enum { PEAKED, TIED, SPARSE, NOT_A_NUMBER, NONE_FINITE, ROWS };

static void fill_logits(Engine *engine) {
    Error error = {0};
    const double *values = random_values((int64_t)ROWS * VOCABULARY, 0, 9);
    float *table =
        (float *)device_write(engine->device, SPACE_WEIGHTS, 0, sizeof(float[ROWS][VOCABULARY]), &error);
    EXPECT(table, &error);
    for (int i = 0; i < ROWS * VOCABULARY; i++) {
        const double x = values[i], by_row[] = {[PEAKED] = 12 * pow(x, 101) + x,
                                                [TIED] = round(x),
                                                [SPARSE] = i % 1000 ? -INFINITY : x - 2,
                                                [NOT_A_NUMBER] = i % VOCABULARY == 300 ? NAN : x,
                                                [NONE_FINITE] = -INFINITY};
        table[i] = (float)by_row[i / VOCABULARY];
    }
    EXPECT(device_write_back(engine->device, &error), &error);
}

// Each example has one row of the table as its logits.
static void sample_rows(Engine *engine, Executable *step, Sampling sampling, double penalty,
                        Sample *samples) {
    Sampler sampler = sampler_new(step, sampling, penalty, &test_arena);
    const double *uniforms = random_values(ROWS, 0, (uint64_t)fmin(100 * sampling.temperature, 1000));
    for (int row = 0; row < ROWS; row++) {
        sampler.uniforms[row] = fabs(uniforms[row]);
        for (int token = row; token < VOCABULARY; token += 3) sampler_mark_seen(&sampler, row, token);
    }
    for (int port = 0; port < step->program->inputs.count; port++) {
        int32_t *input = executable_input(step, port);
        if (sampler_feed(&sampler, step->program->inputs.items[port].tensor.name, input)) continue;
        for (int row = 0; row < ROWS; row++) input[row] = row;
    }
    Error error = {0};
    EXPECT(engine_step(engine, step, &(StepSettings){0}, &error), &error);
    for (int row = 0; row < ROWS; row++) samples[row] = sampler_take(&sampler, row);
}

static void the_card_draws_what_the_host_would(void **state) {
    static const struct {
        Sampling sampling;
        double penalty;
    } cases[] = {{{0, 0, 1}},         {{1, 0, 1}},           {{0.7, 0, 1, 0.3}}, {{2, 40, 1}},
                 {{0.6, 0, 0.9}},     {{1.5, 50, 0.5, 0.2}}, {{1e30, 1, 1}},     {{1e-300, 0, 1e-300}},
                 {{3, 1LL << 40, 1}}, {{0, 0, 1}, 5},        {{1.1, 0, 1}, 1.5}, {{0.8, 7, 0.95}, 0.5}};
    write_json(
        "m.json",
        FORMAT("{'tpcc': 1, 'dims': {'B': %d, 'T': 8}, 'batch': 'B', 'inputs': {'input_ids': {'shape': "
               "['B', 'T'], 'dtype': 'i32'}}, 'params': {'table': {'shape': [%d, %d]}}, 'nodes': "
               "[{'out': 'logits', 'op': 'embedding', 'in': ['input_ids', 'table']}]}",
               ROWS, ROWS, VOCABULARY));
    Engine engine;
    open_engine(&engine, (How){0});
    Executable *logits = load(&engine, (Request){GOAL_FORWARD, .window = 1});
    fill_logits(&engine);
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Executable *tokens = load(&engine, (Request){GOAL_FORWARD, .window = 1, .samples = true,
                                                     .penalises = is_penalty(cases[i].penalty)});
        assert_int_equal(tokens->program->results.count, 2);
        for (int result = 0; result < 2; result++)
            assert_int_equal(tensor_bytes(&tokens->program->results.items[result].tensor), 4 * ROWS);
        assert_int_equal(tokens->program->launches.count, logits->program->launches.count + 1);
        Sample got[ROWS], want[ROWS];
        sample_rows(&engine, tokens, cases[i].sampling, cases[i].penalty, got);
        sample_rows(&engine, logits, cases[i].sampling, cases[i].penalty, want);
        for (int row = 0; row < ROWS; row++) {
            if (got[row].token != want[row].token)
                fail_test(
                    FORMAT("case %d, row %d: token %d, not %d", i, row, got[row].token, want[row].token));
            assert_int_equal(got[row].token < 0, row >= NOT_A_NUMBER);
            expect_near(got[row].logprob, want[row].logprob, 1e-5);
        }
    }
    engine_close(&engine);
}

// Thin products

// One matrix is [out, in] and the other [in, out].
static void narrow_weights_are_read_as_they_lie(void **state) {
    static const struct {
        const char *format, *autocast;
        int rows, depth, columns;
    } cases[] = {{"q8_0", NULL, 1, 288, 96},
                 {"q4_0", NULL, 16, 96, 32},
                 {"q4_0", "bf16", 3, 288, 64},
                 {"bf16", NULL, 5, 261, 13}};
    enum { OUTPUTS = 37 };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        int rows = cases[i].rows, depth = cases[i].depth, columns = cases[i].columns;
        write_json("m.json", FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': [%d, %d]}}, 'params': {'a': "
                                    "{'shape': [%d, %d], 'init': "
                                    "{'normal': 1}}, 'b': {'shape': [%d, %d], 'init': {'normal': 1}}}, "
                                    "'nodes': [{'out': 'y', 'op': "
                                    "'linear', 'in': ['x', 'a']}, {'out': 'z', 'op': 'matmul', 'in': ['x', "
                                    "'b']}], 'outputs': ['y', 'z']}",
                                    rows, depth, OUTPUTS, depth, depth, columns));
        WRITE_TENSORS("x.safetensors",
                      {"x", F32, SHAPE(rows, depth), random_values((int64_t)rows * depth, 0, 1)});
        const char *flags = FORMAT("--quantize %s --autocast %s", cases[i].format,
                                   cases[i].autocast ? cases[i].autocast : "none");
        shell(0,
              "for t in cpu cuda; do tpcc run m.json %s --inputs x.safetensors --target $t -o $t.safetensors "
              "|| exit; done",
              flags);
        expect_tensor("cuda.safetensors", read_tensor("cpu.safetensors", "y"),
                      cases[i].autocast ? 1e-3 : 1e-6);
        expect_tensor("cuda.safetensors", read_tensor("cpu.safetensors", "z"),
                      cases[i].autocast ? 1e-3 : 1e-6);

        Engine engine;
        open_engine(&engine, (How){.quantize = cases[i].format, .autocast = cases[i].autocast});
        const Program *program = load(&engine, (Request){GOAL_FORWARD})->program;
        KernelInfo product = first_of_two_launches(program, "thin_product");
        int64_t weights = dtype_size(float_named(cases[i].format), (int64_t)OUTPUTS * depth);
        int64_t x = dtype_size(cases[i].autocast ? BF16 : F32, (int64_t)rows * depth);
        assert_int_equal(product.bytes, weights + x + dtype_size(F32, (int64_t)rows * OUTPUTS));
        assert_int_equal(program->copy_bytes, 0);
        assert_true(program->arena_bytes < dtype_size(BF16, (int64_t)OUTPUTS * depth) + 2 * x);
        engine_close(&engine);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(spans_of_keys_join_to_the_processors_result),
        cmocka_unit_test(the_card_draws_what_the_host_would),
        cmocka_unit_test(narrow_weights_are_read_as_they_lie),
    };
    return RUN_TESTS(tests);
}

// The GRPO modules, and models/grpo-llama.json. With --full-size, that model is trained at its default size.
#include <math.h>
#include <string.h>

#include "support/support.h"

static bool full_size;

static void run_modules(Shape shape, const char *nodes) {
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'include': ['std/grpo'], 'dims': {'B': %" PRId64
                      ", 'G': 1, 'T': 1}, 'batch': 'B', 'inputs': {'now': {'shape': ['B', 'G', 'T']}, "
                      "'old': {'shape': ['B', 'G', 'T']}, 'mask': {'shape': ['B', 'G', 'T']}, 'rewards': "
                      "{'shape': ['B', 'G']}}, 'nodes': [%s}",
                      shape.dims[0], nodes));
    shell(0, "tpcc run m.json --inputs in -o out");
}

static void expect_advantages(const char *attributes, Shape shape, const double *rewards,
                              const double *want) {
    WRITE_TENSORS("in", {"rewards", F32, shape, rewards});
    run_modules(shape, FORMAT("{'out': 'a', 'op': 'GroupAdvantages', 'in': ['rewards']%s}], 'outputs': ['a']",
                              attributes));
    expect_tensor("out", (TestTensor){"a", F32, shape, want},
                  root_mean_square(want, shape_size(shape)) == 0 ? 0 : 1e-6);
}

static void advantages_are_relative_to_their_group(void **state) {
    expect_advantages("", SHAPE(1, 7), VALUES(0.35, 0.35, 0.35, 0.35, 0.35, 0.35, 0.35),
                      VALUES(0, 0, 0, 0, 0, 0, 0));
    expect_advantages("", SHAPE(2, 1), VALUES(0.35, 9), VALUES(0, 0));
    const double *rewards = VALUES(1, 2, 3, 14, 10, 12);
    expect_advantages("", SHAPE(2, 3), rewards, VALUES(-1, 0, 1, 1, -1, 0));
    expect_advantages(", 'normalize': false", SHAPE(2, 3), rewards, VALUES(-1, 0, 1, 2, -2, 0));
    expect_advantages(", 'center': false", SHAPE(2, 3), rewards, VALUES(0, 1, 2, 4, 0, 2));
}

// The advantages are 1 and -1. The first has the ratios 2 and 1; the second has 1/2, and then padding that
// would overflow.
static void the_loss_clips_masks_and_penalises(void **state) {
    Shape shape = SHAPE(1, 2, 2);
    WRITE_TENSORS("in", {"now", F32, shape, VALUES(log(2), 0, -log(2), 0)},
                  {"old", F32, shape, VALUES(0, 0, 0, -999)}, {"mask", F32, shape, VALUES(1, 1, 1, 0)},
                  {"rewards", F32, SHAPE(1, 2), VALUES(2, 0)});
    run_modules(shape, "{'out': ['plain', 'clipped', 'a'], 'op': 'GRPO', 'in': ['now', 'old', 'mask', "
                       "'rewards'], 'normalize': false},"
                       "{'out': 'loss', 'op': 'KLPenalty', 'in': ['plain', 'now', 'old', 'mask'], 'beta': "
                       "0.1}], 'outputs': ['plain', 'clipped', 'loss']");
    double plain = -((1.2 + 1) / 2 - 0.8) / 2, kl = ((0.5 + log(2) - 1) / 2 + (2 - log(2) - 1)) / 2;
    expect_near(read_tensor("out", "plain").values[0], plain, 1e-6);
    expect_near(read_tensor("out", "clipped").values[0], 2 / 3., 1e-6);
    expect_near(read_tensor("out", "loss").values[0], plain + 0.1 * kl, 1e-6);
}

static bool differs(const TensorFile *a, const char *name, const TensorFile *b, const char *other) {
    const StoredTensor *x = tensor_find(a, name), *y = tensor_find(b, other);
    assert_true(x && y && x->width == y->width && shape_equal(x->shape, y->shape));
    return memcmp(x->data, y->data, (size_t)(shape_size(x->shape) * x->width)) != 0;
}

static void expect_only_the_decoder_moved(void) {
    TensorFile before, after;
    Error error = {0};
    EXPECT(tensor_file_open(&before, "llama", AS_TENSORS, &error) &&
               tensor_file_open(&after, "run", AS_TENSORS, &error),
           &error);
    for (int i = 0; i < after.tensors.count; i++) {
        const StoredTensor *tensor = after.tensors.items[i];
        bool frozen = starts_with(tensor->name, "encoder.");
        if ((frozen || tensor->shape.rank == 2) &&
            differs(&after, tensor->name, &before, strchr(tensor->name, '.') + 1) == frozen)
            fail_test(FORMAT("'%s' has%s moved", tensor->name, frozen ? "" : " not"));
    }
    tensor_file_close(&before);
    tensor_file_close(&after);
}

static double lead_of_the_best(const char *path) {
    TestTensor logprobs = read_tensor(path, "logprobs");
    int64_t length = shape_last(logprobs.shape);
    double lead = 0;
    for (int64_t t = 0; t < length; t++) lead += logprobs.values[t] - logprobs.values[5 * length + t];
    return lead;
}

static void train_in(const char *type) {
    const int64_t layers = full_size ? 16 : 2, prompt = full_size ? 61 : 7, length = full_size ? 40 : 6;
    const char *model = FORMAT("\"$SOURCE/models/grpo-llama.json\" --param-dtype %s %s", type,
                               full_size ? "" : "-D D=32 -D H=4 -D KV=2 -D F=48 -D L=2"),
               *weights = "--weights encoder=llama --weights decoder=llama", *outputs = "logprobs";
    write_json("config.json",
               FORMAT("{'model_type': 'llama', 'vocab_size': 68, 'num_hidden_layers': %" PRId64 ", %s}",
                      layers,
                      full_size ? "'hidden_size': 1024, 'num_attention_heads': 16, 'num_key_value_heads': 8, "
                                  "'intermediate_size': 4096"
                                : "'hidden_size': 32, 'num_attention_heads': 4, 'num_key_value_heads': 2, "
                                  "'intermediate_size': 48"));
    shell(0,
          "rm -rf llama run; echo 00 >text; tpcc import . -o l.json && tpcc train l.json -D T=1 "
          "--param-dtype %s --data text --steps 0 -o llama",
          type);
    for (int i = 0; i < 2 * layers; i++)
        outputs = FORMAT("%s,encoder.model.layers.%d.%c", outputs, i / 2, "kv"[i % 2]);
    Shape scored = SHAPE(1, 6, length - 1);
    double *ones = random_values(shape_size(scored), 1, 0);
    for (int64_t i = 0; i < shape_size(scored); i++) ones[i] = 1;
    TestTensor data[] = {{"prompt", I32, SHAPE(1, prompt), random_values(prompt, 68, 1)},
                         {"completions", I32, SHAPE(1, 6, length), random_values(6 * length, 68, 2)},
                         {"mask", F32, scored, ones},
                         {"rewards", F32, SHAPE(1, 6), VALUES(1, 0.5, 0.2, -0.1, -0.3, -0.5)},
                         {"old_logprobs", F32, scored}};
    write_tensors("in", data, 4);
    shell(0, "tpcc run %s %s --inputs in --outputs %s -o before", model, weights, outputs);
    data[4].values = read_tensor("before", "logprobs").values;
    write_tensors("in", data, 5);
    shell(0, "tpcc train %s %s --data in --steps 5 --log log -o run", model, weights);
    shell(0, "tpcc run %s --weights run --inputs in --outputs %s -o after", model, outputs);

    expect_only_the_decoder_moved();
    Strings names = tensor_names("before");
    for (int i = 0; i < names.count; i++)
        if (starts_with(names.items[i], "encoder."))
            expect_tensor("after", read_tensor("before", names.items[i]), 0);
    assert_true(log_column("log", "clip_fraction", 5)[0] == 0);
    assert_true(lead_of_the_best("after") > lead_of_the_best("before"));
    if (full_size)
        print_message("%s: the best completion's lead went from %.2f to %.2f nats\n", type,
                      lead_of_the_best("before"), lead_of_the_best("after"));
}

static void only_the_decoder_learns(void **state) {
    train_in("f32");
    train_in("bf16");
}

// With the same weights on both sides, the two copies are one Llama reading the prompt and then the
// completion.
static void the_prefix_is_that_of_one_llama(void **state) {
    const char *dims = "-D D=32 -D H=4 -D KV=2 -D F=48 -D L=2 -D V=68";
    const double *tokens = random_values(12, 68, 3);
    shell(0,
          "echo 00 >text; tpcc train \"$SOURCE/models/llama-135m.json\" %s -D T=1 --data text --steps 30 "
          "--lr 0.03 -o one",
          dims);
    WRITE_TENSORS("in", {"prompt", I32, SHAPE(1, 7), tokens},
                  {"completions", I32, SHAPE(1, 1, 5), tokens + 7}, {"input_ids", I32, SHAPE(1, 11), tokens});
    shell(0,
          "tpcc run \"$SOURCE/models/llama-135m.json\" %s -D theta=500000 --weights one --inputs in "
          "--outputs logits -o whole",
          dims);
    shell(0,
          "tpcc run \"$SOURCE/models/grpo-llama.json\" %s -D tied=1 --weights encoder=one --weights "
          "decoder=one --inputs in --outputs logits -o parts",
          dims);
    expect_tensor("parts",
                  (TestTensor){"logits", F32, SHAPE(1, 1, 4, 68),
                               read_tensor("whole", "logits").values + INT64_C(7) * 68},
                  1e-5);
}

int main(int count, char **arguments) {
    full_size = count > 1 && !strcmp(arguments[1], "--full-size");
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(advantages_are_relative_to_their_group),
        cmocka_unit_test(the_loss_clips_masks_and_penalises),
        cmocka_unit_test(only_the_decoder_learns),
        cmocka_unit_test(the_prefix_is_that_of_one_llama),
    };
    return RUN_TESTS(tests);
}

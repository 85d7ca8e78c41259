// Freezing, LoRA, weights from several files, and rows of uneven length.
#include <math.h>
#include <string.h>

#include "runtime/buckets.h"
#include "support/support.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=2 -D D=16 -D T=8"
#define LLAMA "\"$SOURCE/models/llama-135m.json\" -D L=1 -D D=16 -D H=2 -D KV=1 -D F=24 -D V=256"

static bool has_moved(const char *name) {
    TestTensor before = read_tensor("base/model.safetensors", name);
    return relative_error(read_tensor("run/model.safetensors", name).values, before.values,
                          shape_size(before.shape), 1) > 0;
}

static void start_from_base(const char *model) {
    shell(0,
          "rm -rf base run merged; head -c 500 \"$SOURCE/README.md\" >text; tpcc train %s --data text "
          "--steps 0 -o base",
          model);
}

static void a_frozen_parameter_costs_nothing(void **state) {
    const char *flags = "--freeze wte --freeze 'wpe.*' --freeze h.0 --unfreeze h.0.mlp.c_proj.bias";
    start_from_base(GPT);
    shell(0,
          "tpcc compile " GPT
          " -o whole.plan && tpcc train whole.plan %s --weights base --data text --steps 2 -o run",
          flags);
    assert_false(has_moved("wte.weight") || has_moved("h.0.ln_1.weight"));
    assert_true(has_moved("h.1.ln_1.weight") && has_moved("h.0.mlp.c_proj.bias"));
    Strings saved = tensor_names("run/checkpoint.safetensors");
    assert_int_equal(saved.count, 28 + 2 * (12 + 2 + 1));
    // Backward work is twice the forward's, and now only one layer has it all.
    double forward =
        json_figure(shell(0, "tpcc inspect " GPT " -D V=2 -D D=128 --inference --json"), "flops");
    assert_true(json_figure(shell(0, "tpcc inspect " GPT " -D V=2 -D D=128 %s --json", flags), "flops") <
                2.1 * forward);
    expect_contains(shell(2, "tpcc inspect " GPT " --freeze wte.wieght"),
                    "matches no parameter; did you mean 'wte.weight'");
}

static const double *logits_of(const char *model, const char *flags) {
    WRITE_TENSORS("in.safetensors", {"input_ids", I32, SHAPE(1, 8), random_values(8, 256, 1)});
    shell(0, "tpcc run %s %s --inputs in.safetensors --outputs logits -o out.safetensors", model, flags);
    return read_tensor("out.safetensors", "logits").values;
}

static double distance(const double *got, const double *want) {
    return relative_error(got, want, INT64_C(8) * 256, 0);
}

// GPT-2's weights are [in, out], and Llama's [out, in].
static void adapters_start_as_nothing_and_merge(void **state) {
    static const char *const cases[][4] = {
        {GPT, "--lora c_attn --lora '*.mlp.*'", "h.0.attn.c_attn.weight", "h.0.attn.c_attn.lora_A.weight"},
        {LLAMA " -D T=8", "--lora '*' --lora-rank 3 --lora-alpha 5", "model.layers.0.mlp.up_proj.weight",
         "model.layers.0.mlp.up_proj.lora_A.weight"}};
    for (int i = 0; i < COUNT_OF(cases); i++) {
        const char *model = cases[i][0], *lora = cases[i][1];
        start_from_base(model);
        const double *base = logits_of(model, "--weights base");
        assert_true(distance(logits_of(model, FORMAT("--weights base %s", lora)), base) < 1e-6);
        shell(0,
              "tpcc train %s %s --weights base --data text --steps 5 --lr 0.02 -o run && tpcc merge run -o "
              "merged",
              model, lora);
        Strings names = tensor_names("base/model.safetensors");
        for (int n = 0; n < names.count; n++) assert_false(has_moved(names.items[n]));
        assert_true(
            shape_equal(read_tensor("run/model.safetensors", cases[i][3]).shape, SHAPE(i ? 3 : 8, 16)));
        assert_int_equal(tensor_names("merged/model.safetensors").count, names.count);
        const double *tuned = logits_of(model, FORMAT("--weights run %s", lora));
        assert_true(distance(tuned, base) > 0.01);
        assert_true(distance(logits_of(model, "--weights merged"), tuned) < 1e-5);
        expect_contains(
            shell(2, "tpcc run %s --weights run --inputs in.safetensors --outputs logits -o x", model),
            "repeat the run's --lora flags");
    }
    expect_contains(shell(2, "tpcc merge run -o merged"), "exists already");
    expect_contains(shell(2, "tpcc merge base -o other"), "has no adapters");
    expect_contains(shell(2, "tpcc inspect " GPT " --lora wte"),
                    "matches no linear layer with a weight of its own");
}

static void weights_come_from_several_files(void **state) {
    write_json("m.json", "{'tpcc': 1, 'params': {'a.w': {'shape': []}, 'b.w': {'shape': []}, 'b.v': "
                         "{'shape': []}}, 'outputs': ['a.w', 'b.w', 'b.v']}");
    WRITE_TENSORS("one", {"w", F32, SCALAR_SHAPE, VALUES(1)}, {"v", F32, SCALAR_SHAPE, VALUES(2)});
    WRITE_TENSORS("x=y", {"b.w", F32, SCALAR_SHAPE, VALUES(3)});
    assert_string_equal(
        shell(0, "tpcc run m.json --weights a=one --weights b.=one --weights x=y --inputs one -o out"), "");
    assert_true(read_tensor("out", "a.w").values[0] == 1 && read_tensor("out", "b.v").values[0] == 2 &&
                read_tensor("out", "b.w").values[0] == 3);
    expect_contains(shell(2, "tpcc run m.json --weights b=one --inputs one -o out"), "'a.w' is missing");
}

static void cutting_padding_off_changes_no_loss(void **state) {
    enum { ROWS = 7, WIDTH = 40 };
    const double lengths[ROWS] = {3, 9, 40, 2, 17, 5, 20};
    double *ids = random_values((int64_t)ROWS * WIDTH, 256, 1),
           *targets = random_values((int64_t)ROWS * WIDTH, 256, 2);
    for (int i = 0; i < ROWS * WIDTH; i++) targets[i] = i % WIDTH < lengths[i / WIDTH] ? targets[i] : -100;
    TestTensor tensors[] = {{"input_ids", I32, SHAPE(ROWS, WIDTH), ids},
                            {"targets", I32, SHAPE(ROWS, WIDTH), targets},
                            {LENGTHS_TENSOR, I32, SHAPE(ROWS), lengths}};
    write_tensors("padded", tensors, 2);
    ids[WIDTH - 1] = 999; // which would be an error if it were read
    write_tensors("uneven", tensors, 3);
    const char *train = "tpcc train " LLAMA " --lr 0.01 --epochs 2 --no-shuffle --overwrite -o run";
    shell(0,
          "%s --data padded --eval-data padded --log whole && %s --data uneven --eval-data uneven --log cut",
          train, train);
    for (int i = 0; i < 2; i++)
        assert_true(relative_error(log_column("cut", i ? "loss" : "eval_loss", 8),
                                   log_column("whole", i ? "loss" : "eval_loss", 8), 8, 0) < 1e-6);
    ids[WIDTH - 1] = 0;
    write_tensors("uneven", tensors, 3);
    expect_contains(shell(0, "tpcc train \"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 --data uneven "
                             "--steps 1 --overwrite -o run"),
                    "short rows keep their padding");
}

static void shuffling_by_length_keeps_every_row(void **state) {
    enum { ROWS = 301, BATCH = 4 };
    int32_t lengths[ROWS];
    int64_t order[ROWS], seen[ROWS] = {0}, padded = 0, real = 0;
    for (int i = 0; i < ROWS; i++) real += lengths[i] = i * 7919 % 500;
    Buckets buckets = {"T", 500, ROWS, lengths};
    for (int64_t first = 0; first < ROWS; first += BATCH) {
        shuffle_by_length(&buckets, BATCH, 1, first, min64(BATCH, ROWS - first), order + first);
        padded += BATCH * bucket_for(&buckets, order + first, min64(BATCH, ROWS - first));
    }
    for (int i = 0; i < ROWS; i++) assert_int_equal(seen[order[i]]++, 0);
    assert_in_range(padded, real, 1.3 * (double)real);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_frozen_parameter_costs_nothing),
        cmocka_unit_test(adapters_start_as_nothing_and_merge),
        cmocka_unit_test(weights_come_from_several_files),
        cmocka_unit_test(cutting_padding_off_changes_no_loss),
        cmocka_unit_test(shuffling_by_length_keeps_every_row),
    };
    return RUN_TESTS(tests);
}

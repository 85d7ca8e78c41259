// Autocast, loss scaling, bf16 storage, and the distillation loss.
#include <math.h>
#include <string.h>

#include "engine/choose_target.h"
#include "support/oracle.h"

#define GPT "\"$SOURCE/models/gpt-mini.json\""

// y = x w with one element each, and loss = factor * y.
static void write_product_model(double factor, const char *on_node, const char *train) {
    write_json("m.json",
               FORMAT("{'tpcc': 1, 'dims': {'B': 1}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 1]}}, "
                      "'params': {'w': {'shape': [1, 1], 'init': 'ones'}},"
                      "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'w']%s}, {'out': 'loss', 'op': "
                      "'mul', 'in': ['y', %.9g]}, {'out': 'loss', 'op': 'sum', 'in': ['loss']}],"
                      "'outputs': ['y'], 'loss': 'loss', 'train': {'optimizer': 'sgd', %s}}",
                      on_node, factor, train));
}

static double run_product(double x, const char *flags, const char *name) {
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 1), VALUES(x)});
    shell(0, "tpcc run m.json %s --inputs x.safetensors --grads -o out.safetensors", flags);
    TestTensor result = read_tensor("out.safetensors", name);
    assert_int_equal(result.dtype, F32);
    return result.values[0];
}

// Operands that both half types hold exactly, so that any difference is the kernel's.
static void kernels_read_half_operands_in_every_layout(void **state) {
    static const char *const types[] = {"bf16", "f16"};
    for (int t = 0; t < COUNT_OF(types); t++) {
        const char *sources = FORMAT("a:%s:45,803 at:%s:803,45 b:%s:803,37 bt:%s:37,803 wide:%s:90,1606",
                                     types[t], types[t], types[t], types[t], types[t]);
        expect_agreement(
            small_model(sources,
                        "{'out': 'a', 'op': 'cast', 'in': ['a'], 'dtype': 'f32'}, {'out': 'at', 'op': "
                        "'transpose', 'in': ['at'], 'dim0': 0, 'dim1': 1},"
                        "{'out': 'wide', 'op': 'cast', 'in': ['wide'], 'dtype': 'f32'}, {'out': 'wide', "
                        "'op': 'slice', 'in': ['wide'], 'step': 2},"
                        "{'out': 'wide', 'op': 'slice', 'in': ['wide'], 'dim': 1, 'step': 2}, {'out': 'at', "
                        "'op': 'cast', 'in': ['at'], 'dtype': 'f32'},"
                        "{'out': 'p', 'op': 'matmul', 'in': ['a', 'b']}, {'out': 'q', 'op': 'linear', 'in': "
                        "['at', 'bt']}, {'out': 'r', 'op': 'linear', 'in': ['wide', 'wide']},"
                        "{'out': 'y', 'op': 'cat', 'in': ['p', 'q', 'r'], 'dim': 1}"),
            (OracleOptions){.threads = 2});
    }
}

static void a_whole_step_in_low_precision_matches_the_interpreter(void **state) {
    const char *model = small_model("q:2,4,37,12 k:2,2,41,12 w:19,12",
                                    "{'out': 'h', 'op': 'attention', 'in': ['q', 'k', 'k'], 'causal': true}, "
                                    "{'out': 'y', 'op': 'linear', 'in': ['h', 'w']}");
    // Pairs also round attention's weights, which test_products allows for.
    const char *by_floats = cpu_runs("cpu:avx512") ? "cpu:avx512" : NULL;
    expect_agreement(model, (OracleOptions){.autocast = "bf16", .target = by_floats, .skip_slopes = true});
    expect_agreement(model, (OracleOptions){.autocast = "f16", .skip_slopes = true});
    expect_agreement(model, (OracleOptions){.storage = "bf16", .training = true, .skip_slopes = true});
}

static void only_products_round_and_a_node_can_override(void **state) {
    write_product_model(1, "", "'lr': 0");
    expect_near(run_product(1.001, "--autocast bf16", "y"), 1, 0);
    expect_near(run_product(1.001, "--autocast f16", "y"), 1 + 0x1p-10, 0);
    write_product_model(1.001, "", "'lr': 0");
    expect_near(run_product(1, "--autocast bf16", "loss"), 1.001F, 0);
    write_product_model(1, ", 'precision': 'f32'", "'lr': 0");
    expect_near(run_product(1.001, "--autocast bf16", "y"), 1.001F, 0);
    write_product_model(1, ", 'precision': 'bf16'", "'lr': 0");
    expect_near(run_product(1.001, "", "y"), 1, 0);
}

static void a_weight_is_never_cast_and_activations_shrink(void **state) {
    const char *dump = shell(0, "tpcc inspect " GPT " --autocast bf16 --dump-ir legalize");
    expect_contains(dump, "rounding=bf16");
    assert_null(strstr(dump, "= cast %wte.weight "));
    double wide = json_figure(shell(0, "tpcc inspect " GPT " --json"), "arena_bytes");
    assert_true(json_figure(shell(0, "tpcc inspect " GPT " --json --autocast bf16"), "arena_bytes") <
                0.65 * wide);
    assert_true(json_figure(shell(0, "tpcc inspect " GPT " --json --param-dtype bf16"), "arena_bytes") <
                1.01 * wide);
}

static void a_weight_under_detach_still_gets_its_gradient(void **state) {
    write_json(
        "m.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 1]}}, 'params': {'w': {'shape': [1, 1], 'init': 'ones'}}, "
        "'nodes': ["
        "{'out': 'cut', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'cut', 'op': 'detach', 'in': ['cut']},"
        "{'out': 'y', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'loss', 'op': 'add', 'in': ['y', 'cut']}], "
        "'loss': 'loss'}");
    expect_near(run_product(3, "--autocast bf16", "grad.w"), 3, 0);
}

static void a_written_cast_survives_autocast(void **state) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 1]}}, 'params': {'w': {'shape': [1, 1], "
                         "'init': 'ones'}}, 'nodes': ["
                         "{'out': 'y', 'op': 'cast', 'in': ['x'], 'dtype': 'bf16'}, {'out': 'y', 'op': "
                         "'cast', 'in': ['y'], 'dtype': 'f32'},"
                         "{'out': 'loss', 'op': 'linear', 'in': ['y', 'w']}], 'loss': 'loss'}");
    expect_near(run_product(1.001, "--autocast f16", "loss"), 1, 0);
}

static void rope_tells_positions_256_and_257_apart(void **state) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 1, 2, 2], 'dtype': 'bf16'}}, 'nodes': "
                         "[{'out': 'y', 'op': 'rope', 'in': ['x'], 'offset': 256}], 'outputs': ['y']}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 1, 2, 2), VALUES(1, 0, 1, 0)});
    shell(0, "tpcc run m.json --autocast bf16 --inputs x.safetensors -o out.safetensors");
    expect_tensor("out.safetensors",
                  (TestTensor){"y", BF16, SHAPE(1, 1, 2, 2), VALUES(cos(256), sin(256), cos(257), sin(257))},
                  4e-3);
}

static void small_updates_to_bf16_weights_add_up(void **state) {
    write_json("m.json", "{'tpcc': 1, 'params': {'w': {'shape': [4000], 'init': 'ones'}}, 'nodes': [{'out': "
                         "'loss', 'op': 'sum', 'in': ['w']}], 'loss': 'loss',"
                         "'train': {'optimizer': 'sgd', 'lr': 1e-4}}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1), VALUES(0)});
    const char *train = "tpcc train m.json --param-dtype bf16 --data x.safetensors";
    shell(0,
          "%s --steps 100 -o whole && %s --steps 40 -o parts && %s --steps 100 --resume --threads 3 -o parts "
          "&& diff -r whole parts",
          train, train, train);
    shell(1, "%s --steps 100 --seed 1 -o other && cmp whole/model.safetensors other/model.safetensors",
          train);
    TestTensor w = read_tensor("whole/model.safetensors", "w");
    assert_int_equal(w.dtype, BF16);
    expect_near(root_mean_square(w.values, 4000), 0.99, 5e-4);
}

static void optimizer_state_stays_f32_unless_asked(void **state) {
    double weights = json_figure(shell(0, "tpcc inspect " GPT " --json --param-dtype bf16"), "weight_bytes");
    expect_near(json_figure(shell(0, "tpcc inspect " GPT " --json --param-dtype bf16"), "optimizer_bytes"),
                4 * weights, 0);
    expect_near(json_figure(shell(0, "tpcc compile " GPT
                                     " --state-dtype bf16 2>/dev/null; tpcc inspect gpt-mini.plan --json"),
                            "optimizer_bytes"),
                2 * weights, 0);
}

static void gradients_are_unscaled_before_clipping(void **state) {
    write_product_model(0.5, "", "'lr': 1, 'clip_norm': 1");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 1), VALUES(1)});
    shell(0, "tpcc train m.json --autocast f16 --data x.safetensors --steps 1 --log log --overwrite -o run");
    expect_near(log_column("log", "loss_scale", 1)[0], 65536, 0);
    expect_near(log_column("log", "grad_norm", 1)[0], 0.5, 0);
    expect_near(read_tensor("run/model.safetensors", "w").values[0], 0.5, 0);
}

// 64 times the scale must stay under 65504, so the scale must fall to 512.
static void an_overflowing_step_is_redone_and_the_scale_recovers(void **state) {
    write_product_model(64, "", "'lr': 0.0001");
    expect_near(run_product(3, "--autocast f16", "grad.w"), 192, 0);
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2, 1), VALUES(1, -1)});
    const char *train = "tpcc train m.json --autocast f16 --data x.safetensors --no-shuffle --log scaled/log "
                        "--resume -o scaled";
    shell(0, "%s --steps 1", train);
    expect_near(read_tensor("scaled/model.safetensors", "w").values[0], 1 - 0.0064, 1e-7);
    expect_near(log_column("scaled/log", "loss_scale", 1)[0], 512, 0);
    write_product_model(1, "", "'lr': 0.0001");
    shell(0, "%s --steps 2001 --allow-changes", train);
    expect_near(log_column("scaled/log", "loss_scale", 2001)[1999], 512, 0);
    expect_near(log_column("scaled/log", "loss_scale", 2001)[2000], 1024, 0);
}

static void loss_scaling_keeps_a_gradient_that_f16_would_lose(void **state) {
    write_product_model(1e-8, "", "'lr': 0");
    expect_near(run_product(1, "--autocast f16", "grad.w"), 1e-8, 1e-11);
}

static void write_distillation_model(const char *teacher) {
    write_json("m.json", FORMAT("{'tpcc': 1, 'include': ['std/distill'], 'params': {'logits': {'shape': [3, "
                                "4]}}, 'inputs': {'t': {'shape': [3], 'dtype': 'i32'},"
                                "'i': {'shape': [3, 2], 'dtype': 'i32'}, 'p': {'shape': [3, 2]}, 'o': "
                                "{'shape': [3, 1]}}, 'nodes': [%s"
                                "{'out': ['loss', 'kl', 'ce'], 'op': 'TopKDistillation', 'in': ['logits', "
                                "'t', 'i', 'p', 'o']}], 'outputs': ['kl', 'ce', 'i', 'o'], 'loss': 'loss'}",
                                teacher));
}

// A repeated index, a teacher that is not normalised or leaves no mass over, and a saturated student.
static void distillation_stays_finite(void **state) {
    write_distillation_model("");
    WRITE_TENSORS("in.safetensors",
                  {"logits", F32, SHAPE(3, 4), VALUES(9, 0, 0, 0, 1, 2, 3, 4, 3e4, -3e4, 0, 0)},
                  {"t", I32, SHAPE(3), VALUES(0, 1, 2)}, {"i", I32, SHAPE(3, 2), VALUES(0, 0, 1, 2, 0, 1)},
                  {"p", F32, SHAPE(3, 2), VALUES(-1, -1, 2, 3, -1, -1)},
                  {"o", F32, SHAPE(3, 1), VALUES(-1, -INFINITY, -1)});
    shell(0, "tpcc run m.json --weights in.safetensors --inputs in.safetensors --grads -o out.safetensors");
    double kl = read_tensor("out.safetensors", "kl").values[0],
           ce = read_tensor("out.safetensors", "ce").values[0];
    expect_near(read_tensor("out.safetensors", "loss").values[0], 0.2 * ce + 3.2 * kl, 1e-6 * (ce + kl));
    for (int i = 0; i < 12; i++)
        assert_true(isfinite(read_tensor("out.safetensors", "grad.logits").values[i]));
}

static void a_student_that_is_its_own_teacher_has_no_divergence(void **state) {
    write_distillation_model("{'out': ['i', 'p', 'o'], 'op': 'TopKTargets', 'in': ['logits'], 'K': 2},");
    const double three = 2 * log(3);
    WRITE_TENSORS("in.safetensors",
                  {"logits", F32, SHAPE(3, 4), VALUES(0, three, 0, three, 0, 0, 0, 0, 0, 0, three, 0)},
                  {"t", I32, SHAPE(3), VALUES(0, 1, 2)});
    shell(0, "tpcc run m.json --weights in.safetensors --inputs in.safetensors -o out.safetensors");
    expect_tensor("out.safetensors", (TestTensor){"i", I64, SHAPE(3, 2), VALUES(1, 3, 0, 1, 2, 0)}, 0);
    expect_tensor("out.safetensors",
                  (TestTensor){"o", F32, SHAPE(3, 1), VALUES(log(0.25), log(0.5), log(1.0 / 3))}, 1e-6);
    expect_near(read_tensor("out.safetensors", "kl").values[0], 0, 1e-6);
}

// The golden case spells the loss out in ops; here the module replaces those.
static void the_distillation_module_matches_pytorch(void **state) {
    const char *folder = SOURCE_FOLDER "/tests/golden/cases/model-retnet-distill",
               *call = "{\"out\": [\"loss\", \"kl\", \"ce\"], \"op\": \"TopKDistillation\", "
                       "\"in\": [\"linear60\", \"targets\", \"teacher_indices\", \"teacher_logprobs\", "
                       "\"teacher_other\"]}";
    shell(0,
          "sed -e 's|\"tpcc\": 1,|& \"include\": [\"std/distill\"],|' -e 's|{\"out\": \"loss\".*|%s|' "
          "'%s/model.json' >m.json && grep -q TopK m.json",
          call, folder);
    shell(0,
          "tpcc run m.json --weights '%s/weights.safetensors' --inputs '%s/inputs.safetensors' --grads -o "
          "out.safetensors",
          folder, folder);
    static const char *const names[] = {"loss", "kl", "ce", "grad.embed.weight", "grad.layers.0.o.weight"};
    for (int i = 0; i < COUNT_OF(names); i++)
        expect_tensor("out.safetensors", read_tensor(FORMAT("%s/expected.safetensors", folder), names[i]),
                      1e-4);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(kernels_read_half_operands_in_every_layout),
        cmocka_unit_test(a_whole_step_in_low_precision_matches_the_interpreter),
        cmocka_unit_test(only_products_round_and_a_node_can_override),
        cmocka_unit_test(a_weight_is_never_cast_and_activations_shrink),
        cmocka_unit_test(a_weight_under_detach_still_gets_its_gradient),
        cmocka_unit_test(a_written_cast_survives_autocast),
        cmocka_unit_test(rope_tells_positions_256_and_257_apart),
        cmocka_unit_test(small_updates_to_bf16_weights_add_up),
        cmocka_unit_test(optimizer_state_stays_f32_unless_asked),
        cmocka_unit_test(gradients_are_unscaled_before_clipping),
        cmocka_unit_test(an_overflowing_step_is_redone_and_the_scale_recovers),
        cmocka_unit_test(loss_scaling_keeps_a_gradient_that_f16_would_lose),
        cmocka_unit_test(distillation_stays_finite),
        cmocka_unit_test(a_student_that_is_its_own_teacher_has_no_divergence),
        cmocka_unit_test(the_distillation_module_matches_pytorch),
    };
    return RUN_TESTS(tests);
}

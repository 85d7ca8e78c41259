// --autocast fp8. On the simulated GPU it runs as an sm_90 does, through cuBLASLt, and as an older card does.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "engine/choose_target.h"
#include "support/oracle.h"

static void formats_have_their_published_values(void **state) {
    assert_int_equal(to_fp8(&e4m3_format, 448), 0x7e);
    assert_int_equal(to_fp8(&e4m3_format, -1e9), 0xfe);
    assert_int_equal(to_fp8(&e4m3_format, 0x1p-9), 0x01);
    assert_int_equal(to_fp8(&e4m3_format, 1), 0x38);
    assert_int_equal(to_fp8(&e5m2_format, 57344), 0x7b);
    assert_int_equal(to_fp8(&e5m2_format, 0x1p-16), 0x01);
    assert_true(isnan(from_fp8(&e4m3_format, to_fp8(&e4m3_format, NAN))));
    for (DType dtype = E4M3; dtype <= E5M2; dtype++) {
        const Fp8Format *format = fp8_format(dtype);
        for (uint8_t bits = 0; from_fp8(format, bits) < format->largest; bits++) {
            double low = from_fp8(format, bits), middle = (low + from_fp8(format, bits + 1)) / 2;
            assert_int_equal(to_fp8(format, low), bits);
            assert_int_equal(to_fp8(format, nextafter(middle, 0)), bits);
            assert_int_equal(to_fp8(format, middle), bits + bits % 2);
        }
    }
}

enum { SIDE = 16 };

// y = x I and loss = sum(y g), so y is x in E4M3, and the gradient of x is g in E5M2.
static void run_identity(const double *x, const double *g) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'g': {'shape': [1, 16]}},"
                         "'params': {'x': {'shape': [1, 16]}, 'w': {'shape': [16, 16]}},"
                         "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'w']},"
                         "          {'out': 'loss', 'op': 'mul', 'in': ['y', 'g']},"
                         "          {'out': 'loss', 'op': 'sum', 'in': ['loss']}],"
                         "'outputs': ['y'], 'loss': 'loss'}");
    double identity[SIDE * SIDE] = {0};
    for (int i = 0; i < SIDE; i++) identity[i * SIDE + i] = 1;
    WRITE_TENSORS("all.safetensors", {"x", F32, SHAPE(1, SIDE), x}, {"w", F32, SHAPE(SIDE, SIDE), identity},
                  {"g", F32, SHAPE(1, SIDE), g});
    shell(0, "tpcc run m.json --autocast fp8 --weights all.safetensors --inputs all.safetensors --grads -o "
             "y.safetensors");
}

static void operands_round_to_their_formats_at_any_magnitude(void **state) {
    // Beside a largest of 192, the scale is 1 in E4M3 and 2^-7 in E5M2.
    const double given[SIDE] = {192, 17, 19, -1.0625, 1.1875, 0x3p-10, 0x1p-10, 0x3p-24};
    const double in_e4m3[SIDE] = {192, 16, 20, -1, 1.25, 0x1p-8};
    const double in_e5m2[SIDE] = {192, 16, 20, -1, 1.25, 0x3p-10, 0x1p-10, 0x1p-22};
    for (int exponent = -40; exponent <= 40; exponent += 40) {
        double x[SIDE], y[SIDE], gradient[SIDE];
        for (int i = 0; i < SIDE; i++) {
            x[i] = ldexp(given[i], exponent);
            y[i] = ldexp(in_e4m3[i], exponent);
            gradient[i] = ldexp(in_e5m2[i], exponent);
        }
        run_identity(x, x);
        assert_memory_equal(read_tensor("y.safetensors", "y").values, y, sizeof y);
        assert_memory_equal(read_tensor("y.safetensors", "grad.x").values, gradient, sizeof gradient);
    }
}

static void zeros_stay_and_nothing_infinite_is_hidden(void **state) {
    const double zeros[SIDE] = {0}, faults[][SIDE] = {{1, INFINITY}, {1, NAN}};
    run_identity(zeros, zeros);
    expect_tensor("y.safetensors", (TestTensor){"grad.w", F32, SHAPE(SIDE, SIDE), (double[SIDE * SIDE]){0}},
                  0);
    for (int i = 0; i < COUNT_OF(faults); i++) {
        run_identity(faults[i], zeros);
        assert_true(!isfinite(read_tensor("y.safetensors", "y").values[1]));
    }
}

// A rounding that differs in one place moves an element by an eighth, so the tolerance is wide.
static const OracleOptions in_fp8 = {.autocast = "fp8", .tolerance = 4e-2, .skip_slopes = true};

#define GATED_LAYERS                                                                                         \
    "{'out': 'h', 'op': 'mul', 'in': ['x', 'size']}, {'out': 'g', 'op': 'linear', 'in': ['h', 'gate', "      \
    "'b']},"                                                                                                 \
    "{'out': 'u', 'op': 'linear', 'in': ['h', 'up', 'c']}, {'out': 'h', 'op': 'mul', 'in': ['g', 'u']},"     \
    "{'out': 'h', 'op': 'matmul', 'in': ['h', 'down']}, {'out': 'h', 'op': 'linear', 'in': ['h', "           \
    "'narrow']},"                                                                                            \
    "{'out': 'h', 'op': 'linear', 'in': ['h', 'wide']}, {'out': 'h', 'op': 'linear', 'in': ['h', 'kept'], "  \
    "'precision': 'bf16'}, {'out': 'y', 'op': 'linear', 'in': ['h', 'head']}, {'out': 'y', 'op': 'mul', "    \
    "'in': ['y', 1e-4]}"

static const char *gated_model(void) {
    return small_model("x:3,91,67 size:f32:67 gate:24,67 b:24 up:24,67 c:24 down:24,17 narrow:4,17 wide:16,4 "
                       "kept:16,16 head:19,16",
                       GATED_LAYERS);
}

static void odd_sizes_agree_with_the_interpreter(void **state) { expect_agreement(gated_model(), in_fp8); }

static void only_linear_layers_that_gain_take_it(void **state) {
    const char *step = shell(0, "tpcc inspect %s --autocast fp8 --dump-ir autocast", gated_model());
    int in_fp8_count = 0;
    for (const char *at = step; (at = strstr(at, "= fp8_matmul")); at++) in_fp8_count++;
    assert_int_equal(in_fp8_count, 3);
    expect_contains(step, "autocast     fp8");
}

static void a_value_is_the_same_whichever_results_are_asked_for(void **state) {
    write_json("m.json", "{'tpcc': 1, 'inputs': {'x': {'shape': [2, 16]}}, 'outputs': ['y'],"
                         "'params': {'w': {'shape': [16, 16], 'init': {'normal': 1}}},"
                         "'nodes': [{'out': 'g', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'h', 'op': "
                         "'linear', 'in': ['g', 'w']},"
                         "          {'out': 'y', 'op': 'linear', 'in': ['h', 'w']}]}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(2, SIDE), random_values(2L * SIDE, 0, 1)});
    shell(0, "for names in h h,y; do tpcc run m.json --autocast fp8 --inputs x.safetensors --outputs $names "
             "-o $names; done");
    expect_tensor("h", read_tensor("h,y", "h"), 0);
}

static void check_says_what_it_costs(void **state) {
    const char *report =
        shell(0, "tpcc check \"$SOURCE/tests/golden/cases/model-llama/model.json\" --autocast fp8");
    expect_contains(report, "f32 params, fp8 autocast");
}

static void a_card_multiplies_it_or_says_that_it_cannot(void **state) {
    const char *model = gated_model();
    const char *list = shell(0, "tpcc inspect %s --autocast fp8 --launches", model);
    expect_contains(list, "matmul [288, 48, 80] NT e4m3 + bias");
    expect_contains(list, "matmul [288, 80, 48] NT e5m2 by e4m3");
    expect_contains(list, "matmul [48, 80, 288] NT e5m2 by e4m3");
    assert_null(strstr(list, "warning"));

    setenv("TPCC_SIM_LT", "0", 1);
    expect_agreement(model, in_fp8);
    unsetenv("TPCC_SIM_LT");
    setenv("TPCC_SIM_SM", "86", 1);
    expect_agreement(model, in_fp8);
    expect_contains(shell(0, "tpcc inspect %s --autocast fp8", model), "FP8 needs sm_89 or later");
}

int main(void) {
    const struct CMUnitTest anywhere[] = {
        cmocka_unit_test(formats_have_their_published_values),
        cmocka_unit_test(operands_round_to_their_formats_at_any_magnitude),
        cmocka_unit_test(zeros_stay_and_nothing_infinite_is_hidden),
        cmocka_unit_test(odd_sizes_agree_with_the_interpreter),
        cmocka_unit_test(only_linear_layers_that_gain_take_it),
    };
    const struct CMUnitTest on_a_processor[] = {
        cmocka_unit_test(a_value_is_the_same_whichever_results_are_asked_for),
        cmocka_unit_test(check_says_what_it_costs)};
    const struct CMUnitTest on_a_card[] = {cmocka_unit_test(a_card_multiplies_it_or_says_that_it_cannot)};
    setenv("TPCC_SIM_SM", "90", 1);
    Target target;
    bool is_simulated = choose_target(&(Plan){0}, &(TargetWish){.will_run = true}, &target, &(Error){0}) &&
                        target.kind == TARGET_CUDA;
    return RUN_TESTS(anywhere) + (is_simulated ? RUN_TESTS(on_a_card) : RUN_TESTS(on_a_processor));
}

// Every op that a model can use: compiled against interpreted, and its gradient against finite differences.
#include <math.h>
#include <string.h>

#include "ir/op_cases.h"

static void every_op_has_a_case(void **state) {
    for (int i = 0; op_at(i); i++) {
        bool covered = !op_at(i)->lower;
        for (int c = 0; c < op_case_count; c++) covered |= !strcmp(op_cases[c].op, op_at(i)->name);
        if (!covered) fail_test(FORMAT("the op %s has no case", op_at(i)->name));
    }
}

static void every_case_agrees(void **state) {
    for (int c = 0; c < op_case_count; c++)
        expect_agreement(op_case_model(&op_cases[c]), op_cases[c].options);
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Element by element, over the whole range of floats, where an L2 error would hide a bad corner.
static void functions_are_accurate_everywhere(void **state) {
    static const struct {
        const char *name;
        double (*exact)(double);
        double slack; // absolute
    } functions[] = {
        {"exp", exp, 3e-38}, {"log", log, 0},        {"log1p", log1p, 0}, {"sin", sin, 1e-9},
        {"cos", cos, 1e-9},  {"tanh", tanh, 0},      {"erf", erf, 1e-44}, {"sigmoid", sigmoid, 3e-38},
        {"sqrt", sqrt, 0},   {"expm1", expm1, 1e-44}};
    enum { COUNT = 40000 };
    static const double corners[] = {0,    -0.0, 1,   -1,    INFINITY, -INFINITY, NAN,
                                     88.7, 88.8, -87, 1e-42, 3.4e38,   0.625,     4};
    double *x = random_values(COUNT, 0, 1);
    const double *powers = random_values(COUNT, 0, 2);
    for (int i = 0; i < COUNT; i++)
        x[i] = (float)(i < COUNT_OF(corners) ? corners[i] : x[i] * exp2(powers[i] * (i % 4 ? 8 : 120)));
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(COUNT), x});
    for (int f = 0; f < COUNT_OF(functions); f++) {
        write_json("f.json", FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': [%d]}}, 'nodes': [{'out': 'y', "
                                    "'op': '%s', 'in': ['x']}], 'outputs': ['y']}",
                                    COUNT, functions[f].name));
        shell(0, "tpcc run f.json --inputs x.safetensors -o y.safetensors");
        const double *y = read_tensor("y.safetensors", "y").values;
        for (int i = 0; i < COUNT; i++) {
            double want = (float)functions[f].exact(x[i]);
            bool right = isnan(want)
                             ? isnan(y[i])
                             : y[i] == want || (isfinite(want) &&
                                                fabs(y[i] - want) <= 5e-7 * fabs(want) + functions[f].slack);
            if (!right) fail_test(FORMAT("%s(%.9g) is %.9g, not %.9g", functions[f].name, x[i], y[i], want));
        }
    }
}

// Every f16 and bf16 value, and the floats at and beside each midpoint, round in kernels as they do on the
// host.
static void half_precision_rounds_to_nearest_even(void **state) {
    enum { PATTERNS = 1 << 16, COUNT = 4 * PATTERNS };
    for (DType half = F16; half <= BF16; half++) {
        double *x = NEW_ARRAY(&test_arena, double, COUNT), *rounded = NEW_ARRAY(&test_arena, double, COUNT);
        for (int i = 0; i < COUNT; i++) {
            uint16_t pair[] = {(uint16_t)(i / 4), (uint16_t)(i / 4 + 1)};
            double low = scalar_load(half, pair, 0).f;
            float middle = (float)((low + scalar_load(half, pair, 1).f) / 2);
            x[i] = (double[]){low, middle, nextafterf(middle, 0), nextafterf(middle, 2 * middle)}[i % 4];
            rounded[i] = scalar_cast((Scalar){.f = x[i]}, F32, half).f;
            if (i % 4 == 0 && !isnan(low)) assert_true(rounded[i] == low);
        }
        WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(COUNT), x}, {"h", half, SHAPE(COUNT), x});
        write_json("f.json", FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': [%d]}, 'h': {'shape': [%d], "
                                    "'dtype': '%s'}}, 'nodes': ["
                                    "{'out': 'narrow', 'op': 'cast', 'in': ['x'], 'dtype': '%s'}, {'out': "
                                    "'wide', 'op': 'cast', 'in': ['h'], 'dtype': 'f32'}],"
                                    "'outputs': ['narrow', 'wide']}",
                                    COUNT, COUNT, dtype_names[half], dtype_names[half]));
        shell(0, "tpcc run f.json --inputs x.safetensors -o y.safetensors");
        expect_tensor("y.safetensors", (TestTensor){"narrow", half, SHAPE(COUNT), rounded}, 0);
        expect_tensor("y.safetensors", (TestTensor){"wide", F32, SHAPE(COUNT), rounded}, 0);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_op_has_a_case),
        cmocka_unit_test(every_case_agrees),
        cmocka_unit_test(functions_are_accurate_everywhere),
        cmocka_unit_test(half_precision_rounds_to_nearest_even),
    };
    return RUN_TESTS(tests);
}

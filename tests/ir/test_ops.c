// Every op that a model can use: compiled against interpreted, and its gradient against finite differences.
#include <math.h>
#include <string.h>

#include "support/oracle.h"

// `rest` follows "'op': NAME," in the node.
typedef struct {
    const char *op, *sources, *rest;
    OracleOptions options;
    const char *out; // when it is not just y
} OpCase;

#define UNARY(op)                                                                                            \
    { op, "x:3,19", "'in': ['x']" }
#define ON_POSITIVE(op)                                                                                      \
    { op, "pos:3,19", "'in': ['pos']" }
#define BINARY(op)                                                                                           \
    { op, "x:3,1,19 pos:5,1", "'in': ['x', 'pos']" }
#define ON_INTEGERS(op)                                                                                      \
    { op, "i:i32<4:3,19 j:i64<3:19", "'in': ['i', 'j']" }
#define ON_BOOLS(op)                                                                                         \
    { op, "p:bool:3,19 q:bool:19", "'in': ['p', 'q']" }
#define REDUCTION(op)                                                                                        \
    {op, "x:5,7,19", "'in': ['x'], 'dim': -1"}, {op, "x:5,7,19", "'in': ['x'], 'dim': 1, 'keepdim': true"},  \
    {                                                                                                        \
        op, "x:5,7", "'in': ['x']"                                                                           \
    }
#define QKV "q:2,4,37,12 k:2,2,101,12 v:2,2,101,9"

static const OpCase cases[] = {
    UNARY("neg"),
    UNARY("abs"),
    UNARY("exp"),
    UNARY("sin"),
    UNARY("cos"),
    UNARY("tanh"),
    UNARY("sigmoid"),
    UNARY("erf"),
    UNARY("relu"),
    UNARY("silu"),
    UNARY("softplus"),
    UNARY("gelu"),
    ON_POSITIVE("log"),
    ON_POSITIVE("log1p"),
    ON_POSITIVE("sqrt"),
    ON_POSITIVE("rsqrt"),
    {"gelu", "x:3,19", "'in': ['x'], 'approximate': 'tanh'"},
    {"detach", "x:3,19", "'in': ['x']", {.skip_slopes = true}},
    {"clamp", "x:3,19", "'in': ['x'], 'min': -0.25, 'max': 0.5"},
    {"clamp", "i:i32<9:19", "'in': ['i'], 'min': 3, 'max': 1e12"},
    {"cast", "x:3,19", "'in': ['x'], 'dtype': 'bf16'", {.skip_slopes = true}},
    {"cast", "x:3,19", "'in': ['x'], 'dtype': 'f16'", {.skip_slopes = true}},
    {"cast", "x:f16:3,19", "'in': ['x'], 'dtype': 'bool'"},
    {"cast", "i:i64<99:19", "'in': ['i'], 'dtype': 'f32'"},
    BINARY("add"),
    BINARY("sub"),
    BINARY("mul"),
    BINARY("div"),
    BINARY("maximum"),
    BINARY("minimum"),
    BINARY("lt"),
    {"pow", "x:3,1,19 pos:5,1", "'in': ['pos', 'x']"},
    {"pow", "x:19", "'in': ['x', 5]"},
    {"pow", "pos:19", "'in': ['pos', -0.5]"},
    ON_INTEGERS("sub"),
    ON_INTEGERS("mul"),
    ON_INTEGERS("pow"),
    ON_INTEGERS("maximum"),
    ON_INTEGERS("eq"),
    ON_INTEGERS("ne"),
    ON_INTEGERS("le"),
    ON_INTEGERS("gt"),
    ON_INTEGERS("ge"),
    ON_BOOLS("logical_and"),
    ON_BOOLS("logical_or"),
    ON_BOOLS("add"),
    {"logical_not", "i:i32<2:19", "'in': ['i']"},
    {"where", "p:bool:3,1 x:19 z:3,19", "'in': ['p', 'x', 'z']"},
    {"reshape", "x:6,5", "'in': ['x'], 'shape': [-1, 2, 3]"},
    {"expand", "x:5,1", "'in': ['x'], 'shape': [3, -1, 19]"},
    {"permute", "x:3,5,19", "'in': ['x'], 'dims': [-1, 0, 1]"},
    {"transpose", "x:3,5,19", "'in': ['x'], 'dim0': 0, 'dim1': -1"},
    {"squeeze", "x:3,1,19,1", "'in': ['x']"},
    {"unsqueeze", "x:3,19", "'in': ['x'], 'dim': -1"},
    {"cat", "x:3,19 z:3,2 e:3,0 i:i32<4:3,1", "'in': ['x', 'z', 'e', 'x', 'i'], 'dim': 1"},
    {"slice", "x:3,29", "'in': ['x'], 'dim': 1, 'start': -26, 'end': 99, 'step': 4"},
    {"slice", "x:3,29", "'in': ['x'], 'dim': 1, 'start': 7, 'end': 2"},
    {"split", "x:3,19", "'in': ['x'], 'sizes': [2, 13, 4], 'dim': 1", .out = "['a', 'y', 'b']"},
    {"arange", "", "'start': -3, 'end': 20"},
    {"full", "", "'shape': [3, 19], 'value': 2.7, 'dtype': 'i64'"},
    REDUCTION("sum"),
    REDUCTION("mean"),
    REDUCTION("amax"),
    REDUCTION("amin"),
    REDUCTION("logsumexp"),
    REDUCTION("argmax"),
    REDUCTION("var"),
    REDUCTION("std"),
    {"sum", "p:bool:70,19", "'in': ['p'], 'dim': 0"},
    {"argmax", "i:i32<3:7,19", "'in': ['i'], 'dim': 1"},
    {"topk", "x:3,70,5", "'in': ['x'], 'k': 19, 'dim': 1", .out = "['y', 'at']"},
    {"topk", "x:bf16:3,900", "'in': ['x'], 'k': 900, 'largest': false", .out = "['values', 'y']"},
    {"cumsum", "x:5,7,19", "'in': ['x'], 'dim': 1"},
    {"cumsum", "i:i32<9:5,19", "'in': ['i'], 'dim': -1"},
    {"softmax", "x:5,7,19", "'in': ['x'], 'dim': 0"},
    {"log_softmax", "x:5,7,19", "'in': ['x'], 'dim': -1"},
    {"embedding", "ids:i64<5:3,7 table:5,19", "'in': ['ids', 'table']"},
    {"embedding",
     "ids:i64<5:3,7 table:5,19",
     "'in': ['ids', 'table'], 'padding_idx': -2",
     {.skip_slopes = true}},
    // Thin products, whose gradients read the weight the other way.
    {"linear", "x:7,131 w:135,131 b:135", "'in': ['x', 'w', 'b']", {.threads = 2, .skip_slopes = true}},
    {"matmul", "x:1,9 w:9,2051", "'in': ['x', 'w']", {.storage = "bf16", .skip_slopes = true}},
    {"linear", "x:f16:3,131 w:f16:129,131", "'in': ['x', 'w']"},
    {"gather", "x:4,5,19 index:i32<5:3,9,19", "'in': ['x', 'index'], 'dim': 1"},
    {"gather", "x:4,19 index:i32<19:4,23", "'in': ['x', 'index'], 'dim': -1"},
    {"matmul", "x:2,1,7,5 w:3,5,19", "'in': ['x', 'w']"},
    {"matmul", "x:19 w:19", "'in': ['x', 'w']"},
    {"matmul", "i:i32<5:3,7 j:i32<5:7,19", "'in': ['i', 'j']"},
    {"conv2d", "x:2,3,7,9 w:5,3,3,2 b:5", "'in': ['x', 'w', 'b'], 'stride': [3, 2]"},
    {"conv2d", "x:2,4,7,6 w:6,2,3,2",
     "'in': ['x', 'w'], 'padding': 1, 'dilation': [1, 2], 'stride': [2, 1], 'groups': 2"},
    {"linear", "x:2,7,13 w:19,13 b:19", "'in': ['x', 'w', 'b']"},
    {"layer_norm", "x:70,19 w:19 b:19", "'in': ['x', 'w', 'b']"},
    {"rms_norm", "x:70,19 w:19", "'in': ['x', 'w']"},
    {"dropout", "x:7,19", "'in': ['x'], 'p': 0.3", {.training = true}},
    {"rope", "x:2,3,7,10 at:i32<50:2,7", "'in': ['x', 'at'], 'theta': 100"},
    {"rope", "x:3,7,4", "'in': ['x'], 'interleaved': true, 'offset': 3, 'frequencies': [1, 0.3]"},
    {"attention", QKV, "'in': ['q', 'k', 'v'], 'causal': true"},
    {"attention", QKV " mask:bool:37,1", "'in': ['q', 'k', 'v', 'mask']"},
    {"attention", QKV " bias:4,37,101", "'in': ['q', 'k', 'v', 'bias'], 'causal': true, 'scale': 0.7"},
    {"attention", QKV, "'in': ['q', 'k', 'v'], 'dropout': 0.25", {.training = true}},
    {"attention", "q:1,1,75,16 k:1,1,5,16", "'in': ['q', 'k', 'k'], 'causal': true"},
    {"retention", "q:2,3,9,5 k:2,3,9,5 v:2,3,9,7", "'in': ['q', 'k', 'v']"},
    {"retention", "q:1,2,199,5 k:1,2,199,5 v:1,2,199,3",
     "'in': ['q', 'k', 'v'], 'decay': [0.99, 0.5], 'scale': 0.1"},
    {"mse_loss", "x:3,19 z:19", "'in': ['x', 'z']"},
    {"l1_loss", "x:3,19 z:3,19", "'in': ['x', 'z'], 'reduction': 'none'"},
    {"cross_entropy", "x:3,5,19 t:i64<4:3,5", "'in': ['x', 't'], 'ignore_index': 2, 'label_smoothing': 0.1"},
    {"cross_entropy", "x:5,19 pos:5,19", "'in': ['x', 'pos'], 'reduction': 'sum', 'label_smoothing': 0.1"},
    // An empty batch, also broadcast against a batch of one.
    {"attention", "q:0,2,7,5 k:1,2,9,5 v:0,2,9,3", "'in': ['q', 'k', 'v']"},
    {"attention", "q:1,2,7,5 k:0,2,9,5", "'in': ['q', 'k', 'k'], 'causal': true"},
    {"retention", "q:0,2,7,5 k:1,2,7,5", "'in': ['q', 'k', 'k']"},
    {"retention", "q:1,2,0,5", "'in': ['q', 'q', 'q']"},
    {"rope", "x:0,3,7,10 at:i32<50:0,7", "'in': ['x', 'at']"},
    {"conv2d", "x:0,3,7,9 w:5,3,3,2 b:5", "'in': ['x', 'w', 'b'], 'padding': 1"},
    {"matmul", "x:0,1,7,5 w:3,5,19", "'in': ['x', 'w']"},
    {"linear", "x:0,7,13 w:19,13 b:19", "'in': ['x', 'w', 'b']"},
    {"layer_norm", "x:0,19 w:19 b:19", "'in': ['x', 'w', 'b']"},
    {"embedding", "ids:i64<5:0,7 table:5,19", "'in': ['ids', 'table']"},
    {"gather", "x:4,19 index:i32<19:0,23", "'in': ['x', 'index'], 'dim': -1"},
    {"topk", "x:0,70", "'in': ['x'], 'k': 19", .out = "['y', 'at']"},
    {"cumsum", "x:0,19", "'in': ['x'], 'dim': 1"},
    {"dropout", "x:0,19", "'in': ['x'], 'p': 0.3", {.training = true}},
    {"cross_entropy", "x:0,19 t:i64<4:0", "'in': ['x', 't'], 'reduction': 'sum'"},
};

static void every_op_has_a_case(void **state) {
    for (int i = 0; op_at(i); i++) {
        bool covered = !op_at(i)->lower;
        for (int c = 0; c < COUNT_OF(cases); c++) covered |= !strcmp(cases[c].op, op_at(i)->name);
        if (!covered) fail_test(FORMAT("the op %s has no case", op_at(i)->name));
    }
}

static void every_case_agrees(void **state) {
    for (const OpCase *c = cases; c < cases + COUNT_OF(cases); c++)
        expect_agreement(small_model(c->sources, FORMAT("{'out': %s, 'op': '%s', %s}",
                                                        c->out ? c->out : "'y'", c->op, c->rest)),
                         c->options);
}

static double sigmoid(double x) { return 1 / (1 + exp(-x)); }

// Element by element, over the whole range of floats, where an L2 error would hide a bad corner.
static void functions_are_accurate_everywhere(void **state) {
    static const struct {
        const char *name;
        double (*exact)(double);
        double slack; // absolute
    } functions[] = {{"exp", exp, 3e-38}, {"log", log, 0},   {"log1p", log1p, 0}, {"sin", sin, 1e-9},
                     {"cos", cos, 1e-9},  {"tanh", tanh, 0}, {"erf", erf, 1e-44}, {"sigmoid", sigmoid, 3e-38},
                     {"sqrt", sqrt, 0}};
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

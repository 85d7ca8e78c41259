// Rounding and comparisons in expressions, and the conditions that a model puts on its dims.
#include "support/support.h"

static void expressions_round_and_compare(void **state) {
    static const struct {
        const char *text;
        double value;
    } cases[] = {
        {"floor(T/2)", 3}, {"floor(-T/2)", -4}, {"ceil(T/2)", 4},    {"floor(f64(f64(0.7)*90))", 62},
        {"ceil(21/T)", 3}, {"min(T, 9, 8)", 7}, {"max(2, T-9)", 2},  {"T > 6", 1},
        {"T > 7", 0},      {"T >= 7", 1},       {"T < 7", 0},        {"T <= 3+4", 1},
        {"T != 7", 0},     {"0.1*30 == 3", 1},  {"2*(T == 7)+1", 3}, {"max(T < 2, T > 4)", 1},
        {"-T//2", -4},     {"3*T//2*2", 20},    {"-T%3", 2},         {"T%-3", -2},
        {"0.1*30//1", 3},  {"trunc(-T/2)", -3}, {"round(T/2)", 4},   {"round(2.5)", 2},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        Error error = {0};
        DimScope scope = {&test_arena, &error};
        dims_set(&scope, "T", 7);
        double value;
        EXPECT(eval_number(&scope, &(Json){JSON_STRING, .string = cases[i].text}, "it", &value), &error);
        if (value != cases[i].value) fail_test(FORMAT("%s is %g", cases[i].text, value));
    }
}

static void write_model(const char *requirements) {
    write_json("m.json", FORMAT("{'tpcc': 1, 'dims': {'B': 2, 'T': 6}, 'batch': 'B', 'requires': %s, "
                                "'inputs': {'x': {'shape': ['B', 'T']}}, "
                                "'nodes': [{'out': 'y', 'op': 'neg', 'in': ['x']}], 'outputs': ['y']}",
                                requirements));
}

static const char *run_on(int rows, int length, int status) {
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(rows, length), random_values(64, 0, 1)});
    return shell(status, "tpcc run m.json --inputs x.safetensors -o y.safetensors");
}

static void a_size_that_breaks_a_condition_is_refused(void **state) {
    write_model("['T > 4', 'B > 1']");
    run_on(2, 5, 0);
    expect_contains(run_on(2, 3, 2), "the model requires T > 4, but here B = 2, T = 3");
    expect_contains(run_on(3, 5, 2), "the model requires B > 1, but here B = 1");
    expect_contains(shell(2, "tpcc compile m.json -D T=4 -o m.plan"), "the model requires T > 4");
}

static void malformed_conditions_are_named(void **state) {
    static const char *const cases[][2] = {
        {"'T > 4'", "'requires'"},
        {"[1]", "a condition"},
        {"['U > 4']", "unknown dim 'U'"},
        {"['T = 4']", "one comparison"},
        {"['1 < T < 9']", "one comparison"},
        {"['min(T,']", "a number or a dim is missing"},
        {"['tan(T)']", "the only functions"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        write_model(cases[i][0]);
        expect_contains(shell(2, "tpcc compile m.json -o m.plan"), cases[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(expressions_round_and_compare),
        cmocka_unit_test(a_size_that_breaks_a_condition_is_refused),
        cmocka_unit_test(malformed_conditions_are_named),
    };
    return RUN_TESTS(tests);
}

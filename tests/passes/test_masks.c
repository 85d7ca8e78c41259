// Masks that are written in ordinary ops: fused, skipped, and still what the interpreter computes.
#include <string.h>

#include "support/oracle.h"

#define QKV "q:2,2,131,16 k:2,1,131,16 v:2,1,131,16"
// `lag` is how far each key is before each query.
#define LAGS(queries, keys)                                                                                  \
    "{'out': 'j', 'op': 'arange', 'end': " #keys "}, {'out': 'i', 'op': 'arange', 'start': '" #keys          \
    "-" #queries "', 'end': " #keys "},"                                                                     \
    "{'out': 'i', 'op': 'unsqueeze', 'in': ['i'], 'dim': 1}, {'out': 'lag', 'op': 'sub', 'in': ['i', 'j']},"
#define CAUSAL "{'out': 'm', 'op': 'ge', 'in': ['lag', 0]},"
#define AND(op, left, right)                                                                                 \
    "{'out': 'too', 'op': '" op "', 'in': [" left ", " right                                                 \
    "]}, {'out': 'm', 'op': 'logical_and', 'in': ['m', 'too']},"
#define DOCUMENTS                                                                                            \
    "{'out': 'd', 'op': 'eq', 'in': ['starts', 0]}, {'out': 'd', 'op': 'cumsum', 'in': ['d'], 'dim': 3},"    \
    "{'out': 'e', 'op': 'transpose', 'in': ['d'], 'dim0': 2, 'dim1': 3}, {'out': 'm', 'op': 'eq', 'in': "    \
    "['d', 'e']},"
#define RELATIVE(clamp)                                                                                      \
    clamp "{'out': 'm', 'op': 'embedding', 'in': ['far', 'table']}, {'out': 'm', 'op': 'permute', 'in': "    \
          "['m'], 'dims': [2, 0, 1]},"

typedef struct {
    const char *sources, *nodes; // which make `m`
    const char *rest;            // of the attention node, after its fourth operand
    const char *report;          // part of what inspect says
    bool has_table;
} MaskCase;

static const MaskCase cases[] = {
    {QKV, LAGS(131, 131) CAUSAL, "]", "fused, causal; skips 40% of the blocks\n"},
    {QKV, LAGS(131, 131) CAUSAL AND("lt", "'lag'", "20"), "]", "fused, causal, a window of 20; skips 64%"},
    {"q:1,2,70,16 k:1,2,150,16 v:1,2,150,32 sinks:2",
     LAGS(70, 150) "{'out': 'm', 'op': 'le', 'in': ['lag', 32]},", ", 'sinks'], 'softcap': 0.5",
     "fused, a window of 33;"},
    // As transformers' eager attention writes it.
    {QKV, LAGS(131, 131) CAUSAL "{'out': 'm', 'op': 'where', 'in': ['m', 0, -3.4e38]},", "]",
     "fused, causal; skips 40%"},
    // Nearby keys on both sides.
    {QKV,
     LAGS(131, 131) "{'out': 'far', 'op': 'abs', 'in': ['lag']}, {'out': 'm', 'op': 'lt', 'in': ['far', 9]},",
     "]", "fused, a window of 9; skips 48%", true},
    // A prefix that is data.
    {QKV " prefix:i32<131:2,1,1,1",
     LAGS(131, 131) CAUSAL "{'out': 'too', 'op': 'lt', 'in': ['j', 'prefix']}, {'out': 'm', 'op': "
                           "'logical_or', 'in': ['m', 'too']},",
     "]", "fused; skips 0% of the blocks, and any others", true},
    {QKV " starts:i32<40:2,1,1,131", DOCUMENTS, "], 'causal': true",
     "fused, causal; skips 40% of the blocks, and any", true},
    // Padding, which leaves some queries no key.
    {QKV " length:i64<70:2,1,1,1",
     LAGS(131, 131) "{'out': 'm', 'op': 'lt', 'in': ['j', 'length']}," AND("lt", "'lag'", "40"), "]",
     "fused, a window of 40;", true},
    // ALiBi with trained slopes.
    {QKV " slopes:2,1,1",
     LAGS(131, 131) "{'out': 'm', 'op': 'mul', 'in': ['lag', 0.02]}, {'out': 'm', 'op': 'mul', 'in': ['m', "
                    "'slopes']},",
     "], 'causal': true, 'softcap': 2", "its gradient is stored"},
    {QKV " table:9,2",
     LAGS(131, 131) RELATIVE("{'out': 'far', 'op': 'clamp', 'in': ['lag'], 'min': 0, 'max': 8},"),
     "], 'causal': true", ": fused, causal"},
    {QKV " table:261,2 zero:i32<1:1",
     LAGS(131, 131) RELATIVE("{'out': 'far', 'op': 'add', 'in': ['lag', 130]}, {'out': 'far', 'op': 'add', "
                             "'in': ['far', 'zero']},"),
     "]", "because an index may be out of range"},
    // A trained bias under a window that hides most of it.
    {QKV " bias:131,131",
     LAGS(131, 131)
         CAUSAL AND("lt", "'lag'", "20") "{'out': 'm', 'op': 'where', 'in': ['m', 'bias', -1e39]},",
     "]", "'bias' is a whole tensor", true},
    {QKV " x:f32:131,3", "{'out': 'm', 'op': 'linear', 'in': ['x', 'x']},", "]",
     "because matmul is not pointwise", true},
};

static const char *case_model(const MaskCase *c) {
    return small_model(c->sources, FORMAT("%s {'out': 'y', 'op': 'attention', 'in': ['q', 'k', 'v', 'm'%s}",
                                          c->nodes, c->rest));
}

static void masks_fuse_and_agree(void **state) {
    for (const MaskCase *c = cases; c < cases + COUNT_OF(cases); c++) {
        expect_agreement(case_model(c), (OracleOptions){.threads = 3});
        const char *report = shell(0, "tpcc inspect model.json --launches");
        expect_contains(report, c->report);
        assert_int_equal(strstr(report, "mask blocks") != NULL, c->has_table);
    }
}

// These take the tiles of bf16 pairs on a CPU, and tensor cores on a GPU.
static void masks_agree_in_half_precision(void **state) {
    static const int chosen[] = {1, 2, 6, 8};
    const char *target =
        strstr(shell(0, "tpcc inspect \"$SOURCE/models/mlp.json\""), " on cuda") ? NULL : "cpu:emulated";
    for (int i = 0; i < COUNT_OF(chosen); i++)
        expect_agreement(
            case_model(&cases[chosen[i]]),
            (OracleOptions){.autocast = "bf16", .target = target, .tolerance = 2e-2, .skip_slopes = true});
}

static void dropout_does_not_depend_on_what_is_skipped(void **state) {
    MaskCase dropped = cases[6];
    dropped.rest = "], 'causal': true, 'dropout': 0.25";
    expect_agreement(case_model(&dropped), (OracleOptions){.training = true});
}

static const char *long_step(const char *flags) {
    write_json("long.json", "{'tpcc': 1, 'include': ['std/masks'], 'dims': {'T': 8192, 'W': 0, 'packed': 0}, "
                            "'inputs': {'positions': "
                            "{'shape': [1, 'T'], 'dtype': 'i32'}}, 'params': {'x': {'shape': [1, 2, 'T', "
                            "16], 'init': 'ones'}}, 'nodes': ["
                            "{'out': 'y', 'op': 'CausalAttention', 'in': ['x', 'x', 'x', 'positions'], "
                            "'window': 'W', 'packed': 'packed'},"
                            "{'out': 'y', 'op': 'CausalAttention', 'in': ['y', 'x', 'x', 'positions'], "
                            "'window': 'W', 'packed': 'packed'},"
                            "{'out': 'loss', 'op': 'mean', 'in': ['y']}], 'loss': 'loss'}");
    return shell(0, "tpcc inspect long.json --json --launches %s", flags);
}

static void a_long_mask_takes_no_memory(void **state) {
    const char *causal = long_step(""), *window = long_step("-D W=256"), *packed = long_step("-D packed=1");
    assert_true(json_figure(window, "peak_bytes") == json_figure(causal, "peak_bytes"));
    assert_true(json_figure(window, "launches") == json_figure(causal, "launches"));
    assert_true(json_figure(window, "flops") < 0.07 * json_figure(causal, "flops"));
    assert_true(json_figure(packed, "peak_bytes") <
                json_figure(causal, "peak_bytes") + (2 << 20)); // stored: 64 MiB
    const char *table = strstr(packed, "mask blocks");
    assert_non_null(table);
    assert_null(strstr(table + 1, "mask blocks")); // both layers, and both directions, share it
}

static void wrong_sinks_and_caps_are_refused(void **state) {
    static const char *const faults[][2] = {{"0, 'q']", "the sinks must be [2], one for each head"},
                                            {"1]", "the mask must be bool or floating point"},
                                            {"0], 'softcap': -1", "softcap must be positive"}};
    for (int i = 0; i < COUNT_OF(faults); i++) {
        write_json(
            "bad.json",
            FORMAT("{'tpcc': 1, 'inputs': {'q': {'shape': [1, 2, 3, 4]}}, 'nodes': [{'out': 'y', 'op': "
                   "'attention', 'in': ['q', 'q', 'q', %s}], 'outputs': ['y']}",
                   faults[i][0]));
        expect_contains(shell(2, "tpcc inspect bad.json"), faults[i][1]);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(masks_fuse_and_agree),
        cmocka_unit_test(masks_agree_in_half_precision),
        cmocka_unit_test(dropout_does_not_depend_on_what_is_skipped),
        cmocka_unit_test(a_long_mask_takes_no_memory),
        cmocka_unit_test(wrong_sinks_and_caps_are_refused),
    };
    return RUN_TESTS(tests);
}

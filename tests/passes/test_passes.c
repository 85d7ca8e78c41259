// What fusion and memory planning must reach, as counts and bytes; and graphs that tempt them to be wrong.
#include <string.h>

#include "base/hash.h"
#include "ir/build.h"
#include "ir/interpret.h"
#include "support/oracle.h"

static const char *inspect(const char *model, const char *flags) {
    return shell(0, "tpcc inspect \"%s\" --json --threads 1 %s", model, flags);
}

static void expect_launches(const char *sources, const char *nodes, int forward) {
    const char *model = small_model(sources, nodes);
    expect_agreement(model, (OracleOptions){.threads = 3});
    Error error = {0};
    Engine engine;
    EXPECT(engine_open(&engine, &(EngineOptions){model}, &error), &error);
    const Program *program =
        engine_program(&engine, &(Request){GOAL_FORWARD, .outputs = {(const char *[]){"y"}, 1}}, &error);
    EXPECT(program, &error);
    assert_int_equal(program->launches.count, forward);
    engine_close(&engine);
}

static void bias_activation_and_residual_join_the_matmul(void **state) {
    expect_launches("x:70,33 w:33,33 b:33",
                    "{'out': 'h', 'op': 'linear', 'in': ['x', 'w', 'b']}, {'out': 'h', 'op': 'gelu', 'in': "
                    "['h']}, {'out': 'y', 'op': 'add', 'in': ['h', 'x']}",
                    1);
}

static void residual_and_norm_are_one_kernel(void **state) {
    expect_launches(
        "x:70,33 r:70,33 w:33",
        "{'out': 'h', 'op': 'add', 'in': ['x', 'r']}, {'out': 'y', 'op': 'layer_norm', 'in': ['h', 'w']}", 1);
}

static void views_cost_no_kernel(void **state) {
    expect_launches("x:6,10,4",
                    "{'out': 'h', 'op': 'permute', 'in': ['x'], 'dims': [2, 0, 1]}, {'out': 'h', 'op': "
                    "'slice', 'in': ['h'], 'dim': 2, 'step': 3},"
                    "{'out': 'h', 'op': 'reshape', 'in': ['h'], 'shape': [8, 12]}, {'out': 'y', 'op': 'exp', "
                    "'in': ['h']}",
                    1);
}

static void a_view_that_strides_cannot_express_is_copied(void **state) {
    expect_launches("x:6,4",
                    "{'out': 'h', 'op': 'transpose', 'in': ['x'], 'dim0': 0, 'dim1': 1}, {'out': 'h', 'op': "
                    "'reshape', 'in': ['h'], 'shape': [6, 4]},"
                    "{'out': 'h', 'op': 'transpose', 'in': ['h'], 'dim0': 0, 'dim1': 1}, {'out': 'y', 'op': "
                    "'exp', 'in': ['h']}",
                    2);
}

static void long_reductions_split_even_at_a_prime_length(void **state) {
    expect_agreement(small_model("x:131101", "{'out': 'y', 'op': 'mean', 'in': ['x']}"),
                     (OracleOptions){.threads = 3});
    expect_agreement(small_model("x:2,150000", "{'out': 'y', 'op': 'amax', 'in': ['x'], 'dim': 1}"),
                     (OracleOptions){.threads = 3});
    expect_agreement(small_model("x:3,1100,9", "{'out': 'y', 'op': 'mean', 'in': ['x'], 'dim': 1}"),
                     (OracleOptions){.threads = 3});
}

// Sizes just past each block size, with every combination of transposed operands.
static void matmuls_cross_their_block_boundaries(void **state) {
    static const int sizes[][3] = {{775, 21, 9}, {9, 801, 771}, {13, 35, 1601}, {1, 1100, 40}, {70, 1, 131}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        int rows = sizes[i][0], columns = sizes[i][1], depth = sizes[i][2];
        expect_agreement(small_model(FORMAT("x:%d,%d w:%d,%d", rows, depth, columns, depth),
                                     "{'out': 'h', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'y', 'op': "
                                     "'mul', 'in': ['h', 0.1]}"),
                         (OracleOptions){.threads = 1 + i, .skip_slopes = true});
    }
}

// Each gradient is the other parameter itself, which its own update overwrites.
static void updates_read_the_old_parameters(void **state) {
    write_json(
        "model.json",
        "{'tpcc': 1, 'params': {'p': {'shape': [19]}, 'q': {'shape': [19]}, 'r': {'shape': [19]}}, 'nodes': ["
        "{'out': 'y', 'op': 'mul', 'in': ['p', 'q']}, {'out': 'z', 'op': 'mul', 'in': ['r', 'p']}, {'out': "
        "'y', 'op': 'add', 'in': ['y', 'z']},"
        "{'out': 'loss', 'op': 'sum', 'in': ['y']}, {'out': 'size', 'op': 'amax', 'in': ['q']}], 'loss': "
        "'loss', 'metrics': ['size'],"
        "'train': {'optimizer': 'sgd', 'lr': 0.5, 'momentum': 0.9}}");
    expect_agreement("model.json", (OracleOptions){.training = true});
}

static void unique_kernels_do_not_grow_with_depth(void **state) {
    shell(0, "echo '{\"model_type\": \"gpt2\", \"n_embd\": 64, \"n_head\": 2}' >config.json && tpcc import . "
             "-o with-dropout.json");
    static const char *const models[] = {"$SOURCE/models/gpt2-124m.json", "$SOURCE/models/llama-135m.json",
                                         "with-dropout.json"};
    for (int i = 0; i < COUNT_OF(models); i++) {
        const char *shallow = inspect(models[i], "-D L=2"), *deep = inspect(models[i], "-D L=40");
        assert_int_equal(json_figure(deep, "unique_kernels"), json_figure(shallow, "unique_kernels"));
        assert_true(json_figure(deep, "launches") > 10 * json_figure(shallow, "launches"));
    }
}

static void models_have_their_sizes(void **state) {
    static const struct {
        const char *name;
        int parameters, most_launches;
    } models[] = {{"mlp", 18986, 45},
                  {"gpt-mini", 842496, 235},
                  {"gpt2-124m", 124439808, 645},
                  {"llama-135m", 134515008, 1620},
                  {"retnet-350m", 284370240, 950}};
    for (int i = 0; i < COUNT_OF(models); i++) {
        const char *plan = inspect(FORMAT("$SOURCE/models/%s.json", models[i].name), "");
        assert_int_equal(json_figure(plan, "parameters"), models[i].parameters);
        assert_in_range(json_figure(plan, "launches"), 1, models[i].most_launches);
    }
}

static void the_logits_gradient_overwrites_the_logits(void **state) {
    double logits = 4.0 * 1024 * 16000, // too few to be made in chunks
        arena =
            json_figure(inspect("$SOURCE/models/gpt-mini.json", "-D V=16000 -D L=1 -D D=32"), "arena_bytes");
    assert_true(arena > logits && arena < 1.15 * logits);
}

static void memory_is_linear_in_sequence_length(void **state) {
    write_json("retention.json",
               "{'tpcc': 1, 'dims': {'T': 1}, 'params': {'x': {'shape': [1, 2, 'T', 16]}}, 'nodes': ["
               "{'out': 'y', 'op': 'retention', 'in': ['x', 'x', 'x']}, {'out': 'loss', 'op': 'var', 'in': "
               "['y']}], 'loss': 'loss'}");
    static const char *const models[] = {"$SOURCE/models/gpt-mini.json", "retention.json"};
    for (int i = 0; i < COUNT_OF(models); i++)
        assert_true(json_figure(inspect(models[i], "-D T=5120"), "peak_bytes") <
                    10.5 * json_figure(inspect(models[i], "-D T=512"), "peak_bytes"));
}

static void every_pass_can_be_dumped(void **state) {
    const char *all = shell(0, "tpcc compile \"$SOURCE/models/mlp.json\" --dump-ir all");
    for (const char *const *pass = pass_names; *pass; pass++)
        if (!skips_pass(&(PassContext){.goal = GOAL_TRAIN}, *pass))
            expect_contains(all, FORMAT("after %s", *pass));
    expect_contains(shell(0, "tpcc inspect mlp.plan --dump-ir epilogues"), "has no epilogues pass");
    const char *one = shell(0, "tpcc inspect mlp.plan --dump-ir autodiff");
    expect_contains(one, "%grad.logits");
    assert_null(strstr(one, "nn.json"));
    expect_contains(one, "f32[32, 128] = matmul");
    assert_null(strstr(one, "after simplify"));
}

static void the_verifier_catches_a_wrong_type(void **state) {
    Error error = {0};
    Builder b = builder_new(&test_arena, &error);
    Node *sum = ir_add(&b, ir_full(&b, SHAPE(2, 3), F32, 1), ir_full(&b, SHAPE(3), F32, 2));
    assert_true(graph_verify(b.graph, &error));
    sum->shape = SHAPE(3, 2);
    assert_false(graph_verify(b.graph, &error));
    expect_contains(error.message, "does not have the type that add gives");
    graph_free(b.graph);
}

static int64_t offset_at(const Layout *layout, int64_t index) {
    int64_t offset = layout->offset;
    for (int i = layout->count - 1; i >= 0; index /= layout->digits[i--].extent)
        offset += index % layout->digits[i].extent * layout->digits[i].stride;
    return offset;
}

static Node *random_view(Builder *b, Node *x, uint64_t bits) {
    int axis = (int)(bits % (uint64_t)x->shape.rank), other = (int)((bits >> 8) % (uint64_t)x->shape.rank);
    int64_t size = x->shape.dims[axis], factor = 1 + (int64_t)(bits >> 16) % 4;
    switch ((bits >> 32) % 5) {
    case 0: return ir_transpose(b, x, axis, other);
    case 1: return ir_slice(b, x, axis, (int64_t)(bits >> 40) % size, size);
    case 2: return ir_flip(b, x, axis);
    case 3: return size == 1 ? ir_broadcast(b, x, shape_with(x->shape, axis, factor)) : x;
    default:
        return node_size(x) % (factor * size)
                   ? x
                   : ir_reshape(b, x, SHAPE(factor, node_size(x) / factor / size, size));
    }
}

// Following a chain of views on an iota, the interpreter gives each element's offset.
static void layouts_follow_random_views(void **state) {
    int followed = 0;
    for (uint64_t seed = 0; seed < 400; seed++) {
        Error error = {0};
        Builder b = builder_new(&test_arena, &error);
        Node *x = ir_positions(&b, SHAPE(4, 6, 2));
        Layout layout = layout_dense(node_size(x));
        for (uint64_t step = 0; step < 6; step++) {
            Node *next = random_view(&b, x, hash_combine(hash_mix(seed), step));
            if (next == x || !layout_apply(&layout, next)) continue;
            x = next;
            followed++;
        }
        graph_add_root(b.graph, (Root){ROOT_RESULT, "x", x});
        Scalar **offsets = interpret(b.graph, (Feed){0}, &test_arena, &error);
        EXPECT(offsets, &error);
        for (int64_t i = 0; i < node_size(x); i++) assert_int_equal(offset_at(&layout, i), offsets[0][i].i);
        graph_free(b.graph);
    }
    assert_true(followed > 800);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(bias_activation_and_residual_join_the_matmul),
        cmocka_unit_test(residual_and_norm_are_one_kernel),
        cmocka_unit_test(views_cost_no_kernel),
        cmocka_unit_test(a_view_that_strides_cannot_express_is_copied),
        cmocka_unit_test(long_reductions_split_even_at_a_prime_length),
        cmocka_unit_test(matmuls_cross_their_block_boundaries),
        cmocka_unit_test(updates_read_the_old_parameters),
        cmocka_unit_test(unique_kernels_do_not_grow_with_depth),
        cmocka_unit_test(models_have_their_sizes),
        cmocka_unit_test(the_logits_gradient_overwrites_the_logits),
        cmocka_unit_test(memory_is_linear_in_sequence_length),
        cmocka_unit_test(every_pass_can_be_dumped),
        cmocka_unit_test(the_verifier_catches_a_wrong_type),
        cmocka_unit_test(layouts_follow_random_views),
    };
    return RUN_TESTS(tests);
}

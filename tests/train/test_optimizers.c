// Optimizers as modules. tests/python/test_optimizers.py holds the shipped ones to PyTorch's.
#include <math.h>
#include <string.h>

#include "support/simulation.h"

// Each reads old state in a way that writing in place could spoil, or has state of another shape.
static const char MODULES[] =
    "'turning': {'inputs': ['weight', 'grad', 'lr'], 'state': {'m': {}}, 'nodes': ["
    "  {'out': 'old', 'op': 'transpose', 'in': ['m'], 'dim0': 0, 'dim1': 1},"
    "  {'out': 'm', 'op': 'add', 'in': ['old', 'grad']}, {'out': 'd', 'op': 'mul', 'in': ['m', 'old']},"
    "  {'out': 'weight', 'op': 'sub', 'in': ['weight', 'd']}], 'outputs': ['weight']},"
    "'late': {'inputs': ['weight', 'grad'], 'state': {'m': {}}, 'nodes': ["
    "  {'out': 'old', 'op': 'neg', 'in': ['m']}, {'out': 'm', 'op': 'add', 'in': ['m', 'grad']},"
    "  {'out': 'peak', 'op': 'amax', 'in': ['m'], 'dim': 0}, {'out': 'd', 'op': 'mul', 'in': ['old', "
    "'peak']},"
    "  {'out': 'weight', 'op': 'add', 'in': ['weight', 'd']}], 'outputs': ['weight']},"
    "'swapping': {'inputs': ['weight', 'grad'], 'state': {'a': {}, 'b': {'init': 2}}, 'nodes': ["
    "  {'out': 'next', 'op': 'sub', 'in': ['a', 'grad']}, {'out': 'a', 'op': 'detach', 'in': ['b']},"
    "  {'out': 'b', 'op': 'detach', 'in': ['weight']}], 'outputs': ['next']},"
    "'factored': {'dims': {'scale': '1/Columns'}, 'inputs': {'weight': ['Rows', 'Columns'], 'grad': null},"
    "  'state': {'rows': {'shape': ['Rows', 1]}, 'columns': {'shape': ['Columns']}, 'all': {'shape': []}},"
    "  'nodes': [{'out': 's', 'op': 'mul', 'in': ['grad', {'expr': 'scale'}]},"
    "  {'out': 'd', 'op': 'mul', 'in': ['s', 'rows']},"
    "  {'out': 'r', 'op': 'sum', 'in': ['s'], 'dim': 1, 'keepdim': true},"
    "  {'out': 'rows', 'op': 'add', 'in': ['rows', 'r']}, {'out': 'c', 'op': 'sum', 'in': ['s'], 'dim': 0},"
    "  {'out': 'columns', 'op': 'add', 'in': ['columns', 'c']}, {'out': 't', 'op': 'amax', 'in': ['rows']},"
    "  {'out': 'd', 'op': 'mul', 'in': ['d', 'all']}, {'out': 'all', 'op': 'add', 'in': ['all', 't']},"
    "  {'out': 'd', 'op': 'mul', 'in': ['d', 'columns']}, {'out': 'd', 'op': 'mul', 'in': ['d', 'rows']},"
    "  {'out': 'weight', 'op': 'sub', 'in': ['weight', 'd']}], 'outputs': ['weight']},"
    "'gram': {'inputs': ['weight', 'grad'], 'state': {'left': {}}, 'nodes': ["
    "  {'out': 'g', 'op': 'linear', 'in': ['grad', 'weight']}, {'out': 'left', 'op': 'add', 'in': ['left', "
    "'g']},"
    "  {'out': 'd', 'op': 'matmul', 'in': ['left', 'weight']},"
    "  {'out': 'weight', 'op': 'sub', 'in': ['weight', 'd']}], 'outputs': ['weight']}";

static const char EVERY_KIND[] =
    "'optimizer': 'muon', 'lr': 0.1, 'ns_steps': 2, 'ns_bf16': false, 'ema': 0.5, 'groups': ["
    "{'match': ['0.*'], 'optimizer': 'turning'}, {'match': ['1.*'], 'optimizer': 'late'},"
    "{'match': ['2.*'], 'optimizer': 'swapping'}, {'match': ['3.*'], 'optimizer': 'factored'},"
    "{'match': ['4.*'], 'optimizer': 'gram'}, {'match': ['5.*'], 'optimizer': 'lion', 'lr': 0.1}]";

static const char *layers(int count, const char *modules, const char *train) {
    return write_json(
        "model.json",
        FORMAT("{'tpcc': 1, 'dims': {'B': 6, 'D': 20}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 'D']}},"
               "'modules': {'Layer': {'inputs': ['x'], 'params': {'w': {'shape': ['D', 'D']}}, 'nodes': ["
               "  {'out': 'h', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'h', 'op': 'div', 'in': ['h', 4]},"
               "  {'out': 'h', 'op': 'sin', 'in': ['h']}], 'outputs': ['h']}%s%s},"
               "'nodes': [{'out': 'h', 'op': 'Layer', 'name': '', 'repeat': %d, 'in': ['x']},"
               "  {'out': 'loss', 'op': 'mse_loss', 'in': ['h', 'x']}], 'loss': 'loss', 'train': {%s}}",
               *modules ? ", " : "", modules, count, train));
}

static void updates_read_the_old_state(void **state) {
    expect_agreement(layers(8, MODULES, EVERY_KIND), (OracleOptions){.training = true, .threads = 2});
}

static void keep_legal_graph(void *kept, const char *pass, const Graph *graph) {
    if (!strcmp(pass, "legalize")) *(Graph **)kept = graph_decompose(graph, &(Error){0});
}

static int count_update_products(const Graph *graph) {
    int count = 0;
    for (Node *const *node = graph->nodes.items; node < END_OF(graph->nodes); node++)
        count += (*node)->op->kind == KIND_MATMUL && (*node)->phase == PHASE_UPDATE;
    return count;
}

// Returns the most products that any rank's updates have.
static int expect_ranks_to_agree(const char *path, How how) {
    enum { MOST = 4 };
    Simulation s;
    simulation_open(&s, &(EngineOptions){.path = path, .target = "cpu", .how = how}, GOAL_TRAIN);
    s.step = build_step(s.model->builder.graph, &s.context);
    simulation_run_whole(&s);
    Graph *graphs[MOST];
    Mesh *mesh = &s.model->signature.mesh;
    int most = 0;
    for (mesh->rank = 0; mesh->rank < mesh_size(*mesh); mesh->rank++) {
        s.context.observer = (Observer){keep_legal_graph, &graphs[mesh->rank]};
        Fusion *fusion = plan_step(s.step, &s.context);
        EXPECT(fusion, &s.error);
        fusion_free(fusion);
        most = (int)max64(most, count_update_products(graphs[mesh->rank]));
    }
    mesh->rank = 0;
    const char *fault = simulation_fault(&s, graphs, 1e-5);
    if (fault) fail_test(fault);
    simulation_close(&s);
    return most;
}

static void any_optimizer_divides_among_ranks(void **state) {
    const How meshes[] = {{.fsdp = 3}, {.tp = 2}, {.dp = 2}, {.fsdp = 2, .tp = 2, .micro_batches = 2}};
    for (int i = 0; i < COUNT_OF(meshes); i++)
        expect_ranks_to_agree(layers(8, MODULES, EVERY_KIND), meshes[i]);
}

static void muons_matrices_are_shared_out(void **state) {
    enum { PRODUCTS_EACH = 3 * 5 };
    const char *path = layers(8, "", "'optimizer': 'muon', 'ns_bf16': false");
    assert_int_equal(expect_ranks_to_agree(path, (How){.fsdp = 3}), 3 * PRODUCTS_EACH);
    assert_int_equal(expect_ranks_to_agree(path, (How){.dp = 2, .tp = 2}), 2 * PRODUCTS_EACH);
}

// The loss is the sum of the weights times x. They begin as ones.
static void write_scalars(const char *train) {
    write_json(
        "model.json",
        FORMAT("{'tpcc': 1, 'inputs': {'x': {'shape': []}}, 'params': {'a': {'shape': [], 'init': 'ones'},"
               "'b': {'shape': [], 'init': 'ones'}, 'c': {'shape': [], 'init': 'ones'},"
               "'idle': {'shape': [], 'init': 'ones'}}, 'nodes': ["
               "{'out': 's', 'op': 'add', 'in': ['a', 'b']}, {'out': 's', 'op': 'add', 'in': ['s', 'c']},"
               "{'out': 'loss', 'op': 'mul', 'in': ['s', 'x']}], 'loss': 'loss', 'train': {%s}}",
               train));
    WRITE_TENSORS("x.safetensors", {"x", F32, SCALAR_SHAPE, VALUES(2)});
}

static const char *train(int steps, const char *flags) {
    return shell(0, "tpcc train model.json --data x.safetensors --steps %d -o run --overwrite %s", steps,
                 flags);
}

static void expect_weights(const char *folder, double a, double b, double c) {
    const char *path = FORMAT("%s/model.safetensors", folder);
    expect_near(read_tensor(path, "a").values[0], a, 1e-6);
    expect_near(read_tensor(path, "b").values[0], b, 1e-6);
    expect_near(read_tensor(path, "c").values[0], c, 1e-6);
    expect_near(read_tensor(path, "idle").values[0], 1, 0);
}

static void a_parameter_takes_its_first_group(void **state) {
    write_scalars(
        "'optimizer': 'sgd', 'lr': 0.1, 'weight_decay': 0.5, 'groups': [{'match': ['a', 'z'], 'lr': 0.2},"
        "{'match': ['[ab]'], 'optimizer': 'adamw'}]");
    expect_contains(train(1, ""), "no parameter matches the group's pattern 'z'");
    expect_weights("run", 1 - 0.2 * 2.5, 1 - 0.001 * 1.01, 1 - 0.1 * 2.5);
    train(1, "--lr 0.3 --weight-decay 1");
    expect_weights("run", 1 - 0.6 * 3, 1 - 0.003 * 1.01, 1 - 0.3 * 3);
    write_scalars("'optimizer': 'sgd', 'lr': 0, 'groups': [{'match': ['a'], 'lr': 0.25}]");
    train(1, "");
    expect_weights("run", 0.5, 1, 1);
}

// The rate is 0.05 in the first step, and 0.1 in the second.
static void keras_has_its_own_settings(void **state) {
    write_scalars(
        "'optimizer': 'sgd', 'lr': 0.1, 'warmup': 2, 'momentum': 0.5, 'lr_in_momentum': true, 'groups': ["
        "{'match': ['a'], 'optimizer': 'rmsprop', 'lr': 0.1, 'alpha': 0, 'eps': 12, 'eps_inside': true},"
        "{'match': ['b'], 'momentum': 0, 'weight_decay': 2, 'decoupled_weight_decay': true}]");
    train(2, "");
    expect_weights("run", 1 - 0.15 * 2 / sqrt(4 + 12), (0.9 - 0.1) * 0.8 - 0.2, 1 - 0.1 - (0.05 + 0.2));
}

static void the_average_is_saved_and_evaluated(void **state) {
    write_scalars("'optimizer': 'sgd', 'lr': 0.125, 'ema': 0.75");
    train(3,
          "--eval-data x.safetensors --eval-ema --keep-best --log log --param-dtype bf16 --state-dtype bf16");
    double average = 0.75 * (0.75 * 0.75 + 0.25 * 0.5) + 0.25 * 0.25;
    expect_weights("run", 0.25, 0.25, 0.25);
    expect_weights("run/ema", average, average, average);
    expect_weights("run/best", average, average, average);
    expect_near(log_column("log", "eval_loss", 3)[2], 6 * average, 1e-6);
    expect_near(
        json_figure(shell(0, "tpcc eval model.json --weights run/ema --data x.safetensors --json"), "loss"),
        6 * average, 1e-6);
    write_scalars("'optimizer': 'sgd'");
    expect_contains(shell(2,
                          "tpcc train model.json --data x.safetensors --eval-data x.safetensors --eval-ema "
                          "--steps 1 -o other"),
                    "needs a model with \"ema\"");
    train(1, "");
    assert_false(path_exists("run/ema/model.safetensors"));
}

// Its gradient overflows under the first loss scales, though the state's next value is finite.
static void a_skipped_step_withholds_all_state(void **state) {
    write_json(
        "model.json",
        "{'tpcc': 1, 'inputs': {'x': {'shape': [1, 1]}}, 'params': {'w': {'shape': [1, 1], 'init': 'ones'}},"
        "'modules': {'counting': {'inputs': ['weight', 'grad'], 'state': {'count': {'shape': []}}, 'nodes': ["
        "  {'out': 'count', 'op': 'add', 'in': ['count', 1]}, {'out': 'weight', 'op': 'sub', 'in': "
        "['weight', 1]}], 'outputs': ['weight']}},"
        "'nodes': [{'out': 'y', 'op': 'linear', 'in': ['x', 'w']}, {'out': 'loss', 'op': 'sum', 'in': "
        "['y']}],"
        "'loss': 'loss', 'train': {'optimizer': 'counting', 'ema': 0.5}}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 1), VALUES(1)});
    train(2, "--autocast f16 --log log");
    assert_true(log_column("log", "loss_scale", 2)[0] < 65536);
    expect_near(read_tensor("run/checkpoint.safetensors", "count/w").values[0], 2, 0);
    expect_near(read_tensor("run/checkpoint.safetensors", "weight_ema/w").values[0], -0.5, 0);
}

static void a_wrong_optimizer_is_refused(void **state) {
    static const char *const cases[][3] = {
        {"", "'optimizer': 'loin'", "did you mean 'lion'"},
        {"", "'optimizer': 'Layer'", "it has no input 'grad'"},
        {"", "'betas': [0.9, 1]", "adamw requires max(betas_0, betas_1) < 1"},
        {"", "'betas': 0.9", "a list of 2 numbers"},
        {"", "'optimizer': 'sgd', 'nesterov': true", "sgd requires nesterov"},
        {"", "'optimizer': 'muon', 'adjust_lr_fn': 'x'", "original or match_rms_adamw"},
        {"", "'groups': [{'match': ['*'], 'momentum': 0.5}]", "adamw does not take 'momentum'"},
        {"", "'groups': [{'match': ['*'], 'clip_norm': 1}]", "'clip_norm'"},
        {"", "'groups': [{'lr': 1}]", "'match'"},
        {"", "'ema': 1", "less than 1"},
        {"'o': {'inputs': ['grad', 'loss'], 'outputs': ['grad']}", "'optimizer': 'o'",
         "an optimizer's input"},
        {"'o': {'inputs': ['grad', 'lr'], 'outputs': ['lr']}", "'optimizer': 'o'",
         "the shape [20, 20], not []"},
        {"'o': {'inputs': ['grad'], 'state': {'m': {}}, 'outputs': ['m']}", "'optimizer': 'o'",
         "no node gives"},
        {"'o': {'inputs': ['grad'], 'state': {'param': {}}, 'outputs': ['grad']}", "'optimizer': 'o'",
         "be named"},
        {"'o': {'dims': {'k': null}, 'inputs': ['grad'], 'outputs': ['grad']}", "'optimizer': 'o'",
         "o needs 'k'"},
        {"'o': {'inputs': ['grad'], 'outputs': ['grad']}", "'optimizer': 'o', 'weight_decay': 1",
         "not take"}};
    for (int i = 0; i < COUNT_OF(cases); i++)
        expect_contains(shell(2, "tpcc inspect %s", layers(1, cases[i][0], cases[i][1])), cases[i][2]);
    write_scalars("'optimizer': 'muon'");
    const char *refusal = shell(2, "tpcc inspect model.json");
    expect_contains(refusal, "model.json:1:");
    expect_contains(refusal, "muon cannot train 'a'");
    expect_contains(refusal, "with 'groups'");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(updates_read_the_old_state),
        cmocka_unit_test(any_optimizer_divides_among_ranks),
        cmocka_unit_test(muons_matrices_are_shared_out),
        cmocka_unit_test(a_parameter_takes_its_first_group),
        cmocka_unit_test(keras_has_its_own_settings),
        cmocka_unit_test(the_average_is_saved_and_evaluated),
        cmocka_unit_test(a_skipped_step_withholds_all_state),
        cmocka_unit_test(a_wrong_optimizer_is_refused),
    };
    return RUN_TESTS(tests);
}

// Routed experts: their kernels under any routing, and --ep, with the ranks simulated and then real.
#include "support/simulation.h"

enum { BATCH = 5, LENGTH = 3, WIDTH = 32, EXPERTS = 5, CHOSEN = 2 };

// The data chooses the experts. `between` makes `inner` of `gate` and `up`.
static void write_model_with(const char *between) {
    write_json(
        "m.json",
        FORMAT("{'tpcc': 1, 'dims': {'B': 5, 'E': 5}, 'batch': 'B', 'inputs': {'x': {'shape': ['B', 3, 32]}, "
               "'experts': {'shape': ['B', 3, 2], 'dtype': 'i32'}}, 'params': {"
               "'first': {'shape': [32, 32], 'init': {'normal': 0.2}}, "
               "'router': {'shape': [2, 32], 'init': {'normal': 0.2}}, "
               "'both': {'shape': ['E', 6, 32], 'init': {'normal': 0.2}}, "
               "'bias': {'shape': ['E', 6], 'init': {'normal': 0.2}}, "
               "'down': {'shape': ['E', 3, 32], 'init': {'normal': 0.2}}}, 'nodes': ["
               "{'out': 'h', 'op': 'linear', 'in': ['x', 'first']}, "
               "{'out': 'shares', 'op': 'linear', 'in': ['h', 'router']}, "
               "{'out': 'wide', 'op': 'expert_linear', 'in': ['h', 'both', 'experts', 'bias']}, "
               "{'out': ['gate', 'up'], 'op': 'split', 'in': ['wide'], 'sizes': 3, 'dim': -1}, %s, "
               "{'out': 'y', 'op': 'mix_experts', 'in': ['inner', 'down', 'experts', 'shares'], "
               "'transposed': true}, "
               "{'out': 'loss', 'op': 'logsumexp', 'in': ['y'], 'dim': 2}, "
               "{'out': 'loss', 'op': 'mean', 'in': ['loss']}], 'outputs': ['y', 'inner'], 'loss': 'loss', "
               "'train': {'clip_norm': 0.1}}",
               between));
}

#define GATED "{'out': 'inner', 'op': 'mul', 'in': ['gate', 'up']}"

// Only the first `used` experts are chosen.
static void write_data(int used) {
    Shape x = SHAPE(BATCH, LENGTH, WIDTH), experts = SHAPE(BATCH, LENGTH, CHOSEN);
    WRITE_TENSORS("inputs.safetensors", {"x", F32, x, random_values(shape_size(x), 0, 1)},
                  {"experts", I32, experts, random_values(shape_size(experts), used, 2)});
}

static void expect_simulated_meshes_agree(const char *between, int used, How how) {
    static const struct {
        Mesh mesh;
        MemoryChoices memory;
    } divisions[] = {
        {{.fsdp = 2, .ep = 2}},
        {{.fsdp = 4, .ep = 2}, {.keeps_gathered = true}},
        {{.fsdp = 4, .ep = 4}, {.recomputes = true}},
        {{.dp = 2, .ep = 2}, {.micro_batches = 2}},
        {{.fsdp = 2, .dp = 2, .ep = 2}},
        {{.fsdp = 2, .dp = 4, .ep = 4}},
        {{.fsdp = 6, .ep = 2}},
        {{.tp = 2, .fsdp = 3, .ep = 3}},
        {{.cp = 2, .fsdp = 2, .ep = 2}},
        {{.cp = 3, .tp = 2, .dp = 2, .ep = 2}},
        {{.pp = 3, .fsdp = 2, .ep = 2}, {.micro_batches = 2}},
    };
    write_model_with(between);
    write_data(used);
    shell(0, "tpcc train m.json --data inputs.safetensors --steps 1 --target cpu -o run && "
             "mv run/model.safetensors weights.safetensors && rm -r run");
    Simulation s;
    simulation_open(&s, &(EngineOptions){.path = "m.json", .target = "cpu", .how = how}, GOAL_TRAIN);
    s.folder = ".";
    s.step = build_step(s.model->builder.graph, &s.context);
    simulation_run_whole(&s);
    for (int d = 0; d < COUNT_OF(divisions); d++)
        expect_division_agrees(&s, divisions[d].mesh, divisions[d].memory);
    simulation_close(&s);
}

static void any_routing_divides(void **state) {
    expect_simulated_meshes_agree(GATED, EXPERTS, (How){0});
    expect_simulated_meshes_agree(GATED, 1, (How){0});
}

// Another rank's choices hold zeros, whose logarithm must not leak. A softmax over the choices needs them
// all.
static void any_ops_may_lie_between_the_products(void **state) {
    expect_simulated_meshes_agree("{'out': 'inner', 'op': 'sub', 'in': ['gate', 'up']}, "
                                  "{'out': 'inner', 'op': 'softmax', 'in': ['inner'], 'dim': 2}",
                                  EXPERTS, (How){0});
    expect_simulated_meshes_agree(
        "{'out': 'plain', 'op': 'expert_linear', 'in': ['h', 'both', 'experts']}, "
        "{'out': 'plain', 'op': 'abs', 'in': ['plain']}, "
        "{'out': 'plain', 'op': 'log', 'in': ['plain']}, "
        "{'out': 'plain', 'op': 'mean', 'in': ['plain'], 'dim': -1, 'keepdim': true}, "
        "{'out': 'inner', 'op': 'mul', 'in': ['gate', 'plain']}",
        EXPERTS, (How){0});
    expect_simulated_meshes_agree("{'out': 'experts', 'op': 'flip', 'in': ['experts'], 'dims': [2]}, " GATED,
                                  EXPERTS, (How){0});
}

static void expect_same_with(const char *shared, const char *flags, double tolerance) {
    shell(0, "tpcc run m.json --inputs inputs.safetensors --grads --target cpu %s -o plain.safetensors",
          shared);
    shell(0, "tpcc run m.json --inputs inputs.safetensors --grads %s %s -o got.safetensors", shared, flags);
    Strings names = tensor_names("plain.safetensors");
    for (int i = 0; i < names.count; i++)
        expect_tensor("got.safetensors", read_tensor("plain.safetensors", names.items[i]), tolerance);
}

static void real_ranks_agree(void **state) {
    if (lacks_mpi()) skip();
    write_model_with(GATED);
    write_data(1);
    expect_same_with("", "--fsdp 2 --ep 2", 1e-5);
    write_data(EXPERTS);
    expect_same_with("", "--fsdp 2 --ep 2", 1e-5);
    expect_same_with("--freeze both --freeze down --quantize q4_0 --autocast bf16", "--dp 2 --ep 2", 2e-2);
}

static void a_run_resumes_on_another_mesh(void **state) {
    if (lacks_mpi()) skip();
    write_model_with(GATED);
    write_data(EXPERTS);
    shell(0, "tpcc train m.json --data inputs.safetensors --steps 3 --target cpu -o alone");
    shell(0, "tpcc train m.json --data inputs.safetensors --steps 2 --dp 2 --ep 2 -o moved");
    shell(0, "tpcc train m.json --data inputs.safetensors --steps 3 --target cpu --resume -o moved");
    expect_tensor("moved/model.safetensors", read_tensor("alone/model.safetensors", "down"), 1e-5);
}

static double figure_of_mixture(const char *flags, const char *key) {
    return json_figure(
        shell(0, "tpcc inspect \"$SOURCE/models/moe-mini.json\" --json --target cpu %s", flags), key);
}

static void no_rank_gathers_the_others_experts(void **state) {
    const char *sizes = "-D E=32 -D I=512 -D L=1 --fsdp 4";
    assert_true(figure_of_mixture(FORMAT("%s --ep 4", sizes), "peak_bytes") <
                0.8 * figure_of_mixture(sizes, "peak_bytes"));
    expect_contains(shell(0, "tpcc inspect \"$SOURCE/models/moe-mini.json\" --target cpu --fsdp 2 --ep 2"),
                    "among 2 ranks, whose largest exchange is");
}

// The sizes reach several blocks of choices, both of the CPU's kernels, and the tails of CUDA's tiles.
static void kernels_take_any_routing(void **state) {
    static const char *const sources[] = {
        "x:450,9 w:3,70,9 e:i32<1:450,2",
        "x:77,2,67 w:7,19,67 e:i32<7:77,2",
        "x:2,70 w:9,67,70 e:i32<9:2,3",
    };
    for (int i = 0; i < COUNT_OF(sources); i++) {
        const char *model =
            small_model(sources[i], "{'out': 'y', 'op': 'expert_linear', 'in': ['x', 'w', 'e']},"
                                    "{'out': 'y', 'op': 'mul', 'in': ['y', 0.01]}");
        expect_agreement(model, (OracleOptions){.threads = 3, .skip_slopes = true});
        if (i)
            expect_agreement(model, (OracleOptions){.threads = 3, .autocast = "bf16", .skip_slopes = true});
    }
}

static void threads_do_not_change_the_bits(void **state) {
    for (int threads = 1; threads <= 5; threads += 4)
        shell(0,
              "tpcc train \"$SOURCE/models/moe-mini.json\" -D L=1 -D E=3 --data \"$SOURCE/README.md\" "
              "--steps 2 "
              "--target cpu --threads %d --log log%d -o on%d",
              threads, threads, threads);
    shell(0, "cmp on1/model.safetensors on5/model.safetensors");
    double load = log_column("log1", "expert_load", 2)[0];
    assert_true(load >= 1 && load <= 1.5);
}

// Both tokens choose the first expert, which then falls behind the others.
static void a_bias_moves_toward_an_even_load(void **state) {
    write_json("m.json",
               "{'tpcc': 1, 'include': ['std/experts'], 'inputs': {'x': {'shape': [1, 2, 4]}}, 'nodes': ["
               "{'out': ['shares', 'experts', 'p'], 'op': 'SigmoidRouter', 'name': 'r', 'in': ['x'], "
               "'Experts': 3, 'Chosen': 1, 'rate': 0.25, 'std': 0}, "
               "{'out': 'loss', 'op': 'var', 'in': ['p']}], 'loss': 'loss'}");
    WRITE_TENSORS("x.safetensors", {"x", F32, SHAPE(1, 2, 4), random_values(8, 0, 1)});
    shell(0, "tpcc train m.json --data x.safetensors --steps 1 -o biased");
    expect_tensor("biased/model.safetensors",
                  (TestTensor){"r.e_score_correction_bias", F32, SHAPE(3), VALUES(-0.25, 0.25, 0.25)}, 0);
}

static void faults_are_refused(void **state) {
    write_model_with(GATED);
    write_data(EXPERTS);
    expect_contains(shell(2, "tpcc run m.json -D E=4 --inputs inputs.safetensors -o out.safetensors"),
                    "out of range");
    expect_contains(shell(2, "tpcc inspect m.json --ep 2"), "adds no ranks");
    expect_contains(shell(2, "tpcc inspect m.json --fsdp 3 --dp 2 --ep 2"), "divide --fsdp");
    expect_contains(shell(2, "tpcc inspect \"$SOURCE/models/mlp.json\" --fsdp 2 --ep 2"),
                    "--ep needs experts");
    write_model_with("{'out': 'inner', 'op': 'cat', 'in': ['gate', 'up'], 'dim': -1}");
    expect_contains(shell(2, "tpcc inspect m.json"), "or for each choice [5, 3, 2, 3]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(any_routing_divides),
        cmocka_unit_test(any_ops_may_lie_between_the_products),
        cmocka_unit_test(real_ranks_agree),
        cmocka_unit_test(a_run_resumes_on_another_mesh),
        cmocka_unit_test(no_rank_gathers_the_others_experts),
        cmocka_unit_test(kernels_take_any_routing),
        cmocka_unit_test(threads_do_not_change_the_bits),
        cmocka_unit_test(a_bias_moves_toward_an_even_load),
        cmocka_unit_test(faults_are_refused),
    };
    return RUN_TESTS(tests);
}

// Logits that are too large to keep are made in chunks, with the same results.
#include <string.h>

#include "support/support.h"

enum { EXAMPLES = 2, POSITIONS = 521, CLASSES = 16411, TOP = 3, ROWS = EXAMPLES * POSITIONS };
static const double logits_bytes = 4.0 * ROWS * CLASSES;

// Two chunks of 8 million logits each.
static const char *write_model(const char *loss_nodes) {
    return write_json(
        "model.json",
        FORMAT(
            "{'tpcc': 1, 'include': ['std/nn', 'std/distill', 'std/grpo'], 'batch': 'B', "
            "'dims': {'B': %d, 'T': %d, 'V': %d}, 'inputs': {'ids': {'shape': ['B', 'T'], 'dtype': 'i32'}, "
            "'targets': {'shape': ['B', 'T'], 'dtype': 'i32'}, 'top': {'shape': ['B', 'T', %d], 'dtype': "
            "'i32'}, "
            "'noise': {'shape': ['B', 'T', %d]}}, 'nodes': ["
            "{'out': 'x', 'op': 'Embedding', 'name': 'embed', 'in': ['ids'], 'Count': 'V', 'Width': 8},"
            "{'out': 'x', 'op': 'Linear', 'name': 'mix', 'in': ['x'], 'Out': 8},"
            "{'out': 'logits', 'op': 'Linear', 'name': 'head', 'in': ['x'], 'Out': 'V'}, %s], "
            "'outputs': ['logits'], 'loss': 'loss', 'train': {'lr': 0.1}}",
            EXAMPLES, POSITIONS, CLASSES, TOP, TOP, loss_nodes));
}

static const char cross_entropy[] = "{'out': 'loss', 'op': 'cross_entropy', 'in': ['logits', 'targets']}";

static int write_inputs(void **state) {
    if (enter_scratch_folder(state)) return -1;
    double *targets = random_values(ROWS, CLASSES, 2);
    for (int i = 0; i < POSITIONS / 3; i++) targets[i] = -100; // so the chunks count unequally
    WRITE_TENSORS(
        "inputs.safetensors", {"ids", I32, SHAPE(EXAMPLES, POSITIONS), random_values(ROWS, CLASSES, 1)},
        {"targets", I32, SHAPE(EXAMPLES, POSITIONS), targets},
        {"top", I32, SHAPE(EXAMPLES, POSITIONS, TOP), random_values((int64_t)ROWS * TOP, CLASSES, 3)},
        {"noise", F32, SHAPE(EXAMPLES, POSITIONS, TOP), random_values((int64_t)ROWS * TOP, 0, 4)});
    return 0;
}

static void expect_no_whole_logits(void) {
    const char *graph = shell(0, "tpcc inspect model.json --dump-ir chunk");
    assert_null(strstr(graph, FORMAT("[%d, %d, %d]", EXAMPLES, POSITIONS, CLASSES)));
    assert_null(strstr(graph, FORMAT("[%d, %d]", ROWS, CLASSES)));
    expect_contains(graph, FORMAT(", %d]", CLASSES));
}

static double arena_bytes(void) {
    return json_figure(shell(0, "tpcc inspect model.json --json"), "arena_bytes");
}

// Logits that are asked for stay whole, which gives the reference.
static void expect_same_as_whole(const char *flags) {
    const char *run = "tpcc run model.json --inputs inputs.safetensors --grads";
    shell(0, "%s -o whole.safetensors", run);
    shell(0, "%s --outputs loss %s -o chunks.safetensors", run, flags);
    Strings names = tensor_names("chunks.safetensors");
    assert_int_equal(names.count, 6);
    for (int i = 0; i < names.count; i++)
        expect_tensor("chunks.safetensors", read_tensor("whole.safetensors", names.items[i]), 1e-5);
}

static void cross_entropy_takes_chunks(void **state) {
    write_model(cross_entropy);
    assert_true(arena_bytes() < 0.6 * logits_bytes);
    expect_same_as_whole("");
    expect_same_as_whole("--micro-batches 2 --recompute all");
}

static void distillation_takes_chunks(void **state) {
    write_model("{'out': 'teacher', 'op': 'sub', 'in': ['noise', 3]},"
                "{'out': 'other', 'op': 'amax', 'in': ['teacher'], 'dim': -1, 'keepdim': true},"
                "{'out': ['loss', 'kl', 'ce'], 'op': 'TopKDistillation', 'in': ['logits', 'targets', 'top', "
                "'teacher', 'other']}");
    expect_no_whole_logits();
    expect_same_as_whole("");
}

static void grpo_takes_chunks(void **state) {
    write_model(
        "{'out': 'new', 'op': 'TokenLogProbs', 'in': ['logits', 'targets']},"
        "{'out': 'new', 'op': 'unsqueeze', 'in': ['new'], 'dim': 0},"
        "{'out': 'old', 'op': 'mean', 'in': ['noise'], 'dim': -1},"
        "{'out': 'old', 'op': 'unsqueeze', 'in': ['old'], 'dim': 0},"
        "{'out': 'rewards', 'op': 'sum', 'in': ['old'], 'dim': -1},"
        "{'out': 'mask', 'op': 'gt', 'in': ['old', -0.3]},"
        "{'out': 'old', 'op': 'sub', 'in': ['old', 9.8]},"
        "{'out': ['loss', 'clipped', 'advantages'], 'op': 'GRPO', 'in': ['new', 'old', 'mask', 'rewards']}");
    assert_true(arena_bytes() < 0.6 * logits_bytes);
    expect_same_as_whole("");
}

static const char *nonlinear_in(const char *axes) {
    return FORMAT(
        "{'out': 'each', 'op': 'TokenLogProbs', 'in': ['logits', 'targets']},"
        "{'out': 'joined', 'op': 'mean', 'in': ['each'], 'dim': %s},"
        "{'out': 'wave', 'op': 'sin', 'in': ['joined']}, {'out': 'loss', 'op': 'sum', 'in': ['wave']}",
        axes);
}

static void a_loss_on_sequences_takes_them_whole(void **state) {
    write_model(nonlinear_in("1"));
    expect_no_whole_logits();
    expect_same_as_whole("");
}

static void a_loss_that_needs_every_row_is_left_alone(void **state) {
    write_model(nonlinear_in("[0, 1]"));
    assert_true(arena_bytes() >= logits_bytes);
    expect_same_as_whole("");
}

static double peak_of_gpt(const char *flags) {
    const char *gpt = "\"$SOURCE/models/gpt-mini.json\" --target cpu -D L=2 -D V=32768 -D T=1024";
    return json_figure(shell(0, "tpcc inspect %s %s --json", gpt, flags), "peak_bytes");
}

static void a_pipeline_takes_chunks(void **state) {
    assert_true(peak_of_gpt("-D B=4 --pp 2") < peak_of_gpt("-D B=4"));
    if (lacks_mpi()) skip();
    write_model(cross_entropy);
    expect_same_as_whole("--pp 2");
    expect_same_as_whole("--pp 2 --micro-batches 2");
}

// One example fills a micro-batch, so only the running sums of the gradients come on top of its peak.
static void micro_batches_keep_one_sum_for_all_the_chunks(void **state) {
    const double table_bytes = 4.0 * 32768 * 1024;
    double with_one = peak_of_gpt("-D D=1024 -D B=1");
    assert_true(peak_of_gpt("-D D=1024 -D B=4 --micro-batches 4") < with_one + 2 * table_bytes);
}

static void ranks_exchange_no_more_for_chunks(void **state) {
    if (lacks_mpi()) skip();
    write_model(cross_entropy);
    const char *count = "tpcc inspect model.json --json --fsdp 2 -D T=$T >report && grep -o "
                        "'\"reduce_scatter\": [0-9]*' report";
    assert_string_equal(shell(0, "T=%d; %s", POSITIONS, count), shell(0, "T=8; %s", count));
    expect_same_as_whole("--fsdp 2");
    expect_same_as_whole("--tp 2");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(cross_entropy_takes_chunks),
        cmocka_unit_test(distillation_takes_chunks),
        cmocka_unit_test(grpo_takes_chunks),
        cmocka_unit_test(a_loss_on_sequences_takes_them_whole),
        cmocka_unit_test(a_loss_that_needs_every_row_is_left_alone),
        cmocka_unit_test(a_pipeline_takes_chunks),
        cmocka_unit_test(micro_batches_keep_one_sum_for_all_the_chunks),
        cmocka_unit_test(ranks_exchange_no_more_for_chunks),
    };
    return cmocka_run_group_tests(tests, write_inputs, leave_scratch_folder);
}

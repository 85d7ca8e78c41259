// Ranks on simulated GPUs: the runtime's refusals, and bugs planted for the stand-in for NCCL to catch.
#include <fcntl.h>
#include <nccl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "sim/sim.h"
#include "support/support.h"

#define BENCH "tpcc bench \"$SOURCE/models/mlp.json\" -D B=4 --steps 1 --target cuda --dp 2"

static void ranks_need_a_gpu_each(void **state) {
    expect_contains(shell(3, "TPCC_SIM_GPUS=1 " BENCH), "GPU");
}

// The last rank has a short share of the table, and none of the four examples. The stand-in has only NCCL's
// calls for equal shares, and stops at an access past a buffer's planned end.
static void uneven_shares_are_padded(void **state) {
    enum { ROWS = 32771, PADDED_ROWS = 32772 };
    write_json(
        "m.json",
        "{'tpcc': 1, 'dims': {'B': 4}, 'batch': 'B', 'inputs': {'ids': {'shape': ['B'], 'dtype': 'i32'}},"
        "'params': {'table': {'shape': [32771, 2], 'init': {'normal': 1}}}, 'nodes': ["
        "{'out': 'y', 'op': 'embedding', 'in': ['ids', 'table']}, {'out': 'h', 'op': 'linear', 'in': ['y', "
        "'table']},"
        "{'out': 'loss', 'op': 'cross_entropy', 'in': ['h', 'ids']}], 'outputs': ['y'], 'loss': 'loss', "
        "'train': {'lr': 0.1, 'eps': 0.01}}");
    WRITE_TENSORS("in.safetensors", {"ids", I32, SHAPE(4), (double[]){0, ROWS - 1, 20000, 7}});
    const char *run = "tpcc run m.json --inputs in.safetensors";
    shell(0, "%s --target cpu -o whole.safetensors", run);
    expect_contains(shell(0, "TPCC_SIM_TRACE=1 %s --fsdp 3 -o out.safetensors", run), "call ncclAllGather");
    expect_tensor("out.safetensors", read_tensor("whole.safetensors", "y"), 0);

    const char *train = "tpcc train m.json --data in.safetensors --steps 2";
    shell(0, "%s --target cpu -o whole", train);
    expect_contains(shell(0, "TPCC_SIM_TRACE=1 %s --fsdp 3 -o out", train), "call ncclReduceScatter");
    expect_tensor("out/model.safetensors", read_tensor("whole/model.safetensors", "table"), 1e-5);
    expect_contains(shell(0, "tpcc inspect m.json --target cuda --fsdp 3 --dump-ir memory"),
                    FORMAT(" %zu  ", sizeof(float) * PADDED_ROWS * 2));
}

// A call that is left without a deadline ends in the simulator's own status, after its patience.
static const char *stall(int status, Stall kind, const char *flags) {
    return shell(status, "TMPDIR=$PWD TPCC_SIM_NCCL_SECONDS=60 TPCC_SIM_STALL=%d " BENCH " %s", kind, flags);
}

static void a_stalled_or_failed_collective_ends_the_job(void **state) {
    expect_contains(stall(3, COLLECTIVE_HANGS, "--timeout 5"), "did not take part in a step");
    expect_contains(stall(3, COLLECTIVE_FAILS, ""), "NCCL failed in a collective");
}

// An abort that missed its deadline would end in the same way, but free nothing. This mesh has several
// communicators.
static void an_abort_is_not_held_up_by_the_graphs(void **state) {
    expect_contains(
        shell(3, "TMPDIR=$PWD TPCC_SIM_TRACE=1 TPCC_SIM_STALL=%d " BENCH " --tp 2", COLLECTIVE_FAILS),
        "call cuMemFree");
}

static void every_wait_in_nccl_has_a_deadline(void **state) {
    expect_contains(stall(3, INIT_HANGS, "--timeout 5"), "did not take part in making a communicator");
    expect_contains(stall(3, FIRST_CONNECTION_HANGS, "--timeout 5"), "did not take part in connecting");
    expect_contains(stall(3, ABORT_HANGS, "--timeout 5"), "did not take part in a step");
    expect_contains(stall(0, DESTROY_HANGS, "--timeout 5"), "ms a training step");
}

// It is enough for the step and for cuBLASLt's kernels.
static void room_is_left_for_the_buffers_of_nccl(void **state) {
    expect_contains(shell(3, "TMPDIR=$PWD TPCC_SIM_MEMORY=%d " BENCH, 350 << 20),
                    "out of memory: a step needs");
    shell(0, "TPCC_SIM_MEMORY=%d " BENCH, 850 << 20);
}

typedef enum { NO_BUG, SHARED_GPU, UNEVEN_COUNTS, OTHER_CALL, MISPLACED, MISSING_CALL, BUG_COUNT } Bug;

static void act_as_rank(int rank, ncclUniqueId id, Bug bug) {
    CUcontext context;
    CUstream stream;
    CUdeviceptr data;
    ncclComm_t peers;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, bug == SHARED_GPU ? 0 : rank);
    cuCtxSetCurrent(context);
    cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING);
    cuMemAlloc(&data, 64);
    cuMemsetD8Async(data, 0, 64, stream);
    ncclCommInitRank(&peers, 2, id, rank);
    float *all;
    memcpy(&all, &data, sizeof all);
    size_t count = bug == UNEVEN_COUNTS && rank ? 2 : 3;
    if (bug == OTHER_CALL && rank)
        ncclAllReduce(all, all, count, ncclFloat32, ncclSum, peers, stream);
    else if (bug != MISSING_CALL || !rank)
        ncclAllGather(all + (bug == MISPLACED ? 1 : (size_t)rank * count), all, count, ncclFloat32, peers,
                      stream);
    cuStreamSynchronize(stream);
}

static void nccl_rules_are_enforced(void **state) {
    static const char *const messages[BUG_COUNT] = {
        "",         "cannot share a GPU",  "differ in the call", "differ in the call",
        "in-place", "never made this call"};
    for (Bug bug = NO_BUG; bug < BUG_COUNT; bug++) {
        ncclUniqueId id;
        pid_t ranks[2];
        int statuses[2];
        assert_int_equal(ncclGetUniqueId(&id), ncclSuccess);
        for (int rank = 0; rank < 2; rank++) {
            if ((ranks[rank] = fork())) continue;
            dup2(open(rank ? "/dev/null" : "printed", O_WRONLY | O_CREAT | O_TRUNC, 0600), STDERR_FILENO);
            if (bug == MISSING_CALL) setenv("TPCC_SIM_NCCL_SECONDS", "3", 1);
            act_as_rank(rank, id, bug);
            _exit(0);
        }
        for (int rank = 0; rank < 2; rank++) waitpid(ranks[rank], &statuses[rank], 0);
        remove_folder(id.internal);
        expect_contains(read_text("printed"), messages[bug]);
        assert_int_equal(WEXITSTATUS(statuses[0]), bug ? SIM_FATAL_STATUS : 0);
    }
}

#define GPT "\"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 -D H=2 -D T=2 -D B=5"

// Evaluating after each step has every step start from new copies.
static void ranks_keep_their_copies_of_weights_right(void **state) {
    enum { STEPS = 3 };
    static const char *const flags[] = {"--fsdp 2 --micro-batches 2 --recompute all",
                                        "--tp 2 --lora '*' --lora-rank 3"};
    shell(0, "printf 'to be, or not to be, that is it.' >text && printf 'to be' >short");
    for (int i = 0; i < COUNT_OF(flags); i++) {
        for (int evaluates = 0; evaluates < 2; evaluates++)
            shell(0,
                  "rm -rf run log%d && tpcc train " GPT
                  " %s --autocast bf16 --data text --steps %d --lr 0.1 --log log%d -o run %s",
                  evaluates, flags[i], STEPS, evaluates, evaluates ? "--eval-data short --eval-every 1" : "");
        assert_memory_equal(log_column("log0", "loss", STEPS), log_column("log1", "loss", STEPS),
                            STEPS * sizeof(double));
    }
}

int main(void) {
    if (lacks_mpi()) return EXIT_SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(ranks_need_a_gpu_each),
        cmocka_unit_test(uneven_shares_are_padded),
        cmocka_unit_test(a_stalled_or_failed_collective_ends_the_job),
        cmocka_unit_test(an_abort_is_not_held_up_by_the_graphs),
        cmocka_unit_test(every_wait_in_nccl_has_a_deadline),
        cmocka_unit_test(room_is_left_for_the_buffers_of_nccl),
        cmocka_unit_test(ranks_keep_their_copies_of_weights_right),
        cmocka_unit_test(nccl_rules_are_enforced),
    };
    return RUN_TESTS(tests);
}

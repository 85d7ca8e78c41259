// Starting, joining and losing ranks.
#include "support/support.h"

#define MLP "\"$SOURCE/models/mlp.json\""
#define MPIRUN "mpirun --allow-run-as-root --oversubscribe"

static void a_job_that_mpirun_started_is_joined(void **state) {
    assert_true(json_figure(shell(0, MPIRUN " -n 2 " TPCC_COMMAND " bench " MLP " --dp 2 --steps 1 --json"),
                            "step_ms") > 0);
    expect_contains(shell(2, MPIRUN " -n 3 " TPCC_COMMAND " bench " MLP " --dp 2"),
                    "the job has 3 tasks, but the mesh has 2 ranks");
    expect_contains(shell(2, "SLURM_STEP_NUM_TASKS=4 tpcc bench " MLP),
                    "the job has 4 tasks, but the mesh has 1 rank;");
}

static void only_several_ranks_need_mpi(void **state) {
    shell(0, "tpcc compile " MLP " --fsdp 2 -o two.plan && tpcc compile " MLP " -o one.plan");
    expect_contains(shell(3, "PATH=/absent tpcc bench two.plan"), "install openmpi-bin");
    shell(0, "PATH=/absent tpcc bench one.plan --steps 1");
}

// Starts a long run, sends one process a signal once steps are being logged, and checks that no rank is left.
static const char *interrupt_run(int status, const char *flags, const char *signal, const char *whom) {
    shell(0, "rm -rf run log; yes 'some text' | head -c 999 >text");
    return shell(status,
                 TPCC_COMMAND
                 " train \"$SOURCE/models/gpt-mini.json\" -D L=1 -D D=16 -D T=8 --data text --steps "
                 "2000000000 --fsdp 2 %s --quiet --log log -o run & launcher=$!; "
                 "while [ ! -s log ] && kill -0 $launcher; do sleep 0.1; done; "
                 "children() { cat /proc/$1/task/*/children; }; ranks=$(children $(children $launcher)); "
                 "set -- $ranks; [ $# = 2 ] || exit 99; kill -%s %s; wait $launcher; status=$?; "
                 "alive() { grep -qs '^State:.[^Z]' /proc/$1/status; }; "
                 "for i in $(seq 300); do alive $1 || alive $2 || exit $status; sleep 0.1; done; kill -KILL "
                 "$ranks; exit 98",
                 flags, signal, whom);
}

static void a_killed_rank_ends_the_job(void **state) {
    const char *said = interrupt_run(3, "", "KILL", "$2");
    expect_contains(said, strstr(said, "mpirun hung") ? "a rank was lost: the ranks ended"
                                                      : "a rank was lost: it was ended by signal 9");
}

static void an_mpirun_that_outlives_its_ranks_is_ended(void **state) {
    shell(0, "{ echo '#!/bin/sh'; echo 'echo $$ >pid; trap \"\" TERM; sleep 2 & exec sleep 100'; } >mpirun");
    expect_contains(shell(3, "chmod +x mpirun && PATH=$PWD:$PATH tpcc bench " MLP " --fsdp 2"),
                    "mpirun hung");
    shell(0, "test ! -e /proc/$(cat pid)");
}

static void a_killed_launcher_leaves_no_ranks(void **state) {
    interrupt_run(128 + 9, "", "KILL", "$launcher");
}

static void a_stalled_collective_times_out(void **state) {
    expect_contains(interrupt_run(3, "--timeout 5", "STOP", "$2"),
                    "timed out: another rank did not take part");
}

#define SAVE                                                                                                 \
    " train \"$SOURCE/models/gpt-mini.json\" -D L=1 -D T=4 -D B=2 -D V=5000 --data \"$SOURCE/README.md\" "   \
    "--lr 0"

// The embedding is several pieces, which lie on one rank or across two.
static void ranks_write_one_file_together(void **state) {
    shell(0, "tpcc" SAVE " --steps 1 -o alone");
    static const char *const meshes[] = {"--fsdp 3", "--tp 2 --pp 2"};
    for (int i = 0; i < COUNT_OF(meshes); i++) {
        shell(0, "tpcc" SAVE " --steps 1 %s --overwrite -o together", meshes[i]);
        shell(0, "cmp alone/model.safetensors together/model.safetensors");
        shell(0, "tpcc" SAVE " --steps 2 --resume -o together"); // which checks every tensor's sum
    }
}

static void a_rank_that_cannot_write_leaves_the_last_checkpoint(void **state) {
    shell(0, "tpcc" SAVE " --steps 1 --fsdp 2 -o limited && cp limited/checkpoint.safetensors before");
    const char *resume = TPCC_COMMAND SAVE " --steps 2 --fsdp 2 --resume -o limited";
    expect_contains(
        shell(3, MPIRUN " --mca btl tcp,self -n 1 %s : -n 1 prlimit --fsize=1000000 %s", resume, resume),
        "File too large");
    shell(0, "cmp before limited/checkpoint.safetensors && ! ls -a limited | grep partial");
}

static void only_the_first_rank_need_see_the_folder(void **state) {
    const char *train = TPCC_COMMAND SAVE " --steps 1 --fsdp 2 -o run";
    shell(0, "mkdir first second && " MPIRUN " -n 1 -wdir first %s : -n 1 -wdir second %s", train, train);
    shell(0, "tpcc" SAVE
             " --steps 1 -o one && cmp one/model.safetensors first/run/model.safetensors && rmdir second");
}

int main(void) {
    if (lacks_mpi()) return EXIT_SKIPPED;
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_job_that_mpirun_started_is_joined),
        cmocka_unit_test(only_several_ranks_need_mpi),
        cmocka_unit_test(a_killed_rank_ends_the_job),
        cmocka_unit_test(an_mpirun_that_outlives_its_ranks_is_ended),
        cmocka_unit_test(a_killed_launcher_leaves_no_ranks),
        cmocka_unit_test(a_stalled_collective_times_out),
        cmocka_unit_test(ranks_write_one_file_together),
        cmocka_unit_test(a_rank_that_cannot_write_leaves_the_last_checkpoint),
        cmocka_unit_test(only_the_first_rank_need_see_the_folder),
    };
    return RUN_TESTS(tests);
}

// What each launcher tells a task. The variables are those that MPICH 5.0 and Open MPI 5.0 set.
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/process.h"
#include "support/support.h"

#define BENCH "tpcc bench \"$SOURCE/models/mlp.json\" --steps 1"

static void a_task_of_another_mpi_never_runs_alone(void **state) {
    static const char *const launchers[] = {
        "PMI_SIZE=2 PMI_RANK=0 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=0",
        "PMI_SIZE=2 PMI_RANK=0 MPI_LOCALNRANKS=1 MPI_LOCALRANKID=0",      // on two hosts
        "PMI_ID=0 MPI_LOCALNRANKS=2 MPI_LOCALRANKID=0",                   // with -pmi-port
        "PMI_SIZE=2 PMI_RANK=0 MPI_LOCALNRANKS=2 SLURM_STEP_NUM_TASKS=1", // inside a Slurm job
        "PMI_SIZE=2 PMI_RANK=0",
    };
    for (int i = 0; i < COUNT_OF(launchers); i++) {
        expect_contains(shell(2, "%s " BENCH, launchers[i]), "the job has 2 tasks, but the mesh has 1 rank");
    }
    shell(0, "PMI_SIZE=1 PMI_RANK=0 MPI_LOCALNRANKS=1 " BENCH);
}

static void a_job_of_torchrun_is_refused(void **state) {
    const char *launcher = "TORCHELASTIC_RUN_ID=none WORLD_SIZE=2 RANK=0";
    expect_contains(shell(2, "%s " BENCH, launcher), "the job has 2 tasks");
    expect_contains(shell(3, "%s " BENCH " --dp 2", launcher), "started by torchrun");
}

static void ranks_under_mpich_give_the_results_of_one(void **state) {
    if (!getenv("MPICH_HOME")) {
        print_message("skipped: set MPICH_HOME to a folder with MPICH's bin and lib\n");
        skip();
    }
    const char *train = TPCC_COMMAND " train \"$SOURCE/models/gpt-mini.json\" -D L=2 -D T=16 -D B=4 --data "
                                     "\"$SOURCE/README.md\" --steps 2";
    shell(0, "%s -o alone", train);
    shell(0, "LD_LIBRARY_PATH=$MPICH_HOME/lib $MPICH_HOME/bin/mpiexec -n 4 %s --fsdp 2 --pp 2 -o ranks",
          train);
    expect_tensor("ranks/model.safetensors", read_tensor("alone/model.safetensors", "wte.weight"), 1e-5);
}

static void the_mpirun_of_another_mpi_is_named(void **state) {
    shell(
        0,
        "printf '%%s\\n' '#!/bin/sh' '[ $1 = --version ] && echo HYDRA build details: || exit 255' >mpirun");
    expect_contains(shell(3, "chmod +x mpirun && PATH=$PWD:$PATH " BENCH " --dp 2"),
                    "the first on the PATH is that of MPICH");
}

static void mpirun_gets_no_option_that_open_mpi_5_refuses(void **state) {
    shell(0, "printf '%%s\\n' '#!/bin/sh' 'echo \"$@\" >>words' >mpirun");
    shell(0, "chmod +x mpirun && PATH=$PWD:$PATH " BENCH " --dp 2");
    expect_contains(read_text("words"), "-n 2");
    assert_null(strstr(read_text("words"), "--quiet"));
}

static bool is_bound_under_open_mpi_5(bool pinned) {
    pid_t child = fork();
    if (!child) {
        cpu_set_t one;
        CPU_ZERO(&one);
        CPU_SET((size_t)sched_getcpu(), &one);
        if (pinned) sched_setaffinity(0, sizeof one, &one);
        setenv("OMPI_COMM_WORLD_SIZE", "2", true);
        setenv("OMPI_COMM_WORLD_LOCAL_SIZE", "2", true);
        _exit(find_task().bound);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFEXITED(status));
    return WEXITSTATUS(status);
}

// A bound rank that took itself for unbound would use only a share of its own processors.
static void binding_is_seen_without_the_variables_of_open_mpi_4(void **state) {
    if (processor_count() < 2) {
        print_message("skipped: binding needs two processors\n");
        skip();
    }
    assert_true(is_bound_under_open_mpi_5(true));
    assert_false(is_bound_under_open_mpi_5(false));
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_task_of_another_mpi_never_runs_alone),
        cmocka_unit_test(a_job_of_torchrun_is_refused),
        cmocka_unit_test(ranks_under_mpich_give_the_results_of_one),
        cmocka_unit_test(the_mpirun_of_another_mpi_is_named),
        cmocka_unit_test(mpirun_gets_no_option_that_open_mpi_5_refuses),
        cmocka_unit_test(binding_is_seen_without_the_variables_of_open_mpi_4),
    };
    return RUN_TESTS(tests);
}

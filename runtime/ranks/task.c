// What a launcher says of this process, through its environment.
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/process.h"
#include "runtime/ranks/ranks.h"

static int variable(const char *name) {
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : 0;
}

// Whether the launcher's processors would go round if each rank of this host had as many as this one.
static bool has_own_processors(int local_size) {
    cpu_set_t launchers;
    if (sched_getaffinity(getppid(), sizeof launchers, &launchers)) return false;
    return (int64_t)processor_count() * local_size <= CPU_COUNT(&launchers);
}

// Open MPI 4 says that it has bound a rank. Open MPI 5 does not.
static Task open_mpi_task(void) {
    int local_size = variable("OMPI_COMM_WORLD_LOCAL_SIZE");
    return (Task){.size = variable("OMPI_COMM_WORLD_SIZE"),
                  .rank = variable("OMPI_COMM_WORLD_RANK"),
                  .local_size = local_size,
                  .local_rank = variable("OMPI_COMM_WORLD_LOCAL_RANK"),
                  .bound = variable("OMPI_MCA_orte_bound_at_launch") || has_own_processors(local_size)};
}

static Task slurm_task(void) {
    return (Task){.size = variable("SLURM_STEP_NUM_TASKS"),
                  .rank = variable("SLURM_PROCID"),
                  .local_size = variable("SLURM_STEP_TASKS_PER_NODE"),
                  .local_rank = variable("SLURM_LOCALID"),
                  .bound = variable("SLURM_CPUS_PER_TASK")};
}

// With -pmi-port it gives an id and no size, so the size is the least that it can be.
static Task mpich_task(void) {
    int rank = variable(getenv("PMI_RANK") ? "PMI_RANK" : "PMI_ID"), local_size = variable("MPI_LOCALNRANKS");
    int64_t size = max64(variable("PMI_SIZE"), max64(local_size, (int64_t)rank + 1));
    return (Task){.size = (int)min64(size, INT32_MAX),
                  .rank = rank,
                  .local_size = local_size,
                  .local_rank = variable("MPI_LOCALRANKID"),
                  .bound = local_size && has_own_processors(local_size),
                  .is_mpich = true};
}

// Inside a Slurm job, an mpiexec starts one helper on each host through srun, and its tasks inherit what srun
// told the helper. srun itself may set PMI_SIZE. SLURM_NTASKS would not do: a batch script has it too.
Task find_task(void) {
    if (variable("OMPI_COMM_WORLD_SIZE")) return open_mpi_task();
    if (variable("MPI_LOCALNRANKS")) return mpich_task();
    if (variable("SLURM_STEP_NUM_TASKS")) return slurm_task();
    if (variable("PMI_SIZE")) return mpich_task();
    if (getenv("TORCHELASTIC_RUN_ID") && variable("WORLD_SIZE") > 1)
        return (Task){
            .size = variable("WORLD_SIZE"), .rank = variable("RANK"), .foreign_launcher = "torchrun"};
    return (Task){0};
}

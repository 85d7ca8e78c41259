// Starts this command again on local ranks, through mpirun.
#include <errno.h>
#include <glob.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/process.h"
#include "cli/cli.h"
#include "train/run_folder.h"

// Statuses that tpcc itself never exits with.
enum { NO_MPIRUN = 127 };

static _Noreturn void become_mpirun(pid_t launcher, int ranks, const Arguments *arguments) {
    Arena arena = {0};
    Strings command = {0};
    char self[4096] = "";
    if (readlink("/proc/self/exe", self, sizeof self - 1) < 0) _exit(NO_MPIRUN);
    const char *const start[] = {"mpirun",
                                 "--allow-run-as-root",
                                 "--oversubscribe",
                                 "--bind-to",
                                 "none",
                                 "--host",
                                 arena_format(&arena, "localhost:%d", ranks),
                                 "--mca",
                                 "pml",
                                 "ob1",
                                 "--mca",
                                 "btl",
                                 "self,vader",
                                 "-n",
                                 arena_format(&arena, "%d", ranks),
                                 self,
                                 commands[arguments->command].name};
    for (int i = 0; i < COUNT_OF(start); i++) VEC_PUSH(&arena, command, start[i]);
    for (const char *const *word = arguments->words; *word; word++) VEC_PUSH(&arena, command, *word);
    VEC_PUSH(&arena, command, NULL);
    setenv(LAUNCHER_VARIABLE, arena_format(&arena, "%ld", (long)launcher), true);
    // This is --quiet, which Open MPI 5 would refuse.
    setenv("OMPI_MCA_orte_execute_quiet", "1", true);
    // On SIGINT or SIGTERM mpirun would kill the ranks before they had saved, so it must not hear the
    // terminal.
    if (arguments->command == TRAIN) setsid();
    catch_stop_signals(false);
    prctl(PR_SET_PDEATHSIG, SIGTERM);          // mpirun then ends the ranks
    if (getppid() != launcher) raise(SIGKILL); // it died before that took hold
    execvp(command.items[0], (char **)command.items);
    _exit(NO_MPIRUN);
}

// Empty if the file has gone with its process.
static const char *first_line(Arena *arena, const char *path) {
    char line[4096] = "";
    FILE *file = fopen(path, "r");
    if (!file) return "";
    const char *text = fgets(line, sizeof line, file) ? arena_string(arena, line) : "";
    fclose(file);
    return text;
}

static bool has_living_child(pid_t parent) {
    Arena arena = {0};
    glob_t lists = {0};
    bool living = false;
    glob(arena_format(&arena, "/proc/%ld/task/*/children", (long)parent), GLOB_NOSORT, NULL, &lists);
    for (size_t i = 0; i < lists.gl_pathc; i++) {
        char *rest = (char *)first_line(&arena, lists.gl_pathv[i]);
        for (long child; !living && (child = strtol(rest, &rest, 10)) > 0;) {
            const char *name_end =
                strrchr(first_line(&arena, arena_format(&arena, "/proc/%ld/stat", child)), ')');
            living = name_end && name_end[2] != 'Z';
        }
    }
    globfree(&lists);
    arena_free(&arena);
    return living;
}

// As behind a pager, where mpirun rightly outlives its ranks.
static bool output_is_blocked(void) {
    struct pollfd streams[] = {{STDOUT_FILENO, POLLOUT}, {STDERR_FILENO, POLLOUT}};
    return poll(streams, COUNT_OF(streams), 0) < COUNT_OF(streams);
}

// Open MPI 4.1's mpirun can deadlock while it cleans up after a killed rank, so it gets 5 s after the last.
static bool wait_for_mpirun(pid_t child, int *status, bool *hung) {
    enum { TICK_MICROSECONDS = 5000, TICKS_A_LOOK = 20, MOST_IDLE_LOOKS = 50 };
    bool ranks_started = false;
    int idle_looks = 0;
    double asked_at = 0;
    for (int64_t tick = 0;; tick++, usleep(TICK_MICROSECONDS)) {
        pid_t ended = waitpid(child, status, WNOHANG);
        if (ended) return ended == child;
        if (tick % TICKS_A_LOOK == 0) {
            bool living = has_living_child(child);
            ranks_started |= living;
            idle_looks = living || !ranks_started || output_is_blocked() ? 0 : idle_looks + 1;
            if (idle_looks > MOST_IDLE_LOOKS) *hung = !kill(child, SIGKILL);
        }
        // mpirun passes SIGUSR1 on. It is repeated, since a rank that is still starting would miss it.
        if (stop_was_requested(NULL) && seconds_now() - asked_at >= 2) {
            kill(child, SIGUSR1);
            asked_at = seconds_now();
        }
    }
}

static bool mpirun_is_foreign(void) {
    static const char *const ask[] = {"sh", "-c", "mpirun --version | grep -q -e HYDRA -e Intel"};
    int status;
    return run_command(&(Strings){(const char **)ask, COUNT_OF(ask)}, "/dev/null", &status, &(Error){0}) &&
           !status;
}

// The ranks say what went wrong with them. Only a death needs words from here.
bool launch_ranks(int ranks, const Arguments *arguments, Error *error) {
    int status;
    bool hung = false;
    fflush(NULL);
    pid_t launcher = getpid(), child = fork();
    if (!child) become_mpirun(launcher, ranks, arguments);
    if (child < 0 || !wait_for_mpirun(child, &status, &hung))
        return FAIL_ENVIRONMENT(error, "cannot start mpirun: %s", strerror(errno));
    if (hung)
        return FAIL_ENVIRONMENT(error,
                                "a rank was lost: the ranks ended, and mpirun hung without saying how");
    int code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
    if (code == NO_MPIRUN)
        return FAIL_ENVIRONMENT(
            error, "%d ranks need Open MPI's mpirun, which cannot be run; on Debian, install openmpi-bin",
            ranks);
    if (code == 128 + SIGUSR1 && stop_was_requested(NULL)) {
        error_set(error, STATUS_STOPPED, "stopped by a signal before the first step");
        return false;
    }
    if (code && code != STATUS_STOPPED && mpirun_is_foreign())
        return FAIL_ENVIRONMENT(
            error,
            "%d ranks need Open MPI's mpirun, but the first on the PATH is that of MPICH or "
            "Intel MPI; put Open MPI's before it, or start tpcc with that one yourself",
            ranks);
    if (code > 128)
        return FAIL_ENVIRONMENT(error,
                                "a rank was lost: it was ended by signal %d (%s), so the others were stopped",
                                code - 128, strsignal(code - 128));
    if (code > STATUS_ENVIRONMENT && code != STATUS_STOPPED)
        return FAIL_ENVIRONMENT(error, "a rank was lost: mpirun exited with status %d", code);
    error->status = (Status)code;
    return !code;
}

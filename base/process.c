#include "base/process.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/files.h"

int processor_count(void) {
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) ? (int)max64(sysconf(_SC_NPROCESSORS_ONLN), 1)
                                                          : CPU_COUNT(&allowed);
}

// Returns 0 after an error.
static pid_t start(const Strings *command, const char *log, Arena *arena, Error *error) {
    char **words = NEW_ARRAY(arena, char *, command->count + 1);
    memcpy(words, command->items, (size_t)command->count * sizeof *words);
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, log, O_WRONLY | O_CREAT | O_APPEND, 0600);
    posix_spawn_file_actions_adddup2(&actions, STDERR_FILENO, STDOUT_FILENO);
    pid_t child = 0;
    int failure = posix_spawnp(&child, words[0], &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    if (failure) error_set(error, STATUS_ENVIRONMENT, "cannot run '%s': %s", words[0], strerror(failure));
    return failure ? 0 : child;
}

// Collects the child if it has ended. Only our own children are waited for: the caller may have others.
static bool has_ended(pid_t child, const Strings *command, const char *log, Arena *arena, Error *error) {
    int status = 0;
    pid_t ended = waitpid(child, &status, WNOHANG);
    if (!ended || (ended < 0 && errno == EINTR)) return false;
    Bytes output = {""};
    if (status && read_file(arena, log, &output, error))
        error_set(error, STATUS_ENVIRONMENT, "'%s' failed:\n%.2000s", command->items[0], output.data);
    return true;
}

bool run_commands(const Strings *commands, int count, const char *log, Error *error) {
    Arena arena = {0};
    pid_t *children = NEW_ARRAY(&arena, pid_t, count);
    int started = 0, running = 0, limit = processor_count();
    do {
        for (; started < count && running < limit && !error->status; started++) {
            children[started] = start(&commands[started], log, &arena, error);
            running += children[started] != 0;
        }
        if (running) usleep(1000);
        for (int i = 0; i < started; i++) {
            if (!children[i] || !has_ended(children[i], &commands[i], log, &arena, error)) continue;
            children[i] = 0;
            running--;
        }
    } while (running || (started < count && !error->status));
    arena_free(&arena);
    return !error->status;
}

bool run_command(const Strings *command, const char *log, int *status, Error *error) {
    Arena arena = {0};
    pid_t child = start(command, log, &arena, error);
    arena_free(&arena);
    *status = 0;
    while (child && waitpid(child, status, 0) < 0 && errno == EINTR) continue;
    *status = WIFEXITED(*status) ? WEXITSTATUS(*status) : 128 + WTERMSIG(*status);
    return child;
}

#include <signal.h>

#include "cli/cli.h"

static volatile sig_atomic_t requested;

static void request_stop(int number) { requested = true; }

void catch_stop_signals(bool catches) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1};
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        // A repeated request must not change the status of a run that has stopped for the first.
        struct sigaction action = {.sa_handler = catches     ? request_stop
                                                 : requested ? SIG_IGN
                                                             : SIG_DFL,
                                   .sa_flags = SA_RESTART | (numbers[i] == SIGINT ? (int)SA_RESETHAND : 0)};
        sigaction(numbers[i], &action, NULL);
    }
}

bool stop_was_requested(void) { return requested; }

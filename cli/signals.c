#include <signal.h>

#include "cli/cli.h"

static volatile sig_atomic_t requested;

static void request_stop(int number) { requested = true; }

void catch_stop_signals(bool catches) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGUSR1};
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        struct sigaction action = {.sa_handler = SIG_DFL, .sa_flags = SA_RESTART};
        // A repeated request must not change the status of a run that has stopped for the first.
        if (requested) action.sa_handler = SIG_IGN;
        if (catches) action.sa_handler = request_stop;
        if (numbers[i] == SIGINT) action.sa_flags |= (int)SA_RESETHAND;
        sigaction(numbers[i], &action, NULL);
    }
}

bool stop_was_requested(void *unused) { return requested; }

// The libraries' exit handlers may wait for ever for a call to NCCL that was left behind.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "cli/cli.h"

enum { EXIT_SECONDS = 5 };

static int exit_status;

static void *force_exit(void *unused) {
    for (unsigned left = EXIT_SECONDS; left;) left = sleep(left);
    _exit(exit_status);
}

// It is registered after the libraries' handlers, so it runs before them.
static void watch_exit(int status, void *unused) {
    pthread_t watchdog;
    exit_status = status;
    fflush(NULL);
    if (pthread_create(&watchdog, NULL, force_exit, NULL)) _exit(status);
}

void limit_exit(void) { on_exit(watch_exit, NULL); }

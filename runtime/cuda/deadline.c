#include "runtime/cuda/deadline.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { POLL_MICROSECONDS = 100 };

struct Attempt {
    void (*run)(void *data);
    void *data;
    size_t bytes;
    pthread_t thread;
    bool has_thread;
    atomic_bool returned;
};

static void *run_attempt(void *context) {
    Attempt *attempt = context;
    attempt->run(attempt->data);
    attempt->returned = true;
    return NULL;
}

// A process that can start no thread still makes the call.
Attempt *attempt_start(void (*run)(void *data), const void *data, size_t bytes) {
    Attempt *attempt = must_realloc(NULL, sizeof *attempt);
    *attempt = (Attempt){run, memcpy(must_realloc(NULL, bytes), data, bytes), bytes};
    attempt->has_thread = !pthread_create(&attempt->thread, NULL, run_attempt, attempt);
    if (!attempt->has_thread) run_attempt(attempt);
    return attempt;
}

bool attempt_finish(Attempt *attempt, double deadline, void *data) {
    while (!attempt->returned && seconds_now() < deadline) usleep(POLL_MICROSECONDS);
    if (!attempt->returned) {
        pthread_detach(attempt->thread);
        return false;
    }
    if (attempt->has_thread) pthread_join(attempt->thread, NULL);
    memcpy(data, attempt->data, attempt->bytes);
    free(attempt->data);
    free(attempt);
    return true;
}

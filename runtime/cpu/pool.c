// A job is done when its parts are, not when every thread has checked in, so a thread that the system has
// put to sleep holds nobody up.
#include "runtime/cpu/pool.h"

#include <pthread.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { SPINS_BEFORE_YIELD = 256, YIELDS_BEFORE_SLEEP = 400, CACHE_LINE = 64 };

typedef struct {
    Pool *pool;
    int index;
    pthread_t thread;
} Worker;

struct Pool {
    // The parts not yet claimed. The job's fields may be read only by a thread that holds a claim.
    alignas(CACHE_LINE) atomic_int unclaimed;
    Job job;
    char *scratch;
    int64_t scratch_stride;
    alignas(CACHE_LINE) atomic_int unfinished;
    alignas(CACHE_LINE) atomic_int sleepers;
    atomic_bool closing;
    pthread_mutex_t lock;
    pthread_cond_t wake;
    int started;
    Worker workers[MOST_THREADS];
};

// Yielding now and then keeps things moving when there are more threads than processors.
static void relax(int turn) {
    if (turn % SPINS_BEFORE_YIELD == SPINS_BEFORE_YIELD - 1) sched_yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void run_part(Pool *pool, int part, int thread) {
    pool->job.function(pool->job.args, part, pool->job.parts,
                       (float *)(pool->scratch + thread * pool->scratch_stride));
    atomic_fetch_sub_explicit(&pool->unfinished, 1, memory_order_release);
}

// Returns whether there was a part to do.
static bool help(Pool *pool, int thread) {
    int left = atomic_load_explicit(&pool->unclaimed, memory_order_relaxed);
    while (left > 0 && !atomic_compare_exchange_weak(&pool->unclaimed, &left, left - 1)) continue;
    if (left > 0) run_part(pool, pool->job.parts - left, thread);
    return left > 0;
}

static void sleep_until_needed(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pool->sleepers++;
    if (!pool->unclaimed && !pool->closing) pthread_cond_wait(&pool->wake, &pool->lock);
    pool->sleepers--;
    pthread_mutex_unlock(&pool->lock);
}

static void wake_all(Pool *pool) {
    pthread_mutex_lock(&pool->lock);
    pthread_cond_broadcast(&pool->wake);
    pthread_mutex_unlock(&pool->lock);
}

static void *work(void *context) {
    const Worker *worker = context;
    Pool *pool = worker->pool;
    for (int idle = 0; !pool->closing; idle++) {
        if (help(pool, worker->index)) {
            idle = 0;
        } else if (idle < SPINS_BEFORE_YIELD * YIELDS_BEFORE_SLEEP) {
            relax(idle);
        } else {
            sleep_until_needed(pool);
            idle = 0;
        }
    }
    return NULL;
}

// The caller always takes part 0, so that consecutive kernels find their share of a tensor in its cache.
void pool_run(Pool *pool, const Job *job, char *scratch, int64_t scratch_stride) {
    if (job->parts == 1) {
        job->function(job->args, 0, 1, (float *)scratch);
        return;
    }
    pool->job = *job;
    pool->scratch = scratch;
    pool->scratch_stride = scratch_stride;
    atomic_store_explicit(&pool->unfinished, job->parts, memory_order_relaxed);
    pool->unclaimed = job->parts - 1;
    if (pool->sleepers) wake_all(pool);
    run_part(pool, 0, 0);
    while (help(pool, 0)) continue;
    for (int turn = 0; atomic_load_explicit(&pool->unfinished, memory_order_acquire);
         turn = (turn + 1) % SPINS_BEFORE_YIELD)
        relax(turn);
}

Pool *pool_new(int threads, Error *error) {
    Pool *pool = aligned_alloc(CACHE_LINE, sizeof *pool);
    if (!pool) {
        error_set(error, STATUS_ENVIRONMENT, "out of memory");
        return NULL;
    }
    *pool = (Pool){.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};
    for (; pool->started + 1 < threads; pool->started++) {
        Worker *worker = &pool->workers[pool->started];
        *worker = (Worker){pool, pool->started + 1};
        int failure = pthread_create(&worker->thread, NULL, work, worker);
        if (!failure) continue;
        error_set(error, STATUS_ENVIRONMENT, "cannot start %d threads: %s", threads, strerror(failure));
        pool_free(pool);
        return NULL;
    }
    return pool;
}

void pool_free(Pool *pool) {
    if (!pool) return;
    pool->closing = true;
    wake_all(pool);
    for (int i = 0; i < pool->started; i++) pthread_join(pool->workers[i].thread, NULL);
    free(pool);
}

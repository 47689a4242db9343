// A pool that waits for tasks, never for threads. There is no barrier that every thread must reach,
// so a worker that is asleep, descheduled or slow holds up nothing but the tasks that it took.
#include <stdatomic.h>

#include "pool.h"

// Long enough to bridge the Python between two tokens.
static const double SPIN_SECONDS = 0.002;
// Spins between offers of the core to other threads.
enum { SPINS_PER_YIELD = 256 };

typedef struct {
    Pool *pool;
    Thread *thread;
    int index;
} Worker;

struct Pool {
    // The job. It is read only while holding one of its tasks, so it cannot change meanwhile.
    _Alignas(CACHE_LINE) _Atomic int64_t unclaimed;
    Task task;
    const void *context;
    int64_t count;

    _Alignas(CACHE_LINE) _Atomic int64_t unfinished;

    _Alignas(CACHE_LINE) _Atomic int sleepers;
    _Atomic bool closing;
    Bell *bell;
    int threads;
    Worker workers[];
};

// Claims a share of what is left: long runs at first, which stream well from memory, and single
// tasks at the end, so that threads of any speed finish together.
static void work(Pool *pool, int thread) {
    int64_t left = atomic_load(&pool->unclaimed);
    while (left > 0) {
        int64_t share = MAX(left / (2 * pool->threads), 1);
        if (!atomic_compare_exchange_weak(&pool->unclaimed, &left, left - share)) continue;
        int64_t first = pool->count - left;
        for (int64_t i = first; i < first + share; i++) pool->task(pool->context, i, thread);
        atomic_fetch_sub(&pool->unfinished, share);
        left = atomic_load(&pool->unclaimed);
    }
}

static bool is_called(void *argument) {
    Pool *pool = argument;
    return atomic_load(&pool->unclaimed) > 0 || atomic_load(&pool->closing);
}

static bool is_finished(void *pool) { return atomic_load(&((Pool *)pool)->unfinished) == 0; }

// Whether the condition came to hold during a short spin.
static bool spin_for(bool (*condition)(void *), Pool *pool) {
    for (int spin = 0; spin < SPINS_PER_YIELD; spin++, cpu_relax())
        if (condition(pool)) return true;
    thread_yield();
    return false;
}

static void await_call(Pool *pool) {
    double deadline = seconds_now() + SPIN_SECONDS;
    while (!spin_for(is_called, pool)) {
        if (seconds_now() < deadline) continue;
        atomic_fetch_add(&pool->sleepers, 1);
        bell_wait(pool->bell, is_called, pool);
        atomic_fetch_sub(&pool->sleepers, 1);
        return;
    }
}

static void serve(void *argument) {
    Worker *worker = argument;
    for (Pool *pool = worker->pool; !atomic_load(&pool->closing); await_call(pool))
        work(pool, worker->index);
}

void parallel_for(Pool *pool, int64_t count, Task task, const void *context) {
    if (count <= 1 || pool->threads == 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    pool->count = count;
    atomic_store(&pool->unfinished, count);
    atomic_store(&pool->unclaimed, count);
    if (atomic_load(&pool->sleepers)) bell_ring(pool->bell);
    work(pool, 0);
    while (!spin_for(is_finished, pool)) continue;
}

int pool_threads(const Pool *pool) { return pool->threads; }

static size_t pool_bytes(int threads) { return sizeof(Pool) + threads * sizeof(Worker); }

Pool *ggplug_pool_create(int32_t threads) {
    Pool *pool = (Pool *)ggplug_allocate(pool_bytes(threads), false);
    if (!pool) return NULL;
    pool->threads = threads;
    bool complete = (pool->bell = bell_create());
    for (int i = 1; complete && i < threads; i++) {
        Worker *worker = &pool->workers[i];
        *worker = (Worker){.pool = pool, .index = i};
        complete = (worker->thread = thread_start(serve, worker));
    }
    if (complete) return pool;
    ggplug_pool_destroy(pool);
    return NULL;
}

void ggplug_pool_destroy(Pool *pool) {
    atomic_store(&pool->closing, true);
    if (pool->bell) bell_ring(pool->bell);
    for (int i = 1; i < pool->threads; i++)
        if (pool->workers[i].thread) thread_join(pool->workers[i].thread);
    bell_destroy(pool->bell);
    ggplug_free((uint8_t *)pool, pool_bytes(pool->threads));
}

// A pool that waits for tasks, never for threads. There is no barrier that every thread must reach,
// so a worker that is asleep, descheduled or slow holds up nothing but the tasks that it took.
//
// Each thread is dealt one run of the tasks, which streams well from memory. It takes them from the
// front, and then takes what others have left from the back, so that all finish together.
#include <stdatomic.h>

#include "pool.h"

// Long enough to bridge the Python between two tokens.
static const double SPIN_SECONDS = 0.002;
// Spins between offers of the core to other threads.
enum { SPINS_PER_YIELD = 256 };
// A claim takes what is left of a run, divided by this. A core may be this much slower than the
// others before they wait for its claim.
enum { CLAIMED_SHARE = 4 };

typedef struct {
    _Alignas(8) uint32_t first;
    uint32_t end;
} Run;

typedef struct {
    _Alignas(CACHE_LINE) _Atomic Run unclaimed;
    Pool *pool;
    Thread *thread;
    int index;
    unsigned jobs_seen;
} Worker;

struct Pool {
    _Alignas(CACHE_LINE) _Atomic unsigned jobs;
    // The job. It is read only while holding one of its tasks, so it cannot change meanwhile.
    Task task;
    const void *context;
    _Atomic bool closing;
    int threads;
    void (*report)(int64_t tasks); // Only in a pool that counts.

    _Alignas(CACHE_LINE) _Atomic int64_t unfinished;

    _Alignas(CACHE_LINE) _Atomic int sleepers;
    Bell *bell;
    Worker workers[];
};

// Runs tasks of the owner's until there are none left.
static void drain(Pool *pool, Worker *owner, int thread) {
    int64_t done = 0;
    for (Run left = atomic_load(&owner->unclaimed); left.first < left.end;) {
        bool is_own = owner->index == thread;
        // A claim waits for the last task's stores, so only the last few tasks go one by one.
        uint32_t some = MAX((left.end - left.first) / CLAIMED_SHARE, 1);
        uint32_t cut = is_own ? left.first + some : left.end - some;
        Run front = {left.first, cut}, back = {cut, left.end}, taken = is_own ? front : back;
        if (!atomic_compare_exchange_weak(&owner->unclaimed, &left, is_own ? back : front))
            continue;
        for (uint32_t i = taken.first; i < taken.end; i++, done++)
            pool->task(pool->context, i, thread);
        left = atomic_load(&owner->unclaimed);
    }
    if (done) atomic_fetch_sub(&pool->unfinished, done);
}

static bool is_called(void *argument) {
    Worker *worker = argument;
    return atomic_load(&worker->pool->jobs) != worker->jobs_seen ||
           atomic_load(&worker->pool->closing);
}

static bool is_finished(void *pool) { return atomic_load(&((Pool *)pool)->unfinished) == 0; }

static void work(Pool *pool, int thread) {
    for (int i = 0; i < pool->threads && (i == 0 || !is_finished(pool)); i++)
        drain(pool, &pool->workers[(thread + i) % pool->threads], thread);
}

// Whether the condition came to hold during a short spin.
static bool spin_for(bool (*condition)(void *), void *argument) {
    for (int spin = 0; spin < SPINS_PER_YIELD; spin++, cpu_relax())
        if (condition(argument)) return true;
    thread_yield();
    return false;
}

static void await_call(Worker *worker) {
    Pool *pool = worker->pool;
    double deadline = seconds_now() + SPIN_SECONDS;
    while (!spin_for(is_called, worker)) {
        if (seconds_now() < deadline) continue;
        atomic_fetch_add(&pool->sleepers, 1);
        bell_wait(pool->bell, is_called, worker);
        atomic_fetch_sub(&pool->sleepers, 1);
        return;
    }
}

static void serve(void *argument) {
    Worker *worker = argument;
    for (Pool *pool = worker->pool; !atomic_load(&pool->closing); await_call(worker)) {
        worker->jobs_seen = atomic_load(&pool->jobs);
        work(pool, worker->index);
    }
}

void parallel_for(Pool *pool, int64_t count, Task task, const void *context) {
    if (pool->report) return pool->report(count);
    if (count <= 1 || pool->threads == 1) {
        for (int64_t i = 0; i < count; i++) task(context, i, 0);
        return;
    }
    pool->task = task;
    pool->context = context;
    atomic_store_explicit(&pool->unfinished, count, memory_order_relaxed);
    for (int i = 0, threads = pool->threads; i < threads; i++) {
        Run run = {(count * i + threads - 1) / threads, (count * (i + 1) + threads - 1) / threads};
        atomic_store_explicit(&pool->workers[i].unclaimed, run, memory_order_release);
    }
    atomic_fetch_add(&pool->jobs, 1);
    if (atomic_load(&pool->sleepers)) bell_ring(pool->bell);
    work(pool, 0);
    while (!spin_for(is_finished, pool)) continue;
}

int pool_threads(const Pool *pool) { return pool->threads; }

bool ggplug_count_tasks(int32_t threads, const Step *step, void (*report)(int64_t tasks)) {
    return step->kernel(&(Pool){.threads = threads, .report = report}, step->arguments);
}

static size_t pool_bytes(int threads) { return sizeof(Pool) + threads * sizeof(Worker); }

Pool *ggplug_pool_create(int32_t threads) {
    Pool *pool = (Pool *)ggplug_allocate(pool_bytes(threads), false);
    if (!pool) return NULL;
    pool->threads = threads;
    bool complete = (pool->bell = bell_create());
    for (int i = 0; i < threads; i++) pool->workers[i].pool = pool, pool->workers[i].index = i;
    for (Worker *it = pool->workers + 1; complete && it < pool->workers + threads; it++)
        complete = (it->thread = thread_start(serve, it));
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

// The limits that benchmarks are read against: memory bandwidth, and the int8 and f32 rates.
#include "formats.h"

// A core reads several streams faster than one.
enum { SWEEP_BYTES = 1 << 20, SWEEP_STREAMS = 4 };
enum { SPIN_STEPS = 1 << 20, SPIN_SUMS = 12, SPIN_TASKS_PER_THREAD = 16 };

static void sweep_task(const void *buffer, int64_t task, int thread) {
    const uint8_t *bytes = (const uint8_t *)buffer + task * SWEEP_BYTES;
    vuint sum = {0};
    for (int line = 0; line < SWEEP_BYTES / SWEEP_STREAMS; line += CACHE_LINE) {
        UNROLL
        for (int stream = 0; stream < SWEEP_STREAMS; stream++) {
            const uint8_t *p = bytes + stream * (SWEEP_BYTES / SWEEP_STREAMS) + line;
            prefetch(p, PREFETCH_BYTES / SWEEP_STREAMS);
            UNROLL
            for (size_t i = 0; i < CACHE_LINE; i += sizeof sum) sum ^= (vuint)load(p + i);
        }
    }
    volatile vuint kept = sum;
    (void)kept;
}

static void sweep(Pool *pool, const uint8_t *buffer, size_t bytes) {
    parallel_for(pool, bytes / SWEEP_BYTES, sweep_task, buffer);
}

static void spin_task(const void *context, int64_t task, int thread) {
    // Volatile, so that no product is hoisted out of the loop or shared between sums.
    volatile vuint w[SPIN_SUMS] = {0}, x = {0};
    vint sums[SPIN_SUMS] = {0};
    for (int step = 0; step < SPIN_STEPS; step++) {
        vuint values = x;
        UNROLL
        for (int i = 0; i < SPIN_SUMS; i++) sums[i] = dot_step(sums[i], values, w[i], 4);
    }
    UNROLL
    for (int i = 0; i < SPIN_SUMS; i++) w[i] = (vuint)sums[i];
}

static void float_spin_task(const void *context, int64_t task, int thread) {
    volatile vfloat kept[SPIN_SUMS] = {0};
    vfloat sums[SPIN_SUMS], x = kept[0];
    UNROLL
    for (int i = 0; i < SPIN_SUMS; i++) sums[i] = kept[i];
    for (int step = 0; step < SPIN_STEPS; step++) {
        UNROLL
        for (int i = 0; i < SPIN_SUMS; i++) sums[i] = vfma(sums[i], x, x);
    }
    UNROLL
    for (int i = 0; i < SPIN_SUMS; i++) kept[i] = sums[i];
}

static double spin(Pool *pool, bool floats) {
    int tasks = pool_threads(pool) * SPIN_TASKS_PER_THREAD;
    parallel_for(pool, tasks, floats ? float_spin_task : spin_task, NULL);
    return 2.0 * tasks * SPIN_STEPS * SPIN_SUMS * (floats ? LANES : sizeof(vuint));
}

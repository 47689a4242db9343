// The limits that benchmarks are read against: memory bandwidth, and the int8 and f32 rates.
#include "formats.h"

enum { SWEEP_BYTES = 1 << 20 };
enum { SPIN_STEPS = 1 << 20, SPIN_SUMS = 12, SPIN_TASKS_PER_THREAD = 16 };

typedef struct {
    const uint8_t *buffer;
    int streams;
} Sweep;

static void sweep_task(const void *context, int64_t task, int thread) {
    const Sweep *job = context;
    const uint8_t *bytes = job->buffer + task * SWEEP_BYTES;
    int length = SWEEP_BYTES / job->streams, ahead = PREFETCH_BYTES / job->streams;
    vuint sum = {0};
    for (int line = 0; line < length; line += CACHE_LINE)
        for (int at = line; at < SWEEP_BYTES; at += length) {
            prefetch(bytes + at, ahead);
            UNROLL
            for (size_t i = 0; i < CACHE_LINE; i += sizeof sum) sum ^= (vuint)load(bytes + at + i);
        }
    volatile vuint kept = sum;
    (void)kept;
}

static void sweep(Pool *pool, const uint8_t *buffer, size_t bytes, int32_t streams) {
    parallel_for(pool, bytes / SWEEP_BYTES, sweep_task, &(Sweep){buffer, streams});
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

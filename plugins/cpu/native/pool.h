#pragma once

#include "platform.h"

// `thread` is below `pool_threads`, and no two tasks that run at once have the same.
typedef void (*Task)(const void *context, int64_t index, int thread);

// Runs task 0 to task count - 1 in any order, and returns when all are done. The count is
// below 2^32.
void parallel_for(Pool *pool, int64_t count, Task task, const void *context);
int pool_threads(const Pool *pool);

// Into how many parts, from 1 to `most`, to cut each of `count` jobs. With a few tasks for each
// thread, stealing evens out fast and slow cores.
static inline int64_t cuts_for(const Pool *pool, int64_t count, int64_t most) {
    int64_t wanted = pool_threads(pool) == 1 ? 1 : 4 * pool_threads(pool);
    return MAX(MIN((wanted + count - 1) / MAX(count, 1), most), 1);
}

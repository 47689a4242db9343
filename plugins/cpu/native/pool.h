#pragma once

#include "platform.h"

// `thread` is below `pool_threads`, and no two tasks that run at once have the same.
typedef void (*Task)(const void *context, int64_t index, int thread);

// Runs task 0 to task count - 1 in any order, and returns when all are done. The count is
// below 2^32.
void parallel_for(Pool *pool, int64_t count, Task task, const void *context);
int pool_threads(const Pool *pool);

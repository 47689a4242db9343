// Chooses an instruction set and walks a plan. Compiled for the baseline processor.
#include "pool.h"

extern const Kernels avx512_kernels, avxvnni_kernels, avx2_kernels, portable_kernels;
extern const Kernels sve256_kernels, i8mm_kernels, neon_kernels;

// The build defines WITH_ and the name of each set that it compiled.
const Kernels *ggplug_kernels(int32_t rank) {
#ifdef WITH_avx512
    if (cpu_has_avx512_vnni() && rank-- == 0) return &avx512_kernels;
#endif
#ifdef WITH_avxvnni
    if (cpu_has_avx_vnni() && rank-- == 0) return &avxvnni_kernels;
#endif
#ifdef WITH_avx2
    if (cpu_has_avx2() && rank-- == 0) return &avx2_kernels;
#endif
#ifdef WITH_sve256
    if (cpu_has_sve_256() && rank-- == 0) return &sve256_kernels;
#endif
#ifdef WITH_i8mm
    if (cpu_has_i8mm() && rank-- == 0) return &i8mm_kernels;
#endif
#ifdef WITH_neon
    if (cpu_has_neon_dot() && rank-- == 0) return &neon_kernels;
#endif
    return rank == 0 ? &portable_kernels : NULL;
}

int32_t ggplug_run(Pool *pool, const Step *steps, int32_t count) {
    for (int32_t i = 0; i < count; i++)
        if (!steps[i].kernel(pool, steps[i].arguments)) return i;
    return -1;
}

static void request_expert(const void *context, int64_t task, int thread) {
    const ReadAhead *op = context;
    int64_t expert = task % op->experts, choices = (int64_t)*op->rows * op->k, i = 0;
    while (i < choices && op->ids[i] != expert) i++;
    Stack stack = op->stacks[task / op->experts];
    if (i < choices) request_pages(stack.start + expert * stack.expert_bytes, stack.expert_bytes);
}

bool ggplug_read_ahead(Pool *pool, const void *arguments) {
    const ReadAhead *op = arguments;
    parallel_for(pool, (int64_t)op->stack_count * op->experts, request_expert, op);
    return true;
}

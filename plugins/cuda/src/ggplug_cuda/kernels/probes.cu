// Kernels that only serve measurements. Each writes `sink` on a condition that the compiler cannot
// rule out, so that its work stays.
#include "common.cuh"

KERNEL(512)
void sweep(const Words<4> *chunks, int count, u32 *sink) {
    begin_kernel();
    u32 sum = 0;
    UNROLL_BY(4)
    for (u32 i = thread_id(); i < count; i += gridDim.x * blockDim.x) {
        Words<4> chunk = chunks[i];
        sum += chunk.at[0] ^ chunk.at[1] ^ chunk.at[2] ^ chunk.at[3];
    }
    if (sum == 0x12345678) *sink = sum;
}

// Each round is eight independent products of 16 × 8 × 32 in each warp.
KERNEL(256)
void spin_int8(int rounds, u32 *sink) {
    begin_kernel();
    u32 seed = threadIdx.x * 2654435761u, a[4] = {seed, ~seed, seed * 3, seed * 5}, sum = 0;
    int c[8][4] = {};
    for (int round = 0; round < rounds; round++) {
        UNROLL
        for (int i = 0; i < 8; i++) multiply_int8(c[i], a, seed + i, seed - i);
    }
    UNROLL
    for (int i = 0; i < 32; i++) sum += c[i / 4][i % 4];
    if (sum == 0x12345678) *sink = sum;
}

// Keeps the stream busy while the host queues the launches that are to be timed.
KERNEL(32)
void hold(int microseconds) {
    begin_kernel();
    for (int i = 0; i < microseconds; i += 10) __nanosleep(10000);
}

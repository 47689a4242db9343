// Copies the keys and the values of `span_attention` into a cache in the workspace, whose pages are
// in order. The attention kernels then read them as one sequence.
//
// Even blocks work on the keys, and odd ones on the values.
#include "cache.cuh"

constexpr int THREADS = 256;

struct Packing {
    Rows rows;
    Half halves[2];
    const float *sources[2];
    int *table;
    // For an F16 cache only: what each block of `find_peaks` saw, and each half's `f16_scale`.
    float *peaks, *scales;
    int peak_count;
};

// A block finds the largest finite size in its share of the values.
KERNEL(THREADS)
void find_peaks(IN_PLACE Packing op) {
    __shared__ float partials[32];
    begin_kernel();
    const Half &half = op.halves[blockIdx.x % 2];
    const u64 count = u64(op.rows.live()) * half.heads * half.size;
    float peak = 0;
    UNROLL_BY(8)
    for (u64 i = blockIdx.x / 2 * THREADS + threadIdx.x; i < count; i += op.peak_count * THREADS) {
        const float size = fabsf(op.sources[blockIdx.x % 2][i]);
        if (size < -minus_infinity()) peak = max(peak, size);
    }
    peak = block_max(peak, partials);
    if (threadIdx.x == 0) op.peaks[blockIdx.x % 2 * op.peak_count + blockIdx.x / 2] = peak;
}

// A block owns one head of one page, and a thread two values at a time.
KERNEL(THREADS)
void pack_pages(IN_PLACE Packing op) {
    __shared__ float partials[32];
    begin_kernel();
    const int which = blockIdx.x % 2;
    const Half &half = op.halves[which];
    const int head = blockIdx.x / 2 % half.heads, page = blockIdx.x / 2 / half.heads;
    const int slots = min(op.rows.live() - page * PAGE, PAGE), pairs = half.runs() * RUN / 2;
    if (slots <= 0) return;
    if (which == 0 && head == 0 && threadIdx.x == 0) op.table[page] = page;

    float scale = 1;
    if (op.scales) {
        const bool has_peak = threadIdx.x < op.peak_count;
        const float peak = has_peak ? op.peaks[which * op.peak_count + threadIdx.x] : 0;
        scale = f16_scale(block_max(peak, partials));
        if (blockIdx.x < 2 && threadIdx.x == 0) op.scales[which] = scale;
    }
    const u64 start = u64(half.index(page, head, 0, 0)) * RUN / 2;
    for (int i = threadIdx.x; i < slots * pairs; i += THREADS) {
        const u64 row = page * PAGE + i / pairs;
        const float *from = op.sources[which] + (row * half.heads + head) * half.size;
        auto value = [&](int j) { return j < half.size ? from[j] * inverse_scale(scale) : 0; };
        const float a = value(i % pairs * 2), b = value(i % pairs * 2 + 1);
        if (half.type == F16_TYPE)
            reinterpret_cast<u32 *>(half.planes.low)[start + i] = to_halves(a, b);
        else
            reinterpret_cast<Words<2> *>(half.planes.low)[start + i] = {
                {F32::bits(a), F32::bits(b)}};
    }
}

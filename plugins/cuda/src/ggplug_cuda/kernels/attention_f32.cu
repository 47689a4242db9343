// Attention with no rounding to f16, and no tensor cores. A block is one warp, and owns one query
// head of one token. It takes a page at a time, with a position to each lane, and keeps its running
// sums in the result.
#include "cache.cuh"

INLINE void load_run(float (&x)[RUN], const Half &half, int page, int head, int run) {
    with_format(half.type, [&](auto format) {
        using F = decltype(format);
        auto unpacked = F::unpack(half.load<F>(page, head, lane_id(), run));
        UNROLL
        for (int i = 0; i < RUN; i++) x[i] = F::quad(unpacked, i / 4).at[i % 4];
    });
}

KERNEL(32)
void attention_f32(IN_PLACE Attention op) {
    __shared__ float weighted[PAGE][RUN + 1];
    begin_kernel();
    const Half *shapes = op.caches[0].halves;
    const int lane = lane_id(), heads = shapes[0].heads * op.group, token = blockIdx.x / heads;
    if (token >= op.rows.live()) return;
    const int head = blockIdx.x % heads / op.group;
    const int own = op.position(token), first = op.first_visible(own);
    const float *q = op.q + u64(blockIdx.x) * shapes[0].size;
    float *y = op.y + u64(blockIdx.x) * shapes[1].size;

    float peak = op.sinks ? op.sinks[blockIdx.x % heads] : -1e30f, total = op.sinks ? 1 : 0, x[RUN];
    for (int i = lane; i < shapes[1].size; i += 32) y[i] = 0;
    for (int start = first / PAGE * PAGE; start <= own; start += PAGE) {
        const Cache &cache = op.source(own, start);
        const int page = max(cache.page(op.sequences[token], start), 0);
        const bool is_visible = start + lane >= first && start + lane <= own;
        float score = 0;
        for (int run = 0; is_visible && run < shapes[0].runs(); run++) {
            load_run(x, cache.halves[0], page, head, run);
            UNROLL
            for (int i = 0; i < RUN; i++)
                if (run * RUN + i < shapes[0].size) score += q[run * RUN + i] * x[i];
        }
        score = is_visible ? score * op.scale : minus_infinity();
        float top = max(peak, warp_max(score)), fade = expf(peak - top), share = expf(score - top);
        peak = top;
        total = total * fade + warp_sum(share);
        for (int run = 0; run < shapes[1].runs(); run++) {
            if (is_visible) load_run(x, cache.halves[1], page, head, run);
            UNROLL
            for (int i = 0; i < RUN; i++) weighted[lane][i] = is_visible ? share * x[i] : 0;
            __syncwarp();
            float sum = 0;
            for (int slot = 0; slot < PAGE; slot++) sum += weighted[slot][lane];
            if (int i = run * RUN + lane; i < shapes[1].size) y[i] = y[i] * fade + sum;
            __syncwarp();
        }
    }
    for (int i = lane; i < shapes[1].size; i += 32) y[i] /= total;
}

// Attention with no rounding to f16, and no tensor cores. A block owns one query head of one token.
// Its warps take the pages in turn, with a position to each lane, and keep their running sums in
// shared memory, as [warp][value].
#include "cache.cuh"

constexpr int WARPS = 8;

INLINE void load_run(float (&x)[RUN], const Half &half, int page, int head, int run) {
    with_format(half.type, [&](auto format) {
        using F = decltype(format);
        auto unpacked = F::unpack(half.load<F>(page, head, lane_id(), run));
        UNROLL
        for (int i = 0; i < RUN; i++) x[i] = F::quad(unpacked, i / 4).at[i % 4];
    });
}

// Lane i gets the warp's sum of x[i]. In each round a lane hands over half of what it has left.
template <int STEP = RUN / 2> INLINE float column_sum(float (&x)[RUN]) {
    const bool is_upper = lane_id() & STEP;
    UNROLL
    for (int i = 0; i < STEP; i++) {
        float lower = x[i], upper = x[i + STEP];
        x[i] =
            (is_upper ? upper : lower) + __shfl_xor_sync(ALL_LANES, is_upper ? lower : upper, STEP);
    }
    if constexpr (STEP > 1) column_sum<STEP / 2>(x);
    return x[0];
}

KERNEL(32 * WARPS, 2)
void attention_f32(IN_PLACE Attention op) {
    __shared__ float peaks[WARPS], totals[WARPS];
    begin_kernel();
    const Half *shapes = op.caches[0].halves;
    const int lane = lane_id(), heads = shapes[0].heads * op.group, token = blockIdx.x / heads;
    if (token >= op.rows.live()) return;
    const int head = blockIdx.x % heads / op.group, values = shapes[1].runs() * RUN;
    const auto [first, last] = op.reach(token);
    float *all_sums = dynamic_shared<float>(), *sums = all_sums + warp_id() * values;

    float peak = NO_PEAK, total = 0, x[RUN];
    for (int i = lane; i < values; i += 32) sums[i] = 0;
    for (int start = (first / PAGE + warp_id()) * PAGE; start <= last; start += WARPS * PAGE) {
        const Cache &cache = op.source(last, start);
        const int page = max(cache.page(op.sequence(token), start), 0);
        const bool is_visible = start + lane >= first && start + lane <= last;
        float score = 0;
        for (int half = 0; is_visible && half < (op.value_q ? 2 : 1); half++) {
            const int size = shapes[half].size;
            const float *q = (half ? op.value_q : op.q) + u64(blockIdx.x) * size;
            for (int run = 0; run < shapes[half].runs(); run++) {
                load_run(x, cache.halves[half], page, head, run);
                UNROLL
                for (int i = 0; i < RUN; i++)
                    if (run * RUN + i < size) score += q[run * RUN + i] * x[i];
            }
        }
        score = is_visible ? score * op.scale : minus_infinity();
        float top = max(peak, warp_max(score)), fade = expf(peak - top), share = expf(score - top);
        peak = top;
        total = total * fade + warp_sum(share);
        for (int run = 0; run < shapes[1].runs(); run++) {
            if (is_visible) load_run(x, cache.halves[1], page, head, run);
            UNROLL
            for (float &value : x) value = is_visible ? share * value : 0;
            float &sum = sums[run * RUN + lane];
            sum = sum * fade + column_sum(x);
        }
    }
    if (lane == 0) peaks[warp_id()] = peak, totals[warp_id()] = total;
    __syncthreads();

    const float sink = op.sinks ? op.sinks[blockIdx.x % heads] : minus_infinity();
    peak = sink;
    for (float other : peaks) peak = max(peak, other);
    for (int i = threadIdx.x; i < shapes[1].size; i += blockDim.x) {
        float sum = 0;
        total = expf(sink - peak);
        for (int warp = 0; warp < WARPS; warp++) {
            float fade = expf(peaks[warp] - peak);
            sum += all_sums[warp * values + i] * fade;
            total += totals[warp] * fade;
        }
        op.y[u64(blockIdx.x) * shapes[1].size + i] = sum / total;
    }
}

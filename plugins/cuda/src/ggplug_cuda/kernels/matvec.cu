// Norm, matrix and epilogue for up to TOKENS tokens, with weights of type FORMAT or OTHER_FORMAT.
//
// Every block stages the tokens in shared memory, as int8 if INT8 is set. Each warp then takes
// pairs of rows in turn, with a run to each lane. It loads DEPTH runs of both rows together, the
// first of them before the previous kernel has ended. Loads that took turns with the arithmetic
// would not overlap, since a wait for one of a warp's loads is a wait for all.
#include "linear.cuh"

constexpr int WARPS = 8;
#if INT8
using Staged = Int8Run;
#else
using Staged = FloatRun;
#endif

// Loads of x in flight, as far as the registers go.
constexpr int BATCH = !INT8 ? 4 : BLOCKS > 2 ? 1 : 2;

template <class F> INLINE float dot(const Codes &weights, const Int8Run &x) {
    const Scaling &scaling = weights.scaling;
    int sums[2] = {};
    UNROLL
    for (int i = 0; i < 8; i++) {
        int &sum = sums[F::HAS_HALVES ? i / 4 : 0];
        sum = __dp4a(int(weights.bytes.at[i]), int(x.bytes.at[i]), sum);
    }
    float total = 0;
    UNROLL
    for (int half = 0; half < 1 + F::HAS_HALVES; half++) {
        float x_sum = F::HAS_HALVES ? x.half_sums[half] : x.sum, product = sums[half] * x.scale;
        if constexpr (F::BIAS != 0) product -= F::BIAS * x_sum;
        total += scaling.scale[half] * product;
        if constexpr (F::HAS_OFFSET) total += scaling.offset[half] * x_sum;
    }
    return total;
}

template <class F, class Unpacked>
INLINE void accumulate(float (&sums)[TOKENS], const Unpacked &weights, const Int8Run *x, int runs) {
    UNROLL
    for (int t = 0; t < TOKENS; t++) sums[t] += dot<F>(weights, Int8Run(x[t * runs]));
}

template <class F, class Unpacked>
INLINE void accumulate(float (&sums)[TOKENS], const Unpacked &weights, const FloatRun *x,
                       int runs) {
    UNROLL
    for (int i = 0; i < 8; i++) {
        Quad w = F::quad(weights, i);
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            Quad values = x[t * runs].quads[i];
            UNROLL
            for (int j = 0; j < 4; j++) sums[t] += w.at[j] * values.at[j];
        }
    }
}

// Returns the norm's factor for token lane / 2. It is applied to the sums, which saves a pass over
// x.
INLINE float stage_tokens(const Linear &linear, int first, int count, Staged *staged, int runs) {
    const Input &input = linear.input;
    float *partials = reinterpret_cast<float *>(staged + TOKENS * runs);
    ROLLED
    for (int t = 0; t < count; t++) {
        int row = (first + t) / linear.experts.sharing;
        float squares = stage_row<32 * WARPS, BATCH>(input, row, 1, 0, 8 * runs, staged + t * runs);
        if (input.norm) squares = warp_sum(squares);
        if (lane_id() == 0) partials[t * WARPS + warp_id()] = squares;
    }
    __syncthreads();
    const int token = lane_id() / 2;
    if (!input.norm || token >= count) return 1;
    float squares = 0;
    for (int warp = 0; warp < WARPS; warp++) squares += partials[token * WARPS + warp];
    return inverse_rms(squares, input.width, input.eps);
}

template <class F>
INLINE void project(const Linear &linear, const Projection &p, int block, int first, int count) {
    const int lane = lane_id(), runs = ceil_div(linear.input.width, RUN);
    const int pairs = p.pairs(), stride = p.blocks * WARPS;
    int expert = 0, pair = uniform_warp_id() * p.blocks + block;
    if (linear.experts.ids) {
        wait_for_inputs();
        expert = linear.rows.checked(linear.experts.ids[first], linear.experts.count);
    }

    typename F::Raw raw[DEPTH][2];
    auto fetch = [&](int pair, int start) {
        UNROLL
        for (int i = 0; i < 2 * DEPTH; i++) {
            const int side = i % 2, run = min(start + i / 2 * 32 + lane, runs - 1);
            const u32 index = (expert * p.rows + p.row(pair, side)) * runs + run;
            raw[i / 2][side] = F::load(p.matrices[side], index, index / 8);
        }
    };
    // Lane 2t + s has the result for token t and side s.
    auto addend = [&](int pair) {
        const bool is_own = lane < 2 * count && pair < pairs;
        return is_own ? p.addend(first + lane / 2, expert, pair, lane % 2) : 0;
    };
    fetch(pair, 0);
    touch_norm(linear.input);

    wait_for_inputs();
    float result = addend(pair);
    Staged *staged = dynamic_shared<Staged>();
    const float factor = stage_tokens(linear, first, count, staged, runs);

    for (; pair < pairs; pair += stride) {
        float sums[2][TOKENS] = {};
        ROLLED
        for (int start = 0; start < runs; start += 32 * DEPTH) {
            UNROLL
            for (int d = 0; d < DEPTH; d++) {
                const int run = start + d * 32 + lane;
                if (run >= runs) break;
                UNROLL
                for (int side = 0; side < 2; side++)
                    accumulate<F>(sums[side], F::unpack(raw[d][side]), staged + run, runs);
            }
            const bool is_last = start + 32 * DEPTH >= runs;
            if (!is_last || pair + stride < pairs)
                fetch(is_last ? pair + stride : pair, is_last ? 0 : start + 32 * DEPTH);
        }
        UNROLL
        for (int t = 0; t < TOKENS; t++) {
            float sum = lane % 2 ? sums[1][t] : sums[0][t];
            sum += __shfl_xor_sync(ALL_LANES, lane % 2 ? sums[0][t] : sums[1][t], 1);
            UNROLL
            for (int i = 2; i < 32; i *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, i);
            if (lane / 2 == t) result += sum * factor;
        }
        float second = __shfl_xor_sync(ALL_LANES, result, 1);
        if (lane < 2 * count && lane % 2 == 0) p.finish(first + lane / 2, pair, result, second);
        result = addend(pair + stride);
    }
}

KERNEL(32 * WARPS, BLOCKS)
void matvec(IN_PLACE Linear linear) {
    release_next_kernel();
    int block = blockIdx.x % linear.blocks, first = blockIdx.x / linear.blocks * TOKENS;
    if (first >= linear.live()) return leave();
    const int count = TOKENS == 1 ? 1 : min(linear.live() - first, TOKENS);
    const Projection &p = linear.projection(block);
#ifdef OTHER_FORMAT
    if (p.has_other_format)
        return project<OTHER_FORMAT>(linear, p, block - p.first_block, first, count);
#endif
    project<FORMAT>(linear, p, block - p.first_block, first, count);
}

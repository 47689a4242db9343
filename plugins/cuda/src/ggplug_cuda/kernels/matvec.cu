// Norm, matrix and epilogue for up to TOKENS tokens, with weights of type FORMAT or OTHER_FORMAT.
//
// Every block stages the tokens in shared memory, as int8 if INT8 is set. Each warp then takes
// pairs of rows in turn, with a run to each lane. A load is issued as soon as its registers are
// free, and the first ones before the previous kernel has ended.
#include "linear.cuh"

// Floats need twice the registers.
constexpr int WARPS = INT8 ? 16 : 8;
// Loads of x in flight. Blackwell's code has registers for fewer.
constexpr int BATCH = __CUDA_ARCH__ < 1000 ? 3 : 2;
#if INT8
using Staged = Int8Run;
#else
using Staged = FloatRun;
#endif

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
INLINE void project(const Linear &linear, const Projection &p, int block, int first, int count,
                    int ahead) {
    // Loads in flight for each side of a pair.
    constexpr int DEPTH = F::BITS < 8 ? 2 : 1;
    const int lane = lane_id(), runs = ceil_div(linear.input.width, RUN);
    const int pairs = p.pairs(), stride = p.blocks * WARPS;
    int expert = 0, pair = uniform_warp_id() * p.blocks + block;
    if (linear.experts.ids) {
        wait_for_inputs();
        expert = linear.rows.checked(linear.experts.ids[first], linear.experts.count);
    }

    typename F::Raw raw[DEPTH][2] = {};
    auto fetch = [&](int d, int side, int pair, int run) {
        u32 index = (expert * p.rows + p.row(pair, side)) * runs + run;
        if (pair < pairs && run < runs) raw[d][side] = F::load(p.matrices[side], index, index / 8);
    };
    UNROLL
    for (int i = 0; i < 2 * DEPTH; i++) fetch(i / 2, i % 2, pair, i / 2 * 32 + lane);
    touch_norm(linear.input);
    auto prefetch_pair = [&](int pair) {
        if (pair < pairs) p.prefetch<F>(expert, pair, lane % 2, runs, 0, runs);
    };
    if (lane < 2 * ahead) prefetch_pair(pair + lane / 2 * stride);

    wait_for_inputs();
    Staged *staged = dynamic_shared<Staged>();
    const float factor = stage_tokens(linear, first, count, staged, runs);

    for (; pair < pairs; pair += stride) {
        // Lane 2t + s has the result for token t and side s.
        float sums[2][TOKENS] = {}, result = 0;
        if (lane < 2 * count) result = p.addend(first + lane / 2, expert, pair, lane % 2);
        if (ahead && lane < 2) prefetch_pair(pair + ahead * stride);
        ROLLED
        for (int start = 0; start < runs; start += 32 * DEPTH) {
            bool is_last = start + 32 * DEPTH >= runs;
            int next_pair = is_last ? pair + stride : pair, next = is_last ? 0 : start + 32 * DEPTH;
            UNROLL
            for (int i = 0; i < 2 * DEPTH; i++) {
                int d = i / 2, side = i % 2, run = start + d * 32 + lane;
                if (run < runs)
                    accumulate<F>(sums[side], F::unpack(raw[d][side]), staged + run, runs);
                fetch(d, side, next_pair, next + d * 32 + lane);
            }
        }
        UNROLL
        for (int i = 0; i < 2 * TOKENS; i++) {
            float sum = warp_sum(sums[i % 2][i / 2]);
            if (lane == i) result += sum * factor;
        }
        float second = __shfl_xor_sync(ALL_LANES, result, 1);
        if (lane < 2 * count && lane % 2 == 0) p.finish(first + lane / 2, pair, result, second);
    }
}

// With one int8 token, two blocks fit a multiprocessor: this kernel's, and the next one's.
KERNEL(32 * WARPS, INT8 &&TOKENS == 1 ? 2 : 1)
void matvec(IN_PLACE Linear linear, int ahead) {
    release_next_kernel();
    int block = blockIdx.x % linear.blocks, first = blockIdx.x / linear.blocks * TOKENS;
    if (first >= linear.live()) return leave();
    const int count = TOKENS == 1 ? 1 : min(linear.live() - first, TOKENS);
    const Projection &p = linear.projection(block);
#ifdef OTHER_FORMAT
    if (p.has_other_format)
        return project<OTHER_FORMAT>(linear, p, block - p.first_block, first, count, ahead);
#endif
    project<FORMAT>(linear, p, block - p.first_block, first, count, ahead);
}

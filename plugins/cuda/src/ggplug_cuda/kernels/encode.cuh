// Writes heads to a cache. A warp holds a head, with four neighbouring values of each 128 to a
// lane, so eight lanes encode a run together. The encoders follow ggplug.graph's, bit for bit.
#pragma once
#include "cache.cuh"

// A block of this many warps has a whole number of K-quant blocks.
constexpr int HEADS = 8;
constexpr int HEAD_STEPS = MAX_RUNS / 4;

// Zeros follow its last value.
struct Head {
    Quad quads[HEAD_STEPS];
};

struct alignas(8) Range {
    float low, high;
};

INLINE Range range_of_run(const Quad &x) {
    return {-warp_max<8>(-min(min(x.at[0], x.at[1]), min(x.at[2], x.at[3]))),
            warp_max<8>(max(max(x.at[0], x.at[1]), max(x.at[2], x.at[3])))};
}

// x / divisor, or 0 if that is 0. The compiler's division has a branch, so several cannot overlap.
// This one rounds alike if the divisor has at most 17 bits, as an f16 times a multiple has: the
// quotient is then 2⁻¹⁸ of a last place or more from a tie, and the correction leaves less error.
INLINE float quotient(float x, float divisor) {
    const float inverse = divisor == 0 ? 0 : __fdividef(1, divisor), guess = x * inverse;
    return fmaf(fmaf(-guess, divisor, x), inverse, guess);
}

INLINE float steps(float x, float step, float least, float most) {
    return min(max(rintf(quotient(x, step)), least), most);
}

INLINE float as_half(float x) { return from_half(to_halves(x, 0)); }

// A run's codes count steps of x + raise. The others are its bits in the planes of those names.
struct Grid {
    float step, raise;
    u32 scales, super;
};

template <class F> constexpr int LEAST_CODE = F::HAS_OFFSET ? 0 : F::BIAS ? -F::BIAS : -127;
template <class F> constexpr int MOST_CODE = (1 << (F::BITS - !F::HAS_OFFSET)) - 1;

template <class F> INLINE Grid centred_grid(Range own) {
    const float step = as_half(F::BIAS ? (own.high > -own.low ? own.high : own.low) / LEAST_CODE<F>
                                       : quotient(max(own.high, -own.low), MOST_CODE<F>));
    return {step, 0, to_halves(step, 0)};
}

// Each of a run's eight lanes brings the range of one run of their K-quant block.
template <class F> INLINE Grid offset_grid(Range own, Range fellow) {
    auto depth = [](Range run) { return max(-run.low, 0.0f); };
    const float dmin = as_half(quotient(warp_max<8>(depth(fellow)), 63));
    auto multiple = [&](Range run) { return steps(depth(run), dmin, 0, 63); };
    auto scale = [&](Range run) {
        return quotient(max(run.high + dmin * multiple(run), 0.0f), MOST_CODE<F>);
    };
    const float d = as_half(quotient(warp_max<8>(scale(fellow)), 63));
    const float m = multiple(own), s = steps(scale(own), d, 1, 63);
    return {d * s, dmin * m, u32(s) | u32(m) << 8, to_halves(d, dmin)};
}

// Gathers the run's BITS words, as planes.cuh lays them out, from each lane's four codes.
template <int BITS> INLINE void store_codes(u8 *plane, u32 index, u32 codes, bool wanted) {
    const int quad = lane_id() % 8;
    u32 word = (codes & ((1u << BITS) - 1) * 0x01010101) << (BITS * (quad / BITS));
    UNROLL
    for (int i = BITS; i < 8; i *= 2) word |= __shfl_xor_sync(ALL_LANES, word, i);
    if (wanted && quad < BITS) reinterpret_cast<u32 *>(plane)[u64(index) * BITS + quad] = word;
}

template <class F> INLINE void store_floats(u8 *plane, u32 index, const Quad &x) {
    Words<F::BITS / 8> words = {};
    UNROLL
    for (int i = 0; i < 4; i++) words.at[i * F::BITS / 32] |= F::bits(x.at[i]) << i * F::BITS % 32;
    reinterpret_cast<decltype(words) *>(plane)[u64(index) * 8 + lane_id() % 8] = words;
}

// A K-quant's block spans heads. So for those, all HEADS warps call this, with neighbouring heads
// or zeros past the last, and share the ranges of their runs in `ranges`.
template <class F>
INLINE void store_head(const Half &half, int page, int head, int slot, const Head &x,
                       Range *ranges = nullptr) {
    const int runs = half.runs(), first = warp_id() * runs;
    auto run_of = [&](int step) { return 4 * step + lane_id() / 8; };
    const bool leads = lane_id() % 8 == 0;
    Range own[HEAD_STEPS];
    if constexpr (F::IS_QUANTIZED) {
        UNROLL
        for (int s = 0; s < HEAD_STEPS; s++) {
            own[s] = range_of_run(x.quads[s]);
            if (F::HAS_OFFSET && leads && run_of(s) < runs) ranges[first + run_of(s)] = own[s];
        }
        if (F::HAS_OFFSET) __syncthreads();
    }
    UNROLL
    for (int s = 0; s < HEAD_STEPS; s++) {
        const int run = min(run_of(s), runs - 1);
        const bool wanted = run == run_of(s) && head < half.heads;
        const u32 index = half.index(page, head, slot, run);
        if constexpr (F::IS_QUANTIZED) {
            const Grid grid =
                F::HAS_OFFSET ? offset_grid<F>(own[s], ranges[(first + run & ~7) + lane_id() % 8])
                              : centred_grid<F>(own[s]);
            u32 codes = 0;
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float raised = x.quads[s].at[i] + grid.raise;
                const int code = steps(raised, grid.step, LEAST_CODE<F>, MOST_CODE<F>);
                codes |= u32(u8(code + F::BIAS)) << 8 * i;
            }
            constexpr int LOW = F::BITS & ~1, HIGH = F::BITS & 1;
            store_codes<LOW>(half.planes.low, index, codes, wanted);
            if constexpr (HIGH > 0)
                store_codes<HIGH>(half.planes.high, index, codes >> LOW, wanted);
            if (wanted && leads) store_small<2>(half.planes.scales, index, grid.scales);
            if (wanted && leads && (first + run) % 8 == 0)
                F::store_super(half.planes, half.super_index(page, head, slot, run), grid.super);
        } else if (wanted) {
            store_floats<F>(half.planes.low, index, x.quads[s]);
        }
    }
}

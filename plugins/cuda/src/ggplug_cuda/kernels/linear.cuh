// What the matrix kernels share. A launch multiplies one input by up to four sibling matrices,
// each with its own range of blocks. Work is dealt in pairs of rows: a gate's row with the same
// row of `up`, or else two neighbours.
//
// With an ACTIVATION, a pair gives one result. With experts, each of a token's choices is a row of
// the output, and has a matrix of its own.
#pragma once
#include "formats.cuh"

#ifndef ACTIVATION
#define ACTIVATION NOT_GATED
#endif

struct Input {
    const float *x, *norm;
    float eps;
    int width;
};

struct Experts {
    const int *ids;
    int count, choices;
    // The output rows that share an input row.
    int sharing;
};

struct Projection {
    // One of each for the two sides of a pair.
    Planes matrices[2];
    const float *addends[2];
    float *y;
    int rows, addend_stride, first_block, blocks, has_other_format;

    INLINE int pairs() const { return ACTIVATION ? rows : (rows + 1) / 2; }

    // Past the end it repeats the last row, whose result `finish` then drops.
    INLINE int row(int pair, int side) const {
        return min(ACTIVATION ? pair : 2 * pair + side, rows - 1);
    }

    INLINE float addend(int token, int expert, int pair, int side) const {
        if (!addends[side]) return 0;
        return addends[side][u64(token) * addend_stride + expert * rows + row(pair, side)];
    }

    INLINE void finish(int token, int pair, float first, float second) const {
        float *to = y + u64(token) * rows;
        if (ACTIVATION) {
            to[pair] = gated(ACTIVATION, first, second);
        } else if (rows % 2 == 0) {
            reinterpret_cast<Words<2> *>(to)[pair] = {
                {__float_as_uint(first), __float_as_uint(second)}};
        } else {
            to[2 * pair] = first;
            if (2 * pair + 1 < rows) to[2 * pair + 1] = second;
        }
    }
};

// A tile's tokens. With experts, `order` has the output row of each place in each tile, or −1.
struct Group {
    int expert, count;
};

struct Linear {
    Rows rows;
    Input input;
    Experts experts;
    Projection projections[4];
    int blocks;

    INLINE int live() const { return rows.live() * experts.choices; }

    // A tile of `size` tokens. With experts, each is one of `groups`.
    INLINE Group group(const Group *groups, int tile, int size) const {
        if (!groups) return {0, min(live() - tile * size, size)};
        wait_for_inputs();
        return groups[tile];
    }

    INLINE const Projection &projection(int block) const {
        int index = 0;
        UNROLL
        for (int i = 1; i < 4; i++) index += block >= projections[i].first_block;
        return projections[index];
    }
};

// A run of activations as int8, with the sums of the rounded values that offsets call for. Strides
// of 48 and 144 bytes keep neighbours in different banks of shared memory.
struct alignas(16) Int8Run {
    Words<8> bytes;
    float scale, sum, half_sums[2];
};

struct FloatRun {
    Quad quads[9];
};

// The quads that a thread stages together. For int8 it is half a run, which saves shuffles.
template <class T> constexpr int QUADS = 1;
template <> constexpr int QUADS<Int8Run *> = 4;

template <int COUNT> struct Quads {
    Quad at[COUNT];
};

// Stores half i of a row's runs. The neighbouring lane has the run's other half.
INLINE void put(Int8Run *runs, int i, const Quads<4> &x, bool wanted) {
    // As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
    u32 largest = 0;
    UNROLL
    for (int j = 0; j < 16; j++)
        largest = max(largest, __float_as_uint(x.at[j / 4].at[j % 4]) & 0x7FFFFFFF);
    float top = __uint_as_float(warp_max<2>(largest));
    float scale = top * (1.0f / 127), inverse = top > 1e-30f ? __fdividef(127, top) : 0;
    Words<4> bytes;
    int half = 0;
    UNROLL
    for (int j = 0; j < 4; j++) {
        // Adding 1.5 × 2²³ leaves the rounded value in the low byte.
        auto code = [&](int k) { return __float_as_uint(x.at[j].at[k] * inverse + 12582912); };
        bytes.at[j] = __byte_perm(__byte_perm(code(0), code(1), 0x40),
                                  __byte_perm(code(2), code(3), 0x40), 0x5410);
        half = __dp4a(int(bytes.at[j]), 0x01010101, half);
    }
    int other = __shfl_xor_sync(ALL_LANES, half, 1);
    if (!wanted) return;
    Int8Run &run = runs[i / 2];
    reinterpret_cast<Words<4> *>(&run.bytes)[i % 2] = bytes;
    if (i % 2 == 0) {
        run.scale = scale;
        run.sum = scale * (half + other);
        run.half_sums[0] = scale * half;
        run.half_sums[1] = scale * other;
    }
}

// The others store quad i of a row.
INLINE void put(FloatRun *runs, int i, const Quad &x, bool wanted) {
    if (wanted) runs[i / 8].quads[i % 8] = x;
}

INLINE void put(Quad *floats, int i, const Quad &x, bool wanted) {
    if (wanted) floats[i] = x;
}

INLINE void put(Words<2> *halves, int i, const Quad &x, bool wanted) {
    if (wanted) halves[i] = {{to_halves(x.at[0], x.at[1]), to_halves(x.at[2], x.at[3])}};
}

// A token's part of the tiles that f16_tiles.cu describes, from its first panel on.
struct Dealt {
    u32 *words;
    int token, tokens;
};

INLINE void put(Dealt to, int i, const Quad &x, bool wanted) {
    if (!wanted) return;
    const int panel = i / 32 * 2 + i / 4 % 2, run = i / 8 % 4;
    UNROLL
    for (int j = 0; j < 2; j++)
        to.words[(panel * to.tokens + to.token) * 32 + ((i % 4 * 2 + j) ^ to.token % 8) * 4 + run] =
            to_halves(x.at[2 * j], x.at[2 * j + 1]);
}

// Stores quads `first` to `stop` of factor × x × norm, with zeros past the row's end. A
// thread loads BATCH × QUADS at a time. With a norm, returns its share of Σ x².
template <int THREADS, int BATCH, class T>
INLINE float stage_row(const Input &input, int row, float factor, int first, int stop, T to) {
    constexpr int N = QUADS<T>;
    const float *x = input.x + u64(row) * input.width;
    auto load = [&](const float *from, int i) {
        Quads<N> quads;
        UNROLL
        for (int j = 0; j < N; j++)
            // Only quantized weights take int8, and their rows are whole runs.
            quads.at[j] = N > 1 ? reinterpret_cast<const Quad *>(from)[N * min(i, stop - 1) + j]
                                : load_quad(from, i, input.width, input.width % 4 == 0);
        return quads;
    };
    first /= N, stop /= N;
    float squares = 0;
    ROLLED
    for (int start = first + threadIdx.x; start - lane_id() < stop; start += BATCH * THREADS) {
        Quads<N> batch[BATCH];
        UNROLL
        for (int b = 0; b < BATCH; b++) batch[b] = load(x, start + b * THREADS);
        UNROLL
        for (int b = 0; b < BATCH; b++) {
            const int i = start + b * THREADS;
            if (i - lane_id() >= stop) break;
            Quads<N> &values = batch[b];
            if (input.norm) {
                const Quads<N> norm = load(input.norm, i);
                UNROLL
                for (int j = 0; j < 4 * N; j++) {
                    float &value = values.at[j / 4].at[j % 4];
                    if (i < stop) squares += value * value;
                    value *= factor * norm.at[j / 4].at[j % 4];
                }
            } else {
                UNROLL
                for (int j = 0; j < 4 * N; j++) values.at[j / 4].at[j % 4] *= factor;
            }
            if constexpr (N > 1)
                put(to, i, values, i < stop);
            else
                put(to, i, values.at[0], i < stop);
        }
    }
    return squares;
}

// Brings the norm's weights to the L2 cache, while the kernel waits for x.
INLINE void touch_norm(const Input &input) {
    if (!input.norm) return;
    for (int i = 8 * threadIdx.x; i < input.width; i += 8 * blockDim.x) prefetch(input.norm + i);
}

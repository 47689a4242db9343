// What the matrix kernels share. A launch multiplies one input by up to four sibling matrices,
// each with its own range of blocks. Work is dealt in pairs of rows: a gate's row with the same
// row of `up`, or else two neighbours.
//
// With experts, each of a token's choices is a row of the output, and has a matrix of its own.
#pragma once
#include "formats.cuh"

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
    int rows, addend_stride, activation, first_block, blocks, has_other_format;

    INLINE int pairs() const { return activation ? rows : (rows + 1) / 2; }

    // Past the end it repeats the last row, whose result `finish` then drops.
    INLINE int row(int pair, int side) const {
        return min(activation ? pair : 2 * pair + side, rows - 1);
    }

    INLINE float addend(int token, int expert, int pair, int side) const {
        if (!addends[side]) return 0;
        return addends[side][u64(token) * addend_stride + expert * rows + row(pair, side)];
    }

    INLINE void finish(int token, int pair, float first, float second) const {
        float *to = y + u64(token) * rows;
        if (activation) {
            to[pair] = gated(activation, first, second);
            return;
        }
        to[2 * pair] = first;
        if (2 * pair + 1 < rows) to[2 * pair + 1] = second;
    }
};

struct Linear {
    Rows rows;
    Input input;
    Experts experts;
    Projection projections[4];
    int blocks;

    INLINE int live() const { return rows.live() * experts.choices; }

    INLINE const Projection &projection(int block) const {
        int index = 0;
        UNROLL
        for (int i = 1; i < 4; i++) index += block >= projections[i].first_block;
        return projections[index];
    }
};

// The output rows `order[start]` to `order[start + count − 1]` chose this expert.
struct Group {
    int expert, start, count;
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

// Only quantized weights take int8, and their rows are whole runs.
template <class T> constexpr bool HAS_WHOLE_QUADS = false;
template <> constexpr bool HAS_WHOLE_QUADS<Int8Run> = true;

INLINE Quad load_quad(const float *row, int i, int width, bool is_aligned) {
    Quad quad = {};
    if (is_aligned) return 4 * i < width ? reinterpret_cast<const Quad *>(row)[i] : quad;
    UNROLL
    for (int j = 0; j < 4; j++)
        if (4 * i + j < width) quad.at[j] = row[4 * i + j];
    return quad;
}

// Each `put` stores quad i of a row. Eight neighbouring lanes hold a run.
INLINE void put(Int8Run *runs, int i, const Quad &x, bool wanted) {
    // As integers, magnitudes keep their order and NaN is the largest, so it reaches the scale.
    u32 largest = 0, bytes = 0;
    UNROLL
    for (float value : x.at) largest = max(largest, __float_as_uint(value) & 0x7FFFFFFF);
    float top = __uint_as_float(warp_max<8>(largest));
    float scale = top * (1.0f / 127), inverse = top > 1e-30f ? __fdividef(127, top) : 0;
    UNROLL
    for (int j = 0; j < 4; j++) bytes |= u32(__float2int_rn(x.at[j] * inverse) & 255) << (8 * j);
    int half = warp_sum<4>(__dp4a(int(bytes), 0x01010101, 0));
    int other = __shfl_xor_sync(ALL_LANES, half, 4);
    if (!wanted) return;
    Int8Run &run = runs[i / 8];
    run.bytes.at[i % 8] = bytes;
    if (i % 8 == 0) {
        run.scale = scale;
        run.sum = scale * (half + other);
        run.half_sums[0] = scale * half;
        run.half_sums[1] = scale * other;
    }
}

INLINE void put(FloatRun *runs, int i, const Quad &x, bool wanted) {
    if (wanted) runs[i / 8].quads[i % 8] = x;
}

INLINE void put(Quad *floats, int i, const Quad &x, bool wanted) {
    if (wanted) floats[i] = x;
}

INLINE void put(Words<2> *halves, int i, const Quad &x, bool wanted) {
    if (wanted) halves[i] = {{to_halves(x.at[0], x.at[1]), to_halves(x.at[2], x.at[3])}};
}

// The block stores factor × x × norm, padded to whole runs. Returns this thread's share of Σ x².
template <class T> INLINE float stage_row(const Input &input, int row, float factor, T *to) {
    const float *x = input.x + u64(row) * input.width;
    int quads = ceil_div(input.width, RUN) * 8;
    auto load = [&](const float *from, int i) {
        return load_quad(from, i, input.width, HAS_WHOLE_QUADS<T> || input.width % 4 == 0);
    };
    float squares = 0;
    Quad next = load(x, threadIdx.x);
    for (int i = threadIdx.x; i - lane_id() < quads; i += blockDim.x) {
        Quad values = next, norm = {{1, 1, 1, 1}};
        if (input.norm) norm = load(input.norm, i);
        next = load(x, i + blockDim.x);
        UNROLL
        for (int j = 0; j < 4; j++) {
            squares += values.at[j] * values.at[j];
            values.at[j] *= factor * norm.at[j];
        }
        put(to, i, values, i < quads);
    }
    return squares;
}

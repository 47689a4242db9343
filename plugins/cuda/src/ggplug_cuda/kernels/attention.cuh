// What the attention kernels share. A block's rows are query heads that share a cache head. A long
// cache is split between blocks, and the last of them to finish merges their results.
#pragma once
#include "cache.cuh"

// The runs of `value_q`, which follow those of q in a row of queries.
#ifndef LATENT_RUNS
#define LATENT_RUNS 0
#endif

// The size of a Hadamard transform of the result, which then also goes to `Tiling::mixed`.
#ifndef HADAMARD
#define HADAMARD 0
#endif

constexpr int COLUMNS = VALUE_RUNS * RUN, SLAB = 16;

INLINE Words<2> scaled_halves(const Quad &x, float factor) {
    return {{to_halves(factor * x.at[0], factor * x.at[1]),
             to_halves(factor * x.at[2], factor * x.at[3])}};
}

struct Tiling {
    // The most tokens and heads in a tile. The first is a power of two, up to 64.
    int tokens, heads;
    // The blocks for a group of heads, for a value, for the tokens, and for the cache's length.
    int head_parts, value_parts, capacity, splits;
    void *partials;
    int *arrivals;
    float *mixed;
};

// A row's result over some positions, with shares of 2^(score − peak) that add up to `total`.
struct Partial {
    Quad sums[COLUMNS / 4];
    float peak, total;
};

struct Merged {
    Quad sum = {};
    float peak = NO_PEAK, total = 0;

    INLINE void add(const Quad &other, float other_peak, float other_total) {
        float top = max(peak, other_peak);
        float own = fast_exp2(peak - top), its = fast_exp2(other_peak - top);
        UNROLL
        for (int i = 0; i < 4; i++) sum.at[i] = sum.at[i] * own + other.at[i] * its;
        total = total * own + other_total * its;
        peak = top;
    }

    INLINE void add(const Partial &it, int quad) { add(it.sums[quad], it.peak, it.total); }
};

// A block's work. Row r is token r / heads and head r % heads of its tile.
struct Work {
    int split, value_part, first_head, head, token, heads;
    // The first token's last position, the positions that the tile sees, and this block's share.
    int last, sequence, first, end, start, stop, splits;
};

struct Tile : Work {
    const Attention &op;
    const Tiling &tiling;

    INLINE Tile(const Attention &op, const Tiling &tiling, const Work &work)
        : Work(work), op(op), tiling(tiling) {}

    INLINE Tile(const Attention &op, const Tiling &tiling) : op(op), tiling(tiling) {
        u32 rest = blockIdx.x;
        auto take = [&](u32 count) {
            int digit = rest % count;
            rest /= count;
            return digit;
        };
        value_part = take(tiling.value_parts);
        first_head = take(tiling.head_parts) * tiling.heads;
        head = take(op.caches[0].halves[0].heads);
        // The longest tiles come first, and the splits that a short cache leaves idle come last.
        token = tiling.capacity - 1 - take(tiling.capacity);
        split = rest;
        heads = min(tiling.heads, op.group - first_head);
    }

    // Deals the positions in whole stages. Returns whether this block gets any.
    INLINE bool share(int tokens, int stage, int least_stages) {
        const Reach reach = op.reach(token);
        first = reach.first, last = reach.last, sequence = op.sequence(token);
        end = (tokens == 1 ? last : op.reach(token + tokens - 1).last) + 1;
        const int stages = ceil_div(end, stage) - first / stage;
        const int each = max(ceil_div(stages, tiling.splits), least_stages);
        splits = ceil_div(stages, each);
        start = (first / stage + split * each) * stage;
        stop = min(start + each * stage, end);
        return split < splits;
    }

    INLINE int query_head(int row) const { return head * op.group + first_head + row % heads; }

    INLINE u64 query(int row) const {
        return u64(token + row / heads) * op.caches[0].halves[0].heads * op.group + query_head(row);
    }

    // Four values of a row's queries, with those of `value_q` from the quad `edge` on. The caller
    // says which they are, since the compiler may know that where it does not know the quad.
    INLINE Quad query_quad(u64 query, int quad, bool is_own, int edge) const {
        const bool is_latent = LATENT_RUNS && !is_own;
        const int size = is_latent ? op.caches[0].halves[1].size : op.caches[0].halves[0].size;
        const float *row = (is_latent ? op.value_q : op.q) + query * size;
        return load_quad(row, is_latent ? quad - edge : quad, size, WHOLE_QUADS);
    }

    // `results` has PARTS results for each row, `stride` apart.
    template <int PARTS> INLINE void finish(const Partial *results, int rows, int stride) const {
        auto partials = [&](int row) {
            return static_cast<Partial *>(tiling.partials) +
                   (query(row) * tiling.value_parts + value_part) * tiling.splits;
        };
        for (int i = threadIdx.x; i < rows * (COLUMNS / 4); i += blockDim.x) {
            const int row = i / (COLUMNS / 4), quad = i % (COLUMNS / 4);
            Merged merged;
            UNROLL
            for (int part = 0; part < PARTS; part++) merged.add(results[part * stride + row], quad);
            if (splits == 1) {
                write(merged, row, quad);
                continue;
            }
            Partial &partial = partials(row)[split];
            partial.sums[quad] = merged.sum;
            if (quad == 0) partial.peak = merged.peak, partial.total = merged.total;
        }
        const int parts = tiling.value_parts * tiling.head_parts * op.caches[0].halves[0].heads;
        int *arrivals = tiling.arrivals + blockIdx.x % (parts * tiling.capacity);
        if (splits == 1 || !arrives_last(arrivals, splits)) return;
        for (int i = threadIdx.x; i < rows * (COLUMNS / 4); i += blockDim.x) {
            const int row = i / (COLUMNS / 4), quad = i % (COLUMNS / 4);
            const Partial *all = partials(row);
            Merged merged;
            UNROLL_BY(8)
            for (int s = 0; s < splits; s++) merged.add(all[s], quad);
            write(merged, row, quad);
        }
    }

    INLINE void write(Merged merged, int row, int quad) const {
        if (op.sinks) merged.add({}, op.sinks[query_head(row)] * LOG2_E, 1);
        const int size = op.caches[0].halves[1].size, column = value_part * COLUMNS + 4 * quad;
        const float inverse = __fdividef(op.scales ? op.scales[1] : 1, merged.total);
        UNROLL
        for (float &sum : merged.sum.at) sum *= inverse;
        store_quad(op.y + query(row) * size, column / 4, size, merged.sum);
        static_assert(!HADAMARD || COLUMNS % 128 == 0, "a whole warp must come here");
        if constexpr (HADAMARD > 0)
            store_quad(tiling.mixed + query(row) * size, quad, size, mixed(merged.sum, HADAMARD));
    }
};

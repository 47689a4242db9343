// Flash attention on tensor cores, for keys of KEY_RUNS runs and VALUE_RUNS runs of each value.
//
// A tile is adjacent tokens at consecutive positions of one sequence, times query heads that share
// a cache head: 16 × ROW_WARPS rows at most. Every token has blocks, and those of a token that does
// not start a tile return. A block unpacks STAGE positions at a time into shared memory, as f16. A
// warp owns 16 rows and SLABS slabs of 16 positions: in prefill the warps divide the rows, and in
// decode the positions.
//
// A long cache is also split between blocks, and the last of them to finish merges their results.
#include "cache.cuh"

constexpr int WARPS = ROW_WARPS * POSITION_WARPS, THREADS = 32 * WARPS;
constexpr int SLAB = 16, STAGE = POSITION_WARPS * SLABS * SLAB;
constexpr int VALUES = VALUE_RUNS * RUN;
constexpr int MIN_STAGES_PER_SPLIT = 2;
constexpr float LOG2_E = 1.4426950409f;

struct Tiling {
    // The most tokens and heads in a tile. The first is a power of two that divides a page.
    int tokens, heads;
    // The blocks for a group of heads, for a value, and for the cache's length.
    int head_parts, value_parts, splits;
    void *partials;
    // Zero before and after a launch.
    int *arrivals;
};

// One more chunk keeps the rows of an 8 × 8 matrix in different banks.
template <int RUNS> struct Row {
    Words<4> chunks[4 * RUNS + 1];
};

struct Staged {
    Row<KEY_RUNS> q[16 * ROW_WARPS], keys[STAGE];
    Row<VALUE_RUNS> values[STAGE];
};

// A row's result over some positions, with shares of 2^(score − peak) that add up to `total`.
struct Partial {
    Quad sums[VALUES / 4];
    float peak, total;
};

struct Merged {
    Quad sum = {};
    float peak = NO_PEAK, total = 0;

    INLINE void add(const Quad &other, float other_peak, float other_total) {
        float top = max(peak, other_peak), own = exp2f(peak - top), its = exp2f(other_peak - top);
        UNROLL
        for (int i = 0; i < 4; i++) sum.at[i] = sum.at[i] * own + other.at[i] * its;
        total = total * own + other_total * its;
        peak = top;
    }

    INLINE void add(const Partial &it, int quad) { add(it.sums[quad], it.peak, it.total); }
};

template <class F> constexpr bool IS_F16 = false;
template <> constexpr bool IS_F16<F16> = true;

// The warp unpacks one slab. Slots outside [from, to) may never have been written, and become
// zeros.
template <int RUNS>
INLINE void stage_slab(Row<RUNS> *rows, const Half &half, int page, int head, int slot,
                       int first_run, int from, int to) {
    const int runs = min(RUNS, half.runs() - first_run);
    with_format(half.type, [&](auto format) {
        using F = decltype(format);
        if constexpr (IS_F16<F>) {
            auto *chunks = reinterpret_cast<const Words<4> *>(half.planes.low) +
                           4 * u64(half.index(page, head, slot, first_run));
            UNROLL_BY(8)
            for (int i = lane_id(); i < SLAB * 4 * RUNS; i += 32) {
                int row = i / (4 * RUNS), chunk = i % (4 * RUNS);
                bool wanted = row >= from && row < to && chunk < 4 * runs;
                start_copy(&rows[row].chunks[chunk],
                           chunks + (wanted ? row * 4 * half.runs() + chunk : 0), wanted);
            }
        } else {
            ROLLED
            for (int i = lane_id(); i < SLAB * RUNS; i += 32) {
                int row = i % SLAB, run = i / SLAB;
                Words<16> halves = {};
                if (row >= from && row < to && run < runs)
                    halves = as_halves<F>(half.load<F>(page, head, slot + row, first_run + run));
                reinterpret_cast<Words<16> &>(rows[row].chunks[4 * run]) = halves;
            }
        }
    });
}

INLINE void prefetch_slab(const Half &half, int page, int head, int slot) {
    u64 first = half.index(page, head, slot, 0);
    auto plane = [&](const u8 *start, int bytes) {
        for (int i = 128 * lane_id(); i < SLAB * half.runs() * bytes; i += 128 * 32)
            prefetch(start + first * bytes + i);
    };
    plane(half.planes.low, half.bytes[0]);
    plane(half.planes.high, half.bytes[1]);
    plane(half.planes.scales, half.bytes[2]);
}

// A warp's online softmax. Lane 4g + t has rows g and g + 8.
struct Running {
    float sums[VALUES / 8][4] = {}, peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {};

    // `ages` are the positions of the lane's rows, less that of the first key.
    INLINE void add(const Row<KEY_RUNS> *q, const Row<KEY_RUNS> *keys,
                    const Row<VALUE_RUNS> *values, const int (&ages)[2], int window, float scale) {
        const int lane = lane_id();
        float scores[2 * SLABS][4] = {};
        u32 a[4], b[4];
        UNROLL_BY(4)
        for (int chunk = 0; chunk < 4 * KEY_RUNS; chunk += 2) {
            load_matrices(a, &q[lane % 16].chunks[chunk + lane / 16]);
            UNROLL
            for (int s = 0; s < SLABS; s++) {
                const auto &key = keys[SLAB * s + lane / 16 * 8 + lane % 8];
                load_matrices(b, &key.chunks[chunk + lane / 8 % 2]);
                multiply_f16(scores[2 * s], a, b[0], b[1]);
                multiply_f16(scores[2 * s + 1], a, b[2], b[3]);
            }
        }
        UNROLL
        for (int r = 0; r < 2; r++) {
            float peak = peaks[r];
            UNROLL
            for (int i = 0; i < 4 * SLABS; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                u32 age = ages[r] - (i / 2 * 8 + lane % 4 * 2 + i % 2);
                score = age < u32(window) ? score * scale : minus_infinity();
                peak = max(peak, score);
            }
            peak = warp_max<4>(peak);
            float fade = exp2f(peaks[r] - peak);
            peaks[r] = peak;
            totals[r] *= fade;
            UNROLL
            for (int i = 0; i < 4 * SLABS; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                score = exp2f(score - peak);
                totals[r] += score;
            }
            UNROLL
            for (int i = 0; i < VALUES / 4; i++) sums[i / 2][2 * r + i % 2] *= fade;
        }
        UNROLL
        for (int s = 0; s < SLABS; s++) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float *shares = scores[2 * s + i / 2] + i % 2 * 2;
                a[i] = to_halves(shares[0], shares[1]);
            }
            UNROLL
            for (int chunk = 0; chunk < VALUES / 8; chunk += 2) {
                load_transposed_matrices(b,
                                         &values[SLAB * s + lane % 16].chunks[chunk + lane / 16]);
                multiply_f16(sums[chunk], a, b[0], b[1]);
                multiply_f16(sums[chunk + 1], a, b[2], b[3]);
            }
        }
    }

    INLINE void store(Partial *rows) const {
        UNROLL
        for (int r = 0; r < 2; r++) {
            Partial &row = rows[8 * r + lane_id() / 4];
            float total = warp_sum<4>(totals[r]);
            if (lane_id() % 4 == 0) row.peak = peaks[r], row.total = total;
            UNROLL
            for (int i = 0; i < VALUES / 4; i++) {
                int column = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
                row.sums[column / 4].at[column % 4] = sums[i / 2][2 * r + i % 2];
            }
        }
    }
};

// The tokens in the tile that starts at `token`, or 0 if none does.
INLINE int tile_length(const Attention &op, int token, int limit) {
    auto continues = [&](int t) {
        return t > 0 && t < op.rows.live() && op.sequences[t] == op.sequences[t - 1] &&
               op.position(t) == op.position(t - 1) + 1 && op.position(t) % limit != 0;
    };
    u32 continuing = __ballot_sync(ALL_LANES, continues(token + lane_id()));
    return token >= op.rows.live() || continuing & 1 ? 0 : __ffs(~(continuing >> 1));
}

KERNEL(THREADS, 1)
void attention(IN_PLACE Attention op, Tiling tiling) {
    __shared__ int arrived;
    begin_kernel();
    const Half &key_half = op.caches[0].halves[0], &value_half = op.caches[0].halves[1];
    int rest = blockIdx.x;
    auto take = [&](int count) {
        int digit = rest % count;
        rest /= count;
        return digit;
    };
    const int split = take(tiling.splits), value_part = take(tiling.value_parts);
    const int first_head = take(tiling.head_parts) * tiling.heads;
    const int head = take(key_half.heads), token = rest;
    const int tokens = tile_length(op, token, tiling.tokens);
    if (!tokens) return;

    const int own = op.position(token), sequence = op.sequences[token];
    const int first = op.first_visible(own), end = own + tokens;
    const int stages = ceil_div(end, STAGE) - first / STAGE;
    const int per_split = max(ceil_div(stages, tiling.splits), MIN_STAGES_PER_SPLIT);
    const int splits = ceil_div(stages, per_split);
    if (split >= splits) return;
    const int start = (first / STAGE + split * per_split) * STAGE;
    const int stop = min(start + per_split * STAGE, end);

    // Row r is token r / heads and head r % heads of the tile.
    const int heads = min(tiling.heads, op.group - first_head), rows = tokens * heads;
    auto query_head = [&](int row) { return head * op.group + first_head + row % heads; };
    auto query = [&](int row) {
        return u64(token + row / heads) * key_half.heads * op.group + query_head(row);
    };

    Staged &staged = *dynamic_shared<Staged>();
    const int warp = warp_id(), warp_row = warp / POSITION_WARPS * 16;
    const int warp_slot = warp % POSITION_WARPS * SLABS * SLAB;
    for (int row = warp; row < ceil_div(rows, 16) * 16; row += WARPS) {
        const float *q = op.q + query(row < rows ? row : 0) * key_half.size;
        auto value = [&](int i) { return row < rows && i < key_half.size ? q[i] : 0; };
        for (int i = lane_id(); i < KEY_RUNS * RUN / 2; i += 32)
            staged.q[row].chunks[i / 4].at[i % 4] = to_halves(value(2 * i), value(2 * i + 1));
    }

    Running running;
    const int positions[2] = {own + (warp_row + lane_id() / 4) / heads,
                              own + (warp_row + 8 + lane_id() / 4) / heads};
    ROLLED
    for (int stage = start; stage < stop; stage += STAGE) {
        ROLLED
        for (int slot = warp * SLAB; slot < STAGE; slot += WARPS * SLAB) {
            int at = stage + slot, from = first - at, to = end - at;
            if (int next = at + STAGE; next < stop) {
                const Cache &cache = op.source(own, next);
                int page = max(cache.page(sequence, next), 0);
                prefetch_slab(cache.halves[0], page, head, next % PAGE);
                prefetch_slab(cache.halves[1], page, head, next % PAGE);
            }
            const Cache &cache = op.source(own, at);
            int page = from < SLAB && to > 0 ? max(cache.page(sequence, at), 0) : 0;
            stage_slab(staged.keys + slot, cache.halves[0], page, head, at % PAGE, 0, from, to);
            stage_slab(staged.values + slot, cache.halves[1], page, head, at % PAGE,
                       value_part * VALUE_RUNS, from, to);
        }
        finish_copies();
        if (int at = stage + warp_slot; warp_row < rows && at < end)
            running.add(staged.q + warp_row, staged.keys + warp_slot, staged.values + warp_slot,
                        {positions[0] - at, positions[1] - at}, op.window, op.scale * LOG2_E);
        __syncthreads();
    }

    Partial *results = dynamic_shared<Partial>();
    running.store(results + 16 * warp);
    __syncthreads();

    auto finish = [&](Merged merged, int row, int quad) {
        if (op.sinks) merged.add({}, op.sinks[query_head(row)] * LOG2_E, 1);
        int column = value_part * VALUES + 4 * quad;
        float *y = op.y + query(row) * value_half.size + column, inverse = 1 / merged.total;
        UNROLL
        for (int i = 0; i < 4; i++)
            if (column + i < value_half.size) y[i] = merged.sum.at[i] * inverse;
    };
    auto partials = [&](int row) {
        return static_cast<Partial *>(tiling.partials) +
               (query(row) * tiling.value_parts + value_part) * tiling.splits;
    };
    for (int i = threadIdx.x; i < rows * (VALUES / 4); i += THREADS) {
        int row = i / (VALUES / 4), quad = i % (VALUES / 4);
        Merged merged;
        UNROLL
        for (int w = 0; w < POSITION_WARPS; w++)
            merged.add(results[(row / 16 * POSITION_WARPS + w) * 16 + row % 16], quad);
        if (splits == 1) {
            finish(merged, row, quad);
            continue;
        }
        Partial &partial = partials(row)[split];
        partial.sums[quad] = merged.sum;
        if (quad == 0) partial.peak = merged.peak, partial.total = merged.total;
    }
    if (splits == 1) return;

    int *arrivals = tiling.arrivals + blockIdx.x / tiling.splits;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        arrived = atomicAdd(arrivals, 1) + 1;
        __threadfence();
    }
    __syncthreads();
    if (arrived < splits) return;
    if (threadIdx.x == 0) *arrivals = 0;
    for (int i = threadIdx.x; i < rows * (VALUES / 4); i += THREADS) {
        int row = i / (VALUES / 4), quad = i % (VALUES / 4);
        const Partial *all = partials(row);
        Merged merged;
        UNROLL_BY(4)
        for (int s = 0; s < splits; s++) merged.add(all[s], quad);
        finish(merged, row, quad);
    }
}

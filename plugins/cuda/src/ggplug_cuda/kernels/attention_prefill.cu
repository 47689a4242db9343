// Flash attention on tensor cores, for keys of KEY_RUNS runs and VALUE_RUNS runs of each value.
//
// A tile is adjacent tokens at consecutive positions of one sequence, times query heads that share
// a cache head, with 16 rows for each of the WARPS warps. Every token has blocks, and those of a
// token that does not start a tile leave. A block unpacks SLABS slabs of 16 positions at a time
// into shared memory, as f16.
#include "attention.cuh"

constexpr int STAGE = SLABS * SLAB, LEAST_STAGES = 2, QUERY_RUNS = KEY_RUNS + LATENT_RUNS;

// One more chunk keeps the rows of an 8 × 8 matrix in different banks.
template <int RUNS> struct Row {
    Words<4> chunks[4 * RUNS + 1];
};

struct Staged {
    Row<QUERY_RUNS> q[16 * WARPS], keys[STAGE];
    Row<VALUE_RUNS> values[STAGE];
};

// The warp unpacks one slab. Slots outside [from, to) may never have been written, and become
// zeros. It fills RUNS runs of each row, from the run AT.
template <int RUNS, int AT = 0, int ROW_RUNS>
INLINE void stage_slab(Row<ROW_RUNS> *rows, const Half &half, int page, int head, int slot,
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
                start_copy(&rows[row].chunks[4 * AT + chunk],
                           chunks + (wanted ? row * 4 * half.runs() + chunk : 0), wanted);
            }
        } else {
            UNROLL_BY(2)
            for (int i = lane_id(); i < SLAB * RUNS; i += 32) {
                int row = i % SLAB, run = i / SLAB;
                Words<16> halves = {};
                if (row >= from && row < to && run < runs)
                    halves = as_halves<F>(half.load<F>(page, head, slot + row, first_run + run));
                reinterpret_cast<Words<16> &>(rows[row].chunks[4 * (AT + run)]) = halves;
            }
        }
    });
}

// A warp's online softmax. Lane 4g + t has rows g and g + 8.
struct Running {
    float sums[COLUMNS / 8][4] = {}, peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {};

    // `ages` are the last positions of the lane's rows, less that of the first key, and `lengths`
    // count the positions that they read. `factors` turn their products into scores in base 2.
    INLINE void add(const Row<QUERY_RUNS> *q, const Row<QUERY_RUNS> *keys,
                    const Row<VALUE_RUNS> *values, const int (&ages)[2], const int (&lengths)[2],
                    const float (&factors)[2]) {
        const int lane = lane_id();
        float scores[2 * SLABS][4] = {};
        u32 a[4], b[4];
        UNROLL_BY(4)
        for (int chunk = 0; chunk < 4 * QUERY_RUNS; chunk += 2) {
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
                score = age < u32(lengths[r]) ? score * factors[r] : minus_infinity();
                peak = max(peak, score);
            }
            peak = warp_max<4>(peak);
            float fade = fast_exp2(peaks[r] - peak);
            peaks[r] = peak;
            totals[r] *= fade;
            UNROLL
            for (int i = 0; i < 4 * SLABS; i++) {
                float &score = scores[i / 2][2 * r + i % 2];
                score = fast_exp2(score - peak);
                totals[r] += score;
            }
            UNROLL
            for (int i = 0; i < COLUMNS / 4; i++) sums[i / 2][2 * r + i % 2] *= fade;
        }
        UNROLL
        for (int s = 0; s < SLABS; s++) {
            UNROLL
            for (int i = 0; i < 4; i++) {
                const float *shares = scores[2 * s + i / 2] + i % 2 * 2;
                a[i] = to_halves(shares[0], shares[1]);
            }
            UNROLL
            for (int chunk = 0; chunk < COLUMNS / 8; chunk += 2) {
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
            for (int i = 0; i < COLUMNS / 4; i++) {
                int column = i / 2 * 8 + lane_id() % 4 * 2 + i % 2;
                row.sums[column / 4].at[column % 4] = sums[i / 2][2 * r + i % 2];
            }
        }
    }
};

// The warp brings its 16 rows of the tile's `rows`, and multiplies `factors` by the `f16_scale` of
// the lane's two.
INLINE void stage_queries(Row<QUERY_RUNS> *q, const Tile &tile, int rows, float (&factors)[2]) {
    auto stage = [&](int row, int quad, float factor) {
        const u64 query = tile.query(min(16 * warp_id() + row, rows - 1));
        const Quad x = tile.query_quad(query, quad, quad < 8 * KEY_RUNS, 8 * KEY_RUNS);
        reinterpret_cast<Words<2> *>(q + row)[quad] = scaled_halves(x, factor);
        return largest_size(x);
    };
    float largest = 0;
    UNROLL_BY(8)
    for (int i = lane_id(); i < 16 * QUERY_RUNS * 8; i += 32)
        largest = max(largest, stage(i / (QUERY_RUNS * 8), i % (QUERY_RUNS * 8), 1));
    if (f16_scale(warp_max(largest)) == 1) return;

    __syncwarp();
    ROLLED
    for (int row = 0; row < 16; row++) {
        largest = 0;
        for (int i = lane_id(); i < QUERY_RUNS * 8; i += 32)
            largest = max(largest, stage(row, i, 1));
        const float scale = f16_scale(warp_max(largest));
        for (int i = lane_id(); i < QUERY_RUNS * 8; i += 32) stage(row, i, inverse_scale(scale));
        UNROLL
        for (int r = 0; r < 2; r++)
            if (row == 8 * r + lane_id() / 4) factors[r] *= scale;
    }
}

// The tokens in the tile that starts at `token`, or 0 if none does. No token of a tile starts or
// stops reading before the one above it, so the tile's two ends bound all that it reads.
INLINE int tile_length(const Attention &op, int token, int limit) {
    auto continues = [&](int t) {
        if (t == 0 || t >= op.rows.live() || op.sequence(t) != op.sequence(t - 1) ||
            op.position(t) != op.position(t - 1) + 1 || op.position(t) % limit == 0)
            return false;
        if (!op.spans && !op.last_positions) return true;
        const Reach above = op.reach(t - 1), own = op.reach(t);
        // Texts stay apart, or one's NaN would reach the other through a share of zero.
        return own.first >= above.first && own.last >= above.last && own.first <= above.last &&
               (!op.caches[1].pages || own.last / PAGE == above.last / PAGE);
    };
    u64 continuing = __ballot_sync(ALL_LANES, continues(token + lane_id()));
    if (token >= op.rows.live() || continuing & 1) return 0;
    if (limit > 32)
        continuing |= u64(__ballot_sync(ALL_LANES, continues(token + 32 + lane_id()))) << 32;
    return __ffsll(~(continuing >> 1));
}

KERNEL(32 * WARPS, 1)
void attention_prefill(IN_PLACE Attention op, IN_PLACE Tiling tiling) {
    release_next_kernel();
    Tile tile(op, tiling);
    const int tokens = tile_length(op, tile.token, tiling.tokens);
    if (!tokens || !tile.share(tokens, STAGE, LEAST_STAGES)) return leave();
    wait_for_inputs();

    Staged &staged = *dynamic_shared<Staged>();
    const int warp = warp_id(), rows = tokens * tile.heads;
    const float factor = op.scale * LOG2_E * (op.scales ? op.scales[0] : 1);
    float factors[2] = {factor, factor};
    stage_queries(staged.q + 16 * warp, tile, rows, factors);

    Running running;
    int lasts[2], lengths[2];
    UNROLL
    for (int r = 0; r < 2; r++) {
        const int row = min(16 * warp + 8 * r + lane_id() / 4, rows - 1);
        const Reach reach = op.reach(tile.token + row / tile.heads);
        lasts[r] = reach.last, lengths[r] = reach.last + 1 - reach.first;
    }
    ROLLED
    for (int stage = tile.start; stage < tile.stop; stage += STAGE) {
        ROLLED
        for (int slot = warp * SLAB; slot < STAGE; slot += WARPS * SLAB) {
            const int at = stage + slot, from = tile.first - at, to = tile.end - at;
            const Cache &cache = op.source(tile.last, at);
            const int page = from < SLAB && to > 0 ? max(cache.page(tile.sequence, at), 0) : 0;
            stage_slab<KEY_RUNS>(staged.keys + slot, cache.halves[0], page, tile.head, at % PAGE, 0,
                                 from, to);
            if constexpr (LATENT_RUNS > 0)
                stage_slab<LATENT_RUNS, KEY_RUNS>(staged.keys + slot, cache.halves[1], page,
                                                  tile.head, at % PAGE, 0, from, to);
            stage_slab<VALUE_RUNS>(staged.values + slot, cache.halves[1], page, tile.head,
                                   at % PAGE, tile.value_part * VALUE_RUNS, from, to);
        }
        commit_copies();
        finish_copies();
        if (16 * warp < rows)
            running.add(staged.q + 16 * warp, staged.keys, staged.values,
                        {lasts[0] - stage, lasts[1] - stage}, lengths, factors);
        __syncthreads();
    }

    Partial *results = dynamic_shared<Partial>();
    running.store(results + 16 * warp);
    __syncthreads();
    tile.finish<1>(results, rows, 0);
}

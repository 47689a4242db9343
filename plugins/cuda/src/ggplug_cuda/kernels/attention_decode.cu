// Attention for one token a block, with keys of type KEYS and values of type VALUES. They go
// from memory to registers, and are the 16 rows of each product. Its 8 columns are query heads.
//
// The warps take slabs of 16 positions in turn. Of each four runs of a head, lane 4g + t has run t
// at positions g and g + 8. The queries' values are put in the same order.
//
// With MAX_RUNS, the step has one token, and this launch is its cache write too. No block reads
// what another writes. Each transforms its own queries, and the one whose split has the token's
// position first stores its head's key and value where it will read them. If that is the recent
// cache, further blocks after the last split write the quantized one.
#include "attention.cuh"
#ifdef MAX_RUNS
#include "heads.cuh"
#endif

constexpr int STAGE = WARPS * SLAB;
constexpr int KEY_STEPS = (KEY_RUNS + 3) / 4, VALUE_STEPS = VALUE_RUNS / 4;
constexpr int LATENT_STEPS = (LATENT_RUNS + 3) / 4, QUERY_STEPS = KEY_STEPS + LATENT_STEPS;

// Of both positions.
template <class F> struct Runs {
    typename F::Raw raw[2];

    INLINE Runs(const Half &half, int page, int head, const int (&slots)[2], int run) {
        // A run past the head's end meets zeros in the query, or gives columns that are dropped.
        run = min(run + lane_id() % 4, half.runs() - 1);
        UNROLL
        for (int i = 0; i < 2; i++) raw[i] = half.load<F>(page, head, slots[i], run);
    }

    // Calls `use` with each eighth of the runs, as the first operand of a product.
    template <class Use> INLINE void each(Use use) const {
        const auto first = F::unpack(raw[0]), second = F::unpack(raw[1]);
        UNROLL
        for (int i = 0; i < 8; i++) {
            const Words<2> low = F::halves(first, i), high = F::halves(second, i);
            use(i, Words<4>{{low.at[0], high.at[0], low.at[1], high.at[1]}});
        }
    }
};

// A warp's online softmax. Lane 4g + t has the queries of head g, and the sums of heads 2t and
// 2t + 1. sums[s][i] is values 4i + g % 2 and that + 2, of run 4s + g / 2.
struct Running {
    Words<2> q[QUERY_STEPS][8];
    float sums[VALUE_STEPS][8][4] = {}, peaks[2] = {NO_PEAK, NO_PEAK}, totals[2] = {};
    // What turns the products into scores in base 2.
    float factors[2];

    // `quad(i)` gives this lane's i-th quad of its head.
    template <class Load> INLINE void load_queries(const Tile &tile, Load quad) {
        auto load = [&](float factor) {
            float largest = 0;
            UNROLL
            for (int i = 0; i < 8 * QUERY_STEPS; i++) {
                const Quad x = quad(i);
                q[i / 8][i % 8] = scaled_halves(x, factor);
                largest = max(largest, largest_size(x));
            }
            return largest;
        };
        const float scale = f16_scale(warp_max<4>(load(1)));
        if (scale != 1) load(inverse_scale(scale));
        UNROLL
        for (int h = 0; h < 2; h++) {
            const int holder = 4 * (lane_id() % 4 * 2 + h);
            factors[h] =
                __shfl_xor_sync(ALL_LANES, scale, lane_id() ^ holder) * tile.op.scale * LOG2_E;
        }
    }

    template <class K, class V>
    INLINE void add(const Tile &tile, const Cache &cache, int page, int at) {
        // A slot that is not visible may never have been written, so a neighbour stands in for it.
        int slots[2];
        bool is_visible[2];
        UNROLL
        for (int i = 0; i < 2; i++) {
            const int position = at + 8 * i + lane_id() / 4;
            const int nearest = min(max(position, tile.first), tile.last);
            slots[i] = u32(nearest) % PAGE, is_visible[i] = nearest == position;
        }
        auto values = [&](int step) {
            return Runs<V>(cache.halves[1], page, tile.head, slots,
                           tile.value_part * VALUE_RUNS + 4 * step);
        };
        const Runs<V> first_values = values(0);

        float scores[2][4] = {};
        UNROLL
        for (int s = 0; s < KEY_STEPS; s++)
            Runs<K>(cache.halves[0], page, tile.head, slots, 4 * s).each([&](int i, Words<4> a) {
                multiply_f16(scores[i % 2], a.at, q[s][i].at[0], q[s][i].at[1]);
            });
        UNROLL
        for (int s = KEY_STEPS; s < QUERY_STEPS; s++)
            Runs<V>(cache.halves[1], page, tile.head, slots, 4 * (s - KEY_STEPS))
                .each([&](int i, Words<4> a) {
                    multiply_f16(scores[i % 2], a.at, q[s][i].at[0], q[s][i].at[1]);
                });

        float shares[2][2], fades[2];
        UNROLL
        for (int h = 0; h < 2; h++) {
            float peak = peaks[h];
            UNROLL
            for (int i = 0; i < 2; i++) {
                float score = (scores[0][2 * i + h] + scores[1][2 * i + h]) * factors[h];
                shares[i][h] = is_visible[i] ? score : minus_infinity();
                peak = max(peak, shares[i][h]);
            }
            UNROLL
            for (int i = 4; i < 32; i *= 2) peak = max(peak, __shfl_xor_sync(ALL_LANES, peak, i));
            fades[h] = fast_exp2(peaks[h] - peak), peaks[h] = peak;
            UNROLL
            for (int i = 0; i < 2; i++) shares[i][h] = fast_exp2(shares[i][h] - peak);
            totals[h] = totals[h] * fades[h] + shares[0][h] + shares[1][h];
        }

        const u32 b0 = transposed(to_halves(shares[0][0], shares[0][1]));
        const u32 b1 = transposed(to_halves(shares[1][0], shares[1][1]));
        UNROLL
        for (int s = 0; s < VALUE_STEPS; s++)
            (s ? values(s) : first_values).each([&](int i, Words<4> m) {
                const u32 a[4] = {transposed(m.at[0]), transposed(m.at[2]), transposed(m.at[1]),
                                  transposed(m.at[3])};
                UNROLL
                for (int j = 0; j < 4; j++) sums[s][i][j] *= fades[j % 2];
                multiply_f16(sums[s][i], a, b0, b1);
            });
    }

    INLINE void store(Partial *rows, int heads) const {
        const int g = lane_id() / 4;
        UNROLL
        for (int h = 0; h < 2; h++) {
            float total = totals[h];
            UNROLL
            for (int i = 4; i < 32; i *= 2) total += __shfl_xor_sync(ALL_LANES, total, i);
            const int head = lane_id() % 4 * 2 + h;
            if (head >= heads) continue;
            if (g == 0) rows[head].peak = peaks[h], rows[head].total = total;
            UNROLL
            for (int i = 0; i < 16 * VALUE_STEPS; i++)
                rows[head].sums[i / 16 * 32 + g / 2 * 8 + i / 2 % 8].at[i % 2 * 2 + g % 2] =
                    sums[i / 16][i / 2 % 8][i % 2 * 2 + h];
        }
    }
};

#ifdef MAX_RUNS
#define AND_WRITE , IN_PLACE Write write
static_assert(WARPS == HEADS);

// The i-th quad of each lane. The gap spreads a head's quads over the banks.
using Queries = Quad[33];

// Waits for the inputs, and does the block's share of the write.
INLINE void write_own_heads(const Write &write, const Tile &tile, Queries *queries) {
    const Cache &cache = tile.op.caches[HAS_RECENT];
    const int position = tile.op.position(0), slot = position % PAGE;
    const bool is_own = tile.start <= position && position < tile.stop;
    const int page = is_own ? cache.page(tile.sequence, position) : -1;
    Angle *angles = dynamic_shared<Angle>();
    write.prepare(QUERY, position, angles);
    write.touch_norm(KEY);
    __syncthreads();

    wait_for_inputs();
    ROLLED
    for (int row = uniform_warp_id(); row < tile.heads + 2 * (page >= 0); row += WARPS) {
        const int which = max(row + KEY - tile.heads, int(QUERY));
        const int head = which == QUERY ? tile.query_head(row) : tile.head;
        const Head x = write.transformed(which, 0, head, angles);
        if (which == QUERY) {
            UNROLL
            for (int s = 0; s < KEY_STEPS; s++)
                queries[8 * s + lane_id() % 8][4 * row + lane_id() / 8] = x.quads[s];
            if (tile.split == 0) write.store_query(0, head, x);
        } else if constexpr (HAS_RECENT) {
            store_head<F16>(cache.halves[which - KEY], page, head, slot, x);
        } else if (which == KEY) {
            store_head<KEYS>(cache.halves[0], page, head, slot, x);
        } else {
            store_head<VALUES>(cache.halves[1], page, head, slot, x);
        }
    }
    __syncthreads();
}
#else
#define AND_WRITE
#endif

KERNEL(32 * WARPS, BLOCKS)
void attention_decode(IN_PLACE Attention op, IN_PLACE Tiling tiling AND_WRITE) {
    release_next_kernel();
    Tile tile(op, tiling);
#ifdef MAX_RUNS
    // They are zero already, and the compiler saves their registers if it knows.
    tile.token = tile.value_part = tile.first_head = 0;
#endif
    if (tile.token >= op.rows.live()) return leave();
#if defined(MAX_RUNS) && HAS_RECENT
    if (const int block = blockIdx.x - tiling.splits * write.sources[KEY].heads; block >= 0)
        return write.run_block(0, KEY, block,
                               [](int half, auto use) { half ? use(VALUES{}) : use(KEYS{}); });
#endif
    if (!tile.share(1, STAGE, LEAST_STAGES)) return leave();

    auto is_recent = [&](int at) { return HAS_RECENT && at / PAGE == tile.last / PAGE; };
    auto find = [&](int at) {
        return at < tile.stop ? max(op.caches[is_recent(at)].page(tile.sequence, at), 0) : 0;
    };
    auto ask = [&](int at, int page) {
        if (lane_id() || at >= tile.stop || is_recent(at)) return;
        op.caches[0].halves[0].prefetch<KEYS>(page, tile.head, at % PAGE, SLAB);
        op.caches[0].halves[1].prefetch<VALUES>(page, tile.head, at % PAGE, SLAB);
    };
    const int warp = uniform_warp_id();
    int at = tile.start + warp * SLAB;
    if (at + SLAB <= tile.first) at += STAGE;
    int page = find(at), next = find(at + STAGE);
    ask(at, page);
    // The loop has no registers to spare for what only the end needs.
    __shared__ Work parked;
    if (threadIdx.x == 0) parked = tile;
    Partial *results = dynamic_shared<Partial>();
    auto row = [&] { return min(lane_id() / 4, tile.heads - 1); };
#ifdef MAX_RUNS
    Queries *queries = reinterpret_cast<Queries *>(results + WARPS * tiling.heads);
    write_own_heads(write, tile, queries);
    auto quad = [&](int i) { return queries[i][4 * row() + lane_id() % 4]; };
#else
    __syncthreads();
    wait_for_inputs();
    const u64 query = tile.query(row());
    auto quad = [&](int i) {
        return tile.query_quad(query, i / 8 * 32 + lane_id() % 4 * 8 + i % 8, i < 8 * KEY_STEPS,
                               32 * KEY_STEPS);
    };
#endif
    Running running;
    running.load_queries(tile, quad);
    ROLLED
    for (; at < tile.stop && !is_recent(at); at += STAGE) {
        const int later = find(at + 2 * STAGE);
        ask(at + STAGE, next);
        running.add<KEYS, VALUES>(tile, op.caches[0], page, at);
        page = next, next = later;
    }
    // The recent page is the last one, and a warp has at most one slab of it.
    static_assert(PAGE <= STAGE);
    if (HAS_RECENT && at < tile.stop) running.add<F16, F16>(tile, op.caches[1], page, at);

    running.store(results + warp * tiling.heads, parked.heads);
    __syncthreads();
    Tile(op, tiling, parked).finish<WARPS>(results, parked.heads, tiling.heads);
}

// A tile of a matrix of type FORMAT or OTHER_FORMAT times up to TOKENS tokens, on tensor cores in
// f16. The weights go from memory to registers, and are unpacked there.
//
// A warp owns eight pairs of rows. In a step of four runs, lane 4g + t has run t of both rows of
// pair g, and `prepare` has put the tokens' values in the same order. The tokens pass through a
// ring of STAGES steps in shared memory.
//
// The width may be split between blocks, and the last of them to finish adds their sums.
#include "linear.cuh"

constexpr int THREADS = 32 * WARPS, COLUMNS = TOKENS / 8;
// wgmma may still be reading the step before, when the next copies start.
constexpr int STEPS_AHEAD = STAGES - 1 - WGMMA;

using Chunk = Words<4>;
using Sums = float[COLUMNS][4];

// Half of a step. Chunk i of token n is in place i ^ n % 8, which keeps a matrix's rows in
// different banks, and is what wgmma expects.
struct Panel {
    Chunk chunks[TOKENS][8];
};

// Brings steps of tokens to shared memory, STEPS_AHEAD before they are used.
struct Ring {
    Panel panels[STAGES][2];
    u64 signals[STAGES];

    INLINE void open() {
#if __CUDA_ARCH__ >= 900
        for (int i = 0; threadIdx.x == 0 && i < STAGES; i++) init_signal(signals + i);
#endif
    }

    INLINE void ask(const Panel *from, u32 step, int steps) {
        Panel *to = panels[step % STAGES];
#if __CUDA_ARCH__ >= 900
        if (threadIdx.x == 0 && step < steps)
            copy_bulk(to, from + 2 * step, 2 * sizeof(Panel), signals + step % STAGES);
#else
        UNROLL
        for (int i = 0; i < 16 * TOKENS; i += THREADS)
            if (step < steps)
                start_copy(reinterpret_cast<Chunk *>(to) + i + threadIdx.x,
                           reinterpret_cast<const Chunk *>(from + 2 * step) + i + threadIdx.x,
                           true);
        commit_copies();
#endif
    }

    // The block waits for one step, and asks for a later one.
    INLINE void advance(const Panel *from, u32 step, int steps) {
#if __CUDA_ARCH__ >= 900
        __syncthreads();
        ask(from, step + STEPS_AHEAD, steps);
        await_signal(signals + step % STAGES, step / STAGES);
#else
        finish_copies<STEPS_AHEAD - 1>();
        ask(from, step + STEPS_AHEAD, steps);
#endif
    }
};

struct Tiling {
    // As [tile][step][half].
    const Panel *prepared;
    // What `prepare` divided each token by.
    const float *scales;
    const Group *groups;
    const int *order;
    int tiles, splits;
    Quad *partials;
    int *arrivals;
};

template <class F> INLINE void multiply(Sums &sums, u32 (&a)[4][4], const Panel &panel, int count) {
#if WGMMA
    UNROLL
    for (int i = 0; i < 16; i++) pin(a[i / 4][i % 4]);
    wgmma_begin();
    const u64 columns = wgmma_columns(&panel);
    UNROLL
    for (int k = 0; k < 4; k++) {
        if constexpr (TOKENS == 32) wgmma_32(sums, a[k], columns + 2 * k);
        UNROLL
        for (int n = 0; n < TOKENS / 64; n++)
            wgmma_64(sums + 8 * n, a[k], columns + 512 * n + 2 * k);
    }
    wgmma_commit();
    // F16 needs no unpacking, so the next weights go straight to these same registers.
    wgmma_wait<IS_F16<F> ? 0 : 1>();
#else
    UNROLL
    for (int n = 0; n < COLUMNS; n++) {
        if (n > 0 && 8 * n >= count) break;
        UNROLL
        for (int k = 0; k < 4; k += 2) {
            u32 b[4];
            const int token = lane_id() % 8;
            load_matrices(b, &panel.chunks[8 * n + token][(2 * k + lane_id() / 8) ^ token]);
            multiply_f16(sums[n], a[k], b[0], b[1]);
            multiply_f16(sums[n], a[k + 1], b[2], b[3]);
        }
    }
#endif
}

// Before the first product and after the last.
INLINE void settle(Sums &sums) {
#if WGMMA
    wgmma_wait<0>();
    UNROLL
    for (int i = 0; i < 4 * COLUMNS; i++) pin(sums[i / 4][i % 4]);
    wgmma_begin();
#endif
}

// Of sums[n][i] and sums[n][2 + i], which are the two sides of the lane's pair.
INLINE int own_token(int n, int i) { return 8 * n + lane_id() % 4 * 2 + i; }

struct Share {
    const Projection &p;
    Group group;
    int tile, pair, runs, first_step, steps;
};

template <class F> INLINE void accumulate(Sums &sums, const Share &own, const Tiling &tiling) {
    const Projection &p = own.p;
    const int lane = lane_id(), runs = own.runs;
    const u32 first_row = own.group.expert * p.rows;
    const u32 starts[2] = {(first_row + p.row(own.pair, 0)) * runs,
                           (first_row + p.row(own.pair, 1)) * runs};
    // DEPTH steps are loaded together, since a wait for one of a warp's loads is a wait for all.
    struct Batch {
        typename F::Raw raw[DEPTH][2];
    } next;
    auto fetch = [&](int first) {
        UNROLL
        for (int i = 0; i < 2 * DEPTH; i++) {
            // Past the row's end, the tokens are zeros.
            const int step = own.first_step + min(first + i / 2, own.steps - 1);
            const u32 index = starts[i % 2] + min(4 * step + lane % 4, runs - 1);
            next.raw[i / 2][i % 2] = F::load(p.matrices[i % 2], index, index / 8);
        }
    };
    Ring &ring = *dynamic_shared<Ring>();
    ring.open();
    fetch(0);

    wait_for_inputs();
    const Panel *x = tiling.prepared + 2 * (u64(own.tile) * ceil_div(runs, 4) + own.first_step);
    UNROLL
    for (int step = 0; step < STEPS_AHEAD; step++) ring.ask(x, step, own.steps);
    settle(sums);

    ROLLED
    for (int first = 0; first < own.steps; first += DEPTH) {
        const Batch batch = next;
        if (DEPTH > 1 && first + DEPTH < own.steps) fetch(first + DEPTH);
        UNROLL
        for (int d = 0; d < DEPTH; d++) {
            const int step = first + d;
            if (step >= own.steps) break;
            const decltype(F::unpack(batch.raw[0][0])) rows[2] = {F::unpack(batch.raw[d][0]),
                                                                  F::unpack(batch.raw[d][1])};
            UNROLL
            for (int half = 0; half < 2; half++) {
                u32 a[4][4];
                UNROLL
                for (int i = 0; i < 16; i++)
                    a[i / 4][i % 4] = F::halves(rows[i % 2], 4 * half + i / 4).at[i / 2 % 2];
                // Many tokens leave no registers for a second batch, until this one is unpacked.
                if (DEPTH == 1 && half == 1) fetch(step + 1);
                if (half == 0) ring.advance(x, step, own.steps);
                multiply<F>(sums, a, ring.panels[u32(step) % STAGES][half], own.group.count);
            }
        }
    }
    settle(sums);
}

KERNEL(THREADS, BLOCKS)
void f16_tile(IN_PLACE Linear linear, IN_PLACE Tiling tiling) {
    release_next_kernel();
    // Blocks that read the same weights are neighbours, so that the cache serves all but one.
    const int tile = blockIdx.x % tiling.tiles, split = blockIdx.x / tiling.tiles % tiling.splits;
    const int block = blockIdx.x / tiling.tiles / tiling.splits;
    const Group group = linear.group(tiling.groups, tile, TOKENS);
    if (group.count <= 0) return leave();

    const Projection &p = linear.projection(block);
    const int pair = (block - p.first_block) * 8 * WARPS + threadIdx.x / 4;
    const int runs = ceil_div(linear.input.width, RUN), steps = ceil_div(runs, 4);
    const int first_step = split * steps / tiling.splits;
    const Share own = {
        p, group, tile, pair, runs, first_step, (split + 1) * steps / tiling.splits - first_step};

    Sums sums = {};
#ifdef OTHER_FORMAT
    if (p.has_other_format)
        accumulate<OTHER_FORMAT>(sums, own, tiling);
    else
#endif
        accumulate<FORMAT>(sums, own, tiling);

    if (tiling.splits > 1) {
        auto partials = [&](u64 writer) {
            return tiling.partials + writer * COLUMNS * THREADS + threadIdx.x;
        };
        UNROLL
        for (int n = 0; n < COLUMNS; n++)
            partials(blockIdx.x)[n * THREADS] = {{sums[n][0], sums[n][1], sums[n][2], sums[n][3]}};
        if (!arrives_last(tiling.arrivals + block * tiling.tiles + tile, tiling.splits)) return;
        UNROLL
        for (int i = 0; i < 4 * COLUMNS; i++) sums[i / 4][i % 4] = 0;
        // In one order, so that the result does not depend on which block came last.
        UNROLL_BY(COLUMNS > 4 ? 1 : 8 / COLUMNS)
        for (int s = 0; s < tiling.splits; s++) {
            const Quad *parts = partials((block * tiling.splits + s) * tiling.tiles + tile);
            UNROLL
            for (int n = 0; n < COLUMNS; n++) {
                const Quad part = parts[n * THREADS];
                UNROLL
                for (int i = 0; i < 4; i++) sums[n][i] += part.at[i];
            }
        }
    }
    if (pair >= p.pairs()) return;
    // The scales of tokens past the group's count are junk, as their sums are.
    auto *scales = reinterpret_cast<const Words<2> *>(tiling.scales + tile * TOKENS);
    UNROLL
    for (int n = 0; n < COLUMNS; n++) {
        const Words<2> two = scales[own_token(n, 0) / 2];
        UNROLL
        for (int i = 0; i < 4; i++) sums[n][i] *= __uint_as_float(two.at[i % 2]);
    }
    const Projection out = p;
    constexpr int BATCH = COLUMNS < 4 ? COLUMNS : 4;
    UNROLL
    for (int first = 0; first < COLUMNS; first += BATCH) {
        // Loads are not moved past stores, so a batch of them goes first. Experts have only biases,
        // so the order of their tokens does not matter here.
        UNROLL
        for (int i = 4 * first; i < 4 * (first + BATCH); i++) {
            const int token = tile * TOKENS + min(own_token(i / 4, i % 2), group.count - 1);
            sums[i / 4][i % 4] += out.addend(token, group.expert, pair, i / 2 % 2);
        }
        UNROLL
        for (int i = 2 * first; i < 2 * (first + BATCH); i++) {
            const int token = own_token(i / 2, i % 2), place = tile * TOKENS + token;
            if (token < group.count)
                out.finish(tiling.order ? tiling.order[place] : place, pair, sums[i / 2][i % 2],
                           sums[i / 2][2 + i % 2]);
        }
    }
}

// A tile of a quantized matrix of type FORMAT times a tile of tokens, on tensor cores in int8.
// `prepare` has rounded the tokens.
//
// A block of eight warps owns 128 rows and 64 tokens. It unpacks STEP runs of each into shared
// memory, as [run][row], while the next weights are on their way to registers. A warp owns 32 rows
// × 32 tokens.
#include "linear.cuh"

constexpr int THREADS = 256, ROW_WARPS = 4, ROWS = 32 * ROW_WARPS, TOKENS = 64;
constexpr int ROW_LOADS = 2, STEP = ROW_LOADS * THREADS / ROWS;
// The 16-byte chunks of a run. An odd number keeps neighbours in different banks.
constexpr int CHUNKS = 3;
constexpr int TOKEN_THREADS = THREADS / TOKENS, TOKEN_LOADS = STEP * CHUNKS / TOKEN_THREADS;

// On a multiprocessor. Turing's shared memory holds one, and so do the registers with four
// scalings.
constexpr int BLOCKS = __CUDA_ARCH__ < 800 || (FORMAT::HAS_HALVES && FORMAT::HAS_OFFSET) ? 1 : 2;

using Chunk = Words<4>;

struct Slot {
    Chunk chunks[CHUNKS];
};

struct Staged {
    Slot weights[STEP][ROWS + 1], tokens[STEP][TOKENS + 1];
};

struct Results {
    float at[TOKENS][ROWS + 4];
};

using Sums = float[2][4][4];

template <class F> INLINE void stage_weights(Slot &slot, const typename F::Raw &raw) {
    Codes codes = F::unpack(raw);
    if constexpr (F::BIAS != 0) {
        // Subtracts the bias from each byte, with no borrow between them.
        UNROLL
        for (u32 &four : codes.bytes.at) four = (four + (128 - F::BIAS) * 0x01010101) ^ 0x80808080;
    }
    reinterpret_cast<Codes &>(slot) = codes;
}

template <class F>
INLINE void add_int8(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1, const Quad (&scalings)[2],
                     const Quad (&token_scales)[2]) {
    // Sums that start at the bits of 1.5 × 2²³ become floats by one subtraction.
    constexpr int ORIGIN = 0x4B400000;
    UNROLL
    for (int half = 0; half < 1 + F::HAS_HALVES; half++) {
        int c[4] = {ORIGIN, ORIGIN, ORIGIN, ORIGIN};
        if constexpr (F::HAS_HALVES)
            multiply_int8_half(c, a[2 * half], a[2 * half + 1], half ? b1 : b0);
        else
            multiply_int8(c, a, b0, b1);
        UNROLL
        for (int i = 0; i < 4; i++) {
            // The last chunk of a `Codes`, and of an `Int8Run`.
            const float *w = scalings[i / 2].at, *x = token_scales[i % 2].at;
            sums[i] += (__uint_as_float(c[i]) - 12582912) * w[half] * x[0];
            if constexpr (F::HAS_OFFSET) sums[i] += w[2 + half] * x[F::HAS_HALVES ? 2 + half : 1];
        }
    }
}

// One run of a warp's 32 rows and `count` tokens.
template <class F>
INLINE void multiply(Sums &sums, const Slot *rows, const Slot *tokens, int count) {
    const int lane = lane_id();
    auto scales = [](const Slot &slot) { return reinterpret_cast<const Quad &>(slot.chunks[2]); };
    u32 a[2][4], b[4];
    Quad scalings[2][2];
    UNROLL
    for (int m = 0; m < 2; m++) {
        load_matrices(a[m], &rows[16 * m + lane % 16].chunks[lane / 16]);
        UNROLL
        for (int i = 0; i < 2; i++) scalings[m][i] = scales(rows[16 * m + 8 * i + lane / 4]);
    }
    UNROLL
    for (int n = 0; n < 4; n++) {
        if (8 * n >= count) break;
        if (n % 2 == 0)
            load_matrices(b, &tokens[8 * (n + lane / 16) + lane % 8].chunks[lane / 8 % 2]);
        const Slot *own = tokens + 8 * n + lane % 4 * 2;
        const Quad token_scales[2] = {scales(own[0]), scales(own[1])};
        UNROLL
        for (int m = 0; m < 2; m++)
            add_int8<F>(sums[m][n], a[m], b[n % 2 * 2], b[n % 2 * 2 + 1], scalings[m],
                        token_scales);
    }
}

KERNEL(THREADS, BLOCKS)
void int8_tile(IN_PLACE Linear linear, const Chunk *prepared, const Group *groups, const int *order,
               int tiles) {
    release_next_kernel();
    // As in f16_tiles.cu, blocks that read the same weights are neighbours.
    const int block = blockIdx.x / tiles, start = blockIdx.x % tiles * TOKENS;
    const Group group = linear.group(groups, blockIdx.x % tiles, TOKENS);
    if (group.count <= 0) return leave();

    const Projection &p = linear.projection(block);
    const int runs = ceil_div(linear.input.width, RUN);
    const int first_pair = (block - p.first_block) * (ROWS / 2);
    const int own_row = threadIdx.x / STEP, own_run = threadIdx.x % STEP;
    const int own_token = threadIdx.x / TOKEN_THREADS, own_chunk = threadIdx.x % TOKEN_THREADS;
    const bool has_token = own_token < group.count;
    if (has_token) prepared += u64(start + own_token) * runs * CHUNKS;

    FORMAT::Raw raw[ROW_LOADS] = {};
    auto fetch = [&](int first_run) {
        UNROLL
        for (int i = 0; i < ROW_LOADS; i++) {
            int pair = first_pair + (own_row + i * (THREADS / STEP)) / 2, run = first_run + own_run;
            u32 index = (group.expert * p.rows + p.row(pair, own_row % 2)) * runs + run;
            if (run < runs) raw[i] = FORMAT::load(p.matrices[own_row % 2], index, index / 8);
        }
    };

    Staged &staged = *dynamic_shared<Staged>();
    const int warp_row = warp_id() % ROW_WARPS * 32, warp_token = warp_id() / ROW_WARPS * 32;
    Sums sums = {};
    fetch(0);
    wait_for_inputs();
    ROLLED
    for (int first_run = 0; first_run < runs; first_run += STEP) {
        UNROLL
        for (int i = 0; i < TOKEN_LOADS; i++) {
            int chunk = own_chunk + i * TOKEN_THREADS, at = first_run * CHUNKS + chunk;
            bool wanted = has_token && at < runs * CHUNKS;
            start_copy(&staged.tokens[chunk / CHUNKS][own_token].chunks[chunk % CHUNKS],
                       prepared + (wanted ? at : 0), wanted);
        }
        UNROLL
        for (int i = 0; i < ROW_LOADS; i++)
            stage_weights<FORMAT>(staged.weights[own_run][own_row + i * (THREADS / STEP)], raw[i]);
        fetch(first_run + STEP);
        commit_copies();
        finish_copies();
        ROLLED
        for (int r = 0; r < min(STEP, runs - first_run); r++)
            multiply<FORMAT>(sums, staged.weights[r] + warp_row, staged.tokens[r] + warp_token,
                             group.count - warp_token);
        __syncthreads();
    }

    Results &results = *dynamic_shared<Results>();
    UNROLL
    for (int i = 0; i < 32; i++) {
        int m = i / 16, n = i / 4 % 4, token = warp_token + 8 * n + lane_id() % 4 * 2 + i % 2;
        int row = warp_row + 16 * m + i / 2 % 2 * 8 + lane_id() / 4;
        results.at[token][row] = sums[m][n][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < group.count * (ROWS / 2); i += THREADS) {
        int t = i / (ROWS / 2), within = i % (ROWS / 2), pair = first_pair + within;
        if (pair >= p.pairs()) continue;
        const int row = order ? order[start + t] : start + t;
        p.finish(row, pair, results.at[t][2 * within] + p.addend(row, group.expert, pair, 0),
                 results.at[t][2 * within + 1] + p.addend(row, group.expert, pair, 1));
    }
}

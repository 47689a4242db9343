// A tile of a matrix of type FORMAT times a tile of tokens, on tensor cores: in int8 if INT8 is
// set, else in f16. `prepare` has rounded the tokens.
//
// A block of eight warps owns 32 × ROW_WARPS rows and 32 × TOKEN_WARPS tokens. It unpacks STEP runs
// of each into shared memory, as [run][row], while the next weights are on their way to
// registers. A warp owns 32 rows × 32 tokens. Where that leaves warps over, they divide the runs of
// a step.
#include "linear.cuh"

constexpr int THREADS = 256;
constexpr int ROWS = 32 * ROW_WARPS, TOKENS = 32 * TOKEN_WARPS;
constexpr int DEPTH_WARPS = 8 / (ROW_WARPS * TOKEN_WARPS);
constexpr int ROW_LOADS = INT8 ? 2 : 1, STEP = ROW_LOADS * THREADS / ROWS;
// A run of a token is this many 16-byte chunks, and a run in shared memory has an odd number.
constexpr int CHUNKS = INT8 ? 3 : 4, STRIDE = CHUNKS | 1;
constexpr int TOKEN_THREADS = THREADS / TOKENS, TOKEN_LOADS = STEP * CHUNKS / TOKEN_THREADS;

// On a multiprocessor. Turing's shared memory holds one.
constexpr int BLOCKS = __CUDA_ARCH__ >= 800 ? 2 : 1;

using Chunk = Words<4>;

struct Slot {
    Chunk chunks[STRIDE];
};

struct Staged {
    Slot weights[STEP][ROWS + 1], tokens[STEP][TOKENS + 1];
};

struct Results {
    float at[DEPTH_WARPS][TOKENS][ROWS + 4];
};

using Sums = float[2][4][4];

template <class F> INLINE void stage_weights(Slot &slot, const typename F::Raw &raw) {
    if constexpr (INT8) {
        Codes codes = F::unpack(raw);
        if constexpr (F::BIAS != 0) {
            // Subtracts the bias from each byte, with no borrow between them.
            UNROLL
            for (u32 &four : codes.bytes.at)
                four = (four + (128 - F::BIAS) * 0x01010101) ^ 0x80808080;
        }
        reinterpret_cast<Codes &>(slot) = codes;
    } else {
        reinterpret_cast<Words<16> &>(slot) = as_halves<F>(raw);
    }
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
    UNROLL
    for (int chunk = 0; chunk < (INT8 ? 2 : 4); chunk += 2) {
        u32 a[2][4], b[4];
        Quad scalings[2][2];
        UNROLL
        for (int m = 0; m < 2; m++) {
            load_matrices(a[m], &rows[16 * m + lane % 16].chunks[chunk + lane / 16]);
            UNROLL
            for (int i = 0; i < 2 * INT8; i++)
                scalings[m][i] = scales(rows[16 * m + 8 * i + lane / 4]);
        }
        UNROLL
        for (int n = 0; n < 4; n++) {
            if (8 * n >= count) break;
            if (n % 2 == 0)
                load_matrices(b,
                              &tokens[8 * (n + lane / 16) + lane % 8].chunks[chunk + lane / 8 % 2]);
            u32 b0 = b[n % 2 * 2], b1 = b[n % 2 * 2 + 1];
            if constexpr (INT8) {
                const Slot *own = tokens + 8 * n + lane % 4 * 2;
                Quad token_scales[2] = {scales(own[0]), scales(own[1])};
                UNROLL
                for (int m = 0; m < 2; m++)
                    add_int8<F>(sums[m][n], a[m], b0, b1, scalings[m], token_scales);
            } else {
                UNROLL
                for (int m = 0; m < 2; m++) multiply_f16(sums[m][n], a[m], b0, b1);
            }
        }
    }
}

// With experts, each tile of tokens is one of `groups`.
KERNEL(THREADS, BLOCKS)
void tile(IN_PLACE Linear linear, const Chunk *prepared, const Group *groups, const int *order,
          int tiles) {
    release_next_kernel();
    if (groups) wait_for_inputs();
    // Blocks that read the same weights are neighbours, so that the cache serves all but one.
    const int block = blockIdx.x / tiles, start = blockIdx.x % tiles * TOKENS;
    Group group = {0, start, min(linear.live() - start, TOKENS)};
    if (groups) group = groups[blockIdx.x % tiles];
    if (group.count <= 0) return wait_for_inputs();
    auto output_row = [&](int t) { return groups ? order[group.start + t] : group.start + t; };

    const Projection &p = linear.projection(block);
    const int runs = ceil_div(linear.input.width, RUN);
    const int first_pair = (block - p.first_block) * (ROWS / 2);
    const int own_row = threadIdx.x / STEP, own_run = threadIdx.x % STEP;
    const int own_token = threadIdx.x / TOKEN_THREADS, own_chunk = threadIdx.x % TOKEN_THREADS;
    const bool has_token = own_token < group.count;
    if (has_token) prepared += u64(output_row(own_token) / linear.experts.sharing) * runs * CHUNKS;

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
    const int warp = warp_id(), depth = warp / (ROW_WARPS * TOKEN_WARPS);
    const int warp_row = warp % ROW_WARPS * 32, warp_token = warp / ROW_WARPS % TOKEN_WARPS * 32;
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
        finish_copies();
        ROLLED
        for (int r = depth; r < min(STEP, runs - first_run); r += DEPTH_WARPS)
            multiply<FORMAT>(sums, staged.weights[r] + warp_row, staged.tokens[r] + warp_token,
                             group.count - warp_token);
        __syncthreads();
    }

    Results &results = *dynamic_shared<Results>();
    UNROLL
    for (int i = 0; i < 32; i++) {
        int m = i / 16, n = i / 4 % 4, token = warp_token + 8 * n + lane_id() % 4 * 2 + i % 2;
        int row = warp_row + 16 * m + i / 2 % 2 * 8 + lane_id() / 4;
        results.at[depth][token][row] = sums[m][n][i % 4];
    }
    __syncthreads();
    for (int i = threadIdx.x; i < group.count * (ROWS / 2); i += THREADS) {
        int t = i / (ROWS / 2), within = i % (ROWS / 2), pair = first_pair + within;
        if (pair >= p.pairs()) continue;
        int row = output_row(t);
        float first = p.addend(row, group.expert, pair, 0);
        float second = p.addend(row, group.expert, pair, 1);
        UNROLL
        for (int d = 0; d < DEPTH_WARPS; d++) {
            first += results.at[d][t][2 * within];
            second += results.at[d][t][2 * within + 1];
        }
        p.finish(row, pair, first, second);
    }
}

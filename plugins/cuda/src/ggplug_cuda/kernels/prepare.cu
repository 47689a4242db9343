// What comes before a batch's matrix products: rounding its rows, and sorting them by expert.
#include "linear.cuh"

enum Form { AS_INT8, AS_F16, AS_F32, AS_DEALT };

constexpr int THREADS = 256, BATCH = 4, PIECE = THREADS * BATCH;
constexpr bool IS_HALVED = FORM == AS_F16 || FORM == AS_DEALT;

// A block norms and rounds a piece of one row, which is padded to `quads`. With experts, the rows
// are the places in `order`. In f16, `scales` gets each row's `f16_scale`.
KERNEL(THREADS)
void prepare(Rows rows, Input input, const int *order, int sharing, int quads, int tile_tokens,
             void *y, float *scales) {
    __shared__ float partials[2][THREADS / 32];
    release_next_kernel();
    const int pieces = ceil_div(quads, PIECE), to = blockIdx.x / pieces;
    if (!order && to >= rows.live()) return leave();
    touch_norm(input);
    wait_for_inputs();
    if (order && order[to] < 0) return;
    const int row = order ? order[to] / sharing : to;
    const float *x = input.x + u64(row) * input.width;
    auto load = [&](const float *from, int i) {
        return load_quad(from, i, input.width, input.width % 4 == 0);
    };
    float squares = 0, largest = 0;
    for (int start = threadIdx.x; start < quads && (input.norm || IS_HALVED); start += PIECE) {
        UNROLL
        for (int b = 0; b < BATCH; b++) {
            Quad values = load(x, start + b * THREADS), norm = {{1, 1, 1, 1}};
            if (IS_HALVED && input.norm) norm = load(input.norm, start + b * THREADS);
            UNROLL
            for (int j = 0; j < 4; j++) {
                squares += values.at[j] * values.at[j];
                values.at[j] *= norm.at[j];
            }
            largest = max(largest, largest_size(values));
        }
    }
    float factor = 1;
    if (input.norm) factor = inverse_rms(block_sum(squares, partials[0]), input.width, input.eps);
    if constexpr (IS_HALVED) {
        const float scale = f16_scale(factor * block_max(largest, partials[1]));
        if (blockIdx.x % pieces == 0 && threadIdx.x == 0) scales[to] = scale;
        factor *= inverse_scale(scale);
    }
    const int first = blockIdx.x % pieces * PIECE, stop = min(first + PIECE, quads);
    auto stage = [&](auto start) {
        stage_row<THREADS, BATCH / QUADS<decltype(start)>>(input, row, factor, first, stop, start);
    };
    const int token = to % tile_tokens;
    if constexpr (FORM == AS_INT8) stage(static_cast<Int8Run *>(y) + u64(to) * quads / 8);
    if constexpr (FORM == AS_F16) stage(static_cast<Words<2> *>(y) + u64(to) * quads);
    if constexpr (FORM == AS_F32) stage(static_cast<Quad *>(y) + u64(to) * quads);
    if constexpr (FORM == AS_DEALT)
        stage(Dealt{static_cast<u32 *>(y) + u64(to - token) * quads * 2, token, tile_tokens});
}

// One block makes a counting sort of the choices, and cuts each expert's into groups of at most
// `size`. The rest of the `capacity` groups are left empty.
KERNEL(256)
void group_by_expert(Rows rows, Experts experts, int size, int capacity, Group *groups,
                     int *order) {
    begin_kernel();
    int *counts = dynamic_shared<int>(), *starts = counts + experts.count;
    int choices = rows.live() * experts.choices;
    auto expert_of = [&](int i) { return rows.checked(experts.ids[i], experts.count); };
    for (int e = threadIdx.x; e < experts.count; e += blockDim.x) counts[e] = 0;
    for (int i = threadIdx.x; i < capacity; i += blockDim.x) groups[i] = {};
    for (int i = threadIdx.x; i < capacity * size; i += blockDim.x) order[i] = -1;
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += blockDim.x) atomicAdd(&counts[expert_of(i)], 1);
    __syncthreads();
    for (int e = threadIdx.x; e < experts.count; e += blockDim.x) {
        int group = 0;
        for (int earlier = 0; earlier < e; earlier++) group += ceil_div(counts[earlier], size);
        starts[e] = group * size;
        for (int i = 0; i < counts[e]; i += size) groups[group++] = {e, min(counts[e] - i, size)};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += blockDim.x)
        order[atomicAdd(&starts[expert_of(i)], 1)] = i;
}

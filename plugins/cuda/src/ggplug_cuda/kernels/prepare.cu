// What comes before a batch's matrix products: rounding its rows, and sorting them by expert.
#include "linear.cuh"

enum Form { AS_INT8, AS_F16, AS_F32 };

// A block norms one row, and stores it padded to whole runs. A token has `per_token` rows.
KERNEL(256)
void prepare(Rows rows, Input input, int per_token, int form, void *y) {
    __shared__ float partials[8];
    begin_kernel();
    int row = blockIdx.x;
    if (row >= rows.live() * per_token) return;
    float factor = 1;
    if (input.norm) {
        const float *x = input.x + u64(row) * input.width;
        float squares = 0;
        for (int i = threadIdx.x; i < input.width; i += blockDim.x) squares += x[i] * x[i];
        factor = inverse_rms(block_sum(squares, partials), input.width, input.eps);
    }
    u64 run = u64(row) * ceil_div(input.width, RUN);
    if (form == AS_INT8) stage_row(input, row, factor, static_cast<Int8Run *>(y) + run);
    if (form == AS_F16) stage_row(input, row, factor, static_cast<Words<2> *>(y) + 8 * run);
    if (form == AS_F32) stage_row(input, row, factor, static_cast<Quad *>(y) + 8 * run);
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
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += blockDim.x) atomicAdd(&counts[expert_of(i)], 1);
    __syncthreads();
    for (int e = threadIdx.x; e < experts.count; e += blockDim.x) {
        int start = 0, group = 0;
        for (int earlier = 0; earlier < e; earlier++) {
            start += counts[earlier];
            group += ceil_div(counts[earlier], size);
        }
        starts[e] = start;
        for (int i = 0; i < counts[e]; i += size)
            groups[group++] = {e, start + i, min(counts[e] - i, size)};
    }
    __syncthreads();
    for (int i = threadIdx.x; i < choices; i += blockDim.x)
        order[atomicAdd(&starts[expert_of(i)], 1)] = i;
}

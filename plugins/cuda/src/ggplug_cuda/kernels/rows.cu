// Ops that need neither a matrix nor state. Unless a kernel says otherwise, a thread owns one value
// of the result.
#include "common.cuh"

struct Place {
    u64 index, row;
    int column;
    bool is_live;
};

INLINE Place begin_value(const Rows &rows, int width) {
    begin_kernel();
    u64 index = thread_id(), row = index / width;
    return {index, row, int(index - row * width), row < rows.live()};
}

KERNEL(256)
void add(Rows rows, int width, const float *x, const float *addend, int stride, float *y) {
    Place at = begin_value(rows, width);
    if (at.is_live) y[at.index] = x[at.index] + addend[at.row * stride + at.column];
}

KERNEL(256)
void mul(Rows rows, int width, const float *x, const float *factor, int stride, float *y) {
    Place at = begin_value(rows, width);
    if (at.is_live) y[at.index] = x[at.index] * factor[at.row * stride + at.column];
}

KERNEL(256)
void scale(Rows rows, int width, const float *x, float factor, float cap, float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    float value = factor * x[at.index];
    y[at.index] = cap ? cap * tanhf(value / cap) : value;
}

KERNEL(256)
void glu(Rows rows, int width, const float *gate, int gate_width, const float *up, int activation,
         float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    y[at.index] = gated(activation, gate[gate_width == 1 ? at.row : at.index], up[at.index]);
}

KERNEL(256)
void gelu(Rows rows, int width, const float *x, int exact, float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    const float value = x[at.index];
    y[at.index] = exact ? 0.5f * value * erfcf(-0.70710678119f * value) : gated(GELU, value, 1);
}

KERNEL(256)
void clamp_values(Rows rows, int width, const float *x, float low, float high, float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    // Comparisons, since min and max would drop a NaN.
    const float value = x[at.index];
    y[at.index] = value < low ? low : value > high ? high : value;
}

// A row has `count` positions.
KERNEL(256)
void axial_rope(Rows rows, int width, const float *x, const int *positions, int count,
                const float *frequencies, const float *axes, int pairs, int size, int gap,
                float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    float value = x[at.index];
    if (const int j = at.column % size; j < 2 * pairs) {
        const int pair = j / (2 * gap) * gap + j % gap;
        const int position = positions[at.row * count + rows.checked(int(axes[pair]), count)];
        const Angle angle = angle_of(position * frequencies[pair]);
        value =
            value * angle.cos + (j / gap % 2 ? x[at.index - gap] : -x[at.index + gap]) * angle.sin;
    }
    y[at.index] = value;
}

KERNEL(256)
void gather(Rows rows, int width, const float *x, Rows x_rows, const int *picked, float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    y[at.index] = x[u64(rows.checked(picked[at.row], x_rows.live())) * width + at.column];
}

KERNEL(256)
void slice(Rows rows, int width, const float *x, int run, int start, int size, float *y) {
    Place at = begin_value(rows, width);
    if (at.is_live) y[at.index] = x[at.index / size * run + start + at.column % size];
}

KERNEL(256)
void weighted_sum(Rows rows, int width, const float *x, const float *shares, int k, float *y) {
    Place at = begin_value(rows, width);
    if (!at.is_live) return;
    float sum = 0;
    for (u64 i = at.row * k; i < (at.row + 1) * k; i++) sum += shares[i] * x[i * width + at.column];
    y[at.index] = sum;
}

// A block owns one run of `size` values, of which a row has `runs`.
KERNEL(1024)
void rms_norm(Rows rows, int runs, int size, const float *x, const float *weight, float eps,
              float *y) {
    __shared__ float partials[32];
    begin_kernel();
    if (blockIdx.x / runs >= rows.live()) return;
    x += u64(blockIdx.x) * size;
    y += u64(blockIdx.x) * size;
    float squares = 0;
    for (int i = threadIdx.x; i < size; i += blockDim.x) squares += x[i] * x[i];
    float factor = inverse_rms(block_sum(squares, partials), size, eps);
    for (int i = threadIdx.x; i < size; i += blockDim.x) y[i] = x[i] * factor * weight[i];
}

// A block owns a row.
KERNEL(1024)
void layer_norm(Rows rows, int size, const float *x, const float *weight, const float *bias,
                float eps, float *y) {
    __shared__ float partials[2][32];
    begin_kernel();
    if (blockIdx.x >= rows.live()) return;
    x += u64(blockIdx.x) * size;
    y += u64(blockIdx.x) * size;
    float sum = 0, squares = 0;
    for (int i = threadIdx.x; i < size; i += blockDim.x) sum += x[i];
    const float mean = block_sum(sum, partials[0]) / size;
    for (int i = threadIdx.x; i < size; i += blockDim.x) squares += (x[i] - mean) * (x[i] - mean);
    const float factor = inverse_rms(block_sum(squares, partials[1]), size, eps);
    for (int i = threadIdx.x; i < size; i += blockDim.x)
        y[i] = (x[i] - mean) * factor * weight[i] + bias[i];
}

// A block owns 32 columns of one span, whose rows its warps take in turn.
KERNEL(256)
void span_mean(Rows rows, int width, const float *x, Rows x_rows, const int *spans, float *y) {
    __shared__ float sums[8][32];
    begin_kernel();
    const int tiles = ceil_div(width, 32), row = blockIdx.x / tiles;
    const int column = blockIdx.x % tiles * 32 + lane_id();
    if (row >= rows.live()) return;
    const Span span = x_rows.span(spans, row);
    float sum = 0;
    for (int i = span.start + warp_id(); i < span.stop && column < width; i += 8)
        sum += x[u64(i) * width + column];
    sums[warp_id()][lane_id()] = sum;
    __syncthreads();
    if (warp_id() || column >= width) return;
    for (int warp = 1; warp < 8; warp++) sum += sums[warp][lane_id()];
    y[u64(row) * width + column] = sum / (span.stop - span.start);
}

// cuBLAS has added `addend` to the products of rows that `prepare` divided by `scales`. A block
// owns a row, and nearly always finds nothing to do.
KERNEL(256)
void rescale(Rows rows, int width, const float *scales, const float *addend, int stride, float *y) {
    begin_kernel();
    if (blockIdx.x >= rows.live() || scales[blockIdx.x] == 1) return;
    y += u64(blockIdx.x) * width;
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
        const float added = addend ? addend[u64(blockIdx.x) * stride + i] : 0;
        y[i] = (y[i] - added) * scales[blockIdx.x] + added;
    }
}

struct Copies {
    struct {
        u32 *target;
        const u32 *source;
        u64 bytes;
    } each[16];
};

// A block makes one copy, to or from pinned memory.
KERNEL(256)
void copy_each(IN_PLACE Copies copies) {
    wait_for_inputs();
    const auto &copy = copies.each[blockIdx.x];
    u32 words[16];
    UNROLL
    for (int i = 0; i < 16; i++)
        if (u32 at = 256 * i + threadIdx.x; 4 * at < copy.bytes) words[i] = copy.source[at];
    UNROLL
    for (int i = 0; i < 16; i++)
        if (u32 at = 256 * i + threadIdx.x; 4 * at < copy.bytes) copy.target[at] = words[i];
}

// Ops on dense f32 rows. A task is one row.
#include "../vector/vector.h"

static bool all_below(const int32_t *indices, int count, int64_t limit) {
    for (int i = 0; i < count; i++)
        if (indices[i] < 0 || indices[i] >= limit) return false;
    return true;
}

INLINE float sum_squares(const float *x, int count) {
    vfloat squares = {0};
    for (int i = 0; i < count; i += LANES) {
        vfloat values = load_some(x + i, count - i);
        squares = vfma(values, values, squares);
    }
    return sum_lanes(squares);
}

static void rms_norm(const float *x, const float *weight, float eps, int count, float *y) {
    float scale = 1 / sqrtf(sum_squares(x, count) / count + eps);
    for (int i = 0; i < count; i++) y[i] = x[i] * scale * weight[i];
}

static void norm_row(const void *context, int64_t row, int thread) {
    const Norm *op = context;
    for (int64_t i = row * op->width; i < (row + 1) * op->width; i += op->run)
        rms_norm(op->x + i, op->weight, op->eps, op->run, op->y + i);
}

static bool norm(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Norm *)arguments)->rows, norm_row, arguments);
    return true;
}

// The second pass also sums what is left after centring, which is the first mean's rounding error.
static void layer_norm_row(const void *context, int64_t row, int thread) {
    const LayerNorm *op = context;
    int width = op->width, whole = width / LANES * LANES;
    const float *x = op->x + row * width, *weight = op->weight, *bias = op->bias;
    float *y = op->y + row * width;
    vfloat sums = {0}, rests = {0}, squares = {0};
    for (int i = 0; i < width; i += LANES) sums += load_some(x + i, width - i);
    float mean = sum_lanes(sums) / width;
    for (int i = 0; i < whole; i += LANES) {
        vfloat centred = load(x + i) - mean;
        rests += centred;
        squares = vfma(centred, centred, squares);
    }
    float rest = sum_lanes(rests), square = sum_lanes(squares);
    for (int i = whole; i < width; i++)
        rest += x[i] - mean, square += (x[i] - mean) * (x[i] - mean);
    rest /= width;
    float scale = 1 / sqrtf(MAX(square / width - rest * rest, 0) + op->eps);
    for (int i = 0; i < width; i++) y[i] = (x[i] - mean - rest) * scale * weight[i] + bias[i];
}

static bool layer_norm(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const LayerNorm *)arguments)->rows, layer_norm_row, arguments);
    return true;
}

static void slice_row(const void *context, int64_t row, int thread) {
    const Slice *op = context;
    for (int64_t run = row * op->runs; run < (row + 1) * op->runs; run++)
        memcpy(op->y + run * op->size, op->x + run * op->run + op->start, op->size * sizeof(float));
}

static bool slice(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Slice *)arguments)->rows, slice_row, arguments);
    return true;
}

// The butterflies between the lanes of a vector, in runs of `size`.
INLINE vfloat mix_lanes(vfloat x, int size) {
    UNROLL
    for (int level = 0; 1 << level < LANES; level++) {
        vfloat signs = {0};
        UNROLL
        for (int i = 0; i < LANES; i++) signs[i] = i >> level & 1 ? -1 : 1;
        if (1 << level < size) x = vfma(x, signs, swap_lanes(x, 1 << level));
    }
    return x;
}

static void hadamard_row(const void *context, int64_t row, int thread) {
    const Hadamard *op = context;
    int size = op->size, count = ceil_div(size, LANES);
    float scale = 1 / sqrtf(size);
    for (int64_t at = row * op->width, end = at + op->width; at < end; at += count * LANES) {
        vfloat x[MAX_HADAMARD / LANES];
        for (int i = 0; i < count; i++)
            x[i] = mix_lanes(load_some(op->x + at + i * LANES, end - at), size);
        for (int distance = 1; distance < count; distance *= 2)
            for (int i = 0; i < count; i = (i + distance + 1) & ~distance) {
                vfloat first = x[i], second = x[i + distance];
                x[i] = first + second;
                x[i + distance] = first - second;
            }
        for (int i = 0; i < count; i++) store_some(op->y + at + i * LANES, x[i] * scale, end - at);
    }
}

static bool hadamard(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Hadamard *)arguments)->rows, hadamard_row, arguments);
    return true;
}

static void gather_row(const void *context, int64_t row, int thread) {
    const Gather *op = context;
    size_t width = op->width;
    memcpy(op->y + row * width, op->x + op->ids[row] * width, width * sizeof(float));
}

static bool gather(Pool *pool, const void *arguments) {
    const Gather *op = arguments;
    if (!all_below(op->ids, *op->rows, *op->x_rows)) return false;
    parallel_for(pool, *op->rows, gather_row, op);
    return true;
}

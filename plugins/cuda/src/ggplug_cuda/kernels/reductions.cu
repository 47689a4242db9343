// Reductions over a row. A block owns one chunk of a row, with 16 values in each thread. A wider
// row is reduced to a narrower one, which the next launch reads.
#include "common.cuh"

constexpr int THREADS = 256, EACH = 16, CHUNK = THREADS * EACH, MAX_CHOSEN = 1024;

KERNEL(THREADS)
void log_sum_exp(Rows rows, int width, const float *x, float *y) {
    __shared__ float peaks[THREADS / 32], partials[THREADS / 32];
    begin_kernel();
    int chunks = ceil_div(width, CHUNK), row = blockIdx.x / chunks;
    if (row >= rows.live()) return;
    float values[EACH], peak = minus_infinity(), sum = 0;
    UNROLL
    for (int j = 0; j < EACH; j++) {
        int i = blockIdx.x % chunks * CHUNK + j * THREADS + threadIdx.x;
        values[j] = i < width ? x[u64(row) * width + i] : minus_infinity();
        peak = max(peak, values[j]);
    }
    peak = warp_max(peak);
    if (lane_id() == 0) peaks[warp_id()] = peak;
    __syncthreads();
    for (float other : peaks) peak = max(peak, other);
    // A chunk that is masked throughout must give −∞, not NaN.
    if (peak == minus_infinity()) peak = 0;
    UNROLL
    for (float value : values) sum += expf(value - peak);
    sum = block_sum(sum, partials);
    if (threadIdx.x == 0) y[blockIdx.x] = peak + logf(sum);
}

// Keys sort as the values do, and the lower id wins a tie. No key is 0, which stands for none.
INLINE u64 key_of(float value, int id) {
    u32 bits = value == 0 ? 0 : __float_as_uint(value);
    return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~u32(id);
}

INLINE int rank_of(u64 key, const u64 *keys, int count) {
    int rank = 0;
    UNROLL_BY(16)
    for (int i = 0; i < count; i++) rank += keys[i] > key;
    return rank;
}

// Reads `width` keys of each row from `earlier`, or else makes them from x. Writes each chunk's k
// largest to `later`, or else as values and ids.
KERNEL(THREADS)
void top_k(Rows rows, int width, const u64 *earlier, u64 *later, const float *x, int x_width, int k,
           float *values, int *ids) {
    __shared__ u64 maxima[THREADS], candidates[CHUNK], threshold;
    __shared__ int count;
    begin_kernel();
    int chunks = ceil_div(width, CHUNK), row = blockIdx.x / chunks;
    if (row >= rows.live()) return;
    x += u64(row) * x_width;
    u64 keys[EACH] = {}, largest = 0;
    // With no branch between the loads, they overlap.
    auto fill = [&](auto key_at) {
        UNROLL
        for (int j = 0; j < EACH; j++) {
            const int i = blockIdx.x % chunks * CHUNK + j * THREADS + threadIdx.x;
            keys[j] = key_at(min(i, width - 1)) * (i < width);
            if (keys[j] > largest) largest = keys[j];
        }
    };
    if (earlier)
        fill([&](int i) { return earlier[u64(row) * width + i]; });
    else
        fill([&](int i) { return key_of(x[i], i); });
    maxima[threadIdx.x] = largest;
    if (threadIdx.x == 0) threshold = 1, count = 0;
    __syncthreads();
    // The k-th largest of the threads' maxima rules out all but a few more than k keys.
    if (width > THREADS && largest && rank_of(largest, maxima, THREADS) == k - 1)
        threshold = largest;
    __syncthreads();
    UNROLL
    for (u64 key : keys)
        if (key >= threshold) candidates[atomicAdd(&count, 1)] = key;
    __syncthreads();
    for (int i = threadIdx.x; i < max(count, k); i += THREADS) {
        u64 key = i < count ? candidates[i] : 0;
        int rank = i < count ? rank_of(key, candidates, count) : i;
        u64 to = u64(blockIdx.x) * k + rank;
        if (rank >= k) continue;
        if (later) {
            later[to] = key;
        } else {
            ids[to] = ~u32(key);
            values[to] = x[~u32(key)];
        }
    }
}

struct Router {
    const float *scales, *bias;
    int width, k, groups, used_groups, sigmoid, normalized;
};

// A block routes one row, of at most CHUNK values. Each is ranked by counting the better ones.
KERNEL(THREADS)
void route(Rows rows, Router op, const float *x, float *shares, int *ids) {
    __shared__ u64 keys[CHUNK];
    __shared__ float marks[THREADS], partials[3][THREADS / 32];
    __shared__ int chosen[MAX_CHOSEN];
    begin_kernel();
    if (blockIdx.x >= rows.live()) return;
    x += u64(blockIdx.x) * op.width;
    const int thread = threadIdx.x, size = op.width / op.groups;
    float peak = minus_infinity(), total = 0, sum = 0;
    if (!op.sigmoid) {
        for (int i = thread; i < op.width; i += THREADS) peak = max(peak, x[i]);
        peak = block_max(peak, partials[0]);
        for (int i = thread; i < op.width; i += THREADS) total += expf(x[i] - peak);
        total = block_sum(total, partials[1]);
    }
    auto score = [&](int i) {
        return op.sigmoid ? 1 / (1 + expf(-x[i])) : expf(x[i] - peak) / total;
    };
    auto ranked = [&](int i) { return op.bias ? score(i) + op.bias[i] : x[i]; };
    for (int i = thread; i < op.width; i += THREADS) keys[i] = key_of(ranked(i), i);
    __syncthreads();
    if (op.groups > 1) {
        if (thread < op.groups) {
            u64 best = 0, second = 0;
            for (int i = thread * size; i < (thread + 1) * size; i++) {
                if (keys[i] > second) second = keys[i] > best ? best : keys[i];
                if (keys[i] > best) best = keys[i];
            }
            const int a = ~u32(best), b = ~u32(second);
            marks[thread] = !op.sigmoid ? ranked(a)
                            : op.bias   ? ranked(a) + ranked(b)
                                        : score(a) + score(b);
        }
        __syncthreads();
        for (int i = thread; i < op.width; i += THREADS) {
            int better = 0;
            for (int group = 0; group < op.groups; group++)
                better += key_of(marks[group], group) > key_of(marks[i / size], i / size);
            if (better >= op.used_groups) keys[i] = key_of(minus_infinity(), i);
        }
        __syncthreads();
    }
    for (int i = thread; i < op.width; i += THREADS) {
        const int rank = rank_of(keys[i], keys, op.width);
        if (rank < op.k) chosen[rank] = i, sum += score(i);
    }
    sum = block_sum(sum, partials[2]);
    sum = op.normalized ? sum + 1e-20f : 1;
    for (int i = thread; i < op.k; i += THREADS) {
        const int id = ids[u64(blockIdx.x) * op.k + i] = chosen[i];
        shares[u64(blockIdx.x) * op.k + i] = score(id) / sum * (op.scales ? op.scales[id] : 1);
    }
}

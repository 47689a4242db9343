// Draws a token in whole numbers, as the op defines it. A block owns a row. Each thread weighs one
// candidate, and the first thread then adds the weights up.
#include "common.cuh"

constexpr int CANDIDATES = 64;
constexpr u32 ONE = 1 << 30, UNTEMPERED = 1512775, LN_2 = 45426;

struct Rule {
    u32 top_k, reach, top_p, rate, number;
};

INLINE u32 share_of(u32 whole, u32 share) { return u64(whole) * share >> 30; }

INLINE int fixed(float logit) { return int(min(max(logit, -32767.0f), 32767.0f) * 65536); }

INLINE u32 weight(u32 gap, u32 rate) {
    const u64 exponent = u64(gap) * rate >> 22;
    if (exponent >> 14 > 24) return 0;
    u32 power = ONE;
    UNROLL
    for (u32 n = 6; n; n--) power = ONE - share_of(power, (exponent & 0x3FFF) * LN_2) / n;
    return power >> (6 + (exponent >> 14));
}

// How many of the first `count` weights it takes to reach a share of their sum, and `more`.
INLINE int needed(const u32 *weights, int count, u32 share, u32 more) {
    u32 total = 0, sum = weights[0];
    for (int i = 0; i < count; i++) total += weights[i];
    const u32 goal = share_of(total, share) + more;
    int taken = 1;
    while (taken < count && sum < goal) sum += weights[taken++];
    return taken;
}

KERNEL(CANDIDATES)
void sample(Rows rows, int width, const float *logits, const int *ids, const Rule *rules, int *y) {
    __shared__ u32 gaps[CANDIDATES], plain[CANDIDATES], tempered[CANDIDATES];
    begin_kernel();
    if (blockIdx.x >= rows.live()) return;
    const Rule rule = rules[blockIdx.x];
    const int count = min(max(int(rule.top_k), 1), width), own = threadIdx.x;
    logits += u64(blockIdx.x) * width;
    if (own < count) {
        const int best = fixed(logits[0]), logit = fixed(logits[own]);
        gaps[own] = logit < best ? u32(best) - u32(logit) : 0;
        plain[own] = weight(gaps[own], UNTEMPERED);
        tempered[own] = weight(gaps[own], rule.rate);
    }
    __syncthreads();
    if (own) return;
    int kept = 0;
    for (int i = 0; i < count; i++) kept += gaps[i] <= rule.reach;
    if (rule.top_p < ONE) kept = min(kept, needed(plain, count, rule.top_p, 0));
    y[blockIdx.x] = ids[u64(blockIdx.x) * width + needed(tempered, kept, rule.number, 1) - 1];
}

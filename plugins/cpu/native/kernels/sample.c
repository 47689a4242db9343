// Draws a token in whole numbers, as the op defines it. A row is too little work to share out.
#include "../vector/vector.h"

enum { MOST_CANDIDATES = 64, WHOLE_SHARE = 1 << 30, UNTEMPERED = 1512775, FIXED_LN_2 = 45426 };

typedef struct {
    int32_t top_k, reach, top_p, rate, number;
} SampleRule;

static int64_t fixed_logit(float logit) {
    return (logit > 32767 ? 32767 : logit > -32767 ? logit : -32767) * 65536;
}

static int64_t weight_of_gap(int64_t gap, int64_t rate) {
    int64_t exponent = gap * rate >> 22, power = WHOLE_SHARE;
    if (exponent >> 14 > 24) return 0;
    for (int n = 6; n; n--)
        power = WHOLE_SHARE - (power * (exponent & 0x3FFF) * FIXED_LN_2 >> 30) / n;
    return power >> (6 + (exponent >> 14));
}

// How many of the first `count` candidates it takes to reach a share of their weight, and `more`.
static int candidates_needed(const int64_t *gaps, int count, int rate, int share, int more) {
    int64_t sums[MOST_CANDIDATES], total = 0;
    for (int i = 0; i < count; i++) sums[i] = total += weight_of_gap(gaps[i], rate);
    int taken = 1;
    while (taken < count && sums[taken - 1] < (total * share >> 30) + more) taken++;
    return taken;
}

static bool sample(Pool *pool, const void *arguments) {
    const Sample *op = arguments;
    for (int64_t row = 0; row < *op->rows; row++) {
        const SampleRule rule = ((const SampleRule *)op->rules)[row];
        const float *logits = op->logits + row * op->width;
        if ((rule.reach | rule.top_p | rule.rate | rule.number) < 0) return false;
        int64_t gaps[MOST_CANDIDATES];
        int count = MIN(MAX(rule.top_k, 1), op->width), kept = 0;
        for (int i = 0; i < count; i++) {
            gaps[i] = MAX(fixed_logit(logits[0]) - fixed_logit(logits[i]), 0);
            kept += gaps[i] <= rule.reach;
        }
        if (rule.top_p < WHOLE_SHARE)
            kept = MIN(kept, candidates_needed(gaps, count, UNTEMPERED, rule.top_p, 0));
        int rank = candidates_needed(gaps, kept, rule.rate, rule.number, 1) - 1;
        op->y[row] = op->ids[row * op->width + rank];
    }
    return true;
}

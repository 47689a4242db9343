// A softmax that is computed in chunks of positions, and merged in order.
//
// Scores have been multiplied by log2(e), since a power of two takes fewer multiplications.
#include "../vector/vector.h"

// A row's softmax over some positions: the largest score, and Σ 2^(score − peak) times 1 and times
// the values. The first sum stays spread over the lanes until the end.
typedef struct {
    _Alignas(CACHE_LINE) vfloat totals;
    float peak;
    bool is_empty;
    _Alignas(CACHE_LINE) float sums[];
} Partial;

INLINE size_t partial_bytes(const Cache *cache) {
    return sizeof(Partial) + round_up(cache->value_size * sizeof(float), 2 * CACHE_LINE);
}

INLINE Partial *partial_at(const Cache *cache, uint8_t *partials, int64_t index) {
    return (Partial *)(partials + index * partial_bytes(cache));
}

// Of scores[from, to), hides those outside [start, end).
INLINE void mask(float *scores, int from, int to, int start, int end) {
    for (int i = from; i < MIN(start, to); i++) scores[i] = -INFINITY;
    for (int i = MAX(end, from); i < to; i++) scores[i] = -INFINITY;
}

// `count` is a multiple of LANES.
INLINE float peak_of(const float *scores, int count) {
    vfloat peaks = vsplat(-FLT_MAX);
    for (int i = 0; i < count; i += LANES) peaks = vmax(peaks, load(scores + i));
    return max_lanes(peaks);
}

// Turns scores into their shares.
INLINE void soften(float *scores, int count, Partial *partial) {
    vfloat peak = vsplat(partial->peak), totals = {0};
    for (int i = 0; i < count; i += LANES) {
        vfloat shares = vexp2(load(scores + i) - peak);
        store(scores + i, shares);
        totals += shares;
    }
    partial->totals = totals;
}

INLINE void merge(Partial *restrict into, const Partial *restrict next, int size) {
    if (next->is_empty) return;
    if (into->is_empty) {
        memcpy(into, next, sizeof *next + round_up(size, LANES) * sizeof(float));
        return;
    }
    vfloat old_peak = vsplat(into->peak), new_peak = vsplat(next->peak);
    vfloat peak = vmax(old_peak, new_peak);
    vfloat old_weight = vexp2(old_peak - peak), new_weight = vexp2(new_peak - peak);
    into->peak = peak[0];
    into->totals = vfma(into->totals, old_weight, next->totals * new_weight);
    for (int i = 0; i < size; i += LANES)
        store(into->sums + i,
              vfma(load(into->sums + i), old_weight, load(next->sums + i) * new_weight));
}

// The weighted mean of the values. A `sink` is a score with no value, or null.
INLINE void finish(const Partial *row, const float *sink, int size, float *y) {
    float total = sum_lanes(row->totals);
    if (sink) total += exp2f(*sink * LOG2_E - row->peak);
    float share = 1 / total;
    for (int i = 0; i < size; i += LANES) store_some(y + i, load(row->sums + i) * share, size - i);
}

// Recurrences on a matrix for each head, whose columns do not meet. A slot is
// [head][column][KEY_SIZE]. Eight lanes keep each column in their registers through all of a
// sequence's tokens. A block owns 16 columns of a head of a sequence.
#pragma once
#include "slots.cuh"

constexpr int COLUMN_LANES = 8, COLUMNS = 16, EACH = (KEY_SIZE + COLUMN_LANES - 1) / COLUMN_LANES;

// This lane's ith value of a vector of KEY_SIZE.
INLINE float element(const float *vector, int i) {
    int at = i * COLUMN_LANES + threadIdx.x % COLUMN_LANES;
    return at < KEY_SIZE ? vector[at] : 0;
}

INLINE float softplus(float x) { return max(x, 0.0f) + log1pf(expf(-fabsf(x))); }

// `advance(s, token, head, column)` updates this lane's part of a column, and returns its result.
template <class Advance>
INLINE void scan_columns(const Slots &slots, int heads, int head_size, float *y, Advance advance) {
    const int parts = ceil_div(head_size, COLUMNS), head = blockIdx.x / parts % heads;
    const int sequence = blockIdx.x / parts / heads, part = threadIdx.x % COLUMN_LANES;
    const int wanted_column = blockIdx.x % parts * COLUMNS + threadIdx.x / COLUMN_LANES;
    const bool is_wanted = wanted_column < head_size;
    const int column = head * head_size + (is_wanted ? wanted_column : 0);
    if (sequence >= slots.table_rows.live()) return;
    int last = -1, count = 0;
    for (int t = lane_id(); t < slots.rows.live(); t += 32)
        if (slots.rows.checked(slots.sequences[t], slots.table_rows.live()) == sequence)
            last = t, count++;
    const int end = warp_max(last) + 1, first = end - warp_sum(count);
    if (first == end) return;

    const float *past = is_wanted ? slots.past(first) : nullptr;
    float s[EACH];
    UNROLL
    for (int i = 0; i < EACH; i++) s[i] = past ? element(past + column * KEY_SIZE, i) : 0;
    auto store = [&](float *slot) {
        if (!is_wanted || !slot) return;
        UNROLL
        for (int i = 0; i < EACH; i++)
            if (int at = i * COLUMN_LANES + part; at < KEY_SIZE)
                slot[column * KEY_SIZE + at] = s[i];
    };
    for (int t = first; t < end; t++) {
        float result = advance(s, t, head, column);
        if (is_wanted && part == 0) y[u64(t) * heads * head_size + column] = result;
        store(slots.token_slot(t));
    }
    store(slots.slot(sequence, 1));
}

// A slot is [head][column][KEY_SIZE]. Columns of S do not meet, so eight lanes keep each in their
// registers through all of a sequence's tokens. A block owns 16 columns of a head of a sequence.
#include "slots.cuh"

struct Delta {
    const float *qkv, *alpha, *beta, *rate, *bias;
    float *y;
    int heads, key_heads, value_size;
    float eps;
};

constexpr int COLUMN_LANES = 8, COLUMNS = 16, EACH = (KEY_SIZE + COLUMN_LANES - 1) / COLUMN_LANES;

KERNEL(COLUMN_LANES *COLUMNS)
void gated_delta(Slots slots, Delta op) {
    begin_kernel();
    const int parts = ceil_div(op.value_size, COLUMNS), head = blockIdx.x / parts % op.heads;
    const int sequence = blockIdx.x / parts / op.heads, part = threadIdx.x % COLUMN_LANES;
    const int wanted_column = blockIdx.x % parts * COLUMNS + threadIdx.x / COLUMN_LANES;
    const bool is_wanted = wanted_column < op.value_size;
    const int column = head * op.value_size + (is_wanted ? wanted_column : 0);
    if (sequence >= slots.table_rows.live()) return;
    int last = -1, count = 0;
    for (int t = lane_id(); t < slots.rows.live(); t += 32)
        if (slots.rows.checked(slots.sequences[t], slots.table_rows.live()) == sequence)
            last = t, count++;
    const int end = warp_max(last) + 1, first = end - warp_sum(count);
    if (first == end) return;

    auto element = [&](const float *vector, int i) {
        int at = i * COLUMN_LANES + part;
        return at < KEY_SIZE ? vector[at] : 0;
    };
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

    const int keys = op.key_heads * KEY_SIZE, values = op.heads * op.value_size;
    for (int t = first; t < end; t++) {
        const float *row = op.qkv + u64(t) * (2 * keys + values);
        const float *q = row + head % op.key_heads * KEY_SIZE;
        // With S from before the update, the five sums do not wait for each other.
        float k[EACH], qq = 0, kk = 0, qk = 0, qs = 0, ks = 0;
        UNROLL
        for (int i = 0; i < EACH; i++) {
            float query = element(q, i);
            k[i] = element(q + keys, i);
            qq += query * query, kk += k[i] * k[i], qk += query * k[i];
            qs += query * s[i], ks += k[i] * s[i];
        }
        float q_factor = rsqrtf((warp_sum<COLUMN_LANES>(qq) + op.eps) * KEY_SIZE);
        float k_factor = rsqrtf(warp_sum<COLUMN_LANES>(kk) + op.eps);
        float a = op.alpha[t * op.heads + head] + op.bias[head];
        float decay = expf(op.rate[head] * (max(a, 0.0f) + log1pf(expf(-fabsf(a)))));
        float error = row[2 * keys + column] - warp_sum<COLUMN_LANES>(ks) * k_factor * decay;
        float change = error * sigmoid(op.beta[t * op.heads + head]) * k_factor;
        float result = warp_sum<COLUMN_LANES>(qs * decay + qk * change) * q_factor;
        UNROLL
        for (int i = 0; i < EACH; i++) s[i] = s[i] * decay + k[i] * change;
        if (is_wanted && part == 0) op.y[u64(t) * values + column] = result;
        store(slots.token_slot(t));
    }
    store(slots.slot(sequence, 1));
}

// The gated delta rule, in the layout of columns.cuh.
#include "columns.cuh"

struct Delta {
    const float *qkv, *alpha, *beta, *rate, *bias;
    float *y;
    int heads, key_heads, value_size, grouped;
    float eps;
};

KERNEL(COLUMN_LANES *COLUMNS)
void gated_delta(Slots slots, Delta op) {
    begin_kernel();
    const int keys = op.key_heads * KEY_SIZE, values = op.heads * op.value_size;
    const int run = op.grouped ? op.heads / op.key_heads : 1;
    auto advance = [&](float (&s)[EACH], int t, int head, int column) {
        const float *row = op.qkv + u64(t) * (2 * keys + values);
        const float *q = row + head / run % op.key_heads * KEY_SIZE;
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
        float decay = expf(op.rate[head] * softplus(op.alpha[t * op.heads + head] + op.bias[head]));
        float error = row[2 * keys + column] - warp_sum<COLUMN_LANES>(ks) * k_factor * decay;
        float change = error * sigmoid(op.beta[t * op.heads + head]) * k_factor;
        float result = warp_sum<COLUMN_LANES>(qs * decay + qk * change) * q_factor;
        UNROLL
        for (int i = 0; i < EACH; i++) s[i] = s[i] * decay + k[i] * change;
        return result;
    };
    scan_columns(slots, op.heads, op.value_size, op.y, advance);
}

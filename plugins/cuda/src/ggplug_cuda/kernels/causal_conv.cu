// A slot is [taps − 1][channel], and a thread owns a channel of a token. The thread of a sequence's
// first token also does all else that touches the slot, so that nothing reads it after the write.
#include "slots.cuh"

KERNEL(256)
void causal_conv(Slots slots, int channels, int taps, int silu, const float *x, const float *weight,
                 const float *bias, float *y) {
    begin_kernel();
    const int token = thread_id() / channels, channel = thread_id() % channels, kept = taps - 1;
    if (token >= slots.rows.live()) return;
    const int sequence = slots.sequences[token];
    auto follows = [&](int back) {
        return token >= back && slots.sequences[token - back] == sequence;
    };
    const bool is_first = !follows(1);
    if (!is_first && !follows(kept)) return;

    const float *past = is_first ? slots.past(token) : nullptr;
    auto input = [&](int t) {
        if (!is_first || t >= token) return x[u64(t) * channels + channel];
        return past ? past[(t - token + kept) * channels + channel] : 0;
    };
    auto store_rows = [&](int end, float *slot) {
        for (int j = 0; slot && j < kept; j++) slot[j * channels + channel] = input(end - kept + j);
    };
    const int end = is_first ? slots.end(token) : token + 1;
    for (int t = token; t < min(token + kept, end); t++) {
        float sum = bias ? bias[channel] : 0;
        for (int j = 0; j < taps; j++) sum += weight[channel * taps + j] * input(t - kept + j);
        y[u64(t) * channels + channel] = silu ? sum * sigmoid(sum) : sum;
        store_rows(t + 1, slots.token_slot(t));
    }
    if (is_first) store_rows(end, slots.slot(sequence, 1));
}

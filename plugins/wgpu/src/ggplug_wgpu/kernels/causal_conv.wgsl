// A thread has one channel of one token. Only a sequence's first token touches its slot: it makes
// all the results that reach back into the slot, and then rewrites it.

struct Params {
    groups: vec2u,
    shard: vec2u,
    past_shard: vec2u,
    table_rows: u32,
    slot_size: u32,
    tokens: u32,
    channels: u32,
    taps: u32,
    has_bias: u32,
}

@group(0) @binding(5) var<storage, read_write> x: array<f32>;
@group(0) @binding(6) var<storage, read_write> y: array<f32>;
@group(0) @binding(7) var<storage, read> weight: array<f32>;
@group(0) @binding(8) var<storage, read> bias: array<f32>;

// Row i of the slot's rows followed by those of x from token `first`.
fn joined(slots: Slots, first: u32, i: u32, channel: u32) -> f32 {
    if i + 1u < p.taps {
        return past_value(slots, i * p.channels + channel);
    }
    return x[(first + i + 1u - p.taps) * p.channels + channel];
}

// Stores the state after `count` tokens, from the value `start` on.
fn store_rows(slots: Slots, first: u32, count: u32, channel: u32, start: u32) {
    for (var i = 0u; i + 1u < p.taps; i++) {
        state[start + i * p.channels + channel] = joined(slots, first, count + i, channel);
    }
}

fn convolve(slots: Slots, first: u32, i: u32, channel: u32) {
    var sum = 0.0;
    if p.has_bias != 0u {
        sum = bias[channel];
    }
    for (var tap = 0u; tap < p.taps; tap++) {
        sum += weight[channel * p.taps + tap] * joined(slots, first, i + tap, channel);
    }
    y[(first + i) * p.channels + channel] = select(sum, sum * sigmoid(sum), ACTIVATED);
    if is_kept(first + i) {
        store_rows(slots, first, i + 1u, channel, kept_start(first + i));
    }
}

fn work(group: u32) {
    let token = (group * THREADS + thread) / p.channels;
    let channel = (group * THREADS + thread) % p.channels;
    let reach = p.taps - 1u;
    if token >= p.tokens {
        return;
    }
    if token >= reach && sequences[token - min(token, reach)] == sequences[token] {
        convolve(Slots(), token - reach, reach, channel);
        return;
    }
    let slots = slots_of(token, false);
    if (token > 0u && sequences[max(token, 1u) - 1u] == sequences[token]) || !slots.is_served {
        return;
    }
    let count = sequence_end(token, p.tokens) - token;
    for (var i = 0u; i < min(count, reach); i++) {
        convolve(slots, token, i, channel);
    }
    store_rows(slots, token, count, channel, slots.future);
}

// How a sequence finds its recurrent state. A dispatch serves the sequences that start in one shard
// and end in another, or in the same. Each shard is its first slot and its number of slots.

@group(0) @binding(0) var<storage, read_write> state: array<f32>;
// The shard to start from, if that is another. Or with TOKEN_SLOTS, whose state has only one shard,
// the slot that keeps the state after each token.
@group(0) @binding(1) var<storage, read_write> past_or_kept: array<u32>;
@group(0) @binding(2) var<storage, read_write> positions: array<u32>;
@group(0) @binding(3) var<storage, read_write> sequences: array<u32>;
@group(0) @binding(4) var<storage, read_write> slot_table: array<u32>;

// The first values of the slot to start from and of the slot to end in.
struct Slots {
    past: u32,
    future: u32,
    is_fresh: bool,
    is_served: bool,
}

// `resumes` says that an earlier dispatch ran the sequence's tokens before this one.
fn slots_of(token: u32, resumes: bool) -> Slots {
    let row = 2u * min(sequences[token], p.table_rows - 1u);
    let is_fresh = positions[token] == 0u;
    let past = slot_table[row + u32(is_fresh || resumes)] - p.past_shard.x;
    let future = slot_table[row + 1u] - p.shard.x;
    let is_served = past < p.past_shard.y && future < p.shard.y;
    return Slots(past * p.slot_size, future * p.slot_size, is_fresh, is_served);
}

// Whether the state after this token is to be kept.
fn is_kept(token: u32) -> bool {
    return TOKEN_SLOTS && past_or_kept[token] < p.shard.y;
}

fn kept_start(token: u32) -> u32 {
    return past_or_kept[token] * p.slot_size;
}

fn past_value(slots: Slots, i: u32) -> f32 {
    if slots.is_fresh {
        return 0.0;
    }
    if p.past_shard.x == p.shard.x {
        return state[slots.past + i];
    }
    return bitcast<f32>(past_or_kept[slots.past + i]);
}

// The token after the last of this one's sequence, up to `stop`.
fn sequence_end(token: u32, stop: u32) -> u32 {
    var bounds = vec2(token, stop);
    while bounds.y - bounds.x > 1u {
        let middle = (bounds.x + bounds.y) / 2u;
        let inside = sequences[middle] == sequences[token];
        bounds = select(vec2(bounds.x, middle), vec2(middle, bounds.y), inside);
    }
    return bounds.y;
}

// Recurrences on a matrix for each head, token by token, with the state in registers. The op's own
// file has `advance`, which updates four columns and gives their results.
//
// A slot holds each head's matrix column by column. A team owns four columns of one head, and a
// thread has every 32nd of their rows. There are workgroups for each token of a dispatch, and only
// those of a sequence's first token stay.

struct Params {
    groups: vec2u,
    shard: vec2u,
    past_shard: vec2u,
    // The first token of this dispatch, and the one after its last.
    tokens: vec2u,
    table_rows: u32,
    slot_size: u32,
    heads: u32,
    key_heads: u32,
    key_size: u32,
    value_size: u32,
    // Only the gated delta rule has these. `run` neighbouring value heads read one key head.
    run: u32,
    eps: f32,
}

struct Fixed {
    // In `vectors`: of the rates, the biases and Mamba's skips.
    starts: vec4u,
}

@group(0) @binding(8) var<storage, read_write> y: array<f32>;
@group(0) @binding(9) var<storage, read> vectors: array<f32>;
@group(0) @binding(15) var<uniform> fixed: Fixed;

fn rate(head: u32) -> f32 {
    return vectors[fixed.starts.x + head];
}

fn bias(head: u32) -> f32 {
    return vectors[fixed.starts.y + head];
}

fn softplus(x: f32) -> f32 {
    // Near 1, a driver's log has too few digits.
    let e = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + e), e * (1.0 - e * (0.5 - e / 3.0)), e < 0.02);
}

fn store_columns(s: ptr<function, array<vec4f, THREAD_ROWS>>, columns: vec4u, count: u32, start: u32) {
    for (var j = 0u; j < count; j++) {
        for (var i = 0u; i < THREAD_ROWS; i++) {
            let row = i * TEAM + thread % TEAM;
            if row < p.key_size {
                state[start + columns[j] * p.key_size + row] = (*s)[i][j];
            }
        }
    }
}

fn work(group: u32) {
    let column_tiles = ceil_div(p.value_size, 4u * TEAMS);
    let first = p.tokens.x + group / column_tiles / p.heads;
    let follows = first > 0u && sequences[max(first, 1u) - 1u] == sequences[first];
    let slots = slots_of(first, follows);
    if (follows && first > p.tokens.x) || !slots.is_served {
        return;
    }
    let head = group / column_tiles % p.heads;
    let lane = thread % TEAM;
    let first_column = (group % column_tiles * TEAMS + thread / TEAM) * 4u;
    // Spare columns repeat the last, and are not written.
    let columns = head * p.value_size + min(first_column + vec4(0u, 1u, 2u, 3u), vec4(p.value_size - 1u));
    let own_columns = min(p.value_size - min(first_column, p.value_size), 4u);

    var s: array<vec4f, THREAD_ROWS>;
    for (var j = 0u; j < own_columns; j++) {
        for (var i = 0u; i < THREAD_ROWS; i++) {
            if i * TEAM + lane < p.key_size {
                s[i][j] = past_value(slots, columns[j] * p.key_size + i * TEAM + lane);
            }
        }
    }

    let values = p.heads * p.value_size;
    let stop = sequence_end(first, p.tokens.y);
    for (var token = first; token < stop; token++) {
        let result = advance(&s, token, head, columns);
        if lane < own_columns {
            y[token * values + columns[lane]] = result[lane];
        }
        if is_kept(token) {
            store_columns(&s, columns, own_columns, kept_start(token));
        }
    }
    store_columns(&s, columns, own_columns, slots.future);
}

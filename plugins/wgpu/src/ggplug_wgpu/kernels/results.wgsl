// The results of a matrix product. p.ending is numbered as Ending is in products.py.

const STORE = 0u;
const ADD_RESIDUAL = 1u;
// y holds the gates.
const GATE_IN_PLACE = 2u;
// Mat-vec alone: the first two matrices are gate and up.
const GATE_PAIRS = 3u;

@group(0) @binding(3) var<storage, read_write> y: array<f32>;
@group(0) @binding(4) var<storage, read> bias: array<f32>;
@group(0) @binding(5) var<storage, read_write> residual: array<f32>;

fn has_earlier() -> bool {
    return p.ending == ADD_RESIDUAL || p.ending == GATE_IN_PLACE;
}

// A load cannot pass a store that may overlap it, so kernels read these well before they write y.
fn earlier(at: u32) -> f32 {
    if p.ending == GATE_IN_PLACE {
        return y[at];
    }
    return residual[at];
}

fn finished(value: f32, before: f32) -> f32 {
    if p.ending >= GATE_IN_PLACE {
        return gated(p.activation, before, value);
    }
    return before + value;
}

// Experts are stacked, so a row is counted from the first of them. Rows before the shard wrap.
fn in_shard(row: u32) -> bool {
    return row - p.shard.x < p.shard.y;
}

fn misses_shard(first_row: u32, rows: u32) -> bool {
    return first_row + rows <= p.shard.x || first_row >= p.shard.x + p.shard.y;
}

// A row outside the shard reads one that is inside, and its result is dropped.
fn row_in_shard(row: u32) -> u32 {
    return min(row - p.shard.x, p.shard.y - 1u);
}

// A thread unpacks one value of the table. A dispatch serves the ids that are in its shard.

struct Params {
    groups: vec2u,
    // The first row and the number of rows.
    shard: vec2u,
    tokens: u32,
    width: u32,
    row_vectors: u32,
    // The vectors of `weights` before its first row.
    skipped: u32,
}

@group(0) @binding(1) var<storage, read_write> ids: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

fn work(group: u32) {
    let i = group * THREADS + thread;
    if i >= p.tokens * p.width {
        return;
    }
    let row = ids[i / p.width] - p.shard.x;
    let column = i % p.width;
    if row < p.shard.y {
        y[i] = quad(unpack(p.skipped + row * p.row_vectors, column / 32u), column / 4u % 8u)[column % 4u];
    }
}

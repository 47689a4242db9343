// Ends each submission of a step: see _tally.py.

struct Params {
    groups: vec2u,
}

// The step's number, and the sum.
@group(0) @binding(0) var<storage, read_write> tally: array<u32, 2>;

fn work(group: u32) {
    tally[1] += tally[0];
}

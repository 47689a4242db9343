// The ops in which a thread makes one value of y. OP chooses one, numbered as in ELEMENTWISE.

const ADD = 0u;
const SCALE = 1u;
const GLU = 2u;
const GATHER = 3u;
const SLICE = 4u;
const WEIGHTED_SUM = 5u;

struct Params {
    groups: vec2u,
    rows: u32,
    width: u32,
    // Of the second operand. That is `vector` if it has no width.
    other_width: u32,
    activation: u32,
    factor: f32,
    cap: f32,
    x_rows: u32,
    run: u32,
    start: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> other: array<f32>;
@group(0) @binding(3) var<storage, read_write> picks: array<u32>;
@group(0) @binding(4) var<storage, read> vector: array<f32>;

// A driver's tanh may lose the digits of a small value, and give NaN for a large one.
fn careful_tanh(v: f32) -> f32 {
    let square = v * v;
    let series = v * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * 17.0 / 315.0)));
    return select(2.0 * sigmoid(2.0 * v) - 1.0, series, abs(v) < 0.2);
}

fn value(i: u32, row: u32, column: u32) -> f32 {
    if OP == ADD {
        if p.other_width == 0u {
            return x[i] + vector[column];
        }
        return x[i] + other[i];
    }
    if OP == SCALE {
        let scaled = p.factor * x[i];
        return select(scaled, p.cap * careful_tanh(scaled / p.cap), p.cap > 0.0);
    }
    if OP == GLU {
        return gated(p.activation, other[select(i, row, p.other_width == 1u)], x[i]);
    }
    if OP == GATHER {
        return x[min(picks[row], p.x_rows - 1u) * p.width + column];
    }
    if OP == SLICE {
        return x[row * p.run + p.start + column];
    }
    var sum = 0.0;
    for (var choice = row * p.other_width; choice < (row + 1u) * p.other_width; choice++) {
        sum += other[choice] * x[choice * p.width + column];
    }
    return sum;
}

fn work(group: u32) {
    let i = group * THREADS + thread;
    if i < p.rows * p.width {
        y[i] = value(i, i / p.width, i % p.width);
    }
}

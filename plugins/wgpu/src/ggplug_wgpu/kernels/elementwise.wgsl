// The ops in which a thread makes one value of y. OP chooses one, numbered as in ELEMENTWISE.

const ADD = 0u;
const SCALE = 1u;
const GLU = 2u;
const GATHER = 3u;
const SLICE = 4u;
const WEIGHTED_SUM = 5u;
const PLAIN_GELU = 6u;
const CLAMP = 7u;
const AXIAL_ROPE = 8u;
const MUL = 9u;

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
    exact: u32,
    low: f32,
    high: f32,
    pairs: u32,
    gap: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> other: array<f32>;
@group(0) @binding(3) var<storage, read_write> picks: array<u32>;
@group(0) @binding(4) var<storage, read> vector: array<f32>;
@group(0) @binding(5) var<storage, read> axes: array<f32>;

// A driver's tanh may lose the digits of a small value, and give NaN for a large one.
fn careful_tanh(v: f32) -> f32 {
    let square = v * v;
    let series = v * (1.0 + square * (-1.0 / 3.0 + square * (2.0 / 15.0 - square * 17.0 / 315.0)));
    return select(2.0 * sigmoid(2.0 * v) - 1.0, series, abs(v) < 0.2);
}

// WGSL has no erf. This is erfc(z) = t exp(P(t) − z²), where t = 2 / (2 + z), with P fitted to a
// relative error below 10⁻⁶. So the negative tail keeps its digits.
fn exact_gelu(v: f32) -> f32 {
    let z = abs(v) * sqrt(0.5);
    let t = 2.0 / (2.0 + z);
    let upper = 0.320835305 + t * (-0.970040925 + t * (0.733945552 - t * 0.183650447));
    let fit = -1.26552368 + t * (0.999330266 + t * (0.38924326 + t * (t * upper - 0.0241399648)));
    let tail = 0.5 * t * exp(fit - z * z);
    return v * select(1.0 - tail, tail, v < 0.0);
}

// Value j of a head. `picks` has the positions, and `vector` the frequencies.
fn turned(i: u32, row: u32, j: u32) -> f32 {
    if j >= 2u * p.pairs {
        return x[i];
    }
    let pair = j / (2u * p.gap) * p.gap + j % p.gap;
    let position = picks[row * p.other_width + min(u32(axes[pair]), p.other_width - 1u)];
    let turn = cos_sin(f32(bitcast<i32>(position)) * vector[pair]);
    if j / p.gap % 2u == 0u {
        return x[i] * turn.x - x[i + p.gap] * turn.y;
    }
    return x[i] * turn.x + x[i - p.gap] * turn.y;
}

fn value(i: u32, row: u32, column: u32) -> f32 {
    if OP == MUL {
        if p.other_width == 0u {
            return x[i] * vector[column];
        }
        return x[i] * other[i];
    }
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
    if OP == PLAIN_GELU {
        if p.exact != 0u {
            return exact_gelu(x[i]);
        }
        return gated(GELU, x[i], 1.0);
    }
    if OP == CLAMP {
        // Comparisons keep a NaN, which `clamp` may not.
        return select(select(x[i], p.low, x[i] < p.low), p.high, x[i] > p.high);
    }
    if OP == AXIAL_ROPE {
        return turned(i, row, column % p.run);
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

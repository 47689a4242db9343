// A workgroup takes one head of q, k or v through the norm, RoPE and the Hadamard transform, each
// of which may be left out. v has only the last.

struct Params {
    // Each for q, k and v.
    heads: vec4u,
    sizes: vec4u,
    has_norm: vec4u,
    hadamards: vec4u,
    groups: vec2u,
    pairs: u32,
    interleaved: u32,
    magnitude: f32,
    eps: f32,
}

@group(0) @binding(0) var<storage, read_write> q: array<f32>;
@group(0) @binding(1) var<storage, read_write> k: array<f32>;
@group(0) @binding(2) var<storage, read_write> v: array<f32>;
@group(0) @binding(3) var<storage, read_write> new_q: array<f32>;
@group(0) @binding(4) var<storage, read_write> new_k: array<f32>;
@group(0) @binding(5) var<storage, read_write> new_v: array<f32>;
@group(0) @binding(6) var<storage, read_write> positions: array<i32>;
@group(0) @binding(7) var<storage, read> q_norm: array<f32>;
@group(0) @binding(8) var<storage, read> k_norm: array<f32>;
@group(0) @binding(9) var<storage, read> frequencies: array<f32>;

const Q = 0u;
const K = 1u;
const V = 2u;

var<workgroup> head: array<f32, MAX_HEAD>;

fn of_kind(values: vec4u, kind: u32) -> u32 {
    return select(select(values.x, values.y, kind == K), values.z, kind == V);
}

// A driver's sin and cos are coarse, and useless at a long context's angles. So the angle becomes
// a 32-bit fraction of a turn, in which whole turns overflow away, and a series does the rest.
fn cos_sin(angle: f32) -> vec2f {
    let size = bitcast<f32>(magnitude_bits(angle));
    // A radian is 683,565,275.576… of those units.
    let whole = floor(size);
    let turn = u32(whole) * 683565275u + u32(whole * 0.57643159 + (size - whole) * 683565275.6);
    let quarter = (turn + 0x20000000u) >> 30u;
    let x = f32(bitcast<i32>(turn - (quarter << 30u))) / 683565275.6;
    let xx = x * x;
    let terms = vec2(1.0 / 24.0, 1.0 / 120.0)
        + xx * (vec2(-1.0 / 720.0, -1.0 / 5040.0) + xx * vec2(1.0 / 40320.0, 1.0 / 362880.0));
    var result = vec2(1.0, x) * (1.0 + xx * (vec2(-0.5, -1.0 / 6.0) + xx * terms));
    result = select(result, vec2(-result.y, result.x), (quarter & 1u) != 0u);
    result = select(result, -result, quarter >= 2u);
    return vec2(result.x, select(result.y, -result.y, angle < 0.0));
}

fn work(group: u32) {
    let all_heads = p.heads.x + p.heads.y + p.heads.z;
    let token = group / all_heads;
    let index = group % all_heads;
    let firsts = vec4(0u, p.heads.x, p.heads.x + p.heads.y, 0u);
    let kind = u32(index >= firsts.y) + u32(index >= firsts.z);
    let size = of_kind(p.sizes, kind);
    let start = (token * of_kind(p.heads, kind) + index - of_kind(firsts, kind)) * size;

    var squares = 0.0;
    for (var i = thread; i < size; i += THREADS) {
        switch kind {
            case Q: { head[i] = q[start + i]; }
            case K: { head[i] = k[start + i]; }
            default: { head[i] = v[start + i]; }
        }
        squares += head[i] * head[i];
    }
    if of_kind(p.has_norm, kind) != 0u {
        let scale = inverseSqrt(group_sum(vec4(squares)).x / f32(size) + p.eps);
        for (var i = thread; i < size; i += THREADS) {
            if kind == Q {
                head[i] *= scale * q_norm[i];
            } else {
                head[i] *= scale * k_norm[i];
            }
        }
    }
    workgroupBarrier();

    for (var i = thread; i < select(p.pairs, 0u, kind == V); i += THREADS) {
        let at = select(vec2(i, i + p.pairs), vec2(2u * i, 2u * i + 1u), p.interleaved != 0u);
        let turn = p.magnitude * cos_sin(f32(positions[token]) * frequencies[i]);
        let a = head[at.x];
        let b = head[at.y];
        head[at.x] = a * turn.x - b * turn.y;
        head[at.y] = a * turn.y + b * turn.x;
    }
    workgroupBarrier();

    for (var distance = 1u; distance < of_kind(p.hadamards, kind); distance *= 2u) {
        for (var i = thread; i < size / 2u; i += THREADS) {
            let at = 2u * i - (i & (distance - 1u));
            let a = head[at];
            let b = head[at + distance];
            head[at] = (a + b) * sqrt(0.5);
            head[at + distance] = (a - b) * sqrt(0.5);
        }
        workgroupBarrier();
    }

    for (var i = thread; i < size; i += THREADS) {
        switch kind {
            case Q: { new_q[start + i] = head[i]; }
            case K: { new_k[start + i] = head[i]; }
            default: { new_v[start + i] = head[i]; }
        }
    }
}

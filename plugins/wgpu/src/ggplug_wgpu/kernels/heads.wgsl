// A workgroup takes one head of q, k or v through the norm, RoPE and the Hadamard transform, each
// of which may be left out. v has only the last. If fixed.shard has pages, they hold floats, and k
// and v go straight there. If not, `cache` takes them as rows: k's, then from p.new_v_start v's.

struct Params {
    groups: vec2u,
    table: vec2u,
    // In `norms`, for q and k.
    norm_starts: vec2u,
    // For q and k together, and for v.
    hadamards: vec2u,
    query_heads: u32,
    value_heads: u32,
    new_v_start: u32,
    pairs: u32,
    interleaved: u32,
    magnitude: f32,
    eps: f32,
}

@group(0) @binding(6) var<storage, read_write> q: array<f32>;
@group(0) @binding(7) var<storage, read_write> k: array<f32>;
@group(0) @binding(8) var<storage, read_write> v: array<f32>;
@group(0) @binding(9) var<storage, read_write> new_q: array<f32>;
@group(0) @binding(10) var<storage, read> norms: array<f32>;
@group(0) @binding(11) var<storage, read> frequencies: array<f32>;

const Q = 0u;
const K = 1u;
const V = 2u;

var<workgroup> block: array<f32, MAX_HEAD>;

fn of_kind(values: vec3u, kind: u32) -> u32 {
    return select(select(values.x, values.y, kind == K), values.z, kind == V);
}

fn work(group: u32) {
    let heads = vec3(p.query_heads, fixed.heads, p.value_heads);
    let token = group / (heads.x + heads.y + heads.z);
    let index = group % (heads.x + heads.y + heads.z);
    let firsts = vec3(0u, heads.x, heads.x + heads.y);
    let kind = u32(index >= firsts.y) + u32(index >= firsts.z);
    let head = index - of_kind(firsts, kind);
    let side = side_of(kind == V, false);
    let size = side.size;
    let padded = ceil_div(size, 32u) * 32u;
    let start = (token * of_kind(heads, kind) + head) * size;
    let norm_start = of_kind(vec3(p.norm_starts, ABSENT), kind);
    let has_norm = norm_start != ABSENT;
    let is_cached = kind != Q && fixed.shard.y != 0u;
    var position = 0u;
    if p.pairs != 0u || is_cached {
        position = positions[token];
    }
    var page = ELSEWHERE;
    if is_cached {
        page = cached_page_start(sequences[token], position / PAGE);
    }

    var squares = 0.0;
    for (var i = thread; i < padded; i += THREADS) {
        var value = 0.0;
        var weight = 1.0;
        if i < size {
            switch kind {
                case Q: { value = q[start + i]; }
                case K: { value = k[start + i]; }
                default: { value = v[start + i]; }
            }
            if has_norm {
                weight = norms[norm_start + i];
            }
        }
        block[i] = value * weight;
        squares += value * value;
    }
    if has_norm {
        let scale = inverseSqrt(group_sum(vec4(squares)).x / f32(size) + p.eps);
        for (var i = thread; i < size; i += THREADS) {
            block[i] *= scale;
        }
    }
    workgroupBarrier();

    for (var i = thread; i < select(p.pairs, 0u, kind == V); i += THREADS) {
        let at = select(vec2(i, i + p.pairs), vec2(2u * i, 2u * i + 1u), p.interleaved != 0u);
        let turn = p.magnitude * cos_sin(f32(bitcast<i32>(position)) * frequencies[i]);
        let a = block[at.x];
        let b = block[at.y];
        block[at.x] = a * turn.x - b * turn.y;
        block[at.y] = a * turn.y + b * turn.x;
    }
    workgroupBarrier();

    for (var distance = 1u; distance < of_kind(p.hadamards.xxy, kind); distance *= 2u) {
        for (var i = thread; i < size / 2u; i += THREADS) {
            let at = 2u * i - (i & (distance - 1u));
            let a = block[at];
            let b = block[at + distance];
            block[at] = (a + b) * sqrt(0.5);
            block[at + distance] = (a - b) * sqrt(0.5);
        }
        workgroupBarrier();
    }

    if page != ELSEWHERE {
        let words = padded / 32u * side.bits;
        for (var w = thread; w < words; w += THREADS) {
            let at = page + side.start + (head * words + w) * PAGE + position % PAGE;
            cache[at] = float_word(side, w);
        }
    }
    for (var i = thread; i < select(size, 0u, is_cached); i += THREADS) {
        if kind == Q {
            new_q[start + i] = block[i];
        } else {
            cache[select(0u, p.new_v_start, kind == V) + start + i] = bitcast<u32>(block[i]);
        }
    }
}

// A workgroup routes one row, of at most CHUNK values. Each is ranked by counting the better ones.

struct Params {
    groups: vec2u,
    width: u32,
    k: u32,
    runs: u32,
    used_runs: u32,
    sigmoid: u32,
    normalized: u32,
    has_scales: u32,
    has_bias: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read_write> y_ids: array<u32>;
@group(0) @binding(3) var<storage, read> scales: array<f32>;
@group(0) @binding(4) var<storage, read> bias: array<f32>;

var<workgroup> keys: array<u32, CHUNK>;
var<workgroup> marks: array<u32, THREADS>;
var<workgroup> chosen: array<u32, MAX_K>;
var<private> row: u32;
var<private> peak: f32;
var<private> total: f32;

// A value's bits, made to order as it does, with a place for NaN.
fn key_of(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn score(i: u32) -> f32 {
    if p.sigmoid != 0u {
        // A driver's exp need not survive an overflow.
        let small = exp(-abs(x[row + i]));
        return select(small, 1.0, x[row + i] > 0.0) / (1.0 + small);
    }
    return exp(x[row + i] - peak) / total;
}

fn biased(i: u32) -> f32 {
    if p.has_bias != 0u {
        return score(i) + bias[i];
    }
    return score(i);
}

fn mark(first: u32, size: u32) -> u32 {
    let swapped = u32(keys[first + 1u] > keys[first]);
    var best = first + swapped;
    var second = first + 1u - swapped;
    for (var i = first + 2u; i < first + size; i++) {
        if keys[i] > keys[best] {
            second = best;
            best = i;
        } else if keys[i] > keys[second] {
            second = i;
        }
    }
    return select(keys[best], key_of(biased(best) + biased(second)), p.sigmoid != 0u);
}

fn work(group: u32) {
    row = group * p.width;
    peak = LOWEST;
    total = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        peak = max(peak, x[row + i]);
    }
    peak = group_max(vec4(peak)).x;
    for (var i = thread; i < p.width; i += THREADS) {
        total += exp(x[row + i] - peak);
    }
    total = group_sum(vec4(total)).x;
    for (var i = thread; i < p.width; i += THREADS) {
        keys[i] = key_of(select(x[row + i], biased(i), p.has_bias != 0u));
    }
    workgroupBarrier();
    if p.runs > 1u {
        let size = p.width / p.runs;
        if thread < p.runs {
            marks[thread] = mark(thread * size, size);
        }
        workgroupBarrier();
        for (var i = thread; i < p.width; i += THREADS) {
            let own = i / size;
            var better = 0u;
            for (var run = 0u; run < p.runs; run++) {
                better += u32(marks[run] > marks[own] || (marks[run] == marks[own] && run < own));
            }
            keys[i] = select(0u, keys[i], better < p.used_runs);
        }
        workgroupBarrier();
    }
    var sum = 0.0;
    for (var i = thread; i < p.width; i += THREADS) {
        let own = keys[i];
        var better = 0u;
        for (var j = 0u; j < p.width; j++) {
            better += u32(keys[j] > own || (keys[j] == own && j < i));
        }
        if better < p.k {
            chosen[better] = i;
            sum += score(i);
        }
    }
    workgroupBarrier();
    sum = select(1.0, group_sum(vec4(sum)).x + 1e-20, p.normalized != 0u);
    for (var i = thread; i < p.k; i += THREADS) {
        let id = chosen[i];
        var share = score(id) / sum;
        if p.has_scales != 0u {
            share *= scales[id];
        }
        y[group * p.k + i] = share;
        y_ids[group * p.k + i] = id;
    }
}

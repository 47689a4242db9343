// A workgroup reduces CHUNK values of a row to one. The results are reduced again in the same way.

struct Params {
    groups: vec2u,
    width: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;

fn work(group: u32) {
    let chunks = ceil_div(p.width, CHUNK);
    let row = group / chunks * p.width;
    let start = row + group % chunks * CHUNK;
    let stop = min(start + CHUNK, row + p.width);
    var peak = LOWEST;
    for (var i = start + thread; i < stop; i += THREADS) {
        peak = max(peak, x[i]);
    }
    peak = group_max(vec4(peak)).x;
    // NaN and +∞ are counted by their bits, since a driver's exp and log need not pass them on.
    var sums = vec4f();
    for (var i = start + thread; i < stop; i += THREADS) {
        let broken = magnitude_bits(x[i]) >= 0x7f800000u && bitcast<u32>(x[i]) != 0xff800000u;
        sums += vec4(exp(x[i] - peak), f32(broken), 0.0, 0.0);
    }
    sums = group_sum(sums);
    if thread == 0u {
        let result = select(bitcast<u32>(peak + log(sums.x)), 0xff800000u, sums.x == 0.0);
        y[group] = bitcast<f32>(select(result, 0x7fc00000u, sums.y > 0.0));
    }
}

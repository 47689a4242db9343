// A workgroup normalises one run of `size` values.

struct Params {
    groups: vec2u,
    size: u32,
    eps: f32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;

fn work(group: u32) {
    let start = group * p.size;
    var squares = 0.0;
    for (var i = thread; i < p.size; i += THREADS) {
        squares += x[start + i] * x[start + i];
    }
    let scale = inverseSqrt(group_sum(vec4(squares)).x / f32(p.size) + p.eps);
    for (var i = thread; i < p.size; i += THREADS) {
        y[start + i] = x[start + i] * scale * weight[i];
    }
}

// A workgroup normalises one run of `size` values. A layer norm also centres it, and adds a bias.

struct Params {
    groups: vec2u,
    size: u32,
    eps: f32,
    is_layer_norm: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> y: array<f32>;
@group(0) @binding(2) var<storage, read> weight: array<f32>;
@group(0) @binding(3) var<storage, read> bias: array<f32>;

fn work(group: u32) {
    let start = group * p.size;
    var mean = 0.0;
    if p.is_layer_norm != 0u {
        for (var i = thread; i < p.size; i += THREADS) {
            mean += x[start + i];
        }
        mean = group_sum(vec4(mean)).x / f32(p.size);
    }
    var squares = 0.0;
    for (var i = thread; i < p.size; i += THREADS) {
        let centred = x[start + i] - mean;
        squares += centred * centred;
    }
    let scale = inverseSqrt(group_sum(vec4(squares)).x / f32(p.size) + p.eps);
    for (var i = thread; i < p.size; i += THREADS) {
        var value = (x[start + i] - mean) * scale * weight[i];
        if p.is_layer_norm != 0u {
            value += bias[i];
        }
        y[start + i] = value;
    }
}

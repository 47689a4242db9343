// Normalises and stages the activations once for all the tiles of a GEMM. A workgroup has a row.

struct Params {
    groups: vec2u,
    width: u32,
    has_norm: u32,
    eps: f32,
}

@group(0) @binding(3) var<storage, read_write> inputs: array<Input>;

fn work(row: u32) {
    var scale = 1.0;
    if p.has_norm != 0u {
        for (var i = thread; i < ceil_div(p.width, 4u); i += THREADS) {
            _ = input_quad(row, i);
        }
        scale = norm_scale(group_sum(vec4(squares)).x);
    }
    let pieces = ceil_div(p.width, 32u) * PIECES;
    for (var first = 0u; first < pieces; first += THREADS / STAGERS) {
        let i = first + thread / STAGERS;
        let input = staged(share_of(row, i));
        if i < pieces && thread % STAGERS == 0u {
            inputs[row * pieces + i] = rescaled(input, scale);
        }
    }
}

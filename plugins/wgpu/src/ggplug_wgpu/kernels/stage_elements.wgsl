// Normalises and stages the activations for gemm_matrices.wgsl. A workgroup has a row, which it
// scales to fit f16. One more run follows the row, and starts with the factor that its sums need.

struct Params {
    groups: vec2u,
    width: u32,
    has_norm: u32,
    eps: f32,
}

@group(0) @binding(3) var<storage, read_write> inputs: array<vec4u>;

fn work(row: u32) {
    var peak = 0.0;
    for (var i = thread; i < ceil_div(p.width, 4u); i += THREADS) {
        peak = max(peak, largest_size(input_quad(row, i)));
    }
    let scale = norm_scale(group_sum(vec4(squares)).x);
    let scales = fitting_scales(group_max(vec4(peak)).x);
    let vectors = ceil_div(p.width, 32u) * 32u / VECTOR_VALUES;
    let start = row * (vectors + 32u / VECTOR_VALUES);
    for (var i = thread; i < vectors; i += THREADS) {
        let quad = i * VECTOR_VALUES / 4u;
        let first = scales.x * input_quad(row, quad);
        inputs[start + i] = packed(first, scales.x * input_quad(row, quad + 1u));
    }
    if thread == 0u {
        inputs[start + vectors] = vec4(bitcast<u32>(scale * scales.y));
    }
}

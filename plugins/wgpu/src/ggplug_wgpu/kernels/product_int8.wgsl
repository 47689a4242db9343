// Multiplies runs of 32 weights and activations with packed 8-bit dot products.

alias Factor = Run;

fn factor(run: Run, piece: u32) -> Factor {
    return run;
}

fn dot16(a: vec4u, b: vec4u) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z)
        + dot4I8Packed(a.w, b.w);
}

fn product(w: Factor, input: Input) -> f32 {
    let dots = vec2(dot16(w.low, input.low), dot16(w.high, input.high));
    if TWO_SCALES {
        return input.scale * (dot(w.scale, vec2f(dots)) + dot(w.offset, input.sums));
    }
    var sum = w.scale.x * f32(dots.x + dots.y);
    if HAS_OFFSET {
        sum += w.offset.x * (input.sums.x + input.sums.y);
    }
    return input.scale * sum;
}

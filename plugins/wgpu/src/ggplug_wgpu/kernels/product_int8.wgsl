// Multiplies runs of 32 weights and activations with packed 8-bit dot products.

alias Factor = Run;

fn factor(run: Run, piece: u32) -> Factor {
    return run;
}

fn plus_product(sum: f32, w: Factor, input: Input) -> f32 {
    let low = dot16(w.low, input.low);
    if TWO_SCALES {
        let dots = vec2f(vec2(low, dot16(w.high, input.high)));
        let scaled = sum + input.terms.x * dot(w.scale, dots);
        return select(scaled, scaled + dot(w.offset, input.terms.zw), HAS_OFFSET);
    }
    let scaled = sum + w.scale.x * input.terms.x * f32(plus_dot16(low, w.high, input.high));
    return select(scaled, scaled + w.offset.x * input.terms.y, HAS_OFFSET);
}

// The rotation of RoPE.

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

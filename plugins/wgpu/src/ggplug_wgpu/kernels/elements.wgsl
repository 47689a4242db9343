// The values that matrix units multiply: f16 if HALVES is set, and otherwise f32.

const VECTOR_VALUES = select(4u, 8u, HALVES);

// Only f16 has room for `second`.
fn packed(first: vec4f, second: vec4f) -> vec4u {
    if !HALVES {
        return bitcast<vec4u>(first);
    }
    let low = vec2(pack2x16float(first.xy), pack2x16float(first.zw));
    return vec4(low, pack2x16float(second.xy), pack2x16float(second.zw));
}

// Whether values whose largest is `peak` need no scale.
fn fits_halves(peak: f32) -> bool {
    return peak == 0.0 || (peak >= 0.001 && peak <= 65504.0);
}

// The power of two that brings `peak` to just under 2^15, and its inverse. Activations can be far
// outside f16's range, and such a factor rounds nothing.
fn fitting_scales(peak: f32) -> vec2f {
    let exponent = clamp(magnitude_bits(peak) >> 23u, 16u, 254u);
    return bitcast<vec2f>(vec2(268u - exponent, exponent - 14u) << vec2(23u));
}

fn largest_size(values: vec4f) -> f32 {
    let pair = max(abs(values.xy), abs(values.zw));
    return max(pair.x, pair.y);
}

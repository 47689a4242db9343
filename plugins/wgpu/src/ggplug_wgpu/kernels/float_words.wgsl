// Rounds the values in the workgroup's `block` for a cache of floats.

const HALF_NAN = 0x7e00u;

// To the nearest, and halves to even. pack2x16float may round towards zero.
fn half_bits(x: f32) -> u32 {
    let size = magnitude_bits(x);
    let normal = min((size - 0x38000000u + 0xfffu + ((size >> 13u) & 1u)) >> 13u, 0x7c00u);
    let finite = select(normal, u32(round(abs(x) * 16777216.0)), size < 0x38800000u);
    return select(finite, HALF_NAN, size > 0x7f800000u) | ((bitcast<u32>(x) >> 31u) << 15u);
}

fn brain_bits(x: f32) -> u32 {
    let bits = bitcast<u32>(x);
    let nearest = (bits + 0x7fffu + ((bits >> 16u) & 1u)) >> 16u;
    return select(nearest, 0x7fc0u, magnitude_bits(x) > 0x7f800000u);
}

fn float_word(side: Side, w: u32) -> u32 {
    if side.bits == 32u {
        return bitcast<u32>(block[w]);
    }
    let pair = vec2(block[2u * w], block[2u * w + 1u]);
    if side.coding == BRAIN {
        return brain_bits(pair.x) | (brain_bits(pair.y) << 16u);
    }
    return half_bits(pair.x) | (half_bits(pair.y) << 16u);
}

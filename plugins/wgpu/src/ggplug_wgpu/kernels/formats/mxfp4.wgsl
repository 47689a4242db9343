// Fields: 16 bytes of E2M1 nibbles; an exponent e. A value is 2^(e − 128) × twice the nibble's.

const TWO_SCALES = false;
const HAS_OFFSET = false;

// The three low bits count through 0, 1, 2, 3, 4, 6, 8, 12, and the fourth is the sign.
fn doubled(q: vec4u) -> vec4u {
    let large = field(q, 2u, 1u);
    let last = large & field(q, 1u, 1u) & q;
    let size = field(q, 0u, 3u) + (q & (large * 3u)) + last * 2u;
    let negated = (vec4(0x80808080u) - size) ^ vec4(0x80808080u);
    let negative = field(q, 3u, 1u) * 255u;
    return (size & ~negative) | (negated & negative);
}

fn unpack(row: u32, run: u32) -> Run {
    let q = weights[row + run];
    let e = bits_at(row + p.width / 32u, run) & 255u;
    let scale = bitcast<f32>(select((e - 1u) << 23u, 0x00200000u << e, e < 2u));
    return Run(doubled(q), doubled(q >> vec4(4u)), vec2(scale), vec2f());
}

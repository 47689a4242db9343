// Fields: 128 bytes of nibbles; d and eight 6-bit scales s. A value is d × (s − 32) × level[q].

const TWO_SCALES = false;
const HAS_OFFSET = false;

fn unpack(row: u32, run: u32) -> Run {
    let j = run % 8u;
    let q = weights[row + run];
    let head = bits_at(row + p.width / 32u, run - j);
    let low_bits = bits_at(row + p.width / 32u, run - j + 4u);
    let s = extractBits(low_bits, 4u * j, 4u) | (extractBits(head, 16u + 2u * j, 2u) << 4u);
    let scale = unpack2x16float(head).xx * (f32(s) - 32.0);
    return Run(iq4_levels(q), iq4_levels(q >> vec4(4u)), scale, vec2f());
}

// Fields: 32 bytes of third bits and 64 of low bits; sixteen 6-bit scales s and d.
// A value is d × (s − 32) × (q − 4).

const TWO_SCALES = true;
const HAS_OFFSET = true;

fn three_bits(block: u32, j: u32, side: u32) -> vec4u {
    let low = field(weights[block + 2u + j / 4u * 2u + side], j % 4u * 2u, 2u);
    return low | (field(weights[block + side], j, 1u) << vec4(2u));
}

fn unpack(row: u32, run: u32) -> Run {
    let j = run % 8u;
    let block = row + run / 8u * 6u;
    let rest = row + p.width / 256u * 6u;
    let at = run / 8u * 14u;
    let low = vec2(bits_at(rest, at + j % 4u * 2u) >> (j / 4u * 4u)) >> vec2(0u, 8u);
    let high = vec2(bits_at(rest, at + 8u + j % 2u * 2u) >> (j / 2u * 2u)) >> vec2(0u, 8u);
    let s = (low & vec2(15u)) | ((high & vec2(3u)) << vec2(4u));
    let scale = halves_at(rest, at + 12u).x * (vec2f(s) - 32.0);
    return Run(three_bits(block, j, 0u), three_bits(block, j, 1u), scale, -4.0 * scale);
}

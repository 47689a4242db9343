// Fields: 128 bytes of nibbles, 64 of high bits and 16 signed scales s; d.
// A value is d × s × (q − 32).

const TWO_SCALES = true;
const HAS_OFFSET = false;

// As 4 × (q − 32), which fills a signed byte and so needs no offset.
fn six_bits(block: u32, j: u32, side: u32) -> vec4u {
    let low = field(weights[block + j / 4u * 4u + j % 2u * 2u + side], j / 2u % 2u * 4u, 4u);
    let high = field(weights[block + 8u + j / 4u * 2u + side], j % 4u * 2u, 2u);
    return (low * 4u + high * 64u) ^ vec4(0x80808080u);
}

fn unpack(row: u32, run: u32) -> Run {
    let j = run % 8u;
    let block = row + run / 8u * 13u;
    let s = bitcast<vec2i>(vec2(bits_at(block + 12u, 2u * j)) << vec2(24u, 16u)) >> vec2(24u);
    let scale = halves_at(row + p.width / 256u * 13u, run / 8u * 2u).x * vec2f(s);
    return Run(six_bits(block, j, 0u), six_bits(block, j, 1u), 0.25 * scale, vec2f());
}

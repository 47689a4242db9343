// Fields: 16 bytes of nibbles; 32 fifth bits; d. A value is d × (q − 16).

const TWO_SCALES = false;
const HAS_OFFSET = true;

fn unpack(row: u32, run: u32) -> Run {
    let blocks = p.width / 32u;
    let q = weights[row + run];
    let fifth = bits_at(row + blocks, 4u * run);
    let d = halves_at(row + blocks, 4u * blocks + 2u * run).xx;
    let low = field(q, 0u, 4u) | fifth_bits(fifth);
    return Run(low, field(q, 4u, 4u) | fifth_bits(fifth >> 16u), d, -16.0 * d);
}

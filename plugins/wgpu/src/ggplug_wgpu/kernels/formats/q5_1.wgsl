// Fields: 16 bytes of nibbles; d, m and 32 fifth bits. A value is d × q + m.

const TWO_SCALES = false;
const HAS_OFFSET = true;

fn unpack(row: u32, run: u32) -> Run {
    let rest = row + p.width / 32u;
    let q = weights[row + run];
    let dm = halves_at(rest, 8u * run);
    let fifth = bits_at(rest, 8u * run + 4u);
    let low = field(q, 0u, 4u) | fifth_bits(fifth);
    return Run(low, field(q, 4u, 4u) | fifth_bits(fifth >> 16u), dm.xx, dm.yy);
}

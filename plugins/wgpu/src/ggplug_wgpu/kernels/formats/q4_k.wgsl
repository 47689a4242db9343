// Whole blocks: d, dmin, eight 6-bit s and m, 128 bytes of nibbles.
// A value is d × s × q − dmin × m.

const TWO_SCALES = false;
const HAS_OFFSET = true;

fn unpack(row: u32, run: u32) -> Run {
    let j = run % 8u;
    let block = row + run / 8u * 9u;
    let scales = six_bit_scales(weights[block], j);
    let at = block + 1u + j / 2u * 2u;
    let low = field(weights[at], j % 2u * 4u, 4u);
    return Run(low, field(weights[at + 1u], j % 2u * 4u, 4u), scales.xx, scales.yy);
}

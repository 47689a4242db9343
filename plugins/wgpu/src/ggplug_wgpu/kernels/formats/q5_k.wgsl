// Whole blocks: d, dmin, eight 6-bit s and m, 32 bytes of fifth bits, 128 of nibbles.
// A value is d × s × q − dmin × m.

const TWO_SCALES = false;
const HAS_OFFSET = true;

fn five_bits(block: u32, j: u32, side: u32) -> vec4u {
    let low = field(weights[block + 3u + j / 2u * 2u + side], j % 2u * 4u, 4u);
    return low | (field(weights[block + 1u + side], j, 1u) << vec4(4u));
}

fn unpack(row: u32, run: u32) -> Run {
    let j = run % 8u;
    let block = row + run / 8u * 11u;
    let scales = six_bit_scales(weights[block], j);
    return Run(five_bits(block, j, 0u), five_bits(block, j, 1u), scales.xx, scales.yy);
}

// Fields: 16 pairs of 4-bit s and m, and 64 bytes of quants; d and dmin.
// A value is d × s × q − dmin × m.

const TWO_SCALES = true;
const HAS_OFFSET = true;

fn unpack(row: u32, run: u32) -> Run {
    let j = run % 8u;
    let block = row + run / 8u * 5u;
    let d = halves_at(row + p.width / 256u * 5u, run / 8u * 4u);
    let pairs = vec2(bits_at(block, 2u * j)) >> vec2(0u, 8u);
    let at = block + 1u + j / 4u * 2u;
    return Run(
        field(weights[at], j % 4u * 2u, 2u),
        field(weights[at + 1u], j % 4u * 2u, 2u),
        d.x * vec2f(pairs & vec2(15u)),
        -d.y * vec2f((pairs >> vec2(4u)) & vec2(15u)),
    );
}

// Fields: 16 bytes of nibbles; d. A value is d × (q − 8).

const TWO_SCALES = false;
const HAS_OFFSET = true;

fn unpack(row: u32, run: u32) -> Run {
    let q = weights[row + run];
    let d = halves_at(row + p.width / 32u, 2u * run).xx;
    return Run(field(q, 0u, 4u), field(q, 4u, 4u), d, -8.0 * d);
}

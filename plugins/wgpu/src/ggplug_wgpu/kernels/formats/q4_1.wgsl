// Fields: 16 bytes of nibbles; d and m. A value is d × q + m.

const TWO_SCALES = false;
const HAS_OFFSET = true;

fn unpack(row: u32, run: u32) -> Run {
    let q = weights[row + run];
    let dm = halves_at(row + p.width / 32u, 4u * run);
    return Run(field(q, 0u, 4u), field(q, 4u, 4u), dm.xx, dm.yy);
}

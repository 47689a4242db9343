// Fields: 32 signed bytes; d. A value is d × q.

const TWO_SCALES = false;
const HAS_OFFSET = false;

fn unpack(row: u32, run: u32) -> Run {
    let d = halves_at(row + p.width / 16u, 2u * run).xx;
    return Run(weights[row + 2u * run], weights[row + 2u * run + 1u], d, vec2f());
}

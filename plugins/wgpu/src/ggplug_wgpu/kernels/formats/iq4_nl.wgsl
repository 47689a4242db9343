// Fields: 16 bytes of nibbles; d. A value is d × level[q].

const TWO_SCALES = false;
const HAS_OFFSET = false;

fn unpack(row: u32, run: u32) -> Run {
    let q = weights[row + run];
    let d = halves_at(row + p.width / 32u, 2u * run).xx;
    return Run(iq4_levels(q), iq4_levels(q >> vec4(4u)), d, vec2f());
}

// Body: for each run, four indices, and a word with four times seven signs and s.

const TWO_SCALES = false;
const BODY_BYTES = 64u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let indices = four_fields(bits_at(row, body + 8u * j), 8u, 8u);
    let rest = bits_at(row, body + 8u * j + 4u);
    let scale = odd_scales(row, run, vec2(rest >> 28u));
    return iq2_run(indices, with_parity(four_fields(rest, 7u, 7u)), scale);
}

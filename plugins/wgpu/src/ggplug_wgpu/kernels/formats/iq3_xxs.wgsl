// Body: 64 indices; for each run, a word with four times seven signs and s.

const TWO_SCALES = false;
const BODY_BYTES = 96u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let low = four_entries(four_fields(bits_at(row, body + 8u * j), 8u, 8u));
    let high = four_entries(four_fields(bits_at(row, body + 8u * j + 4u), 8u, 8u));
    let rest = bits_at(row, body + 64u + 4u * j);
    let scale = odd_scales(row, run, vec2(rest >> 28u)) / 4.0;
    return signed_run(low, high, with_parity(four_fields(rest, 7u, 7u)), scale);
}

// Body: 32 low bytes of indices; for each run, 16 bits with their tops, s and the direction.

const TWO_SCALES = false;
const BODY_BYTES = 48u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let rest = bits_at(row, body + 32u + 2u * j);
    let low = four_fields(bits_at(row, body + 4u * j), 8u, 8u);
    let scale = odd_scales(row, run, vec2((rest >> 12u) & 7u));
    return iq1_run(low + 256u * four_fields(rest, 3u, 3u), vec4((rest >> 15u) & 1u), scale);
}

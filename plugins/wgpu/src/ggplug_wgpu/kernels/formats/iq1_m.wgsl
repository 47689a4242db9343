// Body: 32 low bytes of indices; a nibble for each, with its top and direction; four 16-bit
// numbers, each with four 3-bit s and a nibble of d.

const TWO_SCALES = true;
const BODY_BYTES = 56u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let tops = bits_at(row, body + 32u + 2u * j);
    let indices = four_fields(bits_at(row, body + 4u * j), 8u, 8u) + 256u * four_fields(tops, 4u, 3u);
    let last = vec2(bits_at(row, body + 48u), bits_at(row, body + 52u));
    let pairs = ((last.x >> 12u) & 0xf000fu) | ((last.y >> 4u) & 0xf000f00u);
    let s = four_fields(select(last.x, last.y, j >= 4u) >> (j / 2u % 2u * 16u + j % 2u * 6u), 3u, 3u);
    let scale = unpack2x16float(pairs | (pairs >> 12u)).x * vec2f(2u * s.xy + 1u);
    return iq1_run(indices, four_fields(tops >> 3u, 4u, 1u), scale);
}

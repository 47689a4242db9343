// Body: 64 low bytes of indices, 8 of their tops and 32 of signs; eight nibbles s.

const TWO_SCALES = false;
const BODY_BYTES = 108u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let tops = bits_at(row, body + 64u + j);
    let low = four_fields(bits_at(row, body + 8u * j), 8u, 8u) + 256u * four_fields(tops, 1u, 1u);
    let high = four_fields(bits_at(row, body + 8u * j + 4u), 8u, 8u)
        + 256u * four_fields(tops >> 4u, 1u, 1u);
    let scale = odd_scales(row, run, vec2((bits_at(row, body + 104u) >> (4u * j)) & 15u));
    let signs = bits_at(row, body + 72u + 4u * j);
    return signed_run(four_entries(low), four_entries(high), signs, scale);
}

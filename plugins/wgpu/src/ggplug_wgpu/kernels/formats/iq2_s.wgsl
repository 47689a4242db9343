// Body: 32 low bytes of indices, 32 of signs and 8 of the indices' tops; sixteen nibbles s.

const TWO_SCALES = true;
const BODY_BYTES = 80u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let low = four_fields(bits_at(row, body + 4u * j), 8u, 8u);
    let tops = four_fields(bits_at(row, body + 64u + j), 2u, 2u);
    let scale = odd_scales(row, run, four_fields(bits_at(row, body + 72u + j), 4u, 4u).xy);
    return iq2_run(low + 256u * tops, bits_at(row, body + 32u + 4u * j), scale);
}

// Body: 32 times a 9-bit index and seven signs; sixteen nibbles s.

const TWO_SCALES = true;
const BODY_BYTES = 72u;

fn unpack(row: u32, run: u32) -> Run {
    let body = body_of(run);
    let j = run % 8u;
    let words = vec2(bits_at(row, body + 8u * j), bits_at(row, body + 8u * j + 4u));
    let entries = (words.xxyy >> vec4(0u, 16u, 0u, 16u)) & vec4(0xffffu);
    let scale = odd_scales(row, run, four_fields(bits_at(row, body + 64u + j), 4u, 4u).xy);
    return iq2_run(entries & vec4(511u), with_parity(entries >> vec4(9u)), scale);
}

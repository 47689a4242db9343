// What the IQ1, IQ2 and IQ3 formats share. A row has the bodies of its blocks, and then each d.

// Signed bytes: two words for each entry, or one in IQ3.
@group(0) @binding(11) var<storage, read> codebook: array<u32>;

const HAS_OFFSET = false;

// Where the body of a run's block starts, in bytes.
fn body_of(run: u32) -> u32 {
    return run / 8u * BODY_BYTES;
}

// d times the odd number that each half's s stands for.
fn odd_scales(row: u32, run: u32, s: vec2u) -> vec2f {
    return halves_at(row, p.width / 256u * BODY_BYTES + run / 8u * 2u).x * vec2f(2u * s + 1u);
}

// Four fields that start `stride` bits apart.
fn four_fields(word: u32, stride: u32, bits: u32) -> vec4u {
    return (vec4(word) >> (vec4(0u, 1u, 2u, 3u) * stride)) & vec4((1u << bits) - 1u);
}

fn two_entries(indices: vec2u) -> vec4u {
    let at = 2u * indices;
    return vec4(codebook[at.x], codebook[at.x + 1u], codebook[at.y], codebook[at.y + 1u]);
}

fn four_entries(at: vec4u) -> vec4u {
    return vec4(codebook[at.x], codebook[at.y], codebook[at.z], codebook[at.w]);
}

// The 32 signs, from seven for each entry. The eighth makes the count of negative values even.
fn with_parity(sevens: vec4u) -> u32 {
    let bytes = sevens | ((countOneBits(sevens) & vec4(1u)) << vec4(7u));
    return bytes.x | (bytes.y << 8u) | (bytes.z << 16u) | (bytes.w << 24u);
}

// Negates the bytes whose bits are set. None is zero, so nothing carries.
fn with_signs(sizes: vec4u, signs: u32) -> vec4u {
    let ones = fifth_bits(signs) >> vec4(4u);
    return (sizes ^ (ones * 255u)) + ones;
}

fn signed_run(low: vec4u, high: vec4u, signs: u32, scale: vec2f) -> Run {
    return Run(with_signs(low, signs), with_signs(high, signs >> 16u), scale, vec2f());
}

fn iq2_run(indices: vec4u, signs: u32, scale: vec2f) -> Run {
    return signed_run(two_entries(indices.xy), two_entries(indices.zw), signs, scale / 8.0);
}

// Bytes of −1, 0 or 1 become eight times that plus one, or minus one where `down` is 1.
fn shifted(bytes: vec4u, down: vec4u) -> vec4u {
    let raised = ((bytes & vec4(0x1f1f1f1fu)) << vec4(3u)) ^ vec4(0x81818181u);
    return (raised - down * 0x02020202u) ^ vec4(0x80808080u);
}

fn iq1_run(indices: vec4u, down: vec4u, scale: vec2f) -> Run {
    let low = shifted(two_entries(indices.xy), down.xxyy);
    return Run(low, shifted(two_entries(indices.zw), down.zzww), scale / 8.0, vec2f());
}

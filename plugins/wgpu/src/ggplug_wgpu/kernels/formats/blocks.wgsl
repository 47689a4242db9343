// What the quantized formats share. Each has a file that defines `unpack(row, run)`, which gives
// values 32 × run onwards of the row that starts at weights[row].
//
// A row holds one field of all its blocks, then the next field, so that quants lie on 16-byte
// bounds. FIELDS in _layout.py lists them.

@group(0) @binding(0) var<storage, read> weights: array<vec4u>;

// Each half is 16 signed bytes q, whose values are scale × q + offset.
struct Run {
    low: vec4u,
    high: vec4u,
    scale: vec2f,
    offset: vec2f,
}

// Values 4 × i onwards.
fn quad(run: Run, i: u32) -> vec4f {
    let second = i >= 4u;
    let word = select(run.low, run.high, second)[i % 4u];
    let q = bitcast<vec4i>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u);
    let scale = select(run.scale.x, run.scale.y, second);
    return scale * vec4f(q) + select(run.offset.x, run.offset.y, second);
}

// The word at a byte of a row, or its upper part if the byte is inside one.
fn bits_at(row: u32, byte: u32) -> u32 {
    return weights[row + byte / 16u][byte / 4u % 4u] >> (byte % 4u * 8u);
}

fn halves_at(row: u32, byte: u32) -> vec2f {
    return unpack2x16float(bits_at(row, byte));
}

// From each byte, `count` bits, starting at bit `first`.
fn field(bytes: vec4u, first: u32, count: u32) -> vec4u {
    return (bytes >> vec4(first)) & vec4(((1u << count) - 1u) * 0x01010101u);
}

// Sixteen bits, each as the value 16 in a byte of its own.
fn fifth_bits(bits: u32) -> vec4u {
    let nibbles = (vec4(bits) >> vec4(0u, 4u, 8u, 12u)) & vec4(15u);
    return (nibbles * 0x02040810u) & vec4(0x10101010u);
}

// The scale and the offset of run j, from the first 16 bytes of a Q4_K or Q5_K block.
fn six_bit_scales(head: vec4u, j: u32) -> vec2f {
    let bytes = head.yzw >> vec3(j % 4u * 8u);
    let late = (vec2(bytes.z, bytes.z >> 4u) & vec2(15u)) | ((bytes.xy >> vec2(2u)) & vec2(48u));
    return unpack2x16float(head.x) * vec2f(select(bytes.xy & vec2(63u), late, j >= 4u))
        * vec2(1.0, -1.0);
}

// Each byte, from 0 to 15, becomes that level of IQ4_NL: −127, −104, −83, … 89, 113.
fn iq4_levels(indices: vec4u) -> vec4u {
    var levels = vec4u();
    for (var shift = 0u; shift < 32u; shift += 8u) {
        let i = indices >> vec4(shift);
        let odd = (i & vec4(4u)) != vec4u();
        let negative = select(vec4(0xbfad9881u), vec4(0xf6eaddcfu), odd);
        let positive = select(vec4(0x26190d01u), vec4(0x71594535u), odd);
        let four = select(negative, positive, (i & vec4(8u)) != vec4u());
        levels |= ((four >> ((i & vec4(3u)) * 8u)) & vec4(255u)) << vec4(shift);
    }
    return levels;
}

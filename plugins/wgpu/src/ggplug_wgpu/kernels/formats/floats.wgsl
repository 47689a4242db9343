// F32, F16 and BF16, which BITS and BRAIN tell apart. A row is padded with zeros to whole runs of
// 32 values. Nothing needs unpacking, so a run is only its place.

@group(0) @binding(0) var<storage, read> weights: array<vec4u>;

alias Run = u32;

fn unpack(row: u32, run: u32) -> Run {
    return row + run * (BITS / 4u);
}

// Values 4 × i onwards.
fn quad(run: Run, i: u32) -> vec4f {
    if BITS == 32u {
        return bitcast<vec4f>(weights[run + i]);
    }
    let eight = weights[run + i / 2u];
    let words = select(eight.xy, eight.zw, i % 2u == 1u);
    if BRAIN {
        return bitcast<vec4f>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    }
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

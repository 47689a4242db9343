// What attention over pages takes, and how it unpacks a piece: 16 values of one cached
// position, or half of a run. `start` is the position's first word.

struct Params {
    groups: vec2u,
    table: vec2u,
    tile: vec2u,
    // The first token of this dispatch, and the one after its last.
    tokens: vec2u,
    group_size: u32,
    scale: f32,
    window: u32,
    has_recent: u32,
    reads_ahead: u32,
    splits: u32,
    // Each shard's splits have partial results of their own.
    first_part: u32,
    parts: u32,
}

@group(0) @binding(8) var<storage, read_write> last_positions: array<u32>;

fn last_position(token: u32, position: u32) -> u32 {
    if p.reads_ahead == 0u {
        return position;
    }
    return max(last_positions[token], position);
}

fn window_start(position: u32) -> u32 {
    return position - min(position, p.window - 1u);
}

fn cached_word(at: u32, is_recent: bool) -> u32 {
    if is_recent {
        return recent[at];
    }
    return cache[at];
}

fn float_piece(side: Side, start: u32, piece: u32, is_recent: bool) -> mat4x4f {
    let at = start + piece * select(side.bits, 16u, ALL_F16) / 2u * PAGE;
    var values: mat4x4f;
    for (var i = 0u; i < 4u; i++) {
        if !ALL_F16 && side.bits == 32u {
            let four = at + (4u * i + vec4(0u, 1u, 2u, 3u)) * PAGE;
            let words = vec4(cache[four.x], cache[four.y], cache[four.z], cache[four.w]);
            values[i] = bitcast<vec4f>(words);
        } else {
            let a = cached_word(at + 2u * i * PAGE, is_recent);
            let b = cached_word(at + (2u * i + 1u) * PAGE, is_recent);
            let brain = vec4(a << 16u, a, b << 16u, b) & vec4(0xffff0000u);
            let ieee = vec4(unpack2x16float(a), unpack2x16float(b));
            values[i] = select(ieee, bitcast<vec4f>(brain), !ALL_F16 && side.coding == BRAIN);
        }
    }
    return values;
}

// A value is scale × quant + offset.
fn scale_and_offset(side: Side, start: u32, run: u32) -> vec2f {
    let at = start + scales_offset(side, run / BLOCK_RUNS);
    let j = run % BLOCK_RUNS;
    if side.coding == CENTRED {
        let d = unpack2x16float(cache[at + j / 2u * PAGE] >> (j % 2u * 16u)).x;
        return d * vec2(1.0, -f32(1u << (side.bits - 1u)));
    }
    let low = extractBits(cache[at + (1u + j / 4u) * PAGE], j % 4u * 8u, 8u);
    let m = (low >> 6u) | (extractBits(cache[at + 3u * PAGE], 4u * j, 4u) << 2u);
    return unpack2x16float(cache[at]) * vec2(f32(low & 63u), -f32(m));
}

fn quantized_piece(side: Side, start: u32, piece: u32) -> mat4x4f {
    let run = start + piece / 2u * side.bits * PAGE;
    let at = run + piece % 2u * (side.bits / 2u) * PAGE;
    var quants = vec2(cache[at], cache[at + PAGE]).xxyy;
    if side.bits == 8u {
        quants = vec4(quants.xz, cache[at + 2u * PAGE], cache[at + 3u * PAGE]);
    } else {
        quants = (quants >> vec4(0u, 4u, 0u, 4u)) & vec4(0x0f0f0f0fu);
    }
    if side.bits == 5u {
        let fifth = vec4(cache[run + 4u * PAGE]) >> (piece % 2u * 4u + vec4(0u, 1u, 2u, 3u));
        quants |= (fifth & vec4(0x01010101u)) << vec4(4u);
    }
    let rule = scale_and_offset(side, start, piece / 2u);
    var values: mat4x4f;
    for (var i = 0u; i < 4u; i++) {
        let bytes = (vec4(quants[i]) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
        values[i] = rule.x * vec4f(bytes) + rule.y;
    }
    return values;
}

// Zeros past the end of the head.
fn read_piece(start: u32, is_recent: bool, is_values: bool, head: u32, piece: u32) -> mat4x4f {
    let side = side_of(is_values, is_recent);
    let pieces = ceil_div(side.size, 32u) * 2u;
    if piece >= pieces {
        return mat4x4f();
    }
    if select(QUANTIZED_KEYS, QUANTIZED_VALUES, is_values) && !is_recent {
        return quantized_piece(side, start + side.start, head * pieces + piece);
    }
    return float_piece(side, start + side.start, head * pieces + piece, is_recent);
}

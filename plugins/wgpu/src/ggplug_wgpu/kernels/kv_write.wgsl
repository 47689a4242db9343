// A workgroup rounds one block of 256 keys or values of one token, as graph/_rounding.py does, and
// writes it to the cache and to the recent cache. A thread packs whole words.

struct Params {
    groups: vec2u,
    table: vec2u,
}

@group(0) @binding(6) var<storage, read_write> k: array<f32>;
@group(0) @binding(7) var<storage, read_write> v: array<f32>;

const MAX_MULTIPLE = 63.0;

// A quant is (value + raise) / step, rounded. `code` is the run's share of the block's scales.
struct Rule {
    step: f32,
    raise: f32,
    code: u32,
}

var<workgroup> block: array<f32, BLOCK_RUNS * 32u>;
// Each run's least and greatest value, and whether one is not finite.
var<workgroup> ranges: array<vec3f, BLOCK_RUNS>;
var<workgroup> rules: array<Rule, BLOCK_RUNS>;
// Thread 0 both chooses and writes them.
var<private> block_scales: u32;

fn steps(x: f32, step: f32, least: f32, most: f32) -> f32 {
    return clamp(select(round(x / step), 0.0, step == 0.0), least, most);
}

fn centred_rule(bits: u32, range: vec3f) -> Rule {
    var exact = select(range.x, range.y, range.y > -range.x) / -f32(1u << (bits - 1u));
    if bits == 8u {
        exact = abs(exact) * 128.0 / 127.0;
    }
    let d = select(half_bits(exact), HALF_NAN, range.z != 0.0);
    return Rule(unpack2x16float(d).x, 0.0, d);
}

fn offset_rule(bits: u32, own: u32) -> Rule {
    var depth = 0.0;
    var broken = 0.0;
    for (var run = 0u; run < BLOCK_RUNS; run++) {
        depth = max(depth, -ranges[run].x);
        broken += ranges[run].z;
    }
    let dmin_bits = half_bits(depth / MAX_MULTIPLE);
    let dmin = unpack2x16float(dmin_bits).x;
    var widest = 0.0;
    var wanted = vec2f();
    for (var run = 0u; run < BLOCK_RUNS; run++) {
        let m = steps(-ranges[run].x, dmin, 0.0, MAX_MULTIPLE);
        let scale = max(ranges[run].y + dmin * m, 0.0) / f32((1u << bits) - 1u);
        widest = max(widest, scale);
        wanted = select(wanted, vec2(scale, m), run == own);
    }
    let d_bits = select(half_bits(widest / MAX_MULTIPLE), HALF_NAN, broken != 0.0);
    let d = unpack2x16float(d_bits).x;
    block_scales = d_bits | (dmin_bits << 16u);
    let s = steps(wanted.x, d, 1.0, MAX_MULTIPLE);
    return Rule(d * s, dmin * wanted.y, u32(s) | (u32(wanted.y) << 6u));
}

fn quant_word(side: Side, run: u32, w: u32) -> u32 {
    let rule = rules[run];
    let zero = select(0.0, f32(1u << (side.bits - 1u)), side.coding == CENTRED);
    let least = f32(side.bits == 8u) - zero;
    let most = f32((1u << side.bits) - 1u) - zero;
    // The bits that this word has of each of its values, and the first of those values.
    let is_fifth = side.bits == 5u && w == 4u;
    let width = select(select(4u, 8u, side.bits == 8u), 1u, is_fifth);
    let first = run * 32u + select(w * 32u / width, 0u, is_fifth);
    var word = 0u;
    for (var i = 0u; i < 32u / width; i++) {
        let q = u32(steps(block[first + i] + rule.raise, rule.step, least, most) + zero);
        word |= extractBits(q, select(0u, 4u, is_fifth), width) << (i % 4u * 8u + i / 4u * width);
    }
    return word;
}

fn scales_word(side: Side, w: u32) -> u32 {
    if side.coding == CENTRED {
        return rules[2u * w].code | (rules[2u * w + 1u].code << 16u);
    }
    if w == 0u {
        return block_scales;
    }
    var word = 0u;
    for (var run = 0u; run < BLOCK_RUNS; run++) {
        if w == 3u {
            word |= (rules[run].code >> 8u) << (4u * run);
        } else if w == 1u + run / 4u {
            word |= (rules[run].code & 255u) << (run % 4u * 8u);
        }
    }
    return word;
}

fn choose_rules(side: Side) {
    if thread < BLOCK_RUNS {
        var range = vec3(-LOWEST, LOWEST, 0.0);
        for (var i = thread * 32u; i < (thread + 1u) * 32u; i++) {
            let broken = f32(magnitude_bits(block[i]) >= 0x7f800000u);
            range = vec3(min(range.x, block[i]), max(range.y, block[i]), range.z + broken);
        }
        ranges[thread] = range;
    }
    workgroupBarrier();
    if thread < BLOCK_RUNS {
        if side.coding == CENTRED {
            rules[thread] = centred_rule(side.bits, ranges[thread]);
        } else {
            rules[thread] = offset_rule(side.bits, thread);
        }
    }
    workgroupBarrier();
}

fn work(group: u32) {
    let key_blocks = ceil_div(row_runs(fixed.keys.z), BLOCK_RUNS);
    let blocks = key_blocks + ceil_div(row_runs(fixed.values.z), BLOCK_RUNS);
    let token = group / blocks;
    let is_values = group % blocks >= key_blocks;
    let index = group % blocks - select(0u, key_blocks, is_values);
    let side = side_of(is_values, false);
    let first_run = index * BLOCK_RUNS;
    let runs = min(row_runs(side.size) - first_run, BLOCK_RUNS);

    let padded = ceil_div(side.size, 32u) * 32u;
    for (var i = thread; i < BLOCK_RUNS * 32u; i += THREADS) {
        let head = (first_run * 32u + i) / padded;
        let column = (first_run * 32u + i) % padded;
        let at = (token * fixed.heads + head) * side.size + column;
        if head >= fixed.heads || column >= side.size {
            block[i] = 0.0;
        } else if is_values {
            block[i] = v[at];
        } else {
            block[i] = k[at];
        }
    }
    workgroupBarrier();
    let quantized = QUANTIZES && side.coding >= CENTRED;
    if quantized {
        choose_rules(side);
    }

    let position = positions[token];
    let page = page_start(sequences[token], position / PAGE, false);
    if page != ELSEWHERE {
        let start = page + side.start + position % PAGE;
        for (var w = thread; w < runs * side.bits; w += THREADS) {
            let at = start + (first_run * side.bits + w) * PAGE;
            if quantized {
                cache[at] = quant_word(side, w / side.bits, w % side.bits);
            } else {
                cache[at] = float_word(side, w);
            }
        }
        if quantized && thread < 4u {
            cache[start + scales_offset(side, index) + thread * PAGE] = scales_word(side, thread);
        }
    }
    if fixed.recent_shard.y != 0u {
        let twin = side_of(is_values, true);
        let own = page_start(sequences[token], position / PAGE, true);
        for (var w = thread; w < select(runs * 16u, 0u, own == ELSEWHERE); w += THREADS) {
            let at = own + twin.start + position % PAGE + (first_run * 16u + w) * PAGE;
            recent[at] = float_word(twin, w);
        }
    }
}

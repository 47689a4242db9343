// Draws a token in whole numbers, as the op defines it. A workgroup owns a row. Each thread weighs
// one candidate, and the first thread then adds the weights up.

struct Params {
    groups: vec2u,
    width: u32,
}

struct Rule {
    top_k: u32,
    reach: u32,
    top_p: u32,
    rate: u32,
    number: u32,
}

@group(0) @binding(0) var<storage, read_write> logits: array<f32>;
@group(0) @binding(1) var<storage, read_write> ids: array<u32>;
@group(0) @binding(2) var<storage, read_write> rules: array<Rule>;
@group(0) @binding(3) var<storage, read_write> y: array<u32>;

const ONE = 0x40000000u;
const UNTEMPERED = 1512775u;
const LN_2 = 45426u;

var<workgroup> gaps: array<u32, THREADS>;
// Each candidate's weight without the temperature, and then each one's with it.
var<workgroup> masses: array<u32, 2 * THREADS>;

// The upper word of a product, since WGSL has no 64-bit integers.
fn high_word(a: u32, b: u32) -> u32 {
    let one = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (one & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (one >> 16u) + (other >> 16u);
}

fn share_of(whole: u32, share: u32) -> u32 {
    return (high_word(whole, share) << 2u) | ((whole * share) >> 30u);
}

fn fixed_logit(at: u32) -> i32 {
    return i32(clamp(logits[at], -32767.0, 32767.0) * 65536.0);
}

fn weight(gap: u32, rate: u32) -> u32 {
    let high = high_word(gap, rate);
    let t = (((high & 15u) << 10u) | ((gap * rate) >> 22u)) * LN_2;
    var power = ONE;
    for (var n = 6u; n > 0u; n--) {
        power = ONE - share_of(power, t) / n;
    }
    return power >> min(6u + (high >> 4u), 31u);
}

// How many of the `count` weights from `first` it takes to reach a share of their sum, and `more`.
fn needed(first: u32, count: u32, share: u32, more: u32) -> u32 {
    var total = 0u;
    for (var i = 0u; i < count; i++) {
        total += masses[first + i];
    }
    let goal = share_of(total, share) + more;
    var taken = 1u;
    for (var sum = masses[first]; taken < count && sum < goal; taken++) {
        sum += masses[first + taken];
    }
    return taken;
}

fn work(group: u32) {
    let rule = rules[group];
    let row = group * p.width;
    let count = clamp(rule.top_k, 1u, p.width);
    if thread < count {
        let best = fixed_logit(row);
        let gap = bitcast<u32>(best) - bitcast<u32>(min(fixed_logit(row + thread), best));
        gaps[thread] = gap;
        masses[thread] = weight(gap, UNTEMPERED);
        masses[THREADS + thread] = weight(gap, rule.rate);
    }
    workgroupBarrier();
    if thread == 0u {
        var kept = 0u;
        for (var i = 0u; i < count; i++) {
            kept += u32(gaps[i] <= rule.reach);
        }
        if rule.top_p < ONE {
            kept = min(kept, needed(0u, count, rule.top_p, 0u));
        }
        y[group] = ids[row + needed(THREADS, kept, rule.number, 1u) - 1u];
    }
}

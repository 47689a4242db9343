// How prefill attention walks the spans of a step's own keys and values. A page is 32 rows.

struct Fixed {
    // The third of each is the size of a head.
    keys: vec4u,
    values: vec4u,
    heads: u32,
}

struct Params {
    groups: vec2u,
    tile: vec2u,
    // The first token of this dispatch, and the one after its last.
    tokens: vec2u,
    rows: u32,
    group_size: u32,
    scale: f32,
    splits: u32,
    first_part: u32,
    parts: u32,
}

@group(0) @binding(0) var<storage, read_write> k: array<f32>;
@group(0) @binding(1) var<storage, read_write> v: array<f32>;
@group(0) @binding(2) var<storage, read_write> spans: array<vec2u>;
@group(0) @binding(15) var<uniform> fixed: Fixed;

const PAGE = 32u;
const ELSEWHERE = 0xffffffffu;

// Adjacent tokens from `token` on, whose spans all lie from `start` to `stop`. `first` counts from
// the workgroup's first token.
struct Streak {
    first: u32,
    count: u32,
    token: u32,
    start: u32,
    stop: u32,
}

// `start` is the page's first row. No token of the streak needs a row outside `low` to `high`.
struct Visit {
    page: u32,
    start: u32,
    low: u32,
    high: u32,
}

// A streak ends where the next text starts.
fn streak_at(token: u32, first: u32, most: u32) -> Streak {
    var streak = Streak(first, 1u, token, spans[token].x, spans[token].y);
    for (; streak.count < most && spans[token + streak.count].x < streak.stop; streak.count++) {
        streak.start = min(streak.start, spans[token + streak.count].x);
        streak.stop = max(streak.stop, spans[token + streak.count].y);
    }
    streak.stop = min(streak.stop, p.rows);
    return streak;
}

fn sees(streak: Streak, visit: Visit, row: u32, position: u32) -> bool {
    let place = place_in_streak(streak, row);
    let span = spans[streak.token + min(place, streak.count - 1u)];
    return place < streak.count && position >= span.x && position < span.y;
}

// 16 values of a head, with zeros past its end.
fn visited_piece(visit: Visit, slot: u32, is_values: bool, head: u32, piece: u32) -> mat4x4f {
    let size = fixed.keys.z;
    let start = ((visit.start + slot) * fixed.heads + head) * size;
    var values = mat4x4f();
    if 16u * piece >= size {
        return values;
    }
    for (var i = 0u; i < 4u; i++) {
        let columns = 16u * piece + 4u * i + vec4(0u, 1u, 2u, 3u);
        let at = start + min(columns, vec4(size - 1u));
        var quad: vec4f;
        if is_values {
            quad = vec4(v[at.x], v[at.y], v[at.z], v[at.w]);
        } else {
            quad = vec4(k[at.x], k[at.y], k[at.z], k[at.w]);
        }
        values[i] = select(vec4f(), quad, columns < vec4(size));
    }
    return values;
}

fn visit_count(streak: Streak) -> u32 {
    let end = ceil_div(streak.stop, PAGE);
    return end - min(streak.start / PAGE, end);
}

fn visit_at(streak: Streak, token: u32, i: u32) -> Visit {
    let page = streak.start / PAGE + i;
    return Visit(page, page * PAGE, streak.start, streak.stop - 1u);
}

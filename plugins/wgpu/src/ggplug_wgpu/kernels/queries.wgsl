// Which queries a workgroup of prefill attention owns, and where their results go.
//
// It has up to ROWS queries of one cache head: p.tile.x tokens by p.tile.y query heads. It also has
// one of p.splits shares of their pages. A partial result for merge.wgsl is a query's sums, then
// its largest score and the total of its shares. With no p.parts, `partials` is y itself.

@group(0) @binding(6) var<storage, read_write> q: array<f32>;
@group(0) @binding(7) var<storage, read_write> partials: array<vec4f>;
@group(0) @binding(9) var<storage, read_write> value_q: array<f32>;

// `skipped` counts this dispatch's tokens before the workgroup's own.
struct Task {
    split: u32,
    first_member: u32,
    head: u32,
    skipped: u32,
    tokens: u32,
}

fn task_of(group: u32) -> Task {
    let member_tiles = ceil_div(p.group_size, p.tile.y);
    let first_member = group / p.splits % member_tiles * p.tile.y;
    let head = group / p.splits / member_tiles % fixed.heads;
    let skipped = group / p.splits / member_tiles / fixed.heads * p.tile.x;
    let tokens = min(p.tokens.y - p.tokens.x - skipped, p.tile.x);
    return Task(group % p.splits, first_member, head, skipped, tokens);
}

fn place_in_streak(streak: Streak, row: u32) -> u32 {
    return row / p.tile.y - streak.first;
}

// A row's query, counted over this dispatch's tokens and all heads, or ELSEWHERE for a spare row.
fn query_of(task: Task, row: u32) -> u32 {
    let member = task.first_member + row % p.tile.y;
    let query = ((task.skipped + row / p.tile.y) * fixed.heads + task.head) * p.group_size + member;
    return select(ELSEWHERE, query, row / p.tile.y < task.tokens && member < p.group_size);
}

// Values 4 × i onwards of a query, with zeros past its end.
fn query_quad(query: u32, is_values: bool, i: u32) -> vec4f {
    let size = select(fixed.keys.z, fixed.values.z, is_values);
    let start = (p.tokens.x * fixed.heads * p.group_size + query) * size + 4u * i;
    var values = vec4f();
    for (var j = 0u; j < 4u; j++) {
        if query != ELSEWHERE && 4u * i + j < size {
            if is_values {
                values[j] = value_q[start + j];
            } else {
                values[j] = q[start + j];
            }
        }
    }
    return p.scale * values;
}

// A team brings 16 values of each position.
fn needed_piece(visit: Visit, head: u32, is_values: bool, piece: u32) -> mat4x4f {
    let position = visit.page * PAGE + thread % TEAM;
    if position < visit.low || position > visit.high {
        return mat4x4f();
    }
    return visited_piece(visit, thread % TEAM, is_values, head, piece);
}

fn partial_start(task: Task, query: u32) -> u32 {
    return (query * p.parts + p.first_part + task.split) * (ceil_div(fixed.values.z, 4u) + 1u);
}

fn write_sums(task: Task, query: u32, i: u32, sums: vec4f, total: f32) {
    let quads = ceil_div(fixed.values.z, 4u);
    if query == ELSEWHERE || i >= quads {
        return;
    }
    if p.parts == 0u {
        partials[query * quads + i] = sums / total;
    } else {
        partials[partial_start(task, query) + i] = sums;
    }
}

fn write_softmax(task: Task, query: u32, peak: f32, total: f32) {
    if query != ELSEWHERE && p.parts != 0u {
        let at = partial_start(task, query) + ceil_div(fixed.values.z, 4u);
        partials[at] = vec4(peak, total, 0.0, 0.0);
    }
}

// Flash attention for a token that shares its pages with no other, as in decoding.
//
// A workgroup owns four queries of one cache head, and one of p.splits shares of their pages. It
// leaves a partial result for merge.wgsl, or with no p.parts the whole result. A team has one piece
// of 16 keys and values, and a thread one position of each page, with a softmax of its own. So the
// cache goes straight to registers, and the positions meet only after the last page. A vec4f has a
// value for each query.

@group(0) @binding(6) var<storage, read_write> q: array<f32>;
@group(0) @binding(7) var<storage, read_write> partials: array<f32>;

var<workgroup> queries: array<vec4f, TEAMS * 16u>;
// Each piece's part of the scores. Pages use the halves in turn, which saves a barrier.
var<workgroup> scores: array<vec4f, 2u * THREADS>;

var<private> peak: vec4f;
var<private> total: vec4f;
var<private> sums: array<vec4f, 16>;

fn attend(start: u32, is_recent: bool, head: u32, is_seen: bool, half: u32) {
    let piece = thread / TEAM;
    var keys = mat4x4f();
    var values = mat4x4f();
    // A position that is not seen may hold NaN.
    if is_seen {
        keys = read_piece(start + thread % TEAM, is_recent, false, head, piece);
        values = read_piece(start + thread % TEAM, is_recent, true, head, piece);
    }
    var score = vec4f();
    for (var i = 0u; i < 16u; i++) {
        score += keys[i / 4u][i % 4u] * queries[piece * 16u + i];
    }
    scores[half + thread] = score;
    workgroupBarrier();
    if is_seen {
        score = vec4f();
        for (var i = 0u; i < TEAMS; i++) {
            score += scores[half + i * TEAM + thread % TEAM];
        }
        let higher = max(peak, score);
        let share = exp(score - higher);
        let rescale = exp(peak - higher);
        peak = higher;
        total = total * rescale + share;
        for (var i = 0u; i < 16u; i++) {
            sums[i] = sums[i] * rescale + share * values[i / 4u][i % 4u];
        }
    }
}

// A thread hands half of its sums to the one at this distance, and adds that one's other half.
fn fold(distance: u32) {
    let is_upper = (thread & distance) != 0u;
    for (var i = 0u; i < distance; i++) {
        let given = bitcast<vec4u>(select(sums[i + distance], sums[i], is_upper));
        let kept = select(sums[i], sums[i + distance], is_upper);
        sums[i] = kept + bitcast<vec4f>(neighbour(given, distance));
    }
}

fn work(group: u32) {
    let member_tiles = ceil_div(p.group_size, 4u);
    let split = group % p.splits;
    let first_member = group / p.splits % member_tiles * 4u;
    let members = min(p.group_size - first_member, 4u);
    let head = group / p.splits / member_tiles % fixed.heads;
    let skipped = group / p.splits / member_tiles / fixed.heads;
    let token = p.tokens.x + skipped;
    let position = positions[token];
    let last = last_position(token, position);
    let sequence = sequences[token];
    let own_query = head * p.group_size + first_member;

    if thread < TEAMS * 16u {
        var values = vec4f();
        for (var i = 0u; i < 4u; i++) {
            if i < members && thread < fixed.keys.z {
                let query = token * fixed.heads * p.group_size + own_query + i;
                values[i] = q[query * fixed.keys.z + thread];
            }
        }
        queries[thread] = p.scale * values;
    }
    workgroupBarrier();

    peak = vec4(LOWEST);
    var half = 0u;
    let last_page = min(last / PAGE, p.table.y - 1u);
    for (var page = window_start(position) / PAGE + split; page <= last_page; page += p.splits) {
        let is_recent = !ALL_F16 && p.has_recent != 0u && page == last / PAGE;
        let start = page_start(sequence, page, is_recent);
        if start != ELSEWHERE {
            let own = page * PAGE + thread % TEAM;
            attend(start, is_recent, head, own >= window_start(position) && own <= last, half);
            half ^= THREADS;
        }
    }

    let highest = team_max(peak);
    let rescale = exp(peak - highest);
    total = team_sum(total * rescale);
    for (var i = 0u; i < 16u; i++) {
        sums[i] *= rescale;
    }
    fold(8u);
    fold(4u);
    fold(2u);
    fold(1u);
    let sum = sums[0] + bitcast<vec4f>(neighbour(bitcast<vec4u>(sums[0]), 16u));

    let column = thread / TEAM * 16u + thread % 16u;
    let size = 4u * ceil_div(fixed.values.z, 4u);
    for (var i = 0u; i < 4u; i++) {
        let query = skipped * fixed.heads * p.group_size + own_query + i;
        let is_whole = p.parts == 0u;
        let at = (query * p.parts + p.first_part + split) * (size + 4u);
        if i < members && thread % TEAM < 16u && column < size {
            let value = select(sum[i], sum[i] / total[i], is_whole);
            partials[select(at, query * size, is_whole) + column] = value;
        }
        if i < members && thread == 0u && !is_whole {
            partials[at + size] = highest[i];
            partials[at + size + 1u] = total[i];
        }
    }
}

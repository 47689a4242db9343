// Flash attention, with an online softmax. attend_pages.wgsl or attend_spans.wgsl says which keys
// and values a query sees, and reads them. Both deal in pages of 32 positions.
//
// A workgroup of 128 threads owns up to ROWS queries of one cache head: p.tile.x tokens by p.tile.y
// query heads. It also owns one of p.splits shares of their pages, and leaves a partial result for
// merge.wgsl. A page passes through workgroup memory in tiles of 32 positions by 64 values, keys
// first. For the scores, a thread has one position and every fourth query. For the sums, it has
// four values of each tile and every eighth query.
//
// With `value_q`, the values also count in the scores. It starts at the tile LATENT_TILE of a row
// of queries, which is otherwise 0.

@group(0) @binding(6) var<storage, read_write> q: array<f32>;
@group(0) @binding(7) var<storage, read_write> partials: array<vec4f>;
@group(0) @binding(9) var<storage, read_write> value_q: array<f32>;

const TILE_QUADS = 16u;
// One spare entry puts the quads of a position in different banks.
const TILE_STRIDE = PAGE + 1u;
const SCORE_ROWS = ROWS / TEAMS;
const SCORE_PACKS = (SCORE_ROWS + 3u) / 4u;
const SIDES = 1u + min(LATENT_TILE, 1u);
const SUM_STEP = THREADS / TILE_QUADS;
const SUM_ROWS = ROWS / SUM_STEP;

var<workgroup> queries: array<vec4f, ROWS * (LATENT_TILE + HEAD_TILES) * TILE_QUADS>;
var<workgroup> tile: array<vec4<Stored>, TILE_QUADS * TILE_STRIDE>;
var<workgroup> shares: array<f32, ROWS * PAGE>;
var<workgroup> rescales: array<f32, ROWS>;

// For each of a thread's queries: the largest score, its own position's shares, and its sums.
var<private> peaks: array<vec4f, SCORE_PACKS>;
var<private> totals: array<vec4f, SCORE_PACKS>;
var<private> sums: array<array<vec4f, SUM_ROWS>, HEAD_TILES>;

fn place_in_streak(streak: Streak, row: u32) -> u32 {
    return row / p.tile.y - streak.first;
}

// A team brings 16 values of each position.
fn bring_tile(visit: Visit, head: u32, index: u32, is_values: bool) {
    let slot = thread % TEAM;
    let position = visit.page * PAGE + slot;
    var values = mat4x4f();
    if position >= visit.low && position <= visit.high {
        let piece = index * TEAMS + thread / TEAM;
        values = visited_piece(visit, slot, is_values, head, piece);
    }
    workgroupBarrier();
    for (var i = 0u; i < 4u; i++) {
        tile[(thread / TEAM * 4u + i) * TILE_STRIDE + slot] = vec4<Stored>(values[i]);
    }
    workgroupBarrier();
}

fn score(streak: Streak, visit: Visit, head: u32) {
    let slot = thread % TEAM;
    let team = thread / TEAM;
    var scores: array<vec4f, SCORE_PACKS>;
    for (var side = 0u; side < SIDES; side++) {
        let quads = ceil_div(select(fixed.keys.z, fixed.values.z, side == 1u), 4u);
        for (var first = 0u; first < quads; first += TILE_QUADS) {
            bring_tile(visit, head, first / TILE_QUADS, side == 1u);
            let start = side * LATENT_TILE * TILE_QUADS + first;
            for (var i = 0u; i < min(quads - first, TILE_QUADS); i++) {
                let key = vec4f(tile[i * TILE_STRIDE + slot]);
                for (var r = 0u; r < SCORE_ROWS; r++) {
                    let query = queries[(start + i) * ROWS + r * TEAMS + team];
                    scores[r / 4u][r % 4u] += dot(key, query);
                }
            }
        }
    }
    for (var pack = 0u; pack < SCORE_PACKS; pack++) {
        let rows = (4u * pack + vec4(0u, 1u, 2u, 3u)) * TEAMS + team;
        var seen = vec4(false);
        for (var r = 0u; r < min(SCORE_ROWS, 4u); r++) {
            seen[r] = sees(streak, visit, rows[r], visit.page * PAGE + slot);
        }
        let peak = max(peaks[pack], team_max(select(vec4(LOWEST), scores[pack], seen)));
        let share = select(vec4f(), exp(scores[pack] - peak), seen);
        let rescale = exp(peaks[pack] - peak);
        peaks[pack] = peak;
        totals[pack] = totals[pack] * rescale + share;
        for (var r = 0u; r < min(SCORE_ROWS, 4u); r++) {
            shares[rows[r] * PAGE + slot] = share[r];
            if slot == 0u {
                rescales[rows[r]] = rescale[r];
            }
        }
    }
}

fn accumulate(streak: Streak, visit: Visit, head: u32) {
    let first_row = thread / TILE_QUADS;
    let slots = min(visit.high + 1u - visit.page * PAGE, PAGE);
    // A constant bound keeps the sums in registers.
    for (var index = 0u; index < HEAD_TILES; index++) {
        if index * 4u * TILE_QUADS >= fixed.values.z {
            break;
        }
        bring_tile(visit, head, index, true);
        var added = array<vec4f, SUM_ROWS>();
        for (var slot = 0u; slot < select(0u, slots, first_row < p.tile.x * p.tile.y); slot++) {
            let value = vec4f(tile[thread % TILE_QUADS * TILE_STRIDE + slot]);
            for (var r = 0u; r < SUM_ROWS; r++) {
                added[r] += shares[(first_row + r * SUM_STEP) * PAGE + slot] * value;
            }
        }
        for (var r = 0u; r < SUM_ROWS; r++) {
            // Another sequence's NaN must not reach this row through a share of zero.
            let row = first_row + r * SUM_STEP;
            if place_in_streak(streak, row) < streak.count {
                sums[index][r] = sums[index][r] * rescales[row] + added[r];
            }
        }
    }
}

// A row's query, counted over all tokens and heads, or ELSEWHERE if the row is spare.
fn query_of(row: u32, first_token: u32, tokens: u32, head: u32, first_member: u32) -> u32 {
    let member = first_member + row % p.tile.y;
    let query = ((first_token + row / p.tile.y) * fixed.heads + head) * p.group_size + member;
    return select(ELSEWHERE, query, row / p.tile.y < tokens && member < p.group_size);
}

fn work(group: u32) {
    let member_tiles = ceil_div(p.group_size, p.tile.y);
    let split = group % p.splits;
    let first_member = group / p.splits % member_tiles * p.tile.y;
    let head = group / p.splits / member_tiles % fixed.heads;
    let skipped = group / p.splits / member_tiles / fixed.heads * p.tile.x;
    let first_token = p.tokens.x + skipped;
    let tokens = min(p.tokens.y - first_token, p.tile.x);

    for (var side = 0u; side < SIDES; side++) {
        let size = select(fixed.keys.z, fixed.values.z, side == 1u);
        let quads = ceil_div(size, 4u);
        for (var i = thread; i < ROWS * quads; i += THREADS) {
            let query = query_of(i / quads, first_token, tokens, head, first_member);
            let column = i % quads * 4u;
            var values = vec4f();
            for (var j = 0u; j < select(min(size - column, 4u), 0u, query == ELSEWHERE); j++) {
                if side == 1u {
                    values[j] = value_q[query * size + column + j];
                } else {
                    values[j] = q[query * size + column + j];
                }
            }
            let quad = side * LATENT_TILE * TILE_QUADS + i % quads;
            queries[quad * ROWS + i / quads] = p.scale * values;
        }
    }
    for (var pack = 0u; pack < SCORE_PACKS; pack++) {
        peaks[pack] = vec4(LOWEST);
    }

    for (var first = 0u; first < tokens;) {
        let streak = streak_at(first_token + first, first, tokens - first);
        attend(streak, first_token + first, head, split);
        first += streak.count;
    }

    // A partial result is its sums, then the largest score and the total of the shares.
    let quads = ceil_div(fixed.values.z, 4u);
    let part = p.first_part + split;
    for (var pack = 0u; pack < SCORE_PACKS; pack++) {
        let total = team_sum(totals[pack]);
        let r = thread % TEAM;
        let row = (4u * pack + r) * TEAMS + thread / TEAM;
        let query = query_of(row, skipped, tokens, head, first_member);
        if r < min(SCORE_ROWS, 4u) && query != ELSEWHERE {
            let at = (query * p.parts + part) * (quads + 1u) + quads;
            partials[at] = vec4(peaks[pack][r], total[r], 0.0, 0.0);
        }
    }
    for (var index = 0u; index < HEAD_TILES; index++) {
        let i = index * TILE_QUADS + thread % TILE_QUADS;
        for (var r = 0u; r < SUM_ROWS; r++) {
            let row = thread / TILE_QUADS + r * SUM_STEP;
            let query = query_of(row, skipped, tokens, head, first_member);
            if query != ELSEWHERE && i < quads {
                partials[(query * p.parts + part) * (quads + 1u) + i] = sums[index][r];
            }
        }
    }
}

// Flash attention, with an online softmax. attend_pages.wgsl or attend_spans.wgsl says which keys
// and values a query sees, and reads them. Both deal in pages of 32 positions.
//
// A workgroup of 128 threads has the queries that queries.wgsl gives it. A page passes through
// workgroup memory in tiles of 32 positions by 64 values, keys first. For the scores, a thread has
// one position and every fourth query. For the sums, it has four values of each tile and every
// eighth query.
//
// With `value_q`, the values also count in the scores. It starts at the tile LATENT_TILE of a row
// of queries, which is otherwise 0.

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

fn bring_tile(visit: Visit, head: u32, index: u32, is_values: bool) {
    let slot = thread % TEAM;
    let values = needed_piece(visit, head, is_values, index * TEAMS + thread / TEAM);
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

fn work(group: u32) {
    let task = task_of(group);
    for (var side = 0u; side < SIDES; side++) {
        let quads = ceil_div(select(fixed.keys.z, fixed.values.z, side == 1u), 4u);
        for (var i = thread; i < ROWS * quads; i += THREADS) {
            let values = query_quad(query_of(task, i / quads), side == 1u, i % quads);
            queries[(side * LATENT_TILE * TILE_QUADS + i % quads) * ROWS + i / quads] = values;
        }
    }
    for (var pack = 0u; pack < SCORE_PACKS; pack++) {
        peaks[pack] = vec4(LOWEST);
    }

    for (var first = 0u; first < task.tokens;) {
        let token = p.tokens.x + task.skipped + first;
        let streak = streak_at(token, first, task.tokens - first);
        for (var i = task.split; i < visit_count(streak); i += p.splits) {
            let visit = visit_at(streak, token, i);
            if visit.start != ELSEWHERE {
                score(streak, visit, task.head);
                accumulate(streak, visit, task.head);
            }
        }
        first += streak.count;
    }

    // The totals reach the threads that have the sums in the place of the rescales.
    workgroupBarrier();
    for (var pack = 0u; pack < SCORE_PACKS; pack++) {
        let total = team_sum(totals[pack]);
        let r = thread % TEAM;
        let row = (4u * pack + r) * TEAMS + thread / TEAM;
        if r < min(SCORE_ROWS, 4u) {
            write_softmax(task, query_of(task, row), peaks[pack][r], total[r]);
            rescales[row] = total[r];
        }
    }
    workgroupBarrier();
    for (var index = 0u; index < HEAD_TILES; index++) {
        let i = index * TILE_QUADS + thread % TILE_QUADS;
        for (var r = 0u; r < SUM_ROWS; r++) {
            let row = thread / TILE_QUADS + r * SUM_STEP;
            write_sums(task, query_of(task, row), i, sums[index][r], rescales[row]);
        }
    }
}

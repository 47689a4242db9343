// Flash attention on the matrix units, for the workgroups of queries.wgsl.
//
// The queries stay on the board, and a page passes through it in tiles of 32 positions by TILE
// values, keys first. The scores are a strip of ROWS by 32, and the sums are a strip for each 32
// values of a head. A subgroup has the same OWN adjacent matrices in every strip. For the softmax,
// four threads share a query, and each has eight columns of a strip.
//
// With `value_q`, the values also count in the scores. It starts at the value LATENT_START of a row
// of queries, which is otherwise 0.

// A spare vector puts adjacent rows in different banks.
const QUERY_STRIDE = (LATENT_START + HEAD) / VECTOR_VALUES + 1u;
const TILE_STRIDE = TILE / VECTOR_VALUES + 1u;
const SHARE_STRIDE = PAGE / VECTOR_VALUES + 1u;
const STRIP_STRIDE = PAGE / 4u + 1u;
const TILE_START = ROWS * QUERY_STRIDE;
const SHARES_START = TILE_START + PAGE * TILE_STRIDE;
const STRIP_START = SHARES_START + ROWS * SHARE_STRIDE;
const_assert BOARD_VECTORS == STRIP_START + ROWS * STRIP_STRIDE;

const SIDES = 1u + min(LATENT_START, 1u);
const STRIPS = HEAD / PAGE;
const TILE_PIECES = TILE / 16u / TEAMS;
const ROW_SUBGROUPS = PAGE / MATRIX_N / OWN;

// Scaling the sums takes them through the board, so a query's peak follows its scores only when one
// is more than SLACK above it. Shares are LIFT times too large, which keeps the small ones from
// underflowing. LIFT × e^SLACK fits f16.
const SLACK = 5.5;
const LIFT = 128.0;

alias Strip = array<Sums, OWN>;
alias Pieces = array<mat4x4f, TILE_PIECES>;

// The last turn in which any query's sums had to be scaled.
var<workgroup> scaling_turn: atomic<u32>;
var<private> turn: u32;
// Of this thread's query. The total covers only its own columns.
var<private> peak: f32;
var<private> total: f32;
// For the keys and the values: what scales them on their way to the board, what undoes that, and
// the largest size that this thread has brought.
var<private> cache_scales: vec2f;
var<private> cache_inverses: vec2f;
var<private> largest_cached: vec2f;

fn has_query() -> bool {
    return thread < 4u * ROWS;
}

fn multiplies() -> bool {
    return subgroup_index() < ROWS / MATRIX_M * ROW_SUBGROUPS;
}

fn own_row() -> u32 {
    return subgroup_index() / ROW_SUBGROUPS * MATRIX_M;
}

fn own_column(i: u32) -> u32 {
    return (subgroup_index() % ROW_SUBGROUPS * OWN + i) * MATRIX_N;
}

fn own_matrix(i: u32) -> u32 {
    return STRIP_START + own_row() * STRIP_STRIDE + own_column(i) / 4u;
}

fn own_quad(i: u32) -> u32 {
    return STRIP_START + thread / 4u % ROWS * STRIP_STRIDE + thread % 4u * 2u + i;
}

fn store_strip(strip: Strip) {
    if multiplies() {
        for (var i = 0u; i < OWN; i++) {
            store_sums(own_matrix(i), STRIP_STRIDE, strip[i]);
        }
    }
}

fn over_query(value: f32, largest: bool) -> f32 {
    var result = vec4(value);
    for (var distance = 1u; distance < 4u; distance *= 2u) {
        let other = neighbour(bitcast<vec4u>(result), distance);
        result = merged(result, bitcast<vec4f>(other), largest);
    }
    return result.x;
}

// Scales this thread's query to fit f16, and gives the factor that its scores then need.
fn bring_query(query: u32) -> f32 {
    var largest = 0.0;
    for (var side = 0u; side < SIDES; side++) {
        let size = select(fixed.keys.z, fixed.values.z, side == 1u);
        for (var i = thread % 4u; 4u * i < size; i += 4u) {
            largest = max(largest, largest_size(query_quad(query, side == 1u, i)));
        }
    }
    let scales = fitting_scales(over_query(largest, true));
    for (var side = 0u; side < select(0u, SIDES, has_query()); side++) {
        let start = thread / 4u * QUERY_STRIDE + side * LATENT_START / VECTOR_VALUES;
        let runs = ceil_div(select(fixed.keys.z, fixed.values.z, side == 1u), 32u);
        for (var i = thread % 4u; i < 4u * runs; i += 4u) {
            let first = scales.x * query_quad(query, side == 1u, 2u * i);
            let second = scales.x * query_quad(query, side == 1u, 2u * i + 1u);
            put_eight(start + i * EIGHT_VECTORS, first, second);
        }
    }
    return scales.y;
}

// The tile that starts at the value `first`. The caller's barrier must follow.
fn bring_tile(visit: Visit, head: u32, is_values: bool, first: u32) {
    var pieces: Pieces;
    for (var i = 0u; i < TILE_PIECES; i++) {
        pieces[i] = needed_piece(visit, head, is_values, first / 16u + i * TEAMS + thread / TEAM);
    }
    workgroupBarrier();
    for (var i = 0u; i < TILE_PIECES; i++) {
        var piece = pieces[i];
        if MAY_MISFIT {
            let sizes = max(max(abs(piece[0]), abs(piece[1])), max(abs(piece[2]), abs(piece[3])));
            let size = largest_size(sizes);
            let is_own = vec2(!is_values, is_values) & vec2(size < -LOWEST);
            largest_cached = max(largest_cached, select(vec2f(), vec2(size), is_own));
            piece *= select(cache_scales.x, cache_scales.y, is_values);
        }
        let eight = 2u * (i * TEAMS + thread / TEAM);
        let at = TILE_START + thread % TEAM * TILE_STRIDE + eight * EIGHT_VECTORS;
        put_eight(at, piece[0], piece[1]);
        put_eight(at + EIGHT_VECTORS, piece[2], piece[3]);
    }
}

// Leaves the scores in the strip.
fn score(visit: Visit, head: u32) {
    var scores = Strip();
    for (var side = 0u; side < SIDES; side++) {
        let size = select(fixed.keys.z, fixed.values.z, side == 1u);
        for (var first = 0u; first < size; first += TILE) {
            bring_tile(visit, head, side == 1u, first);
            workgroupBarrier();
            let start = own_row() * QUERY_STRIDE + (side * LATENT_START + first) / VECTOR_VALUES;
            for (var k = 0u; k < select(0u, min(size - first, TILE), multiplies()); k += MATRIX_K) {
                let queries = load_left(start + k / VECTOR_VALUES, QUERY_STRIDE);
                for (var i = 0u; i < OWN; i++) {
                    let at = TILE_START + own_column(i) * TILE_STRIDE + k / VECTOR_VALUES;
                    let keys = load_right_transposed(at, TILE_STRIDE);
                    scores[i] = plus_product(scores[i], queries, keys);
                }
            }
        }
    }
    store_strip(scores);
}

// Turns the scores into shares. Gives the factor that this thread's query's sums now need.
fn softmax(streak: Streak, visit: Visit, scale: f32) -> f32 {
    var scores: mat2x4f;
    var seen: array<vec4<bool>, 2>;
    var highest = vec4(LOWEST);
    for (var i = 0u; i < 2u; i++) {
        for (var j = 0u; j < 4u; j++) {
            let position = visit.page * PAGE + thread % 4u * 8u + 4u * i + j;
            seen[i][j] = sees(streak, visit, thread / 4u, position);
        }
        scores[i] = scale * bitcast<vec4f>(board[own_quad(i)]);
        highest = max(highest, select(vec4(LOWEST), scores[i], seen[i]));
    }
    let high = over_query(max(max(highest.x, highest.y), max(highest.z, highest.w)), true);
    var rescale = 1.0;
    if high - peak > SLACK {
        // Before the first share, the sums are zero.
        if peak > LOWEST {
            rescale = exp(peak - high);
            atomicStore(&scaling_turn, turn);
        }
        peak = high;
    }
    let first = select(vec4f(), LIFT * exp(scores[0] - peak), seen[0]);
    let second = select(vec4f(), LIFT * exp(scores[1] - peak), seen[1]);
    total = total * rescale + dot(first + second, vec4(1.0));
    if has_query() {
        let at = SHARES_START + thread / 4u * SHARE_STRIDE + thread % 4u * EIGHT_VECTORS;
        put_eight(at, first, second);
    }
    return rescale;
}

fn scale_sums(sums: ptr<function, array<Strip, STRIPS>>, rescale: f32) {
    for (var strip = 0u; strip < STRIPS; strip++) {
        store_strip(sums[strip]);
        workgroupBarrier();
        for (var i = 0u; i < select(0u, 2u, has_query()); i++) {
            board[own_quad(i)] = bitcast<vec4u>(rescale * bitcast<vec4f>(board[own_quad(i)]));
        }
        workgroupBarrier();
        if multiplies() {
            for (var i = 0u; i < OWN; i++) {
                sums[strip][i] = load_sums(own_matrix(i), STRIP_STRIDE);
            }
        }
        workgroupBarrier();
    }
}

// Adds the shares of the tile of values that is on the board.
fn accumulate(sums: ptr<function, array<Strip, STRIPS>>, first_strip: u32) {
    for (var k = 0u; k < PAGE; k += MATRIX_K) {
        let start = SHARES_START + own_row() * SHARE_STRIDE;
        let shares = load_left(start + k / VECTOR_VALUES, SHARE_STRIDE);
        for (var strip = 0u; strip < TILE / PAGE; strip++) {
            for (var i = 0u; i < OWN; i++) {
                let column = (strip * PAGE + own_column(i)) / VECTOR_VALUES;
                let values = load_right(TILE_START + k * TILE_STRIDE + column, TILE_STRIDE);
                let own = first_strip + strip;
                sums[own][i] = plus_product(sums[own][i], shares, values);
            }
        }
    }
}

// Each streak starts from zero and writes only its own rows, so no NaN passes between sequences.
fn attend(task: Task, streak: Streak, query_scale: f32) {
    let token = p.tokens.x + task.skipped + streak.first;
    var sums = array<Strip, STRIPS>();
    peak = LOWEST;
    total = 0.0;
    for (var i = task.split; i < visit_count(streak); i += p.splits) {
        let visit = visit_at(streak, token, i);
        if visit.start == ELSEWHERE {
            continue;
        }
        turn++;
        score(visit, task.head);
        // A constant bound keeps the sums in registers.
        for (var first = 0u; first < HEAD; first += TILE) {
            if first >= fixed.values.z {
                break;
            }
            bring_tile(visit, task.head, true, first);
            var rescale = 1.0;
            if first == 0u {
                rescale = softmax(streak, visit, query_scale * cache_inverses.x);
            }
            workgroupBarrier();
            if first == 0u && atomicLoad(&scaling_turn) == turn {
                scale_sums(&sums, rescale);
            }
            if multiplies() {
                accumulate(&sums, first / PAGE);
            }
        }
    }

    let is_own = has_query() && place_in_streak(streak, thread / 4u) < streak.count;
    let query = select(ELSEWHERE, query_of(task, thread / 4u), is_own);
    total = over_query(total, false) / LIFT;
    write_softmax(task, select(ELSEWHERE, query, thread % 4u == 0u), peak, total);
    for (var strip = 0u; strip < STRIPS; strip++) {
        store_strip(sums[strip]);
        workgroupBarrier();
        for (var i = 0u; i < 2u; i++) {
            let values = cache_inverses.y / LIFT * bitcast<vec4f>(board[own_quad(i)]);
            write_sums(task, query, strip * PAGE / 4u + thread % 4u * 2u + i, values, total);
        }
        workgroupBarrier();
    }
}

// Whether the keys or values that were just read did not fit f16. If so, it sets their scales.
fn refit_cache() -> bool {
    var largest = group_max(largest_cached.xyxy).xy;
    // A latent's scores add both products, which must then have one scale.
    largest = select(largest, max(largest, largest.yx), SIDES == 2u);
    if fits_halves(largest.x) && fits_halves(largest.y) {
        return false;
    }
    let keys = fitting_scales(largest.x);
    let values = fitting_scales(largest.y);
    cache_scales = vec2(keys.x, values.x);
    cache_inverses = vec2(keys.y, values.y);
    return true;
}

fn work(group: u32) {
    let task = task_of(group);
    if thread == 0u {
        atomicStore(&scaling_turn, 0u);
    }
    let query_scale = bring_query(select(ELSEWHERE, query_of(task, thread / 4u), has_query()));
    for (var first = 0u; first < task.tokens;) {
        let streak = streak_at(p.tokens.x + task.skipped + first, first, task.tokens - first);
        cache_scales = vec2(1.0);
        cache_inverses = vec2(1.0);
        largest_cached = vec2f();
        // A cache nearly always fits f16, so it is cheaper to repeat a streak than to look ahead.
        for (var is_repeat = false; ; is_repeat = true) {
            attend(task, streak, query_scale);
            if !MAY_MISFIT || is_repeat || !refit_cache() {
                break;
            }
        }
        first += streak.count;
    }
}

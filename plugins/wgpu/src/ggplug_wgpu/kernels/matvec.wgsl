// Up to three matrices times a few tokens, with the norm before and the gate after.
//
// A workgroup stages CHUNK runs of its TOKENS tokens in workgroup memory, and keeps them for every
// p.stride-th tile of rows. In a tile, ROW_TEAMS teams share ROWS rows of weights, which they
// unpack straight into their products. With experts, a workgroup serves one choice of one token.

// For each matrix: where it starts in `weights` and in `bias`, its rows, the tiles up to its last,
// the size of a row, and which of the kernel's types it has.
struct Fixed {
    starts: vec4u,
    bias_starts: vec4u,
    rows: vec4u,
    tile_ends: vec4u,
    row_vectors: vec4u,
    types: vec4u,
}

struct Params {
    groups: vec2u,
    shard: vec2u,
    // The vectors of `weights` before its first row.
    skipped: u32,
    stride: u32,
    width: u32,
    // The rows of y, and how many of them read each row of x.
    tokens: u32,
    readers: u32,
    experts: u32,
    has_norm: u32,
    eps: f32,
    ending: u32,
    activation: u32,
}

@group(0) @binding(6) var<storage, read_write> ids: array<u32>;
@group(0) @binding(7) var<storage, read_write> second_y: array<f32>;
@group(0) @binding(8) var<storage, read_write> third_y: array<f32>;
@group(0) @binding(15) var<uniform> fixed: Fixed;

const LANES = ROW_TEAMS * TEAM;
const SPAN_PIECES = SPAN * PIECES;
const SPANS = CHUNK / SPAN;

// By token, piece and span, so that a team reads adjacent entries.
var<workgroup> inputs: array<Input, TOKENS * SPAN_PIECES * SPANS>;
// By team, the squares of each token that it has staged.
var<workgroup> team_squares: array<vec4f, TEAMS>;

var<private> sums: array<vec4f, TOKENS>;

fn of_matrix(values: vec4u, matrix: u32) -> u32 {
    return select(select(values.x, values.y, matrix == 1u), values.z, matrix == 2u);
}

fn bias_of(matrix: u32, row: u32) -> f32 {
    let start = of_matrix(fixed.bias_starts, matrix);
    if start == ABSENT {
        return 0.0;
    }
    return bias[start + row];
}

// Gives `before` plus the squares that this thread has read. Their sums pass the same barrier as the
// inputs, so a norm needs no other.
fn stage(first_token: u32, tokens: u32, first_run: u32, count: u32, before: vec4f) -> vec4f {
    var sums_of_squares = before;
    for (var t = 0u; t < min(tokens, TOKENS); t++) {
        squares = 0.0;
        let row = (first_token + t) / p.readers;
        for (var first = 0u; first < count * PIECES; first += BATCH * THREADS / STAGERS) {
            var shares: array<Share, BATCH>;
            for (var j = 0u; j < BATCH; j++) {
                // A spare thread reads past the row, which gives zeros.
                let i = first + (j * THREADS + thread) / STAGERS;
                shares[j] = share_of(row, select(p.width, first_run * PIECES + i, i < count * PIECES));
            }
            for (var j = 0u; j < BATCH; j++) {
                let i = first + (j * THREADS + thread) / STAGERS;
                let input = staged(shares[j]);
                if i < count * PIECES && thread % STAGERS == 0u {
                    inputs[(t * SPAN_PIECES + i % SPAN_PIECES) * SPANS + i / SPAN_PIECES] = input;
                }
            }
        }
        sums_of_squares += select(vec4f(), vec4(squares), vec4(0u, 1u, 2u, 3u) == vec4(t));
    }
    if p.has_norm != 0u {
        let total = team_sum(sums_of_squares);
        if thread % TEAM == 0u {
            team_squares[thread / TEAM] = total;
        }
    }
    workgroupBarrier();
    return sums_of_squares;
}

fn staged_scale(token: u32) -> f32 {
    var total = vec4f();
    for (var i = 0u; i < select(0u, TEAMS, p.has_norm != 0u); i++) {
        // An index that varies keeps Apple's compiler from loading ahead of the barrier.
        total += team_squares[(thread / TEAM + i) % TEAMS];
    }
    return norm_scale(element(total, token));
}

fn work(group: u32) {
    let batches = ceil_div(p.tokens, TOKENS);
    let first_token = group % batches * TOKENS;
    let tokens = min(p.tokens - first_token, TOKENS);
    let runs = ceil_div(p.width, 32u);
    // With GATE_PAIRS, a thread's rows come from the two matrices in turn.
    let paired = u32(p.ending == GATE_PAIRS);
    let own_rows = ROWS >> paired;
    let tile_rows = THREADS / LANES * own_rows;
    var base = 0u;
    if p.experts != 0u {
        base = min(ids[first_token], p.experts - 1u) * fixed.rows.x;
    }
    // Of the threads that share some rows, four write each token's results.
    let own_token = thread % LANES / 4u;
    let own_row = thread % 4u;

    // Whether the workgroup has staged anything, and whether that is the whole of its tokens.
    var has_staged = false;
    var is_staged = false;
    var scale = 1.0;
    for (var tile = group / batches; tile < fixed.tile_ends.z; tile += p.stride) {
        let matrix = u32(tile >= fixed.tile_ends.x) + u32(tile >= fixed.tile_ends.y);
        let rows = of_matrix(fixed.rows, matrix);
        let tile_row = (tile - of_matrix(vec4(0u, fixed.tile_ends.xyz), matrix)) * tile_rows;
        let first_row = tile_row + thread / LANES * own_rows;
        if misses_shard(base + tile_row, tile_rows) {
            continue;
        }
        var starts = vec4u();
        for (var r = 0u; r < ROWS; r++) {
            let row = base + min(first_row + (r >> paired), rows - 1u);
            starts[r] = p.skipped + of_matrix(fixed.starts, matrix + (r & paired))
                + row_in_shard(row) * of_matrix(fixed.row_vectors, matrix);
        }
        let row = first_row + own_row;
        let writes = own_token < tokens && own_row < own_rows && row < rows && in_shard(base + row);
        let at = (first_token + own_token) * rows + row;
        var before = 0.0;
        if writes && has_earlier() {
            before = earlier(at);
        }

        sums = array<vec4f, TOKENS>();
        var sums_of_squares = vec4f();
        for (var first_run = 0u; first_run < runs; first_run += CHUNK) {
            let count = min(runs - first_run, CHUNK);
            if !is_staged {
                if has_staged {
                    workgroupBarrier();
                }
                sums_of_squares = stage(first_token, tokens, first_run, count, sums_of_squares);
                has_staged = true;
            }
            multiply_matrix(matrix, starts, first_run / SPAN, count / SPAN);
        }
        if !is_staged {
            scale = staged_scale(min(own_token, TOKENS - 1u));
        }
        is_staged = runs <= CHUNK;

        var own = vec4f();
        for (var t = 0u; t < TOKENS; t++) {
            own = select(own, exchanged(team_sum(sums[t]), TEAM, LANES, false), own_token == t);
        }
        if writes {
            var value = scale * element(own, (own_row << paired) % ROWS);
            value += bias_of(matrix, base + row);
            if paired == 1u {
                before = value;
                value = scale * element(own, (2u * own_row + 1u) % ROWS) + bias_of(1u, base + row);
            }
            switch matrix {
                case 0u: { y[at] = finished(value, before); }
                case 1u: { second_y[at] = value; }
                default: { third_y[at] = value; }
            }
        }
    }
}

// Up to three matrices of one type times a few tokens, with the norm before and the gate after.
//
// A workgroup stages CHUNK runs of its TOKENS tokens in workgroup memory, and keeps them for every
// p.stride-th tile of rows. In a tile, each team unpacks ROWS rows of weights straight into their
// products. A thread takes SPAN adjacent runs of 32 values, which share their loads in a K-quant.
// With experts, a workgroup serves one choice of one token.

// For each matrix: where it starts in `weights` and in `bias`, its rows, and the tiles up to its last.
struct Fixed {
    starts: vec4u,
    bias_starts: vec4u,
    rows: vec4u,
    tile_ends: vec4u,
}

struct Params {
    groups: vec2u,
    shard: vec2u,
    stride: u32,
    width: u32,
    row_vectors: u32,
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

const SPAN_PIECES = SPAN * PIECES;
const SPANS = CHUNK / SPAN;

// By token, piece and span, so that a team reads adjacent entries.
var<workgroup> inputs: array<Input, TOKENS * SPAN_PIECES * SPANS>;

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

// Gives the sums of the squares that this thread has read.
fn stage(first_token: u32, tokens: u32, first_run: u32, count: u32) -> vec4f {
    var sums_of_squares = vec4f();
    workgroupBarrier();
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
    workgroupBarrier();
    return sums_of_squares;
}

fn multiply(starts: vec4u, first_span: u32, spans: u32) {
    for (var i = thread % TEAM; i < spans; i += TEAM) {
        for (var j = 0u; j < SPAN; j++) {
            var unpacked: array<Run, ROWS>;
            for (var r = 0u; r < ROWS; r++) {
                unpacked[r] = unpack(starts[r], (first_span + i) * SPAN + j);
            }
            for (var piece = 0u; piece < PIECES; piece++) {
                var factors: array<Factor, ROWS>;
                for (var r = 0u; r < ROWS; r++) {
                    factors[r] = factor(unpacked[r], piece);
                }
                for (var t = 0u; t < TOKENS; t++) {
                    let input = inputs[(t * SPAN_PIECES + j * PIECES + piece) * SPANS + i];
                    for (var r = 0u; r < ROWS; r++) {
                        sums[t][r] = plus_product(sums[t][r], factors[r], input);
                    }
                }
            }
        }
    }
}

fn work(group: u32) {
    let batches = ceil_div(p.tokens, TOKENS);
    let first_token = group % batches * TOKENS;
    let tokens = min(p.tokens - first_token, TOKENS);
    let runs = ceil_div(p.width, 32u);
    // With GATE_PAIRS, a team's rows come from the two matrices in turn.
    let paired = u32(p.ending == GATE_PAIRS);
    let team_rows = ROWS >> paired;
    var base = 0u;
    if p.experts != 0u {
        base = min(ids[first_token], p.experts - 1u) * fixed.rows.x;
    }
    // Four threads of each team write a token's results.
    let own_token = thread % TEAM / 4u;
    let own_row = thread % 4u;

    var is_staged = false;
    var scale = 1.0;
    for (var tile = group / batches; tile < fixed.tile_ends.z; tile += p.stride) {
        let matrix = u32(tile >= fixed.tile_ends.x) + u32(tile >= fixed.tile_ends.y);
        let rows = of_matrix(fixed.rows, matrix);
        let tile_row = (tile - of_matrix(vec4(0u, fixed.tile_ends.xyz), matrix)) * TEAMS * team_rows;
        let first_row = tile_row + thread / TEAM * team_rows;
        if misses_shard(base + tile_row, TEAMS * team_rows) {
            continue;
        }
        var starts = vec4u();
        for (var r = 0u; r < ROWS; r++) {
            let row = base + min(first_row + (r >> paired), rows - 1u);
            starts[r] = of_matrix(fixed.starts, matrix + (r & paired)) + row_start(row);
        }
        let row = first_row + own_row;
        let writes = own_token < tokens && own_row < team_rows && row < rows && in_shard(base + row);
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
                sums_of_squares += stage(first_token, tokens, first_run, count);
            }
            multiply(starts, first_run / SPAN, count / SPAN);
        }
        if !is_staged {
            scale = element(norm_scales(sums_of_squares), min(own_token, TOKENS - 1u));
        }
        is_staged = runs <= CHUNK;

        var own = vec4f();
        for (var t = 0u; t < TOKENS; t++) {
            own = select(own, team_sum(sums[t]), own_token == t);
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

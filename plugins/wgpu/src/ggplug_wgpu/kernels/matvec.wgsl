// Up to three matrices of one type times a few tokens, with the norm before and the gate after.
//
// A workgroup stages CHUNK runs of its TOKENS tokens in workgroup memory. Each team then unpacks
// ROWS rows of weights straight into their products, a run of 32 values to a thread. With experts,
// a workgroup serves one choice of one token.

struct Params {
    // For each matrix: where it starts in `weights`, its rows, and the tiles up to its last.
    starts: vec4u,
    rows: vec4u,
    tile_ends: vec4u,
    has_bias: vec4u,
    groups: vec2u,
    shard: vec2u,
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
@group(0) @binding(9) var<storage, read> second_bias: array<f32>;
@group(0) @binding(10) var<storage, read> third_bias: array<f32>;

// By token, piece and run, so that a team reads adjacent entries.
var<workgroup> inputs: array<Input, TOKENS * PIECES * CHUNK>;

fn of_matrix(values: vec4u, matrix: u32) -> u32 {
    return select(select(values.x, values.y, matrix == 1u), values.z, matrix == 2u);
}

fn bias_of(matrix: u32, row: u32) -> f32 {
    if of_matrix(p.has_bias, matrix) == 0u {
        return 0.0;
    }
    switch matrix {
        case 0u: { return bias[row]; }
        case 1u: { return second_bias[row]; }
        default: { return third_bias[row]; }
    }
}

fn work(group: u32) {
    let batches = ceil_div(p.tokens, TOKENS);
    let first_token = group % batches * TOKENS;
    let tokens = min(p.tokens - first_token, TOKENS);
    let tile = group / batches;
    let matrix = u32(tile >= p.tile_ends.x) + u32(tile >= p.tile_ends.y);
    let rows = of_matrix(p.rows, matrix);
    // With GATE_PAIRS, a team's rows come from the two matrices in turn.
    let paired = u32(p.ending == GATE_PAIRS);
    let team_rows = ROWS >> paired;
    let tile_row = (tile - of_matrix(vec4(0u, p.tile_ends.xyz), matrix)) * TEAMS * team_rows;
    let first_row = tile_row + thread / TEAM * team_rows;
    var base = 0u;
    if p.experts != 0u {
        base = min(ids[first_token], p.experts - 1u) * rows;
    }
    if misses_shard(base + tile_row, TEAMS * team_rows) {
        return;
    }
    var starts = vec4u();
    for (var r = 0u; r < ROWS; r++) {
        let row = base + min(first_row + (r >> paired), rows - 1u);
        starts[r] = of_matrix(p.starts, matrix + (r & paired)) + row_start(row);
    }

    let lane = thread % TEAM;
    let runs = ceil_div(p.width, 32u);
    var sums: array<vec4f, TOKENS>;
    var sums_of_squares = vec4f();
    for (var first_run = 0u; first_run < runs; first_run += CHUNK) {
        let count = min(runs - first_run, CHUNK);
        workgroupBarrier();
        for (var t = 0u; t < tokens; t++) {
            squares = 0.0;
            for (var i = thread; i < count * PIECES; i += THREADS) {
                let input = staged((first_token + t) / p.readers, first_run * PIECES + i);
                inputs[(t * PIECES + i % PIECES) * CHUNK + i / PIECES] = input;
            }
            sums_of_squares[t] += squares;
        }
        workgroupBarrier();
        for (var i = lane; i < count; i += TEAM) {
            var unpacked: array<Run, ROWS>;
            for (var r = 0u; r < ROWS; r++) {
                unpacked[r] = unpack(starts[r], first_run + i);
            }
            for (var piece = 0u; piece < PIECES; piece++) {
                var factors: array<Factor, ROWS>;
                for (var r = 0u; r < ROWS; r++) {
                    factors[r] = factor(unpacked[r], piece);
                }
                for (var t = 0u; t < TOKENS; t++) {
                    let input = inputs[(t * PIECES + piece) * CHUNK + i];
                    for (var r = 0u; r < ROWS; r++) {
                        sums[t][r] += product(factors[r], input);
                    }
                }
            }
        }
    }

    // Four threads of each team write a token's results.
    let scales = norm_scales(sums_of_squares);
    var own = vec4f();
    for (var t = 0u; t < TOKENS; t++) {
        own = select(own, team_sum(sums[t]) * scales[t], lane / 4u == t);
    }
    let r = lane % 4u;
    let row = first_row + r;
    if lane / 4u >= tokens || r >= team_rows || row >= rows || !in_shard(base + row) {
        return;
    }
    let at = (first_token + lane / 4u) * rows + row;
    let value = own[r << paired] + bias_of(matrix, base + row);
    if paired == 1u {
        y[at] = gated(p.activation, value, own[2u * r + 1u] + bias_of(1u, base + row));
    } else if matrix == 0u {
        finish(at, value);
    } else if matrix == 1u {
        second_y[at] = value;
    } else {
        third_y[at] = value;
    }
}

// A matrix times many tokens on the matrix units, after stage_elements.wgsl.
//
// A workgroup owns a tile of ROWS rows by as many tokens, and brings one run of each to the board
// at a time. Two threads share a row and a token. The subgroups form a grid: each has ROW_MATRICES
// adjacent matrices along the rows, and one along the tokens in each round of ROUND_TOKENS. Rounds
// past the last token are skipped, and the sums leave through the board a round at a time.
//
// Weights nearly always fit f16. If a tile's did not, it is multiplied again with each row scaled.

alias Input = vec4u;

const TOKENS = ROWS;
const RUN_VECTORS = 32u / VECTOR_VALUES;
const HALF_VECTORS = RUN_VECTORS / 2u;
// A spare vector puts adjacent rows in different banks.
const STRIDE = RUN_VECTORS + 1u;
const SUM_STRIDE = ROWS / 4u + 1u;
const TOKENS_START = ROWS * STRIDE;
const ROW_MATRICES = ROWS / ROW_SUBGROUPS / MATRIX_N;
const ROUND_TOKENS = TOKEN_SUBGROUPS * MATRIX_M;
const ROUNDS = TOKENS / ROUND_TOKENS;
const_assert BOARD_VECTORS >= max(2u * TOKENS_START, ROUND_TOKENS * SUM_STRIDE);

alias OwnSums = array<array<Sums, ROW_MATRICES>, ROUNDS>;

// The bits of the largest weight that the workgroup has brought, and this thread's own.
var<workgroup> tile_peak: atomic<u32>;
var<private> peak: f32;
// What scales the row that this thread brings, and what undoes the scale of the one that it writes.
var<private> row_scale = 1.0;
var<private> row_inverse = 1.0;
var<private> next_run: Run;
var<private> next_inputs: array<Input, HALF_VECTORS>;

fn input_start(token: u32) -> u32 {
    return token / p.readers * (ceil_div(p.width, 32u) + 1u) * RUN_VECTORS;
}

fn fetch(weights_start: u32, inputs_start: u32, run: u32) {
    next_run = unpack(weights_start, run);
    for (var i = 0u; i < HALF_VECTORS; i++) {
        next_inputs[i] = inputs[inputs_start + run * RUN_VECTORS + thread % 2u * HALF_VECTORS + i];
    }
}

fn share() {
    let at = thread / 2u * STRIDE + thread % 2u * HALF_VECTORS;
    for (var i = 0u; i < 2u; i++) {
        let first = thread % 2u * 4u + 2u * i;
        var eight = mat2x4f(quad(next_run, first), quad(next_run, first + 1u));
        if MAY_MISFIT {
            peak = max(peak, largest_size(max(abs(eight[0]), abs(eight[1]))));
            eight *= row_scale;
        }
        put_eight(at + i * EIGHT_VECTORS, eight[0], eight[1]);
    }
    for (var i = 0u; i < HALF_VECTORS; i++) {
        board[TOKENS_START + at + i] = next_inputs[i];
    }
}

// Writes the round that is on the board. A thread has one row, and every other token.
fn write(tile: Tile, first_token: u32) {
    let row = tile.row + thread % ROWS;
    if row >= p.rows || !in_shard(tile.base + row) {
        return;
    }
    var added = 0.0;
    if p.has_bias != 0u {
        added = bias[tile.base + row];
    }
    let count = min(tile.tokens - first_token, ROUND_TOKENS);
    for (var first = thread / ROWS; first < count; first += 8u) {
        var places = vec4u();
        var scales = vec4f();
        var before = vec4f();
        for (var i = 0u; i < 4u; i++) {
            let token = token_at(tile.first + first_token + min(first + 2u * i, count - 1u));
            places[i] = token * p.rows + row;
            let staged = inputs[input_start(token + p.readers) - RUN_VECTORS].x;
            scales[i] = row_inverse * bitcast<f32>(staged);
            if has_earlier() {
                before[i] = earlier(places[i]);
            }
        }
        for (var i = 0u; i < 4u; i++) {
            if first + 2u * i < count {
                let sum = board[(first + 2u * i) * SUM_STRIDE + thread % ROWS / 4u][thread % 4u];
                y[places[i]] = finished(scales[i] * bitcast<f32>(sum) + added, before[i]);
            }
        }
    }
}

fn multiplies() -> bool {
    return subgroup_index() < ROW_SUBGROUPS * TOKEN_SUBGROUPS;
}

fn own_row(matrix: u32) -> u32 {
    return (subgroup_index() % ROW_SUBGROUPS * ROW_MATRICES + matrix) * MATRIX_N;
}

fn own_token() -> u32 {
    return subgroup_index() / ROW_SUBGROUPS * MATRIX_M;
}

fn multiply(tile: Tile) -> OwnSums {
    let runs = ceil_div(p.width, 32u);
    let weights_start = row_start(tile, thread / 2u);
    let inputs_start = input_start(token_at(tile.first + min(thread / 2u, tile.tokens - 1u)));
    var sums = OwnSums();
    fetch(weights_start, inputs_start, 0u);
    for (var run = 0u; run < runs; run++) {
        share();
        workgroupBarrier();
        // These loads are in flight during the products.
        fetch(weights_start, inputs_start, min(run + 1u, runs - 1u));
        if multiplies() {
            for (var k = 0u; k < RUN_VECTORS; k += MATRIX_K / VECTOR_VALUES) {
                var rows: array<Right, ROW_MATRICES>;
                for (var r = 0u; r < ROW_MATRICES; r++) {
                    rows[r] = load_right_transposed(own_row(r) * STRIDE + k, STRIDE);
                }
                for (var t = 0u; t < ROUNDS; t++) {
                    let token = t * ROUND_TOKENS + own_token();
                    if t * ROUND_TOKENS < tile.tokens {
                        let left = load_left(TOKENS_START + token * STRIDE + k, STRIDE);
                        for (var r = 0u; r < ROW_MATRICES; r++) {
                            sums[t][r] = plus_product(sums[t][r], left, rows[r]);
                        }
                    }
                }
            }
        }
        workgroupBarrier();
    }
    return sums;
}

fn row_scales(row: u32) -> vec2f {
    return fitting_scales(bitcast<f32>(max(board[2u * row].x, board[2u * row + 1u].x)));
}

// Whether the weights that were just brought did not fit f16. If so, it sets the rows' scales.
fn refit_weights() -> bool {
    atomicMax(&tile_peak, bitcast<u32>(peak));
    workgroupBarrier();
    if fits_halves(bitcast<f32>(atomicLoad(&tile_peak))) {
        return false;
    }
    board[thread] = vec4(bitcast<u32>(peak));
    workgroupBarrier();
    row_scale = row_scales(thread / 2u).x;
    row_inverse = row_scales(thread % ROWS).y;
    workgroupBarrier();
    return true;
}

fn work(group: u32) {
    let tile = tile_of(group);
    if tile.tokens == 0u {
        return;
    }
    if MAY_MISFIT && thread == 0u {
        atomicStore(&tile_peak, 0u);
    }
    var sums: OwnSums;
    for (var is_repeat = false; ; is_repeat = true) {
        sums = multiply(tile);
        if !MAY_MISFIT || is_repeat || !refit_weights() {
            break;
        }
    }

    for (var first_token = 0u; first_token < tile.tokens; first_token += ROUND_TOKENS) {
        if multiplies() {
            for (var r = 0u; r < ROW_MATRICES; r++) {
                store_sums(own_token() * SUM_STRIDE + own_row(r) / 4u, SUM_STRIDE, sums[0][r]);
            }
        }
        workgroupBarrier();
        write(tile, first_token);
        workgroupBarrier();
        // A variable index would move the sums from registers to memory.
        for (var t = 1u; t < ROUNDS; t++) {
            sums[t - 1u] = sums[t];
        }
    }
}

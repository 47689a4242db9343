// A matrix times many tokens, which stage.wgsl has prepared.
//
// A workgroup owns a tile of ROWS rows by TOKENS tokens, and brings DEPTH runs of each through
// workgroup memory at a time, so a weight is unpacked once for all those tokens. A thread keeps the
// sums of THREAD_ROWS rows, ROW_STEP apart, by THREAD_TOKENS adjacent tokens.

const ROW_STEP = ROWS / THREAD_ROWS;
// The runs of weights and the pieces of inputs that a thread brings.
const ROW_LOADS = (ROWS * DEPTH + THREADS - 1u) / THREADS;
const TOKEN_LOADS = TOKENS * DEPTH * PIECES / THREADS;
// Spare entries put the pieces of one row or token in different banks.
const SPARE = max(8u / (DEPTH * PIECES), 1u);

// By piece, then by row or token.
var<workgroup> factors: array<Factor, DEPTH * PIECES * (ROWS + SPARE)>;
var<workgroup> tile_inputs: array<Input, DEPTH * PIECES * (TOKENS + SPARE)>;

var<private> sums: array<array<f32, THREAD_ROWS>, THREAD_TOKENS>;
// Where this thread's loads start, and what they brought for the next step.
var<private> row_starts: array<u32, ROW_LOADS>;
var<private> token_starts: array<u32, TOKEN_LOADS>;
var<private> next_runs: array<Run, ROW_LOADS>;
var<private> next_inputs: array<Input, TOKEN_LOADS>;

// A run past the last repeats it, and is never multiplied.
fn fetch(first_run: u32, runs: u32) {
    for (var i = 0u; i < ROW_LOADS; i++) {
        next_runs[i] = unpack(row_starts[i], min(first_run + thread % DEPTH, runs - 1u));
    }
    let piece = min(first_run * PIECES + thread % (DEPTH * PIECES), runs * PIECES - 1u);
    for (var i = 0u; i < TOKEN_LOADS; i++) {
        next_inputs[i] = inputs[token_starts[i] + piece];
    }
}

fn share() {
    for (var i = 0u; i < ROW_LOADS; i++) {
        let row = (i * THREADS + thread) / DEPTH;
        if ROWS * DEPTH >= THREADS || row < ROWS {
            for (var piece = 0u; piece < PIECES; piece++) {
                let at = (thread % DEPTH * PIECES + piece) * (ROWS + SPARE) + row;
                factors[at] = factor(next_runs[i], piece);
            }
        }
    }
    for (var i = 0u; i < TOKEN_LOADS; i++) {
        let token = (i * THREADS + thread) / (DEPTH * PIECES);
        tile_inputs[thread % (DEPTH * PIECES) * (TOKENS + SPARE) + token] = next_inputs[i];
    }
}

fn multiply(piece: u32) {
    var own: array<Factor, THREAD_ROWS>;
    for (var r = 0u; r < THREAD_ROWS; r++) {
        own[r] = factors[piece * (ROWS + SPARE) + r * ROW_STEP + thread % ROW_STEP];
    }
    for (var t = 0u; t < THREAD_TOKENS; t++) {
        let input = tile_inputs[piece * (TOKENS + SPARE) + thread / ROW_STEP * THREAD_TOKENS + t];
        for (var r = 0u; r < THREAD_ROWS; r++) {
            sums[t][r] = plus_product(sums[t][r], own[r], input);
        }
    }
}

// Writes the first four of this thread's tokens, as far as `count` reaches.
fn write(base: u32, first_row: u32, first_token: u32, count: u32) {
    var starts: array<u32, 4>;
    var before = array<array<f32, THREAD_ROWS>, 4>();
    for (var t = 0u; t < 4u; t++) {
        starts[t] = token_at(first_token + min(t, count - 1u)) * p.rows;
        if has_earlier() {
            for (var r = 0u; r < THREAD_ROWS; r++) {
                before[t][r] = earlier(starts[t] + min(first_row + r * ROW_STEP, p.rows - 1u));
            }
        }
    }
    for (var r = 0u; r < THREAD_ROWS; r++) {
        let row = first_row + r * ROW_STEP;
        if row < p.rows && in_shard(base + row) {
            var added = 0.0;
            if p.has_bias != 0u {
                added = bias[base + row];
            }
            for (var t = 0u; t < 4u; t++) {
                if t < count {
                    y[starts[t] + row] = finished(sums[t][r] + added, before[t][r]);
                }
            }
        }
    }
}

fn work(group: u32) {
    let tile = tile_of(group);
    if tile.tokens == 0u {
        return;
    }

    let runs = ceil_div(p.width, 32u);
    for (var i = 0u; i < ROW_LOADS; i++) {
        let row = (i * THREADS + thread) / DEPTH % ROWS;
        row_starts[i] = row_start(tile, row);
    }
    for (var i = 0u; i < TOKEN_LOADS; i++) {
        let token = min((i * THREADS + thread) / (DEPTH * PIECES), tile.tokens - 1u);
        token_starts[i] = token_at(tile.first + token) / p.readers * runs * PIECES;
    }
    let own_token = thread / ROW_STEP * THREAD_TOKENS;
    for (var first_run = 0u; first_run < runs; first_run += DEPTH) {
        fetch(first_run, runs);
        workgroupBarrier();
        share();
        workgroupBarrier();
        let pieces = select(0u, min(runs - first_run, DEPTH) * PIECES, own_token < tile.tokens);
        for (var piece = 0u; piece < pieces; piece++) {
            multiply(piece);
        }
    }

    let end = min(own_token + THREAD_TOKENS, tile.tokens);
    for (var token = own_token; token < end; token += 4u) {
        write(tile.base, tile.row + thread % ROW_STEP, tile.first + token, end - token);
        // A variable index would move the sums from registers to memory.
        for (var t = 4u; t < THREAD_TOKENS; t++) {
            sums[t - 4u] = sums[t];
        }
    }
}

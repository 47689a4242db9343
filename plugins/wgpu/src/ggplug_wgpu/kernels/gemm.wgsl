// A matrix times many tokens, which stage.wgsl has prepared.
//
// A workgroup of 128 threads owns a tile of 64 rows by 64 tokens, and brings DEPTH runs of each
// through workgroup memory at a time, so a weight is unpacked once for all 64 tokens. A thread
// keeps the sums of 4 rows, 16 apart, by 8 adjacent tokens. With experts, a tile's tokens are
// those that group_experts.wgsl lists for it.

struct Params {
    groups: vec2u,
    shard: vec2u,
    rows: u32,
    width: u32,
    row_vectors: u32,
    // The rows of y, and how many of them read each row of the inputs.
    tokens: u32,
    readers: u32,
    token_tiles: u32,
    experts: u32,
    has_bias: u32,
    ending: u32,
    activation: u32,
}

@group(0) @binding(1) var<storage, read_write> inputs: array<Input>;
@group(0) @binding(6) var<storage, read_write> tiles: array<vec4u>;
@group(0) @binding(7) var<storage, read_write> order: array<u32>;

const THREAD_TOKENS = 8u;
const ROW_STEP = TILE / 4u;

// By piece, then by row or token.
var<workgroup> factors: array<Factor, DEPTH * PIECES * TILE>;
var<workgroup> tile_inputs: array<Input, DEPTH * PIECES * TILE>;

fn token_at(place: u32) -> u32 {
    if p.experts != 0u {
        return order[place];
    }
    return place;
}

fn work(group: u32) {
    let tile = group % p.token_tiles;
    let tile_row = group / p.token_tiles * TILE;
    var base = 0u;
    var first = tile * TILE;
    var tokens = min(p.tokens - first, TILE);
    if p.experts != 0u {
        let listed = tiles[tile];
        base = listed.x * p.rows;
        first = listed.y;
        tokens = listed.z;
    }
    if tokens == 0u || misses_shard(base + tile_row, TILE) {
        return;
    }

    // Half of the threads bring a row each, and the others a token.
    let runs = ceil_div(p.width, 32u);
    let line = thread % TILE;
    let weight_row = row_start(base + min(tile_row + line, p.rows - 1u));
    let input_row = token_at(first + min(line, tokens - 1u)) / p.readers * runs;
    let own_row = thread % ROW_STEP;
    let own_token = thread / ROW_STEP * THREAD_TOKENS;
    var sums: array<vec4f, THREAD_TOKENS>;
    for (var first_run = 0u; first_run < runs; first_run += DEPTH) {
        let count = min(runs - first_run, DEPTH);
        workgroupBarrier();
        if thread < TILE {
            for (var i = 0u; i < count; i++) {
                let run = unpack(weight_row, first_run + i);
                for (var piece = 0u; piece < PIECES; piece++) {
                    factors[(i * PIECES + piece) * TILE + line] = factor(run, piece);
                }
            }
        } else {
            for (var i = 0u; i < count * PIECES; i++) {
                tile_inputs[i * TILE + line] = inputs[(input_row + first_run) * PIECES + i];
            }
        }
        workgroupBarrier();
        for (var i = 0u; i < select(0u, count * PIECES, own_token < tokens); i++) {
            let at = i * TILE + own_row;
            let a = factors[at];
            let b = factors[at + ROW_STEP];
            let c = factors[at + 2u * ROW_STEP];
            let d = factors[at + 3u * ROW_STEP];
            for (var t = 0u; t < THREAD_TOKENS; t++) {
                let x = tile_inputs[i * TILE + own_token + t];
                sums[t] += vec4(product(a, x), product(b, x), product(c, x), product(d, x));
            }
        }
    }

    for (var t = own_token; t < min(own_token + THREAD_TOKENS, tokens); t++) {
        let at = token_at(first + t) * p.rows;
        var values = sums[0];
        for (var row = tile_row + own_row; row < min(tile_row + TILE, p.rows); row += ROW_STEP) {
            if in_shard(base + row) {
                if p.has_bias != 0u {
                    values.x += bias[base + row];
                }
                finish(at + row, values.x);
            }
            values = values.yzwx;
        }
        // A variable index would move the sums from registers to memory.
        for (var i = 1u; i < THREAD_TOKENS; i++) {
            sums[i - 1u] = sums[i];
        }
    }
}

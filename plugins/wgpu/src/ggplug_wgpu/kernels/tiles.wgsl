// What both GEMMs take, and which tile of ROWS rows by TOKENS tokens a workgroup owns. With
// experts, a tile's tokens are those that group_experts.wgsl lists for it.

struct Params {
    groups: vec2u,
    shard: vec2u,
    rows: u32,
    width: u32,
    row_vectors: u32,
    // The vectors of `weights` before its first row.
    skipped: u32,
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

// `base` is the first row of the expert, and `first` the place of the first token. A tile with no
// work in this shard has no tokens.
struct Tile {
    base: u32,
    row: u32,
    first: u32,
    tokens: u32,
}

fn token_at(place: u32) -> u32 {
    if p.experts != 0u {
        return order[place];
    }
    return place;
}

// A row past the matrix's last repeats it.
fn row_start(tile: Tile, row: u32) -> u32 {
    return p.skipped + row_in_shard(tile.base + min(tile.row + row, p.rows - 1u)) * p.row_vectors;
}

fn tile_of(group: u32) -> Tile {
    let index = group % p.token_tiles;
    let row = group / p.token_tiles * ROWS;
    var tile = Tile(0u, row, index * TOKENS, min(p.tokens - index * TOKENS, TOKENS));
    if p.experts != 0u {
        let listed = tiles[index];
        tile = Tile(listed.x * p.rows, row, listed.y, listed.z);
    }
    tile.tokens = select(tile.tokens, 0u, misses_shard(tile.base + row, ROWS));
    return tile;
}

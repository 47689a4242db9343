// The layout of a page, and how a token finds it.
//
// A page holds the keys of 32 positions, then their values. Each head is padded to runs of 32
// values, and a run takes as many words as its type has bits. One word of all 32 positions lies
// side by side, so a team that has a thread for each position reads whole cache lines.
//
// Quants are unsigned. Of 4 or 5 bits, word w has values 8w to 8w + 3 in its low nibbles and the
// next four in its high ones, and the fifth bit of value 4i + j is bit 8j + i of word 4.
//
// Scales follow all the runs, in four words for each block of eight runs. CENTRED types have an
// f16 for each run. OFFSET types have d and dmin, then a byte for each run with s and the two low
// bits of m, then a nibble for each run with the rest of m.

const PAGE = 32u;
const BLOCK_RUNS = 8u;

// Numbered as in CODINGS.
const IEEE = 0u;
const BRAIN = 1u;
const CENTRED = 2u;
const OFFSET = 3u;

// The keys or the values. `start` is their first word in a page, and `size` is a head's.
struct Side {
    coding: u32,
    bits: u32,
    size: u32,
    start: u32,
}

struct Fixed {
    // Each is a Side.
    keys: vec4u,
    values: vec4u,
    // The first page and the number of pages that are bound.
    shard: vec2u,
    recent_shard: vec2u,
    heads: u32,
    page_words: u32,
}

@group(0) @binding(0) var<storage, read_write> cache: array<u32>;
@group(0) @binding(2) var<storage, read_write> page_table: array<u32>;
@group(0) @binding(4) var<storage, read_write> positions: array<u32>;
@group(0) @binding(5) var<storage, read_write> sequences: array<u32>;
@group(0) @binding(15) var<uniform> fixed: Fixed;

const ELSEWHERE = 0xffffffffu;

fn row_runs(size: u32) -> u32 {
    return fixed.heads * ceil_div(size, 32u);
}

fn side_of(is_values: bool, is_recent: bool) -> Side {
    let own = select(fixed.keys, fixed.values, is_values);
    if is_recent {
        return Side(IEEE, 16u, own.z, select(0u, row_runs(fixed.keys.z) * 16u * PAGE, is_values));
    }
    return Side(own.x, own.y, own.z, own.w);
}

// A page's place in a table, or ELSEWHERE if it has none.
fn table_entry(sequence: u32, page: u32) -> u32 {
    return select(ELSEWHERE, sequence * p.table.y + page, sequence < p.table.x && page < p.table.y);
}

// The first word of a sequence's page, or ELSEWHERE if it is not in the shard that is bound.
fn cached_page_start(sequence: u32, page: u32) -> u32 {
    let entry = table_entry(sequence, page);
    if entry == ELSEWHERE {
        return ELSEWHERE;
    }
    let local = page_table[entry] - fixed.shard.x;
    return select(ELSEWHERE, local * fixed.page_words, local < fixed.shard.y);
}

// The words from a position's first to the scales of a block.
fn scales_offset(side: Side, block: u32) -> u32 {
    return (row_runs(side.size) * side.bits + 4u * block) * PAGE;
}

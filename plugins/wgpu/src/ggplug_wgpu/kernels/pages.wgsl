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

@group(0) @binding(0) var<storage, read_write> cache: array<u32>;
@group(0) @binding(1) var<storage, read_write> recent: array<u32>;
@group(0) @binding(2) var<storage, read_write> page_table: array<u32>;
@group(0) @binding(3) var<storage, read_write> recent_table: array<u32>;
@group(0) @binding(4) var<storage, read_write> positions: array<u32>;
@group(0) @binding(5) var<storage, read_write> sequences: array<u32>;

const ELSEWHERE = 0xffffffffu;

fn row_runs(size: u32) -> u32 {
    return p.heads * ceil_div(size, 32u);
}

fn side_of(is_values: bool, is_recent: bool) -> Side {
    let own = select(p.keys, p.values, is_values);
    if is_recent {
        return Side(IEEE, 16u, own.z, select(0u, row_runs(p.keys.z) * 16u * PAGE, is_values));
    }
    return Side(own.x, own.y, own.z, own.w);
}

// The first word of a sequence's page, or ELSEWHERE if it is not in the shard that is bound.
fn page_start(sequence: u32, page: u32, is_recent: bool) -> u32 {
    if sequence >= p.table.x || page >= p.table.y {
        return ELSEWHERE;
    }
    let entry = sequence * p.table.y + page;
    if is_recent {
        let local = recent_table[entry] - p.recent_shard.x;
        let words = (row_runs(p.keys.z) + row_runs(p.values.z)) * 16u * PAGE;
        return select(ELSEWHERE, local * words, local < p.recent_shard.y);
    }
    let local = page_table[entry] - p.shard.x;
    return select(ELSEWHERE, local * p.page_words, local < p.shard.y);
}

// The words from a position's first to the scales of a block.
fn scales_offset(side: Side, block: u32) -> u32 {
    return (row_runs(side.size) * side.bits + 4u * block) * PAGE;
}

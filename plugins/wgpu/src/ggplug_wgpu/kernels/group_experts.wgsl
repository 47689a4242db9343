// One workgroup sorts the tokens' choices by expert, and cuts each expert's into tiles for the GEMM.
// A tile is (expert, its first place in `order`, its number of choices). Spare tiles have none.

struct Params {
    groups: vec2u,
    choices: u32,
    experts: u32,
    token_tiles: u32,
}

@group(0) @binding(0) var<storage, read_write> ids: array<u32>;
@group(0) @binding(1) var<storage, read_write> tiles: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> order: array<u32>;

// Each expert's count, and later its next free place.
var<workgroup> counters: array<atomic<u32>, MAX_EXPERTS>;
var<workgroup> used_tiles: atomic<u32>;

fn work(group: u32) {
    for (var expert = thread; expert < p.experts; expert += THREADS) {
        atomicStore(&counters[expert], 0u);
    }
    workgroupBarrier();
    for (var i = thread; i < p.choices; i += THREADS) {
        atomicAdd(&counters[min(ids[i], p.experts - 1u)], 1u);
    }
    workgroupBarrier();
    if thread == 0u {
        var place = 0u;
        var tile = 0u;
        for (var expert = 0u; expert < p.experts; expert++) {
            let count = atomicExchange(&counters[expert], place);
            for (var done = 0u; done < count; done += TILE) {
                tiles[tile] = vec4(expert, place + done, min(count - done, TILE), 0u);
                tile++;
            }
            place += count;
        }
        atomicStore(&used_tiles, tile);
    }
    workgroupBarrier();
    for (var tile = atomicLoad(&used_tiles) + thread; tile < p.token_tiles; tile += THREADS) {
        tiles[tile] = vec4u();
    }
    for (var i = thread; i < p.choices; i += THREADS) {
        order[atomicAdd(&counters[min(ids[i], p.experts - 1u)], 1u)] = i;
    }
}

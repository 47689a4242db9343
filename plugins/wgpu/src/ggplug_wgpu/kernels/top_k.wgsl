// A workgroup ranks the k best of CHUNK values of a row. Its results are ranked again in the same
// way, until a row has one chunk.
//
// Each thread finds the best of its own values. The k-th best of those is a bar that few values
// pass, and each that does is ranked by counting the better ones.

struct Params {
    groups: vec2u,
    width: u32,
    k: u32,
    // Of a row of results. Its last chunk may give fewer than k.
    kept: u32,
    has_ids: u32,
}

@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<storage, read_write> x_ids: array<u32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;
@group(0) @binding(3) var<storage, read_write> y_ids: array<u32>;

// An entry is a value's bits, made to order as it does, and its column. No two are equal.
var<workgroup> entries: array<vec2u, CHUNK>;
var<workgroup> ranked: array<u32, MAX_K>;
var<workgroup> bar_bits: atomic<u32>;
var<workgroup> bar_column: atomic<u32>;
var<workgroup> passed: atomic<u32>;

fn entry(row: u32, column: u32) -> vec2u {
    let bits = bitcast<u32>(x[row + column]);
    return vec2(select(bits | 0x80000000u, ~bits, bits > 0x80000000u), column);
}

fn beats(a: vec2u, b: vec2u) -> bool {
    return a.x > b.x || (a.x == b.x && a.y < b.y);
}

fn rank(own: vec2u, count: u32) -> u32 {
    var better = 0u;
    for (var i = 0u; i < count; i++) {
        better += u32(beats(entries[i], own));
    }
    return better;
}

fn set_bar(bar: vec2u) {
    atomicStore(&bar_bits, bar.x);
    atomicStore(&bar_column, bar.y);
}

fn work(group: u32) {
    let chunks = ceil_div(p.width, CHUNK);
    let row = group / chunks * p.width;
    let start = group % chunks * CHUNK;
    let stop = min(start + CHUNK, p.width);
    let worst = vec2(0u, 0xffffffffu);

    var best = worst;
    for (var column = start + thread; column < stop; column += THREADS) {
        let own = entry(row, column);
        best = select(best, own, beats(own, best));
    }
    entries[thread] = best;
    if thread == 0u {
        set_bar(worst);
        atomicStore(&passed, 0u);
    }
    workgroupBarrier();
    let busy = min(stop - start, THREADS);
    if thread < busy && rank(best, busy) == p.k - 1u {
        set_bar(best);
    }
    workgroupBarrier();
    let bar = vec2(atomicLoad(&bar_bits), atomicLoad(&bar_column));
    for (var column = start + thread; column < stop; column += THREADS) {
        let own = entry(row, column);
        if !beats(bar, own) {
            entries[atomicAdd(&passed, 1u)] = own;
        }
    }
    workgroupBarrier();
    let count = atomicLoad(&passed);
    for (var i = thread; i < count; i += THREADS) {
        let place = rank(entries[i], count);
        if place < p.k {
            ranked[place] = entries[i].y;
        }
    }
    workgroupBarrier();

    for (var i = thread; i < min(p.k, count); i += THREADS) {
        var id = ranked[i];
        let value = x[row + id];
        if p.has_ids != 0u {
            id = x_ids[row + id];
        }
        let at = group / chunks * p.kept + group % chunks * p.k + i;
        y[at] = value;
        y_ids[at] = id;
    }
}

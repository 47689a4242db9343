// A thread copies 16 bytes of a page. A dispatch serves the copies between two shards.

struct Params {
    groups: vec2u,
    // The first page and the number of pages.
    source_shard: vec2u,
    target_shard: vec2u,
    page_vectors: u32,
}

@group(0) @binding(0) var<storage, read_write> source_pages: array<vec4u>;
@group(0) @binding(1) var<storage, read_write> target_pages: array<vec4u>;
@group(0) @binding(2) var<storage, read_write> sources: array<u32>;
@group(0) @binding(3) var<storage, read_write> targets: array<u32>;

fn work(group: u32) {
    let per_page = ceil_div(p.page_vectors, THREADS);
    let i = group % per_page * THREADS + thread;
    let old_page = sources[group / per_page] - p.source_shard.x;
    let new_page = targets[group / per_page] - p.target_shard.x;
    if i < p.page_vectors && old_page < p.source_shard.y && new_page < p.target_shard.y {
        let at = vec2(old_page, new_page) * p.page_vectors + i;
        // A shard that is both is bound only as the target.
        if p.source_shard.x == p.target_shard.x {
            target_pages[at.y] = target_pages[at.x];
        } else {
            target_pages[at.y] = source_pages[at.x];
        }
    }
}

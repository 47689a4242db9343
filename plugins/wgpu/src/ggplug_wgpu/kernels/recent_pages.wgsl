// The f16 cache in which a sequence's last page may lie as well.

@group(0) @binding(1) var<storage, read_write> recent: array<u32>;
@group(0) @binding(3) var<storage, read_write> recent_table: array<u32>;

// As `cached_page_start`, for either cache.
fn page_start(sequence: u32, page: u32, is_recent: bool) -> u32 {
    let entry = table_entry(sequence, page);
    if !is_recent || entry == ELSEWHERE {
        return cached_page_start(sequence, page);
    }
    let local = recent_table[entry] - fixed.recent_shard.x;
    let words = (row_runs(fixed.keys.z) + row_runs(fixed.values.z)) * 16u * PAGE;
    return select(ELSEWHERE, local * words, local < fixed.recent_shard.y);
}

// How prefill attention walks a paged cache.

// Adjacent tokens at consecutive positions of one sequence, which read the same pages. `first`
// counts from the workgroup's first token. Each reads as far as `last`, or its own position if that
// is later.
struct Streak {
    first: u32,
    count: u32,
    position: u32,
    last: u32,
}

// A page as a streak reads it. `start` is ELSEWHERE if another shard has it. No token needs a
// position outside `low` to `high`, and those may hold NaN.
struct Visit {
    page: u32,
    start: u32,
    is_recent: bool,
    low: u32,
    high: u32,
}

fn streak_at(token: u32, first: u32, most: u32) -> Streak {
    var streak = Streak(first, 1u, positions[token], last_position(token, positions[token]));
    for (; streak.count < most; streak.count++) {
        let next = token + streak.count;
        let own = streak.position + streak.count;
        if sequences[next] != sequences[token] || positions[next] != own
            || last_position(next, own) != max(own, streak.last) {
            break;
        }
    }
    return streak;
}

fn sees(streak: Streak, visit: Visit, row: u32, position: u32) -> bool {
    let place = place_in_streak(streak, row);
    let own = streak.position + place;
    let last = max(own, streak.last);
    let in_recent = p.has_recent != 0u && last / PAGE == visit.page;
    return place < streak.count && position <= last && position >= window_start(own)
        && in_recent == visit.is_recent;
}

fn visited_piece(visit: Visit, slot: u32, is_values: bool, head: u32, piece: u32) -> mat4x4f {
    return read_piece(visit.start + slot, visit.is_recent, is_values, head, piece);
}

fn streak_end(streak: Streak) -> u32 {
    return max(streak.position + streak.count - 1u, streak.last);
}

// With a recent cache, the streak's own pages are visited there, after all that precede its last.
fn older_pages(streak: Streak) -> u32 {
    return streak_end(streak) / PAGE + 1u - p.has_recent - window_start(streak.position) / PAGE;
}

fn visit_count(streak: Streak) -> u32 {
    let own_pages = p.has_recent * (streak_end(streak) / PAGE + 1u - streak.last / PAGE);
    return min(older_pages(streak), p.table.y) + own_pages;
}

fn visit_at(streak: Streak, token: u32, i: u32) -> Visit {
    let first_page = window_start(streak.position) / PAGE;
    let own_page = streak.last / PAGE;
    let is_recent = !ALL_F16 && i >= older_pages(streak);
    let page = select(first_page + i, own_page + i - older_pages(streak), is_recent);
    // Only later tokens read the older copy of a page that is the first token's own.
    let is_passed = p.has_recent != 0u && !is_recent && page >= own_page;
    let reader = select(streak.position, (page + 1u) * PAGE, is_passed);
    let start = page_start(sequences[token], page, is_recent);
    return Visit(page, start, is_recent, window_start(reader), streak_end(streak));
}

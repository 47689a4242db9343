// How attention.wgsl walks a paged cache.

// Adjacent tokens at consecutive positions of one sequence, which read the same pages. `first`
// counts from the workgroup's first token. Each reads as far as `last`, or its own position if that
// is later.
struct Streak {
    first: u32,
    count: u32,
    position: u32,
    last: u32,
}

// A page as a streak reads it. No token needs a position outside `low` to `high`, and those may
// hold NaN.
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

// With a recent cache, the streak's own pages are visited there, after all that precede its last.
fn attend(streak: Streak, token: u32, head: u32, split: u32) {
    let sequence = sequences[token];
    let last = max(streak.position + streak.count - 1u, streak.last);
    let first_page = window_start(streak.position) / PAGE;
    let own_page = streak.last / PAGE;
    let own_pages = p.has_recent * (last / PAGE + 1u - own_page);
    let older_pages = last / PAGE + 1u - p.has_recent - first_page;
    let visits = min(older_pages, p.table.y) + own_pages;
    for (var i = split; i < visits; i += p.splits) {
        let is_recent = !ALL_F16 && i >= older_pages;
        let page = select(first_page + i, own_page + i - older_pages, is_recent);
        // Only later tokens read the older copy of a page that is the first token's own.
        let is_passed = p.has_recent != 0u && !is_recent && page >= own_page;
        let reader = select(streak.position, (page + 1u) * PAGE, is_passed);
        let start = page_start(sequence, page, is_recent);
        if start != ELSEWHERE {
            let visit = Visit(page, start, is_recent, window_start(reader), last);
            score(streak, visit, head);
            accumulate(streak, visit, head);
        }
    }
}

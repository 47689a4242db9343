// Flash attention over the pages of cache.c.
//
// A query row is one head of one token. The rows that share a cache head are numbered token by
// token, and cut into bands as high as a tile, so that they read its keys and values together.
// A task is one band of one cache head. With few tokens, it is one chunk of that.
//
// Positions are taken in fixed chunks. Each chunk's softmax is computed on its own and merged in
// order, so a row's result is the same however rows are banded and however work is shared out.
//
// Workspace: [each thread's queries, scores and two partials][split partials][bands].
#include "formats.h"

enum {
    CHUNK = 128,
    CHUNK_PAGES = CHUNK / PAGE_SLOTS,
    // Up to this many tokens, there are too few bands to keep all threads busy.
    SPLIT_TOKENS = 4,
    // How many products ahead to prefetch.
    LOOKAHEAD = 3,
};

// Rows from `first`, which between them read positions `start` to `end` of one sequence.
typedef struct {
    int64_t first;
    int rows, start, end;
} Band;

// A row's softmax over some positions: the largest score, and Σ exp(score − peak) times 1 and
// times the values.
typedef struct {
    float peak, total;
    _Alignas(CACHE_LINE) float sums[];
} Partial;

typedef struct {
    const Attention *op;
    Layout layout, recent;
    Band *bands;
    int64_t band_count;
    int chunks; // The most that one band reads.
    uint8_t *split_partials;
} AttentionJob;

INLINE size_t partial_bytes(const Cache *cache) {
    return sizeof(Partial) + round_up(cache->value_size * sizeof(float), 2 * CACHE_LINE);
}

INLINE Partial *partial_at(const Cache *cache, uint8_t *partials, int64_t index) {
    return (Partial *)(partials + index * partial_bytes(cache));
}

typedef struct {
    float *scores, *value_queries, *spare_values, *queries;
    uint8_t *chunk_partials, *merged_partials;
} ThreadSpace;

INLINE size_t thread_space_bytes(const Cache *cache) {
    size_t floats = round_up((CHUNK + cache->key_size) * sizeof(float), CACHE_LINE);
    size_t latent = (FLOAT_TOKENS + PAGE_SLOTS) * padded_values(cache->value_size) * sizeof(float);
    return FLOAT_TOKENS * (2 * partial_bytes(cache) + floats) + latent;
}

INLINE ThreadSpace thread_space(const Attention *op, int thread) {
    uint8_t *space = op->workspace + thread * thread_space_bytes(&op->cache);
    size_t partials = FLOAT_TOKENS * partial_bytes(&op->cache);
    float *scores = (float *)(space + 2 * partials);
    size_t size = padded_values(op->cache.value_size);
    float *second = scores + FLOAT_TOKENS * CHUNK, *spare = second + FLOAT_TOKENS * size;
    return (ThreadSpace){scores, second, spare, spare + PAGE_SLOTS * size, space, space + partials};
}

INLINE size_t split_bytes(const Cache *cache, int group, int table_width, int tokens) {
    size_t rows = (size_t)MIN(tokens, SPLIT_TOKENS) * group * cache->heads;
    return rows * ceil_div((int64_t)table_width * PAGE_SLOTS, CHUNK) * partial_bytes(cache);
}

static size_t attention_workspace(const Cache *cache, int32_t group, int32_t table_width,
                                  int32_t rows, int32_t threads) {
    return threads * thread_space_bytes(cache) + split_bytes(cache, group, table_width, rows) +
           rows * ceil_div(group, NARROW_TOKENS) * sizeof(Band);
}

INLINE int end_of(const Attention *op, int64_t row) {
    return op->last_positions[row / op->group] + 1;
}

INLINE int start_of(const Attention *op, int64_t row) {
    return op->window ? MAX(op->at.positions[row / op->group] + 1 - op->window, 0) : 0;
}

// The row's place among all the query heads of all the tokens.
INLINE int64_t head_index(const Attention *op, int64_t row, int head) {
    return (row / op->group * op->cache.heads + head) * op->group + row % op->group;
}

// Whether one band may hold both this token and the one before it.
INLINE bool follows(const Attention *op, int token) {
    const int32_t *sequences = op->at.sequences + token, *positions = op->at.positions + token;
    const int32_t *lasts = op->last_positions + token;
    bool same_pages = !op->recent_table || lasts[0] / PAGE_SLOTS == lasts[-1] / PAGE_SLOTS;
    bool in_order = positions[0] == positions[-1] + 1 && lasts[0] >= lasts[-1];
    return sequences[0] == sequences[-1] && in_order && same_pages;
}

static bool lasts_in_range(const Attention *op) {
    for (int token = 0; token < *op->at.rows; token++)
        if (op->last_positions[token] < op->at.positions[token]) return false;
    return all_below(op->last_positions, *op->at.rows, (int64_t)op->at.table_width * PAGE_SLOTS);
}

// False for a bad page.
static bool cut_bands(AttentionJob *job) {
    const Attention *op = job->op;
    const Addresses *at = &op->at;
    int height = most_rows(MIN(job->layout.keys.f.bits, job->layout.values.f.bits));
    for (int token = 0, next; token < *at->rows; token = next) {
        for (next = token + 1; next < *at->rows && follows(op, next);) next++;
        int64_t first = (int64_t)token * op->group, stop = (int64_t)next * op->group;
        int page = start_of(op, first) / PAGE_SLOTS, end = end_of(op, stop - 1);
        int cached = ceil_div(end, PAGE_SLOTS) - page - (op->recent_table != NULL);
        if (!all_below(pages_of(at, at->table, token) + page, cached, op->cache.pages))
            return false;
        if (op->recent_table &&
            !all_below(pages_of(at, op->recent_table, token) + (end - 1) / PAGE_SLOTS, 1,
                       op->recent.pages))
            return false;
        job->chunks = MAX(job->chunks, ceil_div(end, CHUNK) - start_of(op, first) / CHUNK);
        for (; first < stop; first += height) {
            int rows = MIN(stop - first, height);
            job->bands[job->band_count++] =
                (Band){first, rows, start_of(op, first), end_of(op, first + rows - 1)};
        }
    }
    return true;
}

static void load_queries(const Attention *op, Band band, int head, ThreadSpace space) {
    int size = op->cache.key_size, values = op->cache.value_size, padded = padded_values(values);
    float *restrict queries = space.queries, *restrict second = space.value_queries;
    for (int r = 0; r < band.rows; r++) {
        int64_t index = head_index(op, band.first + r, head);
        const float *q = op->q + index * size;
        for (int i = 0; i < size; i++) queries[r * size + i] = q[i] * op->scale;
        for (int i = 0; op->value_q && i < values; i += LANES)
            store(second + r * padded + i,
                  load_some(op->value_q + index * values + i, values - i) * op->scale);
    }
}

// Turns scores[from, to) into exp(score − peak), with zeros outside [start, end). Both `from` and
// `to` are multiples of LANES. A row that reads none of these positions gets a total of 0.
INLINE void soften(float *scores, int from, int to, int start, int end, Partial *partial) {
    for (int i = from; i < MIN(start, to); i++) scores[i] = -INFINITY;
    for (int i = MAX(end, from); i < to; i++) scores[i] = -INFINITY;
    vfloat peaks = vsplat(-FLT_MAX), totals = {0};
    for (int i = from; i < to; i += LANES) peaks = vmax(peaks, load(scores + i));
    float peak = max_lanes(peaks);
    for (int i = from; i < to; i += LANES) {
        vfloat shares = vexp(load(scores + i) - peak);
        store(scores + i, shares);
        totals += shares;
    }
    partial->peak = peak;
    partial->total = sum_lanes(totals);
}

typedef struct {
    const Layout *layout;
    const uint8_t *data;
} Page;

// The band's page at this place in its sequence, or its last page if it has none there.
INLINE Page page_of(const AttentionJob *job, Band band, int64_t token, int index) {
    const Attention *op = job->op;
    int last = (band.end - 1) / PAGE_SLOTS;
    bool is_recent = op->recent_table && index >= last;
    const Layout *layout = is_recent ? &job->recent : &job->layout;
    const int32_t *pages = pages_of(&op->at, is_recent ? op->recent_table : op->at.table, token);
    return (Page){layout, page_at(layout, pages[MIN(index, last)])};
}

INLINE uintptr_t keys_in(Page page, int head) {
    return (uintptr_t)page.data + head_at(&page.layout->keys, head);
}

INLINE uintptr_t values_in(Page page, int head) {
    return (uintptr_t)page.data + head_at(&page.layout->values, head);
}

// Writes one partial for each of the band's rows, over a chunk that the band reads some of. Pages
// lie anywhere, so each product prefetches what a later one will read.
static void attend_chunk(const AttentionJob *job, Band band, int head, int chunk, ThreadSpace space,
                         uint8_t *partials) {
    const Attention *op = job->op;
    int base = chunk * CHUNK, start = MAX(band.start - base, 0), end = MIN(band.end - base, CHUNK);
    int first = start / PAGE_SLOTS, last = (end - 1) / PAGE_SLOTS;
    int64_t token = band.first / op->group;
    Page pages[CHUNK_PAGES];
    uintptr_t reads[2 * CHUNK_PAGES + LOOKAHEAD], *read = reads;
    int count = last + 1 - first;
    for (int i = first; i <= last; i++) {
        pages[i] = page_of(job, band, token, chunk * CHUNK_PAGES + i);
        reads[i - first] = keys_in(pages[i], head);
        reads[count + i - first] = values_in(pages[i], head);
    }
    for (int i = 0; i < LOOKAHEAD; i++)
        reads[2 * count + i] =
            keys_in(page_of(job, band, token, (chunk + 1) * CHUNK_PAGES + i), head);

    for (int i = first, slot = first * PAGE_SLOTS; i <= last; i++, slot += PAGE_SLOTS, read++) {
        FloatTile t = {space.queries, op->cache.key_size, space.scores + slot, CHUNK};
        t.ahead = read[LOOKAHEAD] - read[0];
        Span span = {&pages[i].layout->keys, pages[i].data, head, MAX(start - slot, 0),
                     MIN(end - slot, PAGE_SLOTS)};
        span_product(band.rows, &span, &t);
        if (!op->value_q) continue;
        Page next = page_of(job, band, token, chunk * CHUNK_PAGES + i + 1);
        t.x = space.value_queries, t.x_stride = padded_values(op->cache.value_size);
        t.ahead = values_in(next, head) - values_in(pages[i], head);
        span.side = &pages[i].layout->values;
        add_value_scores(band.rows, &span, t, space.spare_values);
    }

    int from = start / PANEL_ROWS * PANEL_ROWS, to = round_up(end, PANEL_ROWS);
    for (int r = 0; r < band.rows; r++)
        soften(space.scores + r * CHUNK, from, to, start_of(op, band.first + r) - base,
               end_of(op, band.first + r) - base, partial_at(&op->cache, partials, r));

    // Only written positions are read: a share of zero would not cancel a stale NaN.
    size_t stride = partial_bytes(&op->cache) / sizeof(float);
    for (int i = first, slot = first * PAGE_SLOTS; i <= last; i++, slot += PAGE_SLOTS, read++) {
        FloatTile t = {space.scores + slot, CHUNK, ((Partial *)partials)->sums, stride};
        t.ahead = read[LOOKAHEAD] - read[0];
        t.accumulate = i > first;
        Span span = {&pages[i].layout->values, pages[i].data, head, MAX(start - slot, 0),
                     MIN(end - slot, PAGE_SLOTS)};
        span_product(band.rows, &span, &t);
    }
}

static void merge(Partial *restrict into, const Partial *restrict next, int size) {
    if (next->total == 0) return;
    if (into->total == 0) {
        memcpy(into, next, sizeof *next + round_up(size, LANES) * sizeof(float));
        return;
    }
    float shrink = expf(-fabsf(next->peak - into->peak));
    bool rises = next->peak > into->peak;
    float old_weight = rises ? shrink : 1, new_weight = rises ? 1 : shrink;
    into->peak = rises ? next->peak : into->peak;
    into->total = into->total * old_weight + next->total * new_weight;
    for (int i = 0; i < size; i += LANES)
        store(into->sums + i,
              load(into->sums + i) * old_weight + load(next->sums + i) * new_weight);
}

INLINE uint8_t *split_partials(const AttentionJob *job, Band band, int head, int chunk) {
    const Attention *op = job->op;
    int64_t rows = (int64_t)*op->at.rows * op->group;
    int64_t index = ((int64_t)head * job->chunks + chunk - band.start / CHUNK) * rows + band.first;
    return job->split_partials + index * partial_bytes(&op->cache);
}

static void split_task(const void *context, int64_t task, int thread) {
    const AttentionJob *job = context;
    Band band = job->bands[task % job->band_count];
    int chunk = band.start / CHUNK + task / job->band_count % job->chunks;
    int head = task / job->band_count / job->chunks;
    if (chunk * CHUNK >= band.end) return;
    TRACK_KERNEL("split_attention", (Format){0}, 0);
    ThreadSpace space = thread_space(job->op, thread);
    load_queries(job->op, band, head, space);
    attend_chunk(job, band, head, chunk, space, split_partials(job, band, head, chunk));
}

static void band_task(const void *context, int64_t task, int thread) {
    const AttentionJob *job = context;
    const Attention *op = job->op;
    const Cache *cache = &op->cache;
    Band band = job->bands[task % job->band_count];
    int head = task / job->band_count, size = cache->value_size;
    ThreadSpace space = thread_space(op, thread);

    if (!job->split_partials) load_queries(op, band, head, space);
    for (int r = 0; r < band.rows; r++) partial_at(cache, space.merged_partials, r)->total = 0;
    for (int chunk = band.start / CHUNK; chunk < ceil_div(band.end, CHUNK); chunk++) {
        uint8_t *partials = space.chunk_partials;
        if (job->split_partials)
            partials = split_partials(job, band, head, chunk);
        else
            attend_chunk(job, band, head, chunk, space, partials);
        for (int r = 0; r < band.rows; r++)
            merge(partial_at(cache, space.merged_partials, r), partial_at(cache, partials, r),
                  size);
    }
    for (int r = 0; r < band.rows; r++) {
        const Partial *row = partial_at(cache, space.merged_partials, r);
        float *y = op->y + head_index(op, band.first + r, head) * size, total = row->total;
        if (op->sinks)
            total += expf(op->sinks[head * op->group + (band.first + r) % op->group] - row->peak);
        float share = 1 / total;
        for (int i = 0; i < size; i++) y[i] = row->sums[i] * share;
    }
}

static bool attention(Pool *pool, const void *arguments) {
    const Attention *op = arguments;
    const Cache *cache = &op->cache;
    int tokens = *op->at.rows;
    uint8_t *split = op->workspace + pool_threads(pool) * thread_space_bytes(cache);
    AttentionJob job = {op, layout_of(cache)};
    if (op->recent_table) job.recent = layout_of(&op->recent);
    job.bands = (Band *)(split + split_bytes(cache, op->group, op->at.table_width, tokens));
    if (!tokens_in_range(&op->at) || !lasts_in_range(op) || !cut_bands(&job)) return false;

    int64_t tasks = job.band_count * cache->heads;
    if (tokens <= SPLIT_TOKENS && job.chunks > 1) {
        job.split_partials = split;
        parallel_for(pool, tasks * job.chunks, split_task, &job);
    }
    parallel_for(pool, tasks, band_task, &job);
    return true;
}

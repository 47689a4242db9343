// Flash attention over the pages of cache.c.
//
// A query row is one head of one token. The rows that share a cache head are numbered token by
// token, and cut into bands as high as a tile, so that they read its keys and values together.
// A task is one band of one cache head. A band that would keep other threads waiting is split: a
// task is then one chunk of it, and a later task merges one row. That goes in waves of chunks, so
// the workspace does not grow with the context.
//
// Positions are taken in fixed chunks. Each chunk's softmax is computed on its own and merged in
// order, so a row's result is the same however rows are banded and however work is shared out.
//
// Workspace: [each thread's queries, scores and two partials][a wave's partials][bands].
#include "formats.h"

enum {
    CHUNK = 128,
    CHUNK_PAGES = CHUNK / PAGE_SLOTS,
    // A band is split if it takes more than a thread's share of the work, divided by this.
    TASKS_PER_THREAD = 8,
    WAVE_TASKS_PER_THREAD = 64,
    // How many products ahead to prefetch.
    LOOKAHEAD = 3,
};

// Rows from `first`, which between them read positions `start` to `end` of one sequence. Those from
// `all_start` to `all_end` are read by every row.
typedef struct {
    int64_t first;
    int rows, start, end, all_start, all_end;
} Band;

INLINE int first_chunk(Band band) { return band.start / CHUNK; }
INLINE int chunk_count(Band band) { return ceil_div(band.end, CHUNK) - first_chunk(band); }

typedef struct {
    const Attention *op;
    Layout layout, recent;
    Band *bands;
    int64_t band_count;
    // Of split bands: the most rows of one, and this wave's chunks, counted from a band's first.
    int height, wave_start, wave_chunks;
    uint8_t *wave_partials;
} AttentionJob;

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

// Room for each task of a wave, and for what each split band has merged so far.
INLINE size_t wave_bytes(const Cache *cache, int64_t rows, int threads) {
    size_t tasks = (size_t)threads * (WAVE_TASKS_PER_THREAD + TASKS_PER_THREAD);
    return tasks * MIN(rows, FLOAT_TOKENS) * partial_bytes(cache);
}

static size_t attention_workspace(const Cache *cache, int32_t group, int32_t rows,
                                  int32_t threads) {
    return threads * thread_space_bytes(cache) + wave_bytes(cache, (int64_t)rows * group, threads) +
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
        for (; first < stop; first += height) {
            int64_t last = MIN(stop, first + height) - 1;
            Band band = {first, last + 1 - first, start_of(op, first), end_of(op, last)};
            band.all_start = start_of(op, last), band.all_end = end_of(op, first);
            job->bands[job->band_count++] = band;
        }
    }
    return true;
}

static void load_queries(const Attention *op, Band band, int head, ThreadSpace space) {
    int size = op->cache.key_size, values = op->cache.value_size, padded = padded_values(values);
    float *restrict queries = space.queries, *restrict second = space.value_queries;
    float scale = op->scale * LOG2_E;
    for (int r = 0; r < band.rows; r++) {
        int64_t index = head_index(op, band.first + r, head);
        const float *q = op->q + index * size;
        for (int i = 0; i < size; i++) queries[r * size + i] = q[i] * scale;
        for (int i = 0; op->value_q && i < values; i += LANES)
            store(second + r * padded + i,
                  load_some(op->value_q + index * values + i, values - i) * scale);
    }
}

// Each pass takes all the rows, so that they hide each other's latencies.
INLINE void soften_rows(const Attention *op, int rows, float *scores, int count,
                        uint8_t *partials) {
    for (int r = 0; r < rows; r++)
        partial_at(&op->cache, partials, r)->peak = peak_of(scores + r * CHUNK, count);
    for (int r = 0; r < rows; r++)
        soften(scores + r * CHUNK, count, partial_at(&op->cache, partials, r));
}

// Turns the scores of a chunk from position `base` into shares.
INLINE void soften_band(const Attention *op, Band band, int base, float *scores,
                        uint8_t *partials) {
    for (int r = 0; r < band.rows; r++) partial_at(&op->cache, partials, r)->is_empty = false;
    if (band.all_start <= base && band.all_end - base >= CHUNK)
        return soften_rows(op, band.rows, scores, CHUNK, partials);
    int from = MAX(band.start - base, 0) / PANEL_ROWS * PANEL_ROWS;
    int to = round_up(MIN(band.end - base, CHUNK), PANEL_ROWS);
    for (int r = 0; r < band.rows; r++) {
        int start = start_of(op, band.first + r) - base, end = end_of(op, band.first + r) - base;
        mask(scores + r * CHUNK, from, to, start, end);
        partial_at(&op->cache, partials, r)->is_empty = start >= CHUNK || end <= 0;
    }
    soften_rows(op, band.rows, scores + from, to - from, partials);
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
static void attend_chunk(const AttentionJob *job, int64_t index, int head, int chunk, int thread,
                         uint8_t *partials) {
    const Attention *op = job->op;
    Band band = job->bands[index];
    ThreadSpace space = thread_space(op, thread);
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
        t = (FloatTile){space.value_queries, padded_values(op->cache.value_size),
                        space.scores + slot, CHUNK};
        t.ahead = values_in(next, head) - values_in(pages[i], head);
        span.side = &pages[i].layout->values;
        add_value_scores(band.rows, &span, t, space.spare_values);
    }

    soften_band(op, band, base, space.scores, partials);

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

INLINE void finish_row(const Attention *op, int64_t row, int head, const Partial *merged) {
    const float *sink = op->sinks ? op->sinks + head * op->group + row % op->group : NULL;
    int size = op->cache.value_size;
    finish(merged, sink, size, op->y + head_index(op, row, head) * size);
}

static void band_task(const void *context, int64_t task, int thread) {
    const AttentionJob *job = context;
    const Attention *op = job->op;
    const Cache *cache = &op->cache;
    int64_t index = task % job->band_count;
    Band band = job->bands[index];
    int head = task / job->band_count;
    ThreadSpace space = thread_space(op, thread);
    load_queries(op, band, head, space);
    attend_chunk(job, index, head, first_chunk(band), thread, space.merged_partials);
    for (int i = 1; i < chunk_count(band); i++) {
        attend_chunk(job, index, head, first_chunk(band) + i, thread, space.chunk_partials);
        for (int r = 0; r < band.rows; r++)
            merge(partial_at(cache, space.merged_partials, r),
                  partial_at(cache, space.chunk_partials, r), cache->value_size);
    }
    for (int r = 0; r < band.rows; r++)
        finish_row(op, band.first + r, head, partial_at(cache, space.merged_partials, r));
}

// A band's partials for one head and chunk i of the wave. Those merged so far stand at i = −1.
INLINE uint8_t *wave_partials(const AttentionJob *job, int64_t band, int head, int i) {
    const Cache *cache = &job->op->cache;
    int64_t task = ((int64_t)(i + 1) * cache->heads + head) * job->band_count + band;
    return job->wave_partials + task * job->height * partial_bytes(cache);
}

static void chunk_task(const void *context, int64_t task, int thread) {
    const AttentionJob *job = context;
    int64_t index = task % job->band_count, rest = task / job->band_count;
    int i = rest % job->wave_chunks, head = rest / job->wave_chunks;
    Band band = job->bands[index];
    if (job->wave_start + i >= chunk_count(band)) return;
    TRACK_KERNEL("split_attention", (Format){0}, 0);
    load_queries(job->op, band, head, thread_space(job->op, thread));
    attend_chunk(job, index, head, first_chunk(band) + job->wave_start + i, thread,
                 wave_partials(job, index, head, i));
}

static void merge_task(const void *context, int64_t task, int thread) {
    const AttentionJob *job = context;
    const Cache *cache = &job->op->cache;
    int64_t rest = task / job->height, index = rest % job->band_count;
    int r = task % job->height, head = rest / job->band_count;
    Band band = job->bands[index];
    int left = chunk_count(band) - job->wave_start;
    if (r >= band.rows || left <= 0) return;
    Partial *merged = partial_at(cache, wave_partials(job, index, head, -1), r);
    if (job->wave_start == 0) merged->is_empty = true;
    for (int i = 0; i < MIN(left, job->wave_chunks); i++)
        merge(merged, partial_at(cache, wave_partials(job, index, head, i), r), cache->value_size);
    if (left <= job->wave_chunks) finish_row(job->op, band.first + r, head, merged);
}

// Moves the bands to split to the front, and counts them. With all their heads they are fewer than
// TASKS_PER_THREAD for each thread, since each has more than that share of the work.
static int64_t take_long_bands(AttentionJob *job, int threads) {
    int64_t work = 0, count = 0;
    for (int64_t i = 0; i < job->band_count; i++) work += chunk_count(job->bands[i]);
    int64_t longest = MAX(work * job->op->cache.heads / (threads * TASKS_PER_THREAD), 1);
    for (int64_t i = 0; i < job->band_count; i++) {
        Band band = job->bands[i];
        if (chunk_count(band) <= longest) continue;
        job->bands[i] = job->bands[count];
        job->bands[count++] = band;
    }
    return count;
}

static void attend_in_waves(Pool *pool, AttentionJob job) {
    int chunks = 0;
    for (Band *band = job.bands; band < job.bands + job.band_count; band++)
        chunks = MAX(chunks, chunk_count(*band)), job.height = MAX(job.height, band->rows);
    int64_t tasks = job.band_count * job.op->cache.heads;
    for (; job.wave_start < chunks; job.wave_start += job.wave_chunks) {
        int most = pool_threads(pool) * WAVE_TASKS_PER_THREAD / tasks;
        job.wave_chunks = MIN(chunks - job.wave_start, most);
        parallel_for(pool, tasks * job.wave_chunks, chunk_task, &job);
        parallel_for(pool, tasks * job.height, merge_task, &job);
    }
}

static bool attention(Pool *pool, const void *arguments) {
    const Attention *op = arguments;
    const Cache *cache = &op->cache;
    int threads = pool_threads(pool);
    AttentionJob job = {op, layout_of(cache)};
    if (op->recent_table) job.recent = layout_of(&op->recent);
    job.wave_partials = op->workspace + threads * thread_space_bytes(cache);
    size_t wave = wave_bytes(cache, (int64_t)*op->at.rows * op->group, threads);
    job.bands = (Band *)(job.wave_partials + wave);
    if (!tokens_in_range(&op->at) || !lasts_in_range(op) || !cut_bands(&job)) return false;

    int64_t long_bands = take_long_bands(&job, threads);
    AttentionJob split = job;
    split.band_count = long_bands;
    attend_in_waves(pool, split);
    job.bands += long_bands, job.band_count -= long_bands;
    parallel_for(pool, job.band_count * cache->heads, band_task, &job);
    return true;
}

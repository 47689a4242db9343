// Attention and means over spans of a step's own rows.
//
// A query is one head of one token. The queries that share a head of k and v are numbered token by
// token, and cut into bands. A task is one band of one such head.
//
// A vector's lanes are queries, so a softmax has no horizontal step, and a head of any size fills
// the lanes. A task transposes its queries into panels, and then takes the keys and values in
// chunks. It copies each chunk once for all its panels, because rows of k and v lie so far apart
// that they would share a few sets of the caches.
//
// A band ends where a span does not overlap the earlier ones, and its chunks count from its own
// first key. So a text is cut up in the same way wherever it lies, and gives the same bits.
//
// Workspace: [each thread's keys, values and panels][bands].
#include "formats.h"

enum { BAND_QUERIES = 128, SPAN_CHUNK = 8 * FLOAT_TOKENS, MEAN_COLUMNS = 128 };

// Queries from `first`, which between them read rows `start` to `stop`.
typedef struct {
    int64_t first;
    int queries, start, stop;
} QueryBand;

// Up to PANEL_ROWS queries. `queries` and `sums` have a step for each value of a head.
typedef struct {
    // The running softmax: the largest score, and Σ exp(score − peak).
    RowSums peaks, totals;
    vint starts[PANEL_VECTORS], stops[PANEL_VECTORS];
    RowSums *queries, *sums;
    int count;
    // The rows that any of the queries read, and those that all of them do.
    int start, stop, shared_start, shared_stop;
} QueryPanel;

// `count` rows from `start`, each padded with zeros to `stride` values.
typedef struct {
    float *keys, *values;
    size_t stride;
    int size, start, count;
} Chunk;

// Whole tiles and whole vectors may be read from a padded head.
INLINE size_t padded_head(int size) { return round_up(round_up(size, FLOAT_TOKENS), LANES); }

// A panel that starts within a chunk has a last tile that ends past it.
INLINE size_t chunk_floats(int size) { return (SPAN_CHUNK + FLOAT_TOKENS) * padded_head(size); }

INLINE size_t span_thread_bytes(int size) {
    size_t floats = 2 * (chunk_floats(size) + BAND_QUERIES * padded_head(size));
    return round_up(floats * sizeof(float), CACHE_LINE);
}

static size_t span_workspace(int32_t size, int32_t group, int32_t rows, int32_t threads) {
    return threads * span_thread_bytes(size) +
           rows * ceil_div(group, BAND_QUERIES) * sizeof(QueryBand);
}

static bool spans_in_range(const int32_t *spans, int64_t count, int rows) {
    for (const int32_t *span = spans; span < spans + 2 * count; span += 2)
        if (span[0] < 0 || span[0] >= span[1] || span[1] > rows) return false;
    return true;
}

static int64_t cut_query_bands(const SpanAttention *op, QueryBand *bands) {
    int64_t count = 0;
    for (int64_t token = 0; token < *op->rows; token++) {
        int start = op->spans[2 * token], stop = op->spans[2 * token + 1];
        for (int left = op->group, taken; left > 0; left -= taken) {
            QueryBand *band = bands + MAX(count - 1, 0);
            if (!count || band->queries == BAND_QUERIES || start >= band->stop ||
                stop <= band->start) {
                band = bands + count++;
                *band = (QueryBand){(token + 1) * op->group - left, 0, start, stop};
            }
            taken = MIN(left, BAND_QUERIES - band->queries);
            band->queries += taken;
            band->start = MIN(band->start, start);
            band->stop = MAX(band->stop, stop);
        }
    }
    return count;
}

// Gives each query's place in q and y. Spare lanes repeat the last query.
static void open_panel(const SpanAttention *op, int head, int64_t first, QueryPanel *panel,
                       int64_t offsets[PANEL_ROWS]) {
    int64_t token = first / op->group, member = first % op->group;
    int32_t starts[PANEL_ROWS], stops[PANEL_ROWS];
    for (int i = 0; i < PANEL_ROWS; i++) {
        offsets[i] = ((token * op->heads + head) * op->group + member) * op->size;
        starts[i] = op->spans[2 * token];
        stops[i] = op->spans[2 * token + 1];
        if (i + 1 < panel->count && ++member == op->group) member = 0, token++;
    }
    int start = INT32_MAX, stop = 0, shared_start = 0, shared_stop = INT32_MAX;
    for (int i = 0; i < PANEL_ROWS; i++) {
        start = MIN(start, starts[i]), shared_start = MAX(shared_start, starts[i]);
        stop = MAX(stop, stops[i]), shared_stop = MIN(shared_stop, stops[i]);
    }
    panel->start = start, panel->shared_start = shared_start;
    panel->stop = stop, panel->shared_stop = shared_stop;
    memcpy(panel->starts, starts, sizeof starts);
    memcpy(panel->stops, stops, sizeof stops);
    EACH_PANEL_VECTOR panel->peaks[v] = vsplat(-FLT_MAX), panel->totals[v] = vsplat(0);
    memset(panel->sums, 0, padded_head(op->size) * sizeof(RowSums));
}

// A panel with few queries uses only half of its vectors.
INLINE int vectors_of(const QueryPanel *panel) {
    return panel->count > PANEL_ROWS / 2 ? PANEL_VECTORS : PANEL_VECTORS / 2;
}

static void gather_queries(const SpanAttention *op, const QueryPanel *panel,
                           const int64_t *offsets) {
    for (int v = 0; v < vectors_of(panel); v++)
        for (int i = 0, size = op->size; i < size; i += LANES) {
            vfloat square[LANES];
            UNROLL
            for (int lane = 0; lane < LANES; lane++)
                square[lane] = load_some(op->q + offsets[v * LANES + lane] + i, size - i);
            transpose(square);
            UNROLL
            for (int step = 0; step < LANES; step++)
                panel->queries[i + step][v] = square[step] * op->scale;
        }
}

static void scatter_results(const SpanAttention *op, const QueryPanel *panel,
                            const int64_t *offsets) {
    for (int v = 0; v * LANES < panel->count; v++)
        for (int i = 0, size = op->size; i < size; i += LANES) {
            vfloat square[LANES], share = 1 / panel->totals[v];
            UNROLL
            for (int step = 0; step < LANES; step++)
                square[step] = panel->sums[i + step][v] * share;
            transpose(square);
            UNROLL
            for (int lane = 0; lane < LANES; lane++)
                store_some(op->y + offsets[v * LANES + lane] + i, square[lane], size - i);
        }
}

static void copy_chunk(const SpanAttention *op, int head, Chunk chunk) {
    int64_t width = (int64_t)op->heads * op->size, size = op->size;
    for (int64_t row = 0; row < chunk.count; row++) {
        int64_t from = (chunk.start + row) * width + head * size, to = row * chunk.stride, i = 0;
        for (; i < size; i += LANES) {
            store(chunk.keys + to + i, load_some(op->k + from + i, size - i));
            store(chunk.values + to + i, load_some(op->v + from + i, size - i));
        }
        for (; i < (int64_t)chunk.stride; i += LANES) store(chunk.values + to + i, vsplat(0));
    }
    memset(chunk.keys + chunk.count * chunk.stride, 0, FLOAT_TOKENS * chunk.stride * sizeof(float));
}

#define EACH_ROW                                                                                   \
    UNROLL                                                                                         \
    for (int r = 0; r < FLOAT_TOKENS; r++)
#define EACH_USED_VECTOR                                                                           \
    UNROLL                                                                                         \
    for (int v = 0; v < vectors; v++)

// sums[r] = Σ x[r × row_stride + step × step_stride] × panel[step]
INLINE void span_tile(int vectors, const float *x, size_t row_stride, size_t step_stride,
                      const RowSums *panel, int depth, RowSums *sums) {
    EACH_ROW { EACH_USED_VECTOR sums[r][v] = vsplat(0); }
    ROLLED
    for (const RowSums *end = panel + depth; panel < end; panel++, x += step_stride) {
        EACH_ROW {
            vfloat factor = vsplat(x[r * row_stride]);
            EACH_USED_VECTOR sums[r][v] = vfma(factor, (*panel)[v], sums[r][v]);
        }
    }
}

INLINE void score_keys(int vectors, const QueryPanel *panel, Chunk chunk, RowSums *scores) {
    for (int key = 0; key < chunk.count; key += FLOAT_TOKENS) {
        RowSums sums[FLOAT_TOKENS];
        span_tile(vectors, chunk.keys + key * chunk.stride, chunk.stride, 1, panel->queries,
                  chunk.size, sums);
        EACH_ROW { EACH_USED_VECTOR scores[key + r][v] = sums[r][v]; }
    }
}

INLINE void mask_scores(int vectors, const QueryPanel *panel, Chunk chunk, RowSums *scores) {
    if (chunk.start >= panel->shared_start && chunk.start + chunk.count <= panel->shared_stop)
        return;
    for (int key = 0, row = chunk.start; key < chunk.count; key++, row++) EACH_USED_VECTOR {
            vint is_read = (panel->starts[v] <= row) & (panel->stops[v] > row);
            scores[key][v] = vselect(is_read, scores[key][v], vsplat(-INFINITY));
        }
}

// Turns scores into exp(score − peak), and gives what the earlier sums shrink by.
INLINE void soften_scores(int vectors, QueryPanel *panel, int count, RowSums *scores,
                          RowSums shrink) {
    RowSums peaks, totals = {0};
    EACH_USED_VECTOR peaks[v] = panel->peaks[v];
    for (int key = 0; key < count; key++)
        EACH_USED_VECTOR peaks[v] = vmax(peaks[v], scores[key][v]);
    for (int key = 0; key < count; key++) EACH_USED_VECTOR {
            scores[key][v] = vexp(scores[key][v] - peaks[v]);
            totals[v] += scores[key][v];
        }
    EACH_USED_VECTOR {
        shrink[v] = vexp(panel->peaks[v] - peaks[v]);
        panel->peaks[v] = peaks[v];
        panel->totals[v] = vfma(panel->totals[v], shrink[v], totals[v]);
    }
}

INLINE void add_values(int vectors, const QueryPanel *panel, Chunk chunk, const RowSums *shares,
                       const RowSums shrink) {
    for (int i = 0; i < chunk.size; i += FLOAT_TOKENS) {
        RowSums sums[FLOAT_TOKENS], *earlier = panel->sums + i;
        span_tile(vectors, chunk.values + i, 1, chunk.stride, shares, chunk.count, sums);
        EACH_ROW { EACH_USED_VECTOR earlier[r][v] = vfma(earlier[r][v], shrink[v], sums[r][v]); }
    }
}

INLINE void attend_panel_as(int vectors, QueryPanel *panel, Chunk chunk) {
    TRACK_KERNEL("span_tile", (Format){0}, vectors);
    RowSums scores[SPAN_CHUNK], shrink;
    score_keys(vectors, panel, chunk, scores);
    mask_scores(vectors, panel, chunk, scores);
    soften_scores(vectors, panel, chunk.count, scores, shrink);
    add_values(vectors, panel, chunk, scores, shrink);
}

// Takes the part of the chunk that the panel reads.
NOINLINE void attend_panel(QueryPanel *panel, Chunk chunk) {
    int skipped = MAX(panel->start - chunk.start, 0);
    chunk.count = MIN(chunk.count, panel->stop - chunk.start) - skipped;
    if (chunk.count <= 0) return;
    chunk.start += skipped;
    chunk.keys += skipped * chunk.stride;
    chunk.values += skipped * chunk.stride;
    if (vectors_of(panel) == PANEL_VECTORS) return attend_panel_as(PANEL_VECTORS, panel, chunk);
    attend_panel_as(PANEL_VECTORS / 2, panel, chunk);
}

typedef struct {
    const SpanAttention *op;
    QueryBand *bands;
} SpanJob;

static void query_band_task(const void *context, int64_t task, int thread) {
    const SpanJob *job = context;
    const SpanAttention *op = job->op;
    QueryBand band = job->bands[task / op->heads];
    int head = task % op->heads, count = ceil_div(band.queries, PANEL_ROWS);
    float *space = (float *)(op->workspace + thread * span_thread_bytes(op->size));
    Chunk chunk = {space, space + chunk_floats(op->size), padded_head(op->size), op->size};
    RowSums *steps = (RowSums *)(chunk.values + chunk_floats(op->size));

    QueryPanel panels[BAND_QUERIES / PANEL_ROWS];
    int64_t offsets[BAND_QUERIES];
    for (int p = 0, first = 0; p < count; p++, first += PANEL_ROWS, steps += 2 * chunk.stride) {
        panels[p].count = MIN(band.queries - first, PANEL_ROWS);
        panels[p].queries = steps, panels[p].sums = steps + chunk.stride;
        open_panel(op, head, band.first + first, &panels[p], offsets + first);
        gather_queries(op, &panels[p], offsets + first);
    }
    for (chunk.start = band.start; chunk.start < band.stop; chunk.start += chunk.count) {
        chunk.count = MIN(band.stop - chunk.start, SPAN_CHUNK);
        copy_chunk(op, head, chunk);
        for (int p = 0; p < count; p++) attend_panel(&panels[p], chunk);
    }
    for (int p = 0; p < count; p++) scatter_results(op, &panels[p], offsets + p * PANEL_ROWS);
}

static bool span_attention(Pool *pool, const void *arguments) {
    const SpanAttention *op = arguments;
    if (!spans_in_range(op->spans, *op->rows, *op->rows)) return false;
    uint8_t *bands = op->workspace + pool_threads(pool) * span_thread_bytes(op->size);
    SpanJob job = {op, (QueryBand *)bands};
    parallel_for(pool, cut_query_bands(op, job.bands) * op->heads, query_band_task, &job);
    return true;
}

// A task is some columns of one span. Doubles keep a long span's sum accurate.
static void mean_task(const void *context, int64_t task, int thread) {
    const SpanMean *op = context;
    int64_t width = op->width, pieces = ceil_div(width, MEAN_COLUMNS), span = task / pieces;
    int left = task % pieces * MEAN_COLUMNS, count = MIN(width - left, MEAN_COLUMNS);
    int start = op->spans[2 * span], stop = op->spans[2 * span + 1];
    double sums[MEAN_COLUMNS] = {0};
    for (int row = start; row < stop; row++)
        for (int i = 0; i < count; i++) sums[i] += op->x[row * width + left + i];
    for (int i = 0; i < count; i++) op->y[span * width + left + i] = sums[i] / (stop - start);
}

static bool span_mean(Pool *pool, const void *arguments) {
    const SpanMean *op = arguments;
    if (!spans_in_range(op->spans, *op->rows, *op->x_rows)) return false;
    parallel_for(pool, *op->rows * ceil_div(op->width, MEAN_COLUMNS), mean_task, op);
    return true;
}

// Matmul, and the fused ops around it, in two rounds of tasks.
//
// Tokens are cut into bands, which are small enough to stay in a core's own caches. First a task
// is a few tokens: it normalizes and rounds them, once for all the projections.
// Then a task is one panel of one projection, for one band. With many threads, bands are shorter.
//
// Workspace: [each band's batch][a normalized row for each thread].
#include "formats.h"

enum { BAND_TOKENS = 96, LEAST_BAND_TOKENS = 24, TOKENS_PER_TASK = 4 };

INLINE int block_size(const Projection *it) { return it ? format_of(it->weight.type).size : 0; }
INLINE int64_t panel_count(const Projection *it) { return ceil_div(it->weight.rows, PANEL_ROWS); }

// A mapped panel goes by stretches, which add their products in the same order.
static void float_panel(Format f, const Panel *panel, const Batch *band, RowSums *y) {
    int depth = panel->stride ? FLOAT_STRETCH : band->columns;
    Repacked spare;
    for (int column = 0; column < band->columns; column += depth) {
        const uint8_t *packed = packed_stretch(f, panel, column, spare.bytes);
        for (int t = 0; t < band->tokens; t += FLOAT_TOKENS) {
            FloatTile tile = {floats_of(band, t) + column, band->columns, (float *)y[t],
                              PANEL_ROWS};
            tile.ahead = PREFETCH_BYTES, tile.accumulate = column > 0;
            tile.panel = packed, tile.depth = MIN(depth, band->columns - column);
            float_tile(f.type, MIN(band->tokens - t, FLOAT_TOKENS), &tile);
        }
    }
}

static void multiply(const Batch *band, const Matrix *weight, int64_t index, RowSums *y) {
    Format f = format_of(weight->type);
    Panel panel = panel_of(weight, f, index);
    if (is_float(f)) return float_panel(f, &panel, band, y);
    int_panel(weight, &panel, band, y);
}

INLINE vfloat with_addend(const Projection *it, int64_t row, int64_t column, vfloat product) {
    if (!it->addend) return product;
    return product +
           load_some(it->addend + row * it->addend_stride + column, it->weight.rows - column);
}

static void project_panel(const Batch *band, const Projection *gate, const Projection *to,
                          int64_t index) {
    int64_t width = to->weight.rows, left = index * PANEL_ROWS;
    RowSums gates[BAND_TOKENS], products[BAND_TOKENS];
    if (gate) multiply(band, &gate->weight, index, gates);
    multiply(band, &to->weight, index, products);
    for (int t = 0; t < band->tokens; t++) EACH_PANEL_VECTOR {
            int64_t row = row_of(band, t), i = left + v * LANES;
            if (i >= width) break;
            vfloat y = with_addend(to, row, i, products[t][v]);
            if (gate) y = gated(to->activation, with_addend(gate, row, i, gates[t][v]), y);
            store_some(to->y + row * width + i, y, width - i);
        }
}

typedef struct {
    const Linear *op;
    Batch all;
    int64_t panels;
    float *normalized;
    int task_tokens, band_tokens;
} LinearJob;

static size_t linear_workspace(int32_t columns, int32_t block_sizes, int32_t rows,
                               int32_t threads) {
    return batch_bytes(columns, block_sizes, rows) + (size_t)threads * columns * sizeof(float);
}

static void prepare_tokens(const void *context, int64_t task, int thread) {
    const LinearJob *job = context;
    const Linear *op = job->op;
    size_t columns = job->all.columns;
    float *normalized = job->normalized + thread * columns;
    int first = task * job->task_tokens;
    for (int t = first; t < MIN(first + job->task_tokens, job->all.tokens); t++) {
        const float *x = op->x + t * columns;
        if (op->norm) rms_norm(x, op->norm, op->eps, columns, normalized);
        Batch band = part_of(job->all, t - t % job->band_tokens, job->band_tokens);
        set_token(&band, t - band.first, op->norm ? normalized : x);
    }
}

static void linear_panel(const void *context, int64_t task, int thread) {
    const LinearJob *job = context;
    const Projection *to = job->op->projections;
    Batch band = part_of(job->all, task / job->panels * job->band_tokens, job->band_tokens);
    int64_t panel = task % job->panels;
    for (; panel >= panel_count(to); to++) panel -= panel_count(to);
    project_panel(&band, job->op->gate, to, panel);
}

static bool linear(Pool *pool, const void *arguments) {
    const Linear *op = arguments;
    int tokens = *op->rows, columns = op->projections->weight.columns;
    LinearJob job = {op, {op->workspace, 0, tokens, columns, block_size(op->gate)}};
    for (int i = 0; i < op->projection_count; i++) {
        job.all.block_sizes |= block_size(&op->projections[i]);
        job.panels += panel_count(&op->projections[i]);
    }
    job.normalized = (float *)(op->workspace + batch_bytes(columns, job.all.block_sizes, tokens));
    int cuts =
        cuts_for(pool, ceil_div(tokens, BAND_TOKENS) * job.panels, BAND_TOKENS / LEAST_BAND_TOKENS);
    job.band_tokens = round_up(BAND_TOKENS / cuts, LEAST_BAND_TOKENS);
    job.task_tokens = TOKENS_PER_TASK / cuts_for(pool, tokens / TOKENS_PER_TASK, TOKENS_PER_TASK);
    parallel_for(pool, ceil_div(tokens, job.task_tokens), prepare_tokens, &job);
    parallel_for(pool, ceil_div(tokens, job.band_tokens) * job.panels, linear_panel, &job);
    return true;
}

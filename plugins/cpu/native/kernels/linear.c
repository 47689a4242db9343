// Matmul, and the fused ops around it, in two rounds of tasks.
//
// First a task is a few tokens: it normalizes and rounds them, once for all the projections.
// Then a task is one panel of one projection, for all the tokens.
//
// Workspace: [the batch][a normalized row for each thread].
#include "formats.h"

// A panel takes this many tokens at a time, whose sums then stay in the core's caches.
enum { BAND_TOKENS = 192, TOKENS_PER_TASK = 4 };

INLINE int block_size(const Projection *it) { return it ? format_of(it->weight.type).size : 0; }
INLINE int64_t panel_count(const Projection *it) { return ceil_div(it->weight.rows, PANEL_ROWS); }

// The products of one panel with `count` tokens from `first`.
static void multiply(const Batch *batch, const Matrix *weight, int64_t index, int first, int count,
                     RowSums *y) {
    Format f = format_of(weight->type);
    const uint8_t *panel = panel_at(weight, f, index);
    if (!is_float(f)) return int_panel(f.type, panel, batch, first, count, y);
    for (int t = 0; t < count; t += FLOAT_TOKENS) {
        FloatTile tile = {floats_of(batch, first + t), batch->columns, (float *)y[t], PANEL_ROWS};
        tile.ahead = PREFETCH_BYTES, tile.panel = panel, tile.depth = batch->columns;
        float_tile(f.type, MIN(count - t, FLOAT_TOKENS), &tile);
    }
}

INLINE vfloat with_addend(const Projection *it, int64_t row, int64_t column, vfloat product) {
    if (!it->addend) return product;
    return product +
           load_some(it->addend + row * it->addend_stride + column, it->weight.rows - column);
}

INLINE int64_t row_of(const Batch *batch, int token) {
    return batch->targets ? batch->targets[token] : token;
}

static void project_panel(const Batch *batch, const Projection *gate, const Projection *to,
                          int64_t index) {
    int64_t width = to->weight.rows, left = index * PANEL_ROWS,
            right = MIN(left + PANEL_ROWS, width);
    for (int first = 0; first < batch->tokens; first += BAND_TOKENS) {
        int count = MIN(batch->tokens - first, BAND_TOKENS);
        // The rows of y lie far apart, where no prefetcher would look.
        for (int t = first; t < first + count; t++)
            for (int64_t row = row_of(batch, t), i = left; i < right;
                 i += CACHE_LINE / sizeof(float)) {
                __builtin_prefetch(to->y + row * width + i, 0, 2);
                if (to->addend) __builtin_prefetch(to->addend + row * to->addend_stride + i, 0, 2);
            }

        RowSums gates[BAND_TOKENS], products[BAND_TOKENS];
        if (gate) multiply(batch, &gate->weight, index, first, count, gates);
        multiply(batch, &to->weight, index, first, count, products);
        for (int t = 0; t < count; t++)
            for (int64_t row = row_of(batch, first + t), i = left, v = 0; i < right;
                 i += LANES, v++) {
                vfloat y = with_addend(to, row, i, products[t][v]);
                if (gate) y = gated(to->activation, with_addend(gate, row, i, gates[t][v]), y);
                store_some(to->y + row * width + i, y, width - i);
            }
    }
}

typedef struct {
    const Linear *op;
    Batch batch;
    float *normalized;
} LinearJob;

static size_t linear_workspace(int32_t columns, int32_t block_sizes, int32_t rows,
                               int32_t threads) {
    return batch_bytes(columns, block_sizes, rows) + (size_t)threads * columns * sizeof(float);
}

static void prepare_tokens(const void *context, int64_t task, int thread) {
    const LinearJob *job = context;
    const Linear *op = job->op;
    size_t columns = job->batch.columns;
    float *normalized = job->normalized + thread * columns;
    for (int t = task * TOKENS_PER_TASK; t < MIN(job->batch.tokens, (task + 1) * TOKENS_PER_TASK);
         t++) {
        const float *x = op->x + t * columns;
        if (op->norm) rms_norm(x, op->norm, op->eps, columns, normalized);
        set_token(&job->batch, t, op->norm ? normalized : x);
    }
}

static void linear_panel(const void *context, int64_t panel, int thread) {
    const LinearJob *job = context;
    const Projection *to = job->op->projections;
    for (; panel >= panel_count(to); to++) panel -= panel_count(to);
    project_panel(&job->batch, job->op->gate, to, panel);
}

static bool linear(Pool *pool, const void *arguments) {
    const Linear *op = arguments;
    int tokens = *op->rows, columns = op->projections->weight.columns, sizes = block_size(op->gate);
    int64_t panels = 0;
    for (int i = 0; i < op->projection_count; i++) {
        sizes |= block_size(&op->projections[i]);
        panels += panel_count(&op->projections[i]);
    }
    float *normalized = (float *)(op->workspace + batch_bytes(columns, sizes, tokens));
    LinearJob job = {op, {op->workspace, tokens, columns, sizes}, normalized};
    parallel_for(pool, ceil_div(tokens, TOKENS_PER_TASK), prepare_tokens, &job);
    parallel_for(pool, tokens ? panels : 0, linear_panel, &job);
    return true;
}

// Matmul, and the fused ops around it, in two rounds of tasks.
//
// First a task is a tile of tokens: it normalizes and quantizes them, once for all the projections.
// Then a task is one panel of one projection, for all the tokens.
//
// Workspace: [an unpacked panel for each thread][float rows, if any][quantized rows].
#include "formats.h"

// The inputs of a matrix. Token t gives row `targets[t]` of y, or row t if there are no targets.
typedef struct {
    int tokens;
    size_t columns;
    uint8_t *unpacked;
    float *floats;
    Activations *quantized;
    const int32_t *targets;
} Batch;

static size_t batch_bytes(size_t columns, size_t tokens, bool with_floats, int threads) {
    size_t row_bytes = with_floats * columns * sizeof(float) + columns / 32 * sizeof(Activations);
    return threads * unpacked_bytes(columns) + tokens * row_bytes;
}

static Batch batch_in(uint8_t *workspace, size_t columns, int tokens, bool with_floats,
                      int threads) {
    float *floats = (float *)(workspace + threads * unpacked_bytes(columns));
    Activations *quantized = (Activations *)(floats + with_floats * columns * tokens);
    return (Batch){tokens, columns, workspace, floats, quantized};
}

static void quantize_token(const Batch *batch, int token, const float *x) {
    int first = token / INT_TOKENS * INT_TOKENS;
    Activations *tile = batch->quantized + first * (batch->columns / 32);
    quantize_row(x, batch->columns, MIN(batch->tokens - first, INT_TOKENS), tile + token - first);
}

INLINE void store_row(const Projection *to, int64_t panel, int64_t row, const float *results) {
    int64_t top = panel * PANEL_ROWS, height = MIN(to->weight.rows - top, PANEL_ROWS);
    float *y = to->y + row * to->weight.rows + top;
    for (int i = 0; i < height; i += LANES) {
        vfloat result = load(results + i);
        if (to->addend)
            result += load_some(to->addend + row * to->addend_stride + top + i, height - i);
        if (to->activation) result = gated(to->activation, load_some(y + i, height - i), result);
        store_some(y + i, result, height - i);
    }
}

static void project_panel(const Batch *batch, Projection to, int64_t index, int thread) {
    Format f = format_of(to.weight.type);
    const uint8_t *panel = panel_at(&to.weight, f, index);
    size_t columns = batch->columns;
    uint8_t *unpacked = batch->unpacked + thread * unpacked_bytes(columns);
    if (!is_float(f) && batch->tokens > 1) unpack_panel(f.type, panel, columns, unpacked);

    int step = is_float(f) ? FLOAT_TOKENS : INT_TOKENS;
    for (int first = 0; first < batch->tokens; first += step) {
        _Alignas(CACHE_LINE) TileResult results[MAX(FLOAT_TOKENS, INT_TOKENS)];
        int tokens = MIN(batch->tokens - first, step);
        const Activations *x = batch->quantized + first * (columns / 32);
        if (is_float(f)) {
            const float *rows = batch->floats + first * columns;
            FloatTile tile = {rows, columns, (float *)results, PANEL_ROWS, PREFETCH_BYTES};
            tile.panel = panel, tile.depth = columns;
            float_tile(f.type, tokens, &tile);
        } else if (batch->tokens == 1) {
            packed_tile(f.type, panel, x, columns, results);
        } else {
            unpacked_tile(f, tokens, unpacked, x, columns, results);
        }
        for (int t = first; t < first + tokens; t++)
            store_row(&to, index, batch->targets ? batch->targets[t] : t, results[t - first]);
    }
}

INLINE int64_t panel_count(const Projection *it) { return ceil_div(it->weight.rows, PANEL_ROWS); }
INLINE bool is_quantized(const Projection *it) { return !is_float(format_of(it->weight.type)); }

typedef struct {
    const Linear *op;
    Batch batch;
    bool any_quantized;
} LinearJob;

static size_t linear_workspace(int32_t columns, int32_t rows, int32_t threads) {
    return batch_bytes(columns, rows, true, threads);
}

static void prepare_tile(const void *context, int64_t tile, int thread) {
    const LinearJob *job = context;
    const Linear *op = job->op;
    const Batch *batch = &job->batch;
    for (int t = tile * INT_TOKENS; t < MIN(batch->tokens, (tile + 1) * INT_TOKENS); t++) {
        float *row = batch->floats + t * batch->columns;
        if (op->norm) rms_norm(op->x + t * batch->columns, op->norm, op->eps, batch->columns, row);
        if (job->any_quantized) quantize_token(batch, t, row);
    }
}

static void linear_panel(const void *context, int64_t panel, int thread) {
    const LinearJob *job = context;
    const Projection *to = job->op->projections;
    for (; panel >= panel_count(to); to++) panel -= panel_count(to);
    if (job->op->gate) project_panel(&job->batch, *job->op->gate, panel, thread);
    project_panel(&job->batch, *to, panel, thread);
}

static bool linear(Pool *pool, const void *arguments) {
    const Linear *op = arguments;
    int tokens = *op->rows, columns = op->projections->weight.columns;
    LinearJob job = {op, batch_in(op->workspace, columns, tokens, true, pool_threads(pool))};
    if (!op->norm) job.batch.floats = (float *)op->x;
    job.any_quantized = op->gate && is_quantized(op->gate);
    int64_t panels = 0;
    for (int i = 0; i < op->projection_count; i++) {
        job.any_quantized |= is_quantized(&op->projections[i]);
        panels += panel_count(&op->projections[i]);
    }
    parallel_for(pool, ceil_div(tokens, INT_TOKENS), prepare_tile, &job);
    parallel_for(pool, tokens ? panels : 0, linear_panel, &job);
    return true;
}

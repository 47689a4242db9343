// Matmul, and the fused ops around it, in two rounds of tasks.
//
// First a task is a tile of tokens: it normalizes and quantizes them, once for all the projections.
// Then a task is one panel of one projection, for all the tokens.
//
// Workspace: [an unpacked panel for each thread][normalized rows][quantized rows].
#include "formats.h"

typedef struct {
    const Linear *op;
    int tokens, columns;
    uint8_t *unpacked;
    float *normalized;
    Activations *quantized;
    bool any_quantized;
} LinearJob;

static size_t linear_workspace(int32_t columns, int32_t rows, int32_t threads) {
    size_t row_bytes = columns * sizeof(float) + columns / 32 * sizeof(Activations);
    return threads * unpacked_bytes(columns) + rows * row_bytes;
}

static void prepare_tile(const void *context, int64_t tile, int thread) {
    const LinearJob *job = context;
    const Linear *op = job->op;
    size_t first = tile * INT_TOKENS, columns = job->columns;
    int tokens = MIN(job->tokens - first, INT_TOKENS);
    for (int t = 0; t < tokens; t++) {
        const float *x = op->x + (first + t) * columns;
        if (op->norm) {
            rms_norm(x, op->norm, op->eps, columns, job->normalized + (first + t) * columns);
            x = job->normalized + (first + t) * columns;
        }
        if (job->any_quantized)
            quantize_row(x, columns, tokens, job->quantized + first * (columns / 32) + t);
    }
}

// With `gated`, y holds the gate's result, and is replaced.
static void store_tile(const Projection *to, bool gated, int64_t panel, int64_t first, int tokens,
                       TileResult *results) {
    int64_t top = panel * PANEL_ROWS, height = MIN(to->weight.rows - top, PANEL_ROWS);
    for (int64_t t = first; t < first + tokens; t++) {
        float *y = to->y + t * to->weight.rows + top;
        for (int i = 0; i < height; i += LANES) {
            vfloat result = load(results[t - first] + i);
            if (to->addend)
                result += load_some(to->addend + t * to->addend_stride + top + i, height - i);
            if (gated) result *= vsilu(load_some(y + i, height - i));
            store_some(y + i, result, height - i);
        }
    }
}

static void project_panel(const LinearJob *job, const Projection *to, bool gated, int64_t index,
                          int thread) {
    Format f = format_of(to->weight.type);
    const uint8_t *panel = panel_at(&to->weight, f, index);
    const float *floats = job->op->norm ? job->normalized : job->op->x;
    size_t columns = job->columns;
    uint8_t *unpacked = job->unpacked + thread * unpacked_bytes(columns);
    if (!is_float(f) && job->tokens > 1) unpack_panel(f.type, panel, columns, unpacked);

    int step = is_float(f) ? FLOAT_TOKENS : INT_TOKENS;
    for (int first = 0; first < job->tokens; first += step) {
        _Alignas(CACHE_LINE) TileResult results[MAX(FLOAT_TOKENS, INT_TOKENS)];
        int tokens = MIN(job->tokens - first, step);
        const Activations *x = job->quantized + first * (columns / 32);
        if (is_float(f)) {
            const float *rows = floats + first * columns;
            FloatTile tile = {rows, columns, panel, columns, (float *)results, PANEL_ROWS};
            float_tile(f.type, tokens, &tile);
        } else if (job->tokens == 1) {
            packed_tile(f.type, panel, x, columns, results);
        } else {
            unpacked_tile(f, tokens, unpacked, x, columns, results);
        }
        store_tile(to, gated, index, first, tokens, results);
    }
}

INLINE int64_t panel_count(const Projection *it) { return ceil_div(it->weight.rows, PANEL_ROWS); }

static void linear_panel(const void *context, int64_t panel, int thread) {
    const LinearJob *job = context;
    const Projection *to = job->op->projections;
    for (; panel >= panel_count(to); to++) panel -= panel_count(to);
    const Matrix *gate = job->op->gate;
    if (gate) project_panel(job, &(Projection){.weight = *gate, .y = to->y}, false, panel, thread);
    project_panel(job, to, gate, panel, thread);
}

static bool linear(Pool *pool, const void *arguments) {
    const Linear *op = arguments;
    LinearJob job = {op, *op->rows, op->projections->weight.columns, op->workspace};
    job.normalized = (float *)(job.unpacked + pool_threads(pool) * unpacked_bytes(job.columns));
    job.quantized = (Activations *)(job.normalized + (size_t)job.tokens * job.columns);
    job.any_quantized = op->gate && !is_float(format_of(op->gate->type));
    int64_t panels = 0;
    for (int i = 0; i < op->projection_count; i++) {
        job.any_quantized |= !is_float(format_of(op->projections[i].weight.type));
        panels += panel_count(&op->projections[i]);
    }
    parallel_for(pool, ceil_div(job.tokens, INT_TOKENS), prepare_tile, &job);
    parallel_for(pool, job.tokens ? panels : 0, linear_panel, &job);
    return true;
}

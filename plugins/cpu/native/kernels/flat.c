// Matmul with a flat F32 matrix, such as a router, whose few panels would occupy few threads.
//
// First a task is one slice of a panel's columns, for one band. Then a task adds up one token's
// slices in order. Slices depend on the matrix alone, so the bits are the same in any batch.
//
// Workspace: [token][slice][row], in the room that linear.c has for a copy of x.
#include "formats.h"

enum { SLICE_COLUMNS = 512, FLAT_BAND_TOKENS = 8 * FLOAT_TOKENS };

INLINE int64_t slice_count(const Linear *op) {
    return ceil_div(op->projections->weight.columns, SLICE_COLUMNS);
}

INLINE int64_t token_sums(const Linear *op) {
    return slice_count(op) * panel_count(op->projections) * PANEL_ROWS;
}

INLINE float *slice_sums(const Linear *op, int64_t token, int64_t slice) {
    return (float *)op->workspace + token * token_sums(op) +
           slice * panel_count(op->projections) * PANEL_ROWS;
}

static void multiply_slice(const void *context, int64_t task, int thread) {
    const Linear *op = context;
    const Matrix *weight = &op->projections->weight;
    Format f = format_of(TYPE_f32);
    int64_t panels = panel_count(op->projections), slices = slice_count(op);
    int64_t slice = task % slices, index = task / slices % panels, columns = weight->columns;
    int64_t first = task / slices / panels * FLAT_BAND_TOKENS, left = slice * SLICE_COLUMNS;
    int64_t end = MIN(first + FLAT_BAND_TOKENS, *op->rows);
    int64_t right = MIN(left + SLICE_COLUMNS, columns);
    Panel panel = panel_of(weight, f, index);
    Repacked spare;
    FloatTile tile = {.x_stride = columns, .y_stride = token_sums(op), .ahead = PREFETCH_BYTES};
    for (int64_t column = left; column < right; column += FLOAT_STRETCH) {
        tile.panel = packed_stretch(f, &panel, column, spare.bytes);
        tile.depth = MIN(right - column, FLOAT_STRETCH), tile.accumulate = column > left;
        for (int64_t t = first; t < end; t += FLOAT_TOKENS) {
            tile.x = op->x + t * columns + column;
            tile.y = slice_sums(op, t, slice) + index * PANEL_ROWS;
            float_tile(f.type, MIN(end - t, FLOAT_TOKENS), &tile);
        }
    }
}

static void add_slices(const void *context, int64_t token, int thread) {
    const Linear *op = context;
    const Projection *to = op->projections;
    for (int64_t i = 0, width = to->weight.rows; i < width; i += LANES) {
        vfloat sum = load(slice_sums(op, token, 0) + i);
        for (int64_t slice = 1; slice < slice_count(op); slice++)
            sum += load(slice_sums(op, token, slice) + i);
        store_some(to->y + token * width + i, with_addend(to, token, i, sum), width - i);
    }
}

INLINE bool is_flat(const Linear *op) {
    const Matrix *weight = &op->projections->weight;
    return op->projection_count == 1 && !op->norm && !op->gate && weight->type == TYPE_f32 &&
           slice_count(op) > 1 && token_sums(op) <= weight->columns;
}

static bool linear_of_any_shape(Pool *pool, const void *arguments) {
    const Linear *op = arguments;
    if (!is_flat(op)) return linear(pool, op);
    int64_t bands = ceil_div(*op->rows, FLAT_BAND_TOKENS);
    parallel_for(pool, bands * panel_count(op->projections) * slice_count(op), multiply_slice, op);
    parallel_for(pool, *op->rows, add_slices, op);
    return true;
}

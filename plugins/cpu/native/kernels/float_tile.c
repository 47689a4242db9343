// The float register tile, for float weights and for both products of attention.
//
// A tile is up to FLOAT_TOKENS rows of `x` against one panel. Each lane adds its products in the
// order of the columns, so a row's result does not depend on how many rows the tile has.
#include "formats.h"

// How far ahead of a stream from memory to ask for it. Measured on Zen 5.
enum { PREFETCH_BYTES = 8192 };

// Past the end of an allocation a prefetch is harmless, but a pointer is undefined.
INLINE void prefetch(const void *p, ptrdiff_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)p + offset));
}

// y (+)= x · panel. The strides are those of a row of x and of y. What lies `ahead` of the panel is
// prefetched, at the pace that the panel is read.
typedef struct {
    const float *x;
    size_t x_stride;
    float *y;
    size_t y_stride;
    ptrdiff_t ahead;
    bool accumulate;
    const uint8_t *panel;
    int depth;
} FloatTile;

typedef vfloat RowSums[PANEL_VECTORS];

INLINE void start_sums(int rows, const FloatTile *t, int lane, RowSums *sums) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        const float *y = t->y + r * t->y_stride + lane;
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = t->accumulate ? load(y + v * LANES) : vsplat(0);
    }
}

INLINE void store_sums(int rows, const FloatTile *t, int lane, RowSums *sums) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        float *y = t->y + r * t->y_stride + lane;
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) store(y + v * LANES, sums[r][v]);
    }
}

INLINE void float_tile_as(Format f, int rows, FloatTile t) {
    TRACK_KERNEL("float_tile", f, rows);
    RowSums sums[FLOAT_TOKENS];
    start_sums(rows, &t, 0, sums);
    const uint8_t *block = t.panel;
    for (int step = 0; step < t.depth; step++, block += block_bytes(f)) {
        vfloat w[PANEL_VECTORS];
        UNROLL
        for (size_t i = 0; i < block_bytes(f); i += CACHE_LINE) prefetch(block + i, t.ahead);
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) w[v] = float_value(f, block_at(f, block, v, 0));
        UNROLL
        for (int r = 0; r < rows; r++) {
            vfloat x = vsplat(t.x[r * t.x_stride + step]);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = vfma(x, w[v], sums[r][v]);
        }
    }
    store_sums(rows, &t, 0, sums);
}

INLINE void float_tile_of(Format f, int rows, const FloatTile *t) {
#define CALL_FLOAT_TILE(n) float_tile_as(f, n, *t)
    SWITCH_COUNT(rows, FLOAT_TOKENS, CALL_FLOAT_TILE);
}

NOINLINE void float_tile(int type, int rows, const FloatTile *t) {
#define AS_FLOAT_TILE(name, id, ...)                                                               \
    case id: float_tile_of(format_of(id), rows, t); break;
    switch (type) { FLOAT_FORMATS(AS_FLOAT_TILE) }
}

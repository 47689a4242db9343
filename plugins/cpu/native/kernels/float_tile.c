// The float register tile, for float weights and for both products of attention.
//
// A tile is up to FLOAT_TOKENS rows of `x` against one panel. Each lane adds its products in the
// order of the columns, so a row's result does not depend on how many rows the tile has.
#include "formats.h"

// How far ahead of a stream from memory to ask for it. Measured on Zen 3.
enum { PREFETCH_BYTES = 2048 };

// Past the end of an allocation a prefetch is harmless, but a pointer is undefined.
INLINE void prefetch(const uint8_t *p, size_t offset) {
    __builtin_prefetch((const void *)((uintptr_t)p + offset));
}

// y (+)= x · panel. The strides are those of a row of x and of y.
typedef struct {
    const float *x;
    size_t x_stride;
    const uint8_t *panel;
    int depth;
    float *y;
    size_t y_stride;
    bool accumulate;
} FloatTile;

INLINE void float_tile_as(Format f, int rows, FloatTile t) {
    TRACK_KERNEL("float_tile", f, rows);
    vfloat sums[FLOAT_TOKENS][PANEL_VECTORS];
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = t.accumulate ? load(t.y + r * t.y_stride + v * LANES) : vsplat(0);
    }
    const uint8_t *block = t.panel;
    for (int k = 0; k < t.depth; k++, block += block_bytes(f)) {
        vfloat w[PANEL_VECTORS];
        prefetch(block, PREFETCH_BYTES);
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) w[v] = float_value(f, block_at(f, block, v));
        UNROLL
        for (int r = 0; r < rows; r++) {
            vfloat x = vsplat(t.x[r * t.x_stride + k]);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) sums[r][v] = vfma(x, w[v], sums[r][v]);
        }
    }
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) store(t.y + r * t.y_stride + v * LANES, sums[r][v]);
    }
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

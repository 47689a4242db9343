// The integer register tile: up to INT_TOKENS tokens against one panel of quantized weights.
//
// Activations are rounded to 8 bits in blocks of 32, and stored tile by tile, each tile as
// [block][token]. Four bytes of a token are broadcast against four bytes of each row. A group's
// integer sum is exact, and groups are scaled and added in order, so a token's result is the same
// in a tile of any size, and whether or not the panel was unpacked first.
#include "formats.h"

typedef struct {
    int8_t q[32];
    float scale;
    // Sums of scale × q, which a weight's offset multiplies: of all 32, and of each 16.
    float sum, half_sums[2];
} Activations;

typedef float TileResult[PANEL_ROWS];

INLINE uint32_t bits_of(float x) {
    uint32_t bits;
    memcpy(&bits, &x, sizeof bits);
    return bits;
}

INLINE void quantize_block(const float *restrict x, Activations *restrict block) {
    // As an integer NaN is the largest size, so it reaches the scale and then the result.
    vuint sizes = {0};
    UNROLL
    for (int i = 0; i < 32; i += LANES) {
        vuint size = (vuint)load(x + i) & 0x7fffffff;
        sizes = (vuint)vselect((vint)size > (vint)sizes, (vfloat)size, (vfloat)sizes);
    }
    uint32_t largest_bits = 0;
    for (int i = 0; i < LANES; i++) largest_bits = MAX(largest_bits, sizes[i]);
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);

    float inverse = largest > 0x1p-100f ? 127 / largest : 0, scale = largest / 127;
    for (int i = 0; i < 32; i++) block->q[i] = (int8_t)bits_of(x[i] * inverse + ROUNDER);
    int sums[2] = {0};
    for (int i = 0; i < 16; i++) sums[0] += block->q[i], sums[1] += block->q[16 + i];
    block->scale = scale;
    block->sum = scale * (sums[0] + sums[1]);
    block->half_sums[0] = scale * sums[0];
    block->half_sums[1] = scale * sums[1];
}

// One token of a tile of `tokens`. `blocks` is that token's first block.
static void quantize_row(const float *x, int columns, int tokens, Activations *blocks) {
    for (int i = 0; i < columns; i += 32, blocks += tokens) quantize_block(x + i, blocks);
}

typedef vfloat TileSums[INT_TOKENS][PANEL_VECTORS];
typedef vint TileDots[INT_TOKENS][PANEL_VECTORS];

// Adds the dot products of `count` words from word `first` of the block.
INLINE void add_run(Format f, int tokens, const uint8_t *block, const Activations *x,
                    unsigned first, int count, TileDots dots) {
    TileDots run = {0};
    UNROLL
    for (int step = 0; step < count; step++) {
        unsigned i = first + step;
        vuint w[PANEL_VECTORS];
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) w[v] = quants(f, block_at(f, block, v), i);
        UNROLL
        for (int t = 0; t < tokens; t++) {
            uint32_t four;
            memcpy(&four, x[t].q + i % 8 * 4, sizeof four);
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++)
                run[t][v] = dot_step(run[t][v], w[v], (vuint){0} + four, f.bits);
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) dots[t][v] += dot_finish(run[t][v], f.bits);
    }
}

INLINE void add_group(Format f, int tokens, const uint8_t *block, const Activations *x, unsigned g,
                      TileSums sums) {
    int words = f.group / 4, run = MIN(words, dot_run(f.bits));
    TileDots dots = {0};
    UNROLL
    for (int i = 0; i < words; i += run) add_run(f, tokens, block, x, g * words + i, run, dots);
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
        Scales s = scales(f, block_at(f, block, v), g);
        UNROLL
        for (int t = 0; t < tokens; t++) {
            float x_sum = f.group == 32 ? x[t].sum : x[t].half_sums[g % 2];
            sums[t][v] = vfma(to_floats(dots[t][v]), s.scale * x[t].scale, sums[t][v]);
            if (has_offset(f)) sums[t][v] = vfma(s.offset, vsplat(x_sum), sums[t][v]);
        }
    }
}

// A large block is walked in spans of 64 values, and only a span is unrolled. In a whole unrolled
// block, compilers hoist all the prefetches into one burst, which cost a third of the bandwidth.
INLINE unsigned span_count(Format f) { return ceil_div(f.size, 64); }
INLINE int span_groups(Format f) { return MIN(f.size, 64) / f.group; }

// A block is not read in order, so this looks a whole block further than a plain stream would.
INLINE void prefetch_span(Format f, const uint8_t *block, unsigned span) {
    size_t bytes = block_bytes(f) / span_count(f);
    UNROLL
    for (size_t i = 0; i < bytes; i += CACHE_LINE)
        prefetch(block, PREFETCH_BYTES + block_bytes(f) + span * bytes + i);
}

INLINE void int_tile_as(Format f, int tokens, const uint8_t *panel, const Activations *x,
                        int columns, TileResult *y) {
    TRACK_KERNEL("int_tile", f, tokens);
    TileSums sums = {0};
    for (int column = 0; column < columns; column += f.size, panel += block_bytes(f)) {
        ROLLED
        for (unsigned span = 0; span < span_count(f); span++) {
            if (f.type != TYPE_unpacked) prefetch_span(f, panel, span);
            UNROLL
            for (int i = 0; i < span_groups(f); i++)
                add_group(f, tokens, panel, x + i * f.group / 32 * tokens,
                          span * span_groups(f) + i, sums);
            x += span_groups(f) * f.group / 32 * tokens;
        }
    }
    UNROLL
    for (int t = 0; t < tokens; t++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) store(y[t] + v * LANES, sums[t][v]);
    }
}

// One token, straight from the stored panel.
NOINLINE void packed_tile(int type, const uint8_t *panel, const Activations *x, int columns,
                          TileResult *y) {
#define AS_PACKED_TILE(name, id, ...)                                                              \
    case id: int_tile_as(format_of(id), 1, panel, x, columns, y); break;
    switch (type) { QUANT_FORMATS(AS_PACKED_TILE) }
}

// Group g of a stored block, into its place in an unpacked one.
INLINE void unpack_group(Format f, const uint8_t *block, unsigned g, uint8_t *to) {
    int words = f.group / 4, place = g % (32 / f.group);
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
        Block b = block_at(f, block, v);
        vfloat *lanes = (vfloat *)to + v;
        UNROLL
        for (int i = 0; i < words; i++)
            lanes[(place * words + i) * PANEL_VECTORS] = (vfloat)quants(f, b, g * words + i);
        Scales s = scales(f, b, g);
        lanes[(8 + 2 * place) * PANEL_VECTORS] = s.scale;
        if (has_offset(f)) lanes[(9 + 2 * place) * PANEL_VECTORS] = s.offset;
    }
}

INLINE void unpack_as(Format f, const uint8_t *panel, int columns, uint8_t *to) {
    TRACK_KERNEL("unpack", f, 0);
    for (int column = 0; column < columns; column += f.size, panel += block_bytes(f)) {
        ROLLED
        for (unsigned span = 0; span < span_count(f); span++) {
            prefetch_span(f, panel, span);
            UNROLL
            for (int i = 0; i < span_groups(f); i++) {
                unpack_group(f, panel, span * span_groups(f) + i, to);
                if ((i + 1) * f.group % 32 == 0) to += block_bytes(unpacked(f.group, f.bits));
            }
        }
    }
}

NOINLINE void unpack_panel(int type, const uint8_t *panel, int columns, uint8_t *to) {
#define AS_UNPACK(name, id, ...)                                                                   \
    case id: unpack_as(format_of(id), panel, columns, to); break;
    switch (type) { QUANT_FORMATS(AS_UNPACK) }
}

INLINE size_t unpacked_bytes(int columns) { return columns / 32 * block_bytes(unpacked(16, 8)); }

INLINE void unpacked_tile_as(Format f, int tokens, const uint8_t *panel, const Activations *x,
                             int columns, TileResult *y) {
#define CALL_INT_TILE(n) int_tile_as(f, n, panel, x, columns, y)
    SWITCH_COUNT(tokens, INT_TOKENS, CALL_INT_TILE);
}

// Every format unpacks to one of these four. A weight may count as wider than it is.
NOINLINE void unpacked_tile(Format f, int tokens, const uint8_t *panel, const Activations *x,
                            int columns, TileResult *y) {
    if (f.group == 16)
        unpacked_tile_as(unpacked(16, 6), tokens, panel, x, columns, y);
    else if (f.bits == 8)
        unpacked_tile_as(unpacked(32, 8), tokens, panel, x, columns, y);
    else if (f.bits == 5 || dot_run(4) == dot_run(5))
        unpacked_tile_as(unpacked(32, 5), tokens, panel, x, columns, y);
    else
        unpacked_tile_as(unpacked(32, 4), tokens, panel, x, columns, y);
}

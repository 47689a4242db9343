// The product of queries with a page's values, which latent attention adds to its scores.
//
// Values have their lanes along a head, so a score is a sum over lanes. A tile is up to
// FLOAT_TOKENS queries by SCORED_SLOTS positions, and each of its sums goes through the head in
// order. Quantized values are first unpacked to float panels.
#include "formats.h"

enum { SCORED_SLOTS = PANEL_VECTORS };

INLINE size_t padded_values(int size) { return round_up(size, RUN); }

INLINE void value_scores_as(Format f, int rows, Span span, FloatTile t) {
    const size_t panel_bytes = PAGE_SLOTS * block_bytes(f);
    const int size = span.side->size;
    for (int slot = span.start; slot < span.end; slot += SCORED_SLOTS) {
        // A slot past the end may never have been written, so the last one stands in for it.
        size_t offsets[SCORED_SLOTS];
        UNROLL
        for (int s = 0; s < SCORED_SLOTS; s++)
            offsets[s] = MIN(slot + s, span.end - 1) * block_bytes(f);
        vfloat sums[FLOAT_TOKENS][SCORED_SLOTS] = {0};
        ROLLED
        for (unsigned i = 0; i < size; i += LANES) {
            const uint8_t *panel = t.panel + i / PANEL_ROWS * panel_bytes;
            vfloat values[SCORED_SLOTS];
            UNROLL
            for (int s = 0; s < SCORED_SLOTS; s++) {
                const uint8_t *at = panel + offsets[s] + i % PANEL_ROWS * (f.bits / 8);
                values[s] = float_value(f, block_at(f, at, 0, 0));
            }
            prefetch(panel + offsets[i / LANES % SCORED_SLOTS], t.ahead);
            UNROLL
            for (int r = 0; r < rows; r++) {
                vfloat x = load(t.x + r * t.x_stride + i);
                UNROLL
                for (int s = 0; s < SCORED_SLOTS; s++) sums[r][s] = vfma(x, values[s], sums[r][s]);
            }
        }
        UNROLL
        for (int s = 0; s < SCORED_SLOTS; s++) {
            if (slot + s >= span.end) continue;
            UNROLL
            for (int r = 0; r < rows; r++) t.y[r * t.y_stride + slot + s] += sum_lanes(sums[r][s]);
        }
    }
}

INLINE void value_scores_of(Format f, int rows, const Span *span, const FloatTile *t) {
#define CALL_VALUE_SCORES(n) value_scores_as(f, n, *span, *t)
    SWITCH_COUNT(rows, FLOAT_TOKENS, CALL_VALUE_SCORES);
}

INLINE void unpack_values_as(int bits, const Span *span, float *panels) {
    const Side *side = span->side;
    for (int run = 0; run < side->runs; run++) {
        FloatTile t = {.panel = span->page + slab_at(side, span->head, run)};
        const uint8_t *block_scales =
            is_k_quant(side->f) ? span->page + block_scales_at(side, span->head, run) : NULL;
        SlabScales s;
        unpack_scales(bits, &t, block_scales, &s);
        for (int left = 0; left < RUN; left += PANEL_ROWS)
            for (int slot = span->start; slot < span->end; slot++) EACH_PANEL_VECTOR {
                    vfloat x = slab_values(bits, false, t.panel, &s, left, v, slot);
                    float *to = panels + (run * RUN + left) * PAGE_SLOTS + slot * PANEL_ROWS;
                    store(to + v * LANES, bits == 8 ? x * s.scales[slot] : x);
                }
    }
}

// y[slot] += x · value. A row of x is padded with zeros. `spare` has room for a page's head in f32.
NOINLINE void add_value_scores(int rows, const Span *span, FloatTile t, float *spare) {
    int type = TYPE_f32;
    t.panel = (const uint8_t *)spare;
    switch (span->side->f.bits) {
    case 8: unpack_values_as(8, span, spare); break;
    case 5: unpack_values_as(5, span, spare); break;
    case 4: unpack_values_as(4, span, spare); break;
    default: type = span->side->f.type, t.panel = span->page + head_at(span->side, span->head);
    }
#define AS_VALUE_SCORES(name, id, ...)                                                             \
    case id: value_scores_of(format_of(id), rows, span, &t); break;
    switch (type) { FLOAT_FORMATS(AS_VALUE_SCORES) }
}

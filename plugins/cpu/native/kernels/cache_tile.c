// Attention's two products over one head of one page, and the one unpacking of each cache type.
//
// Quants become floats in registers, and are summed in order as in the float tile. A slab of keys
// and one of values differ only in whether the scales follow the lanes or the steps.
#include "formats.h"

// A value is scale × q + offset, with both given for each position.
typedef struct {
    _Alignas(CACHE_LINE) float scales[PAGE_SLOTS], offsets[PAGE_SLOTS];
} SlabScales;

// Of the slab `t->panel`. Only a K-quant has `block_scales`.
INLINE void unpack_scales(int bits, const FloatTile *t, const uint8_t *block_scales,
                          SlabScales *to) {
    const uint8_t *own = t->panel + slab_scales_at(bits);
    for (size_t i = fifth_bits_at(bits); i < slab_bytes(bits); i += CACHE_LINE)
        prefetch(t->panel + i, t->ahead);
    UNROLL
    for (int i = 0; i < PAGE_SLOTS; i += LANES) {
        vfloat scale, offset;
        if (bits < 8 && block_scales) {
            const uint8_t *d = block_scales + 2 * i, *dmin = d + HALVES_BYTES;
            scale = load_f16(d) * to_floats(load_bytes(own + i));
            offset = load_f16(dmin) * -to_floats(load_bytes(own + PAGE_SLOTS + i));
        } else {
            scale = load_f16(own + 2 * i);
            offset = scale * (float)-centre(bits);
        }
        store(to->scales + i, scale);
        store(to->offsets + i, offset);
    }
}

// One step of vector v, in the panel whose first lane is `left`.
INLINE vfloat slab_quants(int bits, const uint8_t *slab, int left, int v, int64_t step) {
    vint q = load_bytes(slab + step_at(bits, left, step) + v * LANES % step_bytes(bits));
    if (bits < 8) q = (v < PANEL_VECTORS / 2 ? q : q >> 4) & 15;
    if (bits == 5) {
        vuint own_bit;
        for (int i = 0; i < LANES; i++) own_bit[i] = 1u << (v * LANES + i);
        uint32_t fifth_bits = ((const uint32_t *)(slab + fifth_bits_at(bits)))[step];
        q += ((own_bit << left & fifth_bits) == 0) & 16;
    }
    return to_floats(q);
}

// Eight bits have no offset, so their scales stay out of the loop: those of values go into x first,
// and those of keys into the sums afterwards.
INLINE void scale_inputs(int rows, FloatTile *t, const SlabScales *s, float *scaled) {
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int i = 0; i < PAGE_SLOTS; i += LANES)
            store(scaled + r * PAGE_SLOTS + i,
                  load(t->x + r * t->x_stride + i) * load(s->scales + i));
    }
    t->x = scaled;
    t->x_stride = PAGE_SLOTS;
}

INLINE void scale_sums(int rows, const FloatTile *t, int left, const SlabScales *s, RowSums *sums) {
    RowSums earlier[FLOAT_TOKENS];
    start_sums(rows, t, left, earlier);
    UNROLL
    for (int r = 0; r < rows; r++) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++)
            sums[r][v] = vfma(sums[r][v], load(s->scales + left + v * LANES), earlier[r][v]);
    }
}

INLINE vfloat slab_values(int bits, bool is_keys, const uint8_t *slab, const SlabScales *s,
                          int left, int v, int64_t step) {
    vfloat q = slab_quants(bits, slab, left, v, step);
    if (bits == 8) return q;
    if (!is_keys) return vfma(q, vsplat(s->scales[step]), vsplat(s->offsets[step]));
    return vfma(q, load(s->scales + left + v * LANES), load(s->offsets + left + v * LANES));
}

// One step of `panels` panels. The loops' order keeps in registers whichever factor is the fewer.
INLINE void add_slab_step(int bits, bool is_keys, int rows, int panels, const FloatTile *t,
                          const SlabScales *s, int lane, int64_t step, RowSums *sums) {
    int vectors = panels * PANEL_VECTORS;
    UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        int r = rows < vectors ? i % rows : i / vectors,
            at = rows < vectors ? i / rows : i % vectors;
        int p = at / PANEL_VECTORS, v = at % PANEL_VECTORS;
        vfloat w = slab_values(bits, is_keys, t->panel, s, lane + p * PANEL_ROWS, v, step);
        vfloat *sum = &sums[p * rows + r][v];
        *sum = vfma(vsplat(t->x[r * t->x_stride + step]), w, *sum);
    }
}

// Takes all 32 lanes of the slab `t.panel`, from step `first` to step `t.depth`.
INLINE void slab_tile_as(int bits, bool is_keys, int rows, FloatTile t, int first,
                         const SlabScales *s) {
    TRACK_KERNEL("slab_tile", ((Format){.type = is_keys, .bits = bits}), rows);
    _Alignas(CACHE_LINE) float scaled[FLOAT_TOKENS * PAGE_SLOTS];
    if (bits == 8 && !is_keys) scale_inputs(rows, &t, s, scaled);
    // With few rows, one panel has too few sums to hide the latency of a multiply-add.
    int panels = RUN / PANEL_ROWS > 1 && (bits == 8 ? 2 : 3) * rows <= FLOAT_TOKENS ? 2 : 1;
#define EACH_PANEL                                                                                 \
    UNROLL                                                                                         \
    for (int p = 0, left = lane; p < panels; p++, left += PANEL_ROWS)
    ROLLED
    for (int lane = 0; lane < RUN; lane += panels * PANEL_ROWS) {
        RowSums sums[FLOAT_TOKENS] = {0};
        EACH_PANEL if (bits < 8 || !is_keys) start_sums(rows, &t, left, sums + p * rows);
        ROLLED
        for (int64_t step = first; step < t.depth; step++) {
            prefetch(t.panel + step_at(bits, lane, step * panels), t.ahead);
            add_slab_step(bits, is_keys, rows, panels, &t, s, lane, step, sums);
        }
        EACH_PANEL {
            if (bits == 8 && is_keys) scale_sums(rows, &t, left, s, sums + p * rows);
            store_sums(rows, &t, left, sums + p * rows);
        }
    }
}

// Slots `start` to `end` of one head's keys or values.
typedef struct {
    const Side *side;
    const uint8_t *page;
    int head, start, end;
} Span;

INLINE void slabs_as(int bits, bool is_keys, int rows, const Span *span, FloatTile t) {
    const Side *side = span->side;
    for (int run = 0; run < side->runs; run++) {
        t.panel = span->page + head_at(side, span->head) + run * slab_bytes(bits);
        t.depth = is_keys ? MIN(side->size - run * RUN, RUN) : span->end;
        const uint8_t *block_scales =
            is_k_quant(side->f) ? span->page + block_scales_at(side, span->head, run) : NULL;
        SlabScales scales;
        unpack_scales(bits, &t, block_scales, &scales);
        slab_tile_as(bits, is_keys, rows, t, is_keys ? 0 : span->start, &scales);
        if (is_keys) t.x += RUN, t.accumulate = true;
        if (!is_keys) t.y += RUN;
    }
}

INLINE int most_rows(int bits) { return bits < 8 ? NARROW_TOKENS : FLOAT_TOKENS; }

INLINE void slabs_of(int bits, bool is_keys, int rows, const Span *span, const FloatTile *t) {
#define CALL_SLABS(n) slabs_as(bits, is_keys, n, span, *t)
    SWITCH_COUNT(rows, most_rows(bits), CALL_SLABS);
}

// In one function with all these loops, GCC would spill the sums.
#define DEFINE_SLABS(name, bits, is_keys)                                                          \
    NOINLINE void name(int rows, const Span *span, const FloatTile *t) {                           \
        slabs_of(bits, is_keys, rows, span, t);                                                    \
    }
DEFINE_SLABS(keys_of_8_bits, 8, true)
DEFINE_SLABS(keys_of_5_bits, 5, true)
DEFINE_SLABS(keys_of_4_bits, 4, true)
DEFINE_SLABS(values_of_8_bits, 8, false)
DEFINE_SLABS(values_of_5_bits, 5, false)
DEFINE_SLABS(values_of_4_bits, 4, false)

// A copy of `t` would wait for the stores that made it, and so for all the work before them.
INLINE void float_panels(int rows, const Span *span, FloatTile *t) {
    const Side *side = span->side;
    int step = side->is_keys ? 0 : span->start, end = side->is_keys ? span->end : side->size;
    int lane = side->is_keys ? span->start / PANEL_ROWS * PANEL_ROWS : 0;
    t->x += step;
    t->depth = side->is_keys ? side->size : span->end - step;
    for (t->y += lane; lane < end; lane += PANEL_ROWS, t->y += PANEL_ROWS) {
        t->panel = span->page + head_at(side, span->head) + float_step_at(side, lane, step);
        float_tile(side->f.type, rows, t);
    }
}

// For keys, y[slot] = x · key, perhaps for the page's other slots too. For values,
// y (+)= Σ x[slot] × value. `t` has no panel and no depth yet, and is used up.
INLINE void span_product(int rows, const Span *span, FloatTile *t) {
    bool is_keys = span->side->is_keys;
    switch (span->side->f.bits) {
    case 8: (is_keys ? keys_of_8_bits : values_of_8_bits)(rows, span, t); break;
    case 5: (is_keys ? keys_of_5_bits : values_of_5_bits)(rows, span, t); break;
    case 4: (is_keys ? keys_of_4_bits : values_of_4_bits)(rows, span, t); break;
    default: float_panels(rows, span, t);
    }
}

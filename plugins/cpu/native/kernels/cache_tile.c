// Attention's two products over one head of one page, and the one unpacking of each cache type.
//
// Quants become floats in registers, and then take the float tile's path. A slab of keys and one of
// values differ only in whether the scales follow the lanes or the steps.
#include "formats.h"

// A value is scale × q + offset, with both given for each position.
typedef struct {
    _Alignas(CACHE_LINE) float scales[PAGE_SLOTS], offsets[PAGE_SLOTS];
} SlabScales;

INLINE void unpack_scales(const Side *side, const uint8_t *page, int head, int run, ptrdiff_t ahead,
                          SlabScales *to) {
    int bits = side->f.bits;
    const uint8_t *slab = page + slab_at(side, head, run), *own = slab + slab_scales_at(bits);
    for (size_t i = fifth_bits_at(bits); i < slab_bytes(bits); i += CACHE_LINE)
        prefetch(slab + i, ahead);
    UNROLL
    for (int i = 0; i < PAGE_SLOTS; i += LANES) {
        Scales s;
        if (is_k_quant(side->f)) {
            const uint8_t *d = page + block_scales_at(side, head, run) + 2 * i;
            s.scale = load_f16(d) * to_floats((vint)load_bytes(own + i));
            s.offset =
                load_f16(d + HALVES_BYTES) * -to_floats((vint)load_bytes(own + PAGE_SLOTS + i));
        } else {
            s = centred(load_f16(own + 2 * i), 1 << (bits - 1));
        }
        store(to->scales + i, s.scale);
        store(to->offsets + i, s.offset);
    }
}

// Vector v of one step of the panel that starts at `lane`.
INLINE vfloat slab_quants(int bits, const uint8_t *slab, int lane, int step, int v) {
    const uint8_t *bytes = slab + step_at(bits, lane, step);
    vuint q = load_bytes(bytes + v * LANES % step_bytes(bits));
    if (bits < 8) q = v < PANEL_VECTORS / 2 ? q & 15 : q >> 4;
    if (bits == 5) {
        vuint own_bit;
        for (int i = 0; i < LANES; i++) own_bit[i] = 1u << (v * LANES + i);
        uint32_t fifth_bits = ((const uint32_t *)(slab + fifth_bits_at(bits)))[step];
        q |= (vuint)((own_bit << lane & fifth_bits) != 0) & 16;
    }
    return to_floats((vint)q);
}

// The steps and the lanes of a product. Lanes start at a whole panel.
typedef struct {
    int first_step, end_step, first_lane, end_lane;
} Extents;

// In `t`, the panel is the slab, and x and y point at its step 0 and its lane 0.
INLINE void slab_tile_as(int bits, bool is_keys, int rows, FloatTile t, Extents e,
                         const SlabScales *s) {
    TRACK_KERNEL("slab_tile", ((Format){.type = is_keys, .bits = bits}), rows);
    ROLLED
    for (int lane = e.first_lane; lane < e.end_lane; lane += PANEL_ROWS) {
        FloatSums sums;
        start_sums(rows, &t, lane, sums);
        ROLLED
        for (int64_t step = e.first_step; step < e.end_step; step++) {
            prefetch(t.panel + step_at(bits, lane, step), t.ahead);
            vfloat w[PANEL_VECTORS];
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) {
                int at = lane + v * LANES;
                vfloat scale = is_keys ? load(s->scales + at) : vsplat(s->scales[step]);
                vfloat offset = is_keys ? load(s->offsets + at) : vsplat(s->offsets[step]);
                w[v] = vfma(slab_quants(bits, t.panel, lane, step, v), scale, offset);
            }
            add_step(rows, &t, step, w, sums);
        }
        store_sums(rows, &t, lane, sums);
    }
}

INLINE void slab_tile_of(int bits, bool is_keys, int rows, const FloatTile *t, Extents e,
                         const SlabScales *s) {
#define CALL_KEY_TILE(n) slab_tile_as(bits, true, n, *t, e, s)
#define CALL_VALUE_TILE(n) slab_tile_as(bits, false, n, *t, e, s)
    if (is_keys) SWITCH_COUNT(rows, FLOAT_TOKENS, CALL_KEY_TILE);
    if (!is_keys) SWITCH_COUNT(rows, FLOAT_TOKENS, CALL_VALUE_TILE);
}

NOINLINE void slab_tile(const Side *side, int rows, const FloatTile *t, Extents e,
                        const SlabScales *s) {
    if (side->f.bits == 8) slab_tile_of(8, side->is_keys, rows, t, e, s);
    if (side->f.bits == 5) slab_tile_of(5, side->is_keys, rows, t, e, s);
    if (side->f.bits == 4) slab_tile_of(4, side->is_keys, rows, t, e, s);
}

// For keys, y[slot] = x · key. For values, y (+)= Σ x[slot] × value. Both take the slots from
// `start` to `end`, but keys give whole panels. `t` comes without a panel, and is used up.
static void page_product(const Side *side, const uint8_t *page, int head, int start, int end,
                         int rows, FloatTile *t) {
    Extents e = side->is_keys ? (Extents){0, side->size, start / PANEL_ROWS * PANEL_ROWS, end}
                              : (Extents){start, end, 0, side->size};
    if (is_float(side->f)) {
        t->x += e.first_step;
        t->y += e.first_lane;
        t->depth = e.end_step - e.first_step;
        for (int lane = e.first_lane; lane < e.end_lane; lane += PANEL_ROWS, t->y += PANEL_ROWS) {
            t->panel = page + head_at(side, head) + float_step_at(side, lane, e.first_step);
            float_tile(side->f.type, rows, t);
        }
        return;
    }
    for (int run = 0; run < side->runs; run++) {
        SlabScales scales;
        unpack_scales(side, page, head, run, t->ahead, &scales);
        t->panel = page + slab_at(side, head, run);
        *(side->is_keys ? &e.end_step : &e.end_lane) = MIN(side->size - run * RUN, RUN);
        slab_tile(side, rows, t, e, &scales);
        if (side->is_keys) t->x += RUN, t->accumulate = true;
        if (!side->is_keys) t->y += RUN;
    }
}

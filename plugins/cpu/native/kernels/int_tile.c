// One panel of quantized weights against a batch, in register tiles of up to INT_TOKENS.
//
// Every tile takes a stretch of columns before the next stretch starts, so weights come from memory
// once, and then from the nearest cache. Four bytes of a token are broadcast against four bytes of
// each row. A block's sums are exact integers, and blocks are scaled and added in order, so a
// token's result is the same in any tile, and whether or not the weights were expanded first.
#include "formats.h"

// From this many tokens, it pays to expand a stretch to bytes once. Fewer go through lower tiles,
// which unpack in registers. Where rows are paired, every full tile needs that done first.
enum { EXPAND_TOKENS = (PAIRS_ROWS ? 1 : 3) * INT_TOKENS, LOW_TOKENS = 4 };

// Later weights are prefetched evenly over all parts of all tiles. A burst would stall them.
typedef struct {
    uintptr_t next;
    size_t lines_per_part;
} Prefetcher;

typedef vint TileDots[INT_TOKENS][PANEL_VECTORS];

#define EACH_PANEL_VECTOR                                                                          \
    UNROLL                                                                                         \
    for (int v = 0; v < PANEL_VECTORS; v++)
#define EACH_TOKEN                                                                                 \
    UNROLL                                                                                         \
    for (int t = 0; t < tokens; t++)

INLINE void expand_bytes(Format f, Weights *w) {
    TRACK_KERNEL("expand", f, 0);
    int words = part_size(f) / 4;
    ROLLED
    for (size_t part = 0; part < w->parts; part++) {
        UNROLL
        for (int i = 0; i < words; i++) {
            EACH_PANEL_VECTOR w->bytes[part * words + i][v] =
                quants(f, part_at(f, w->stored, v, part), i);
        }
    }
}

INLINE void expand_multiples(Format f, Weights *w) {
    UNROLL
    for (int g = 0; g < LONG_BLOCK / f.group; g += 2) {
        EACH_PANEL_VECTOR {
            Block b = block_at(f, w->stored, v, 0);
            Multiples first = multiples(f, b, g), second = multiples(f, b, g + 1);
            w->multiples[g][v] = first.scale;
            w->multiples[g + 1][v] = second.scale;
            w->minimums[g / 2][v] = ((vuint)first.minimum & 0xffff) | (vuint)second.minimum << 16;
        }
    }
}

// In 16 bits, a group of Q6_K would take two runs. Less its centre it fits in one, since
// 8 × 32 × 127 < 2^15, so that run starts from the centre's share.
#ifdef HAS_HALF_SUMS
INLINE bool starts_centred(Format f) { return f.type == TYPE_q6_k; }
INLINE vint run_start(Format f, const Stretch *x, size_t group) {
    return starts_centred(f) ? (vint)broadcast_word(x->centres[group]) : (vint){0};
}
#else
INLINE bool starts_centred(Format f) { return false; }
INLINE vint run_start(Format f, const Stretch *x, size_t group) { return (vint){0}; }
#endif

// Adds the dot products of a part's group g, times its multiple. A run is as many steps as the
// instruction set can sum at once.
INLINE void add_group(Format f, int tokens, bool expanded, const Weights *w, const Stretch *x,
                      size_t part, int g, TileDots dots) {
    int words = f.group / 4, steps = starts_centred(f) ? words : MIN(words, dot_run(f.bits));
    size_t group = part * (part_size(f) / f.group) + g;
    if (is_paired(tokens)) return add_paired_group(f, w, x, group, dots);
    // Groups share words. Compilers would keep those for the next group, and spill the sums.
    const uint8_t *stored = opaque(w->stored);
    UNROLL
    for (int first = 0; first < words; first += steps) {
        TileDots run;
        EACH_TOKEN { EACH_PANEL_VECTOR run[t][v] = run_start(f, x + t, group); }
        UNROLL
        for (int i = first; i < first + steps; i++) {
            vuint bytes[PANEL_VECTORS];
            EACH_PANEL_VECTOR bytes[v] =
                expanded ? w->bytes[group * words + i][v]
                         : quants(f, part_at(f, stored, v, part), g * words + i);
            EACH_TOKEN {
                vuint four = broadcast_word(x[t].q + group * f.group + 4 * i);
                EACH_PANEL_VECTOR run[t][v] = dot_step(run[t][v], bytes[v], four, f.bits);
            }
        }
        EACH_PANEL_VECTOR {
            vint multiple = f.size == LONG_BLOCK ? w->multiples[group][v] : (vint){0} + 1;
            EACH_TOKEN {
                vint dot = dot_finish(run[t][v], multiple, f.bits);
                if (f.size == LONG_BLOCK) add_to_total(&dots[t][v], dot);
                if (f.size == SHORT_BLOCK) dots[t][v] += dot;
            }
        }
    }
}

INLINE void prefetch_for_part(Format f, int tokens, const Stretch *x, size_t part,
                              Prefetcher *ahead) {
    ROLLED
    for (size_t i = 0; i < ahead->lines_per_part; i++, ahead->next += CACHE_LINE)
        __builtin_prefetch((const void *)ahead->next);
    if (tokens < INT_TOKENS) return;
    // A large batch lies in a further cache, so this asks for the tile after the next.
    size_t tile_bytes = tokens * sizeof *x, part_bytes = tile_bytes * part_size(f) / STRETCH;
    UNROLL
    for (size_t i = 0; i < part_bytes; i += CACHE_LINE)
        prefetch(x, 2 * tile_bytes + part * part_bytes + i);
}

INLINE void add_part(Format f, int tokens, bool expanded, const Weights *w, const Stretch *x,
                     size_t part, Prefetcher *ahead, TileDots dots) {
    prefetch_for_part(f, tokens, x, part, ahead);
    UNROLL
    for (int g = 0; g < part_size(f) / f.group; g++)
        add_group(f, tokens, expanded, w, x, part, g, dots);
}

INLINE void short_tile(Format f, int tokens, bool expanded, const Weights *w, const Stretch *x,
                       Prefetcher *ahead, RowSums *y) {
    RowSums sums[INT_TOKENS];
    EACH_TOKEN { EACH_PANEL_VECTOR sums[t][v] = y[t][v]; }
    ROLLED
    for (size_t part = 0; part < w->parts; part++) {
        TileDots dots = {0};
        add_part(f, tokens, expanded, w, x, part, ahead, dots);
        if (is_paired(tokens)) unpair(dots);
        EACH_PANEL_VECTOR {
            Block b = part_at(f, w->stored, v, part);
            vfloat scale = scale_of(f, b);
            EACH_TOKEN {
                const ShortSums *of_x = &x[t].shorts[part];
                vint centred = dots[t][v] - (vint)broadcast_word(&of_x->sum) * centre_of(f);
                vfloat sum = vfma(to_floats(centred), scale * of_x->scale, sums[t][v]);
                if (has_offset(f)) sum = vfma(offset_of(f, b), vsplat(of_x->scaled_sum), sum);
                sums[t][v] = sum;
            }
        }
    }
    EACH_TOKEN { EACH_PANEL_VECTOR y[t][v] = sums[t][v]; }
}

// Adds each group's minimum times the sum of its activations.
INLINE void add_minimums(Format f, int tokens, const Weights *w, const Stretch *x, TileDots dots) {
    size_t pairs = LONG_BLOCK / f.group / 2;
    ROLLED
    for (size_t pair = 0; pair < pairs; pair++) {
        EACH_TOKEN {
            const int16_t *sums = f.group == 16 ? x[t].sums_of_16 : x[t].sums_of_32;
            vuint two = broadcast_word(sums + 2 * pair);
            EACH_PANEL_VECTOR dots[t][v] = dot_pairs(dots[t][v], w->minimums[pair][v], two);
        }
    }
}

INLINE void long_tile(Format f, int tokens, bool expanded, const Weights *w, const Stretch *x,
                      Prefetcher *ahead, RowSums *y) {
    TileDots dots = {0}, minimums = {0};
    ROLLED
    for (size_t part = 0; part < LONG_BLOCK / SPAN; part++)
        add_part(f, tokens, expanded, w, x, part, ahead, dots);
    if (is_paired(tokens)) unpair(dots);
    if (f.centre != 0 && !starts_centred(f)) add_minimums(f, tokens, w, x, minimums);
    EACH_PANEL_VECTOR {
        Block b = block_at(f, w->stored, v, 0);
        vfloat scale = is_coded(f) ? w->scales[v] : scale_of(f, b);
        vfloat offset = has_offset(f) ? offset_of(f, b) : vsplat(0);
        EACH_TOKEN {
            vfloat sum = to_floats(dots[t][v] - minimums[t][v] * centre_of(f)) * scale;
            if (has_offset(f)) sum = vfma(to_floats(minimums[t][v]), offset, sum);
            y[t][v] = vfma(sum, vsplat(x[t].scale), y[t][v]);
        }
    }
}

INLINE void int_tile(Format f, int tokens, bool expanded, const Weights *w, const Stretch *x,
                     Prefetcher *ahead, RowSums *y) {
    TRACK_KERNEL("int_tile", f, expanded ? -tokens : tokens);
    if (f.size == SHORT_BLOCK) short_tile(f, tokens, expanded, w, x, ahead, y);
    if (f.size == LONG_BLOCK) long_tile(f, tokens, expanded, w, x, ahead, y);
}

// A coded f stands for all those with its group and bits, and the matrix says which this is.
INLINE void int_panel_as(Format f, const Matrix *matrix, const Panel *panel, const Batch *batch,
                         RowSums *y) {
    Format stored = is_coded(f) ? format_of(matrix->type) : f;
    size_t stretch_bytes = STRETCH / f.size * block_bytes(stored);
    size_t part_bytes = stretch_bytes * part_size(f) / STRETCH;
    int count = batch->tokens;
    int tiles = ceil_div(count, count >= EXPAND_TOKENS ? INT_TOKENS : LOW_TOKENS);
    Prefetcher ahead = {.lines_per_part = ceil_div(part_bytes, CACHE_LINE * tiles)};
    memset(y, 0, count * sizeof *y);
    Weights w;
    Repacked spare;
    for (int column = 0; column < batch->columns; column += STRETCH) {
        const Stretch *x = stretch_of(batch, f.size, column, 0);
        w.stored = packed_stretch(stored, panel, column, spare.bytes);
        w.parts = MIN(batch->columns - column, STRETCH) / part_size(f);
        ahead.next = (uintptr_t)w.stored + MAX(stretch_bytes * 5 / 4, PREFETCH_BYTES);
        if (is_coded(f)) expand_coded(matrix, &w);
        if (f.size == LONG_BLOCK && !is_coded(f)) expand_multiples(f, &w);
        int t = 0;
        if (count >= EXPAND_TOKENS) {
            bool expanded = f.type != TYPE_q8_0; // It is bytes already.
            if (PAIRS_ROWS) expand_paired(f, &w);
            if (!PAIRS_ROWS && expanded && !is_coded(f)) expand_bytes(f, &w);
            for (; t + INT_TOKENS <= count; t += INT_TOKENS)
                int_tile(f, INT_TOKENS, expanded, &w, x + t, &ahead, y + t);
        }
#define CALL_INT_TILE(n) int_tile(f, n, is_coded(f), &w, x + t, &ahead, y + t)
        for (; t < count; t += LOW_TOKENS)
            SWITCH_COUNT(MIN(count - t, LOW_TOKENS), LOW_TOKENS, CALL_INT_TILE);
    }
}

// In one function with all these loops, GCC would spill the sums.
#define DEFINE_INT_PANEL(name, id, ...)                                                            \
    NOINLINE void name##_panel(const Matrix *matrix, const Panel *panel, const Batch *batch,       \
                               RowSums *y) {                                                       \
        int_panel_as(format_of(id), matrix, panel, batch, y);                                      \
    }
QUANT_FORMATS(DEFINE_INT_PANEL)
DEFINE_INT_PANEL(coded_16, TYPE_iq2_s)
DEFINE_INT_PANEL(coded_32, TYPE_iq3_xxs)
DEFINE_INT_PANEL(narrow_16, TYPE_iq1_m)
DEFINE_INT_PANEL(narrow_32, TYPE_iq3_s)

// y = the products of the panel with the batch's tokens.
INLINE void int_panel(const Matrix *matrix, const Panel *panel, const Batch *batch, RowSums *y) {
#define AS_INT_PANEL(name, id, ...)                                                                \
    case id: return name##_panel(matrix, panel, batch, y);
    switch (matrix->type) { QUANT_FORMATS(AS_INT_PANEL) }
    Format f = format_of(matrix->type);
    if (f.centre == NARROW_CENTRE)
        return (f.group == 16 ? narrow_16_panel : narrow_32_panel)(matrix, panel, batch, y);
    (f.group == 16 ? coded_16_panel : coded_32_panel)(matrix, panel, batch, y);
}

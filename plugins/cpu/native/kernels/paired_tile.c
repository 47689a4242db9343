// The products of int_tile.c's full tiles on Arm's matrix instruction, which multiplies eight bytes
// of two tokens by eight bytes of two rows, in every 16 bytes of a vector.
//
// So rows are paired once for a stretch, and a tile's sums stay paired until they are scaled. Of
// tokens t and t + 1, `dots[t]` then has the first half of a vector's rows, and `dots[t + 1]` the
// second. The sums are the same integers as those of a lower tile.
//
// An instruction set with HAS_DOT_SQUARES gives these, where an eight is eight bytes:
//
//   dot_squares(sums, x, w)      in every four lanes, adds x₀·w₀, x₀·w₁, x₁·w₀ and x₁·w₁ of eights
//   zip_words(a, b, half)        the lanes of one half of a and of b, by turns
//   zip_eights(a, b, half)       the same for eights
//   unzip_eights(a, b, odd)      the even or odd eights of a, then those of b
//   load_two_eights(p, q, half)  the first or second eight at p and at q, in every 16 bytes
#include "formats.h"

#ifdef HAS_DOT_SQUARES
enum { PAIRS_ROWS = true };

INLINE void expand_paired(Format f, Weights *w) {
    int words = part_size(f) / 4;
    ROLLED
    for (size_t part = 0; part < w->parts; part++) {
        UNROLL
        for (int i = 0; i < words; i += 2) {
            size_t at = part * words + i;
            UNROLL
            for (int v = 0; v < PANEL_VECTORS; v++) {
                Block b = part_at(f, w->stored, v, part);
                vuint first = is_coded(f) ? w->bytes[at][v] : quants(f, b, i);
                vuint second = is_coded(f) ? w->bytes[at + 1][v] : quants(f, b, i + 1);
                w->paired[at][v] = zip_words(first, second, 0);
                w->paired[at + 1][v] = zip_words(first, second, 1);
            }
        }
    }
}

// Adds the dot products of one of the stretch's groups, times its multiple.
INLINE void add_paired_group(Format f, const Weights *w, const Stretch *x, size_t group,
                             vint dots[INT_TOKENS][PANEL_VECTORS]) {
    int steps = f.group / 8;
    vuint eights[INT_TOKENS / 2][SHORT_BLOCK / 8];
    UNROLL
    for (int t = 0; t < INT_TOKENS; t += 2) {
        UNROLL
        for (int i = 0; i < steps; i++) {
            size_t column = group * f.group + i / 2 * 16;
            eights[t / 2][i] = load_two_eights(x[t].q + column, x[t + 1].q + column, i % 2);
        }
    }
    UNROLL
    for (int v = 0; v < PANEL_VECTORS; v++) {
        UNROLL
        for (int t = 0; t < INT_TOKENS; t++) {
            vint run = {0};
            UNROLL
            for (int i = 0; i < steps; i++) {
                vuint rows = w->paired[(group * steps + i) * 2 + t % 2][v];
                run = dot_squares(run, eights[t / 2][i], rows);
            }
            if (f.size == LONG_BLOCK)
                run *= zip_eights(w->multiples[group][v], w->multiples[group][v], t % 2);
            add_to_total(&dots[t][v], run);
        }
    }
}

// Gives each token its own sums, with a lane for each row.
INLINE void unpair(vint dots[INT_TOKENS][PANEL_VECTORS]) {
    UNROLL
    for (int t = 0; t < INT_TOKENS; t += 2) {
        UNROLL
        for (int v = 0; v < PANEL_VECTORS; v++) {
            vint first = dots[t][v], second = dots[t + 1][v];
            dots[t][v] = unzip_eights(first, second, 0);
            dots[t + 1][v] = unzip_eights(first, second, 1);
        }
    }
}
#else
enum { PAIRS_ROWS = false };
#define expand_paired(...) (void)0
#define add_paired_group(...) (void)0
#define unpair(...) (void)0
#endif

INLINE bool is_paired(int tokens) { return PAIRS_ROWS && tokens == INT_TOKENS; }

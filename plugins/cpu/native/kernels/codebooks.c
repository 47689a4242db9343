// The IQ1, IQ2 and IQ3 formats, whose values are looked up eight or four at a time.
//
// An entry of a codebook has a code of two or three bits for each value. Each value also has a
// flag, which is its sign, or in IQ1 the direction of its shift. A code and a flag choose the level
// q, and a value is scale × multiple × (q − centre). They are put together eight values at a time,
// as the nibbles of a lane: the low ones of its bytes, and then the high ones.
//
// Looking up costs more than a trip through the nearest cache. So a block is always expanded to
// bytes, and the formats share their tiles.
#include "formats.h"

enum { CODED_RUN = 32, CODED_RUNS = LONG_BLOCK / CODED_RUN };

INLINE bool is_ternary(Format f) { return f.type == TYPE_iq1_s || f.type == TYPE_iq1_m; }
INLINE int entry_values(Format f) { return f.type == TYPE_iq3_xxs || f.type == TYPE_iq3_s ? 4 : 8; }

INLINE int index_bits(Format f) {
    if (f.type == TYPE_iq2_xxs || f.type == TYPE_iq3_xxs) return 8;
    return is_ternary(f) ? 11 : f.type == TYPE_iq2_s ? 10 : 9;
}

// Field n, of those of `bits` bits from `first_word` on. Later fields are left above it.
INLINE vuint nth_field(Block b, int first_word, unsigned bits, unsigned n) {
    return word(b, first_word + n * bits / 32) >> n * bits % 32;
}

// Fields 2i and 2i + 1, which are `stride` bits apart, as the halves of each lane.
INLINE vuint two_fields(vuint x, int stride, int bits, int i) {
    uint32_t mask = (1 << bits) - 1;
    x >>= 2 * i * stride;
    return (x & mask) | (x << (16 - stride) & mask << 16);
}

// The indices of entries 2i and 2i + 1 of run r.
INLINE vuint two_indices(Format f, Block b, unsigned r, int i) {
    if (f.type == TYPE_iq2_xs) return word(b, 2 * r + i) & 0x01ff01ff;
    bool is_wide = f.type == TYPE_iq2_xxs || entry_values(f) == 4;
    vuint low =
        pick_bytes(word(b, is_wide ? 2 * r + i / 2 : r), 0x10000 + i % 2 * 0x20002) & 0xff00ff;
    switch (f.type) {
    case TYPE_iq1_s: return low | two_fields(nth_field(b, 8, 16, r), 3, 3, i) << 8;
    case TYPE_iq1_m: return low | two_fields(nth_field(b, 8, 16, r), 4, 3, i) << 8;
    case TYPE_iq2_s: return low | two_fields(nth_field(b, 16, 8, r), 2, 2, i) << 8;
    case TYPE_iq3_s: return low | two_fields(nth_field(b, 16, 8, r), 1, 1, i) << 8;
    }
    return low;
}

// Each byte has seven signs. The eighth makes the count of negative values even.
INLINE vuint with_parity(vuint sevens) {
    vuint parity = sevens ^ sevens << 4;
    parity ^= parity << 2;
    return sevens | ((parity ^ parity << 1) & each_byte(128));
}

INLINE vuint packed_signs(vuint x) {
    return with_parity((x & 0x7f) | (x << 1 & 0x7f00) | (x << 2 & 0x7f0000) |
                       (x << 3 & 0x7f000000));
}

INLINE vuint signs_above_indices(vuint x) { return (x >> 9 & 0x7f) | (x >> 17 & 0x7f00); }

// The word that has the flags of run r. Except in IQ1, value n's is bit n.
INLINE vuint flags_of(Format f, Block b, unsigned r) {
    switch (f.type) {
    case TYPE_iq2_xxs: return packed_signs(word(b, 2 * r + 1));
    case TYPE_iq2_xs:
        return with_parity(signs_above_indices(word(b, 2 * r)) |
                           signs_above_indices(word(b, 2 * r + 1)) << 16);
    case TYPE_iq2_s: return word(b, 8 + r);
    case TYPE_iq3_xxs: return packed_signs(word(b, 16 + r));
    case TYPE_iq3_s: return word(b, 18 + r);
    }
    return nth_field(b, 8, 16, r);
}

// The flags of a run's values 8i to 8i + 7, as bit 3 of each nibble.
INLINE vuint eight_flags(Format f, vuint flags, int i) {
    // The sum carries each nibble's own bit up.
    if (!is_ternary(f))
        return ((pick_bytes(flags, i * 0x01010101) & 0x88442211) + 0x00446677) & 0x88888888;
    int bit = f.type == TYPE_iq1_s ? 15 : i * 4 + 3;
    return (vuint)((vint)(flags << (31 - bit)) >> 31) & 0x88888888;
}

// Group g's multiple is twice this, plus one.
INLINE vuint group_scale(Format f, Block b, unsigned g) {
    switch (f.type) {
    case TYPE_iq1_s: return nth_field(b, 8, 16, g) >> 12 & 7;
    case TYPE_iq1_m: return nth_field(b, 12, 16, g / 4) >> g % 4 * 3 & 7;
    case TYPE_iq2_xxs: return word(b, 2 * g + 1) >> 28;
    case TYPE_iq3_xxs: return word(b, 16 + g) >> 28;
    }
    // The other formats end with their nibbles.
    return nth_field(b, f.words - LONG_BLOCK / f.group / 8, 4, g) & 15;
}

INLINE vfloat coded_scale(Format f, Block b) {
    float unit = f.type == TYPE_iq3_s ? 1 : f.type == TYPE_iq3_xxs ? 0.25f : 0.125f;
    if (f.type != TYPE_iq1_m) return half(b, 0) * unit;
    // Its half float is cut into the top nibbles of the last four 16-bit numbers.
    vuint nibble_pairs = (word(b, 12) >> 12 & 0xf000f) | (word(b, 13) >> 4 & 0xf000f00);
    vhalves bits = __builtin_convertvector(nibble_pairs | nibble_pairs >> 12, vhalves);
    return load_f16((const uint8_t *)&bits) * unit;
}

#ifdef HAS_LOOKUP_HALVES
// Replaces indices with packed entries. In a loop of its own, this has all the registers for its
// table.
INLINE void look_up_early(Format f, const Codebook *book, vuint *pairs, int count) {
    ROLLED
    for (int i = 0; i < count; i++) pairs[i] = lookup_halves(book->packed, index_bits(f), pairs[i]);
}

// The codes of a run's values 8i to 8i + 7.
INLINE vuint eight_codes(Format f, const Codebook *book, const vuint *pairs, int i) {
    if (entry_values(f) == 4) {
        vuint swapped = (pairs[i] ^ pairs[i] >> 12) & 0xf0f0;
        return pairs[i] ^ swapped ^ swapped << 12;
    }
    vuint two = pairs[i / 2], later = two >> 2;
    return (i % 2 ? two >> 16 | (later & 0xffff0000) : (two & 0xffff) | later << 16) & 0x33333333;
}
#else
INLINE void look_up_early(Format f, const Codebook *book, vuint *pairs, int count) {}

INLINE vuint eight_codes(Format f, const Codebook *book, const vuint *pairs, int i) {
    if (entry_values(f) == 8)
        return lookup_words(book->codes, (const uint16_t *)(pairs + i / 2) + i % 2);
    const uint16_t *indices = (const uint16_t *)(pairs + i);
    return lookup_words(book->codes, indices) | lookup_words(book->codes, indices + 1) << 4;
}
#endif

INLINE void expand_run(Format f, const Codebook *book, const vuint *pairs, Block b, unsigned r,
                       int v, Weights *w) {
    vuint flags = flags_of(f, b, r);
    UNROLL
    for (int i = 0; i < CODED_RUN / 8; i++) {
        vuint flagged = eight_codes(f, book, pairs, i) | eight_flags(f, flags, i);
        size_t at = r * (CODED_RUN / 4) + 2 * i;
        w->bytes[at][v] = lookup_bytes(book->levels, nibbles(flagged, 0));
        w->bytes[at + 1][v] = lookup_bytes(book->levels, nibbles(flagged, 1));
    }
}

INLINE void expand_coded_as(Format f, const Codebook *restrict book, Weights *restrict w) {
    TRACK_KERNEL("expand", f, 0);
    unsigned groups = LONG_BLOCK / f.group;
    ROLLED
    for (int v = 0; v < PANEL_VECTORS; v++) {
        Block b = block_at(f, w->stored, v, 0);
        w->scales[v] = coded_scale(f, b);
        UNROLL
        for (unsigned g = 0; g < groups; g += 2) {
            vuint first = 2 * group_scale(f, b, g) + 1, second = 2 * group_scale(f, b, g + 1) + 1;
            w->multiples[g][v] = (vint)first;
            w->multiples[g + 1][v] = (vint)second;
            w->minimums[g / 2][v] = first | second << 16;
        }
        int per_run = CODED_RUN / entry_values(f) / 2;
        vuint pairs[CODED_RUNS * 4];
        ROLLED
        for (unsigned r = 0; r < CODED_RUNS; r++) {
            UNROLL
            for (int i = 0; i < per_run; i++) pairs[r * per_run + i] = two_indices(f, b, r, i);
        }
        look_up_early(f, book, pairs, CODED_RUNS * per_run);
        ROLLED
        for (unsigned r = 0; r < CODED_RUNS; r++)
            expand_run(f, book, pairs + r * per_run, b, r, v, w);
    }
}

// Fills `w` from the block at `w->stored`.
NOINLINE void expand_coded(const Matrix *matrix, Weights *w) {
#define AS_EXPAND(name, id, ...)                                                                   \
    case id: expand_coded_as(format_of(id), matrix->codebook, w); break;
    switch (matrix->type) { CODED_FORMATS(AS_EXPAND) }
}

// The values of one row of a block.
static void decode_coded(const Matrix *matrix, const uint8_t *block, int vector, int lane,
                         float *y) {
    Format f = format_of(matrix->type);
    Weights w;
    w.stored = block;
    expand_coded(matrix, &w);
    ROLLED
    for (int i = 0; i < LONG_BLOCK; i++) {
        int q = w.bytes[i / 4][vector][lane] >> i % 4 * 8 & 255;
        y[i] = w.scales[vector][lane] * w.multiples[i / f.group][vector][lane] * (q - f.centre);
    }
}

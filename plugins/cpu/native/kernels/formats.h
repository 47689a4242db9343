// Weight formats, and the one place where each is unpacked.
//
// Layout. A matrix is a run of panels of PANEL_ROWS rows, the last one padded with zeros. A panel
// is a run of blocks, and holds each row's GGUF block with the rows interleaved: first each scale
// of all the rows, then each 32-bit word of all the rows. So a vector load gives the same
// field of LANES rows, a lane only ever sums its own row, and the size is that of the file.
//
// A quantized value is scale × (q − centre), or scale × q + offset, with one scale and offset for a
// block. In a long block, each group of 16 or 32 values has small integers that multiply the two.
//
// A format gives `quants`, values 4i to 4i + 3 as the bytes of each lane: of a short block, or of
// one span of a long one. A long one also gives `multiples` for group g of the block. To add a
// format, write those and add a line to its table.
#pragma once

#include "../vector/vector.h"

// In place of a centre, for a format whose second scale is an offset.
enum { OFFSET = -1 };

// X(name, GGUF id, values in a block, values in a group, bits of q, centre, bytes of scales, words,
// the byte of the GGUF block at which its scales start). Scales have 16 bits, unless there is just
// one byte.
#define SHORT_FORMATS(X)                                                                           \
    X(q4_0, 2, 32, 32, 4, 8, 2, 4, 0)                                                              \
    X(q4_1, 3, 32, 32, 4, OFFSET, 4, 4, 0)                                                         \
    X(q5_0, 6, 32, 32, 5, 16, 2, 5, 0)                                                             \
    X(q5_1, 7, 32, 32, 5, OFFSET, 4, 5, 0)                                                         \
    X(q8_0, 8, 32, 32, 8, BYTE_BIAS, 2, 8, 0)                                                      \
    X(iq4_nl, 20, 32, 32, 8, BYTE_BIAS, 2, 4, 0)                                                   \
    X(mxfp4, 39, 32, 32, 5, 12, 1, 4, 0)

#define LONG_FORMATS(X)                                                                            \
    X(q2_k, 10, 256, 16, 2, OFFSET, 4, 20, 80)                                                     \
    X(q3_k, 11, 256, 16, 3, 4, 2, 27, 108)                                                         \
    X(q4_k, 12, 256, 32, 4, OFFSET, 4, 35, 0)                                                      \
    X(q5_k, 13, 256, 32, 5, OFFSET, 4, 43, 0)                                                      \
    X(q6_k, 14, 256, 16, 6, 32, 2, 52, 208)                                                        \
    X(iq4_xs, 23, 256, 32, 8, BYTE_BIAS, 4, 33, 0)

#define QUANT_FORMATS(X) SHORT_FORMATS(X) LONG_FORMATS(X)

// Long blocks of indices into a codebook. codebooks.c unpacks them.
#define CODED_FORMATS(X)                                                                           \
    X(iq1_s, 19, 256, 32, 5, NARROW_CENTRE, 2, 12, 0)                                              \
    X(iq1_m, 29, 256, 16, 5, NARROW_CENTRE, 0, 14, 0)                                              \
    X(iq2_xxs, 16, 256, 32, 7, CODED_CENTRE, 2, 16, 0)                                             \
    X(iq2_xs, 17, 256, 16, 7, CODED_CENTRE, 2, 18, 0)                                              \
    X(iq2_s, 22, 256, 16, 7, CODED_CENTRE, 2, 20, 0)                                               \
    X(iq3_xxs, 18, 256, 32, 7, CODED_CENTRE, 2, 24, 0)                                             \
    X(iq3_s, 21, 256, 32, 5, NARROW_CENTRE, 2, 27, 0)

// A float is a block of one value.
#define FLOAT_FORMATS(X)                                                                           \
    X(f32, 0, 1, 1, 32, 0, 0, 1, 0)                                                                \
    X(f16, 1, 1, 1, 16, 0, 2, 0, 0)                                                                \
    X(bf16, 30, 1, 1, 16, 0, 2, 0, 0)

#define ALL_FORMATS(X) QUANT_FORMATS(X) CODED_FORMATS(X) FLOAT_FORMATS(X)

#define AS_ID(name, id, ...) TYPE_##name = id,
enum { ALL_FORMATS(AS_ID) };
enum { SHORT_BLOCK = 32, LONG_BLOCK = 256, SPAN = 64 };

// Kernels take a Format as a constant and are always inlined, so each compiles to its own code.
typedef struct {
    int type, size, group, bits, centre, scale_bytes, words, scales_at;
} Format;

// Marks a kernel, so that a test build can find those that never ran.
#ifndef TRACK_KERNEL
#define TRACK_KERNEL(name, f, tokens)
#endif

INLINE Format format_of(int type) {
#define AS_FORMAT(name, ...)                                                                       \
    case TYPE_##name: return (Format){__VA_ARGS__};
    switch (type) { ALL_FORMATS(AS_FORMAT) }
    __builtin_unreachable();
}

INLINE bool is_float(Format f) { return f.size == 1; }
INLINE bool is_coded(Format f) { return f.centre == CODED_CENTRE || f.centre == NARROW_CENTRE; }
INLINE bool has_offset(Format f) { return f.centre == OFFSET; }
INLINE int centre_of(Format f) { return has_offset(f) ? 0 : f.centre; }
INLINE int scale_width(Format f) { return f.scale_bytes == 1 ? 1 : 2; }
INLINE size_t block_bytes(Format f) { return (f.scale_bytes + 4 * f.words) * PANEL_ROWS; }

INLINE uint8_t *panel_at(const Matrix *matrix, Format f, int64_t panel) {
    return matrix->panels + panel * (matrix->columns / f.size) * block_bytes(f);
}

// One vector's rows of one block, at one of its spans.
typedef struct {
    const uint8_t *scales, *words;
    size_t span;
} Block;

INLINE Block block_at(Format f, const uint8_t *block, int vector, size_t span) {
    return (Block){block + vector * LANES * scale_width(f),
                   block + f.scale_bytes * PANEL_ROWS + vector * LANES * 4, span};
}

INLINE vuint word(Block b, size_t i) { return (vuint)load(b.words + i * PANEL_ROWS * 4); }
INLINE vfloat half(Block b, unsigned i) { return load_f16(b.scales + i * PANEL_ROWS * 2); }

typedef struct {
    vint scale, minimum;
} Multiples;

// What the tiles share of a stretch of weights. It is walked in parts, which are short blocks or
// the spans of a long one.
typedef struct {
    const uint8_t *stored;
    size_t parts;
    vuint bytes[LONG_BLOCK / 4][PANEL_VECTORS];
    // Of a long block's groups. Minimums are in pairs, as the halves of each lane.
    vint multiples[LONG_BLOCK / 16][PANEL_VECTORS];
    vuint minimums[LONG_BLOCK / 32][PANEL_VECTORS];
    // Of a coded block.
    vfloat scales[PANEL_VECTORS];
#ifdef HAS_DOT_SQUARES
    vuint paired[LONG_BLOCK / 4][PANEL_VECTORS];
#endif
} Weights;

INLINE int part_size(Format f) { return MIN(f.size, SPAN); }

INLINE Block part_at(Format f, const uint8_t *stored, int vector, size_t part) {
    if (f.size == LONG_BLOCK) return block_at(f, stored, vector, part);
    return block_at(f, stored + part * block_bytes(f), vector, 0);
}

// A centre is multiplied by the same as q.
INLINE Multiples both(vint multiple) { return (Multiples){multiple, multiple}; }

INLINE vuint each_byte(uint8_t value) { return (vuint){0} + value * 0x01010101u; }
INLINE vuint nibbles(vuint x, int high) { return x >> 4 * high & each_byte(15); }

// `count` bits of every byte, moved from bit `from` to bit 4.
INLINE vuint high_bits(vuint x, int from, int count) {
    return (from < 4 ? x << (4 - from) : x >> (from - 4)) & each_byte(((1 << count) - 1) << 4);
}

// Four words hold 32 values: the low nibbles, then the high.
INLINE vuint nibbles_of_32(Block b, size_t first_word, unsigned i) {
    return nibbles(word(b, first_word + i % 4), i / 4);
}

INLINE vuint q4_0_quants(Block b, unsigned i) { return nibbles_of_32(b, 0, i); }

INLINE vuint q4_1_quants(Block b, unsigned i) { return nibbles_of_32(b, 0, i); }

// The file has value n's fifth bit at bit n. Repacking moves it to bit n / 4 of byte n % 4.
INLINE vuint spread_fifth_bits(vuint bits) {
    vuint spread = {0};
    UNROLL
    for (int i = 0; i < 8; i++) spread |= ((bits >> 4 * i & 15) * 0x00204081 & 0x01010101) << i;
    return spread;
}

INLINE vuint q5_0_quants(Block b, unsigned i) {
    return nibbles_of_32(b, 1, i) | high_bits(word(b, 0), i, 1);
}

INLINE vuint q5_1_quants(Block b, unsigned i) { return q5_0_quants(b, i); }

// Repacking has added the bias.
INLINE vuint q8_0_quants(Block b, unsigned i) { return word(b, i); }

// Eight words hold two spans, two bits at a time.
INLINE vuint two_bits(Block b, int first_word, unsigned i) {
    vuint of_span = word(b, first_word + b.span / 2 * 8 + i % 8) >> (unsigned)b.span % 2 * 4;
    return of_span >> i / 8 * 2 & each_byte(3);
}

// Eight words hold one more bit of all four spans. This gives it as bit 0 or 1.
INLINE vuint top_bits(Block b, int first_word, unsigned i) {
    return word(b, first_word + i % 8) >> (unsigned)b.span * 2;
}

INLINE vuint q2_k_quants(Block b, unsigned i) { return two_bits(b, 4, i); }
INLINE Multiples q2_k_multiples(Block b, unsigned g) {
    vint byte = (vint)(word(b, g / 4) >> g % 4 * 8);
    return (Multiples){byte & 15, byte >> 4 & 15};
}

INLINE vuint q3_k_quants(Block b, unsigned i) {
    return two_bits(b, 8, i) | (top_bits(b, 0, i) << (2 - i / 8) & each_byte(4));
}
// Two words hold the low nibbles of the 6-bit multiples, and a third holds their tops.
INLINE Multiples q3_k_multiples(Block b, unsigned g) {
    vuint bytes = nibbles(word(b, 24 + g / 4 % 2), g / 8) | high_bits(word(b, 26), g / 4 * 2, 2);
    return both((vint)(bytes >> g % 4 * 8 & 63) - 32);
}

// Eight words hold a span: the low nibbles, then the high.
INLINE vuint nibbles_of_64(Block b, int first_word, unsigned i) {
    return nibbles(word(b, first_word + b.span * 8 + i % 8), i / 8);
}

// Words 0 and 1 hold the 6-bit multiples and minimums of groups 0 to 3, a byte each. Those of
// groups 4 to 7 have their low bits in word 2, and their high bits in what words 0 and 1 leave
// over.
INLINE vint six_bits(Block b, int is_minimum, unsigned g) {
    vuint bytes = word(b, is_minimum);
    if (g >= 4) bytes = nibbles(word(b, 2), is_minimum) | high_bits(bytes, 6, 2);
    return (vint)(bytes >> g % 4 * 8 & 63);
}

INLINE vuint q4_k_quants(Block b, unsigned i) { return nibbles_of_64(b, 3, i); }
INLINE Multiples q4_k_multiples(Block b, unsigned g) {
    return (Multiples){six_bits(b, 0, g), six_bits(b, 1, g)};
}

INLINE vuint q5_k_quants(Block b, unsigned i) {
    return nibbles_of_64(b, 11, i) | high_bits(top_bits(b, 3, i), i / 8, 1);
}
INLINE Multiples q5_k_multiples(Block b, unsigned g) { return q4_k_multiples(b, g); }

// Two spans share 16 words of nibbles and 8 words of 2-bit tops.
INLINE vuint q6_k_quants(Block b, unsigned i) {
    vuint tops = word(b, 32 + b.span / 2 * 8 + i % 8) >> (unsigned)b.span % 2 * 4;
    return nibbles(word(b, b.span / 2 * 16 + i), b.span % 2) | high_bits(tops, i / 8 * 2, 2);
}
INLINE Multiples q6_k_multiples(Block b, unsigned g) {
    return both((vint)(word(b, 48 + g / 4) << (24 - g % 4 * 8)) >> 24);
}

INLINE vuint iq4_levels(vuint indices) {
    static const int8_t levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                      1,    13,   25,  38,  53,  69,  89,  113};
    return lookup_bytes(levels, indices) ^ each_byte(BYTE_BIAS);
}

INLINE vuint iq4_nl_quants(Block b, unsigned i) { return iq4_levels(nibbles_of_32(b, 0, i)); }

INLINE vuint iq4_xs_quants(Block b, unsigned i) {
    return iq4_levels(nibbles_of_32(b, 1 + b.span * 8 + i / 8 * 4, i % 8));
}
INLINE Multiples iq4_xs_multiples(Block b, unsigned g) {
    vuint low = word(b, 0) >> 4 * g & 15;
    vuint high = load_halves(b.scales + PANEL_ROWS * 2) >> 2 * g & 3;
    return both((vint)(low | high << 4) - 32);
}

// Twice each 4-bit float, plus 12. That is narrow and unsigned, which AVX2 multiplies faster.
INLINE vuint mxfp4_quants(Block b, unsigned i) {
    static const int8_t levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    return lookup_bytes(levels, nibbles_of_32(b, 0, i));
}

INLINE vuint quants(Format f, Block b, unsigned i) {
#define AS_QUANTS(name, ...)                                                                       \
    case TYPE_##name: return name##_quants(b, i);
    switch (f.type) { QUANT_FORMATS(AS_QUANTS) }
    __builtin_unreachable();
}

// A scale of one byte is 2 to the power of e − 128, where the two smallest are subnormal.
INLINE vfloat scale_of(Format f, Block b) {
    if (scale_width(f) == 2) return half(b, 0);
    vuint e = (vuint)load_bytes(b.scales) & 255;
    return vselect((vint)e < 2, (vfloat)((e + 1) << 21), (vfloat)((e - 1) << 23));
}

INLINE vfloat offset_of(Format f, Block b) {
    return f.size == LONG_BLOCK ? -half(b, 1) : half(b, 1);
}

INLINE Multiples multiples(Format f, Block b, unsigned g) {
#define AS_MULTIPLES(name, ...)                                                                    \
    case TYPE_##name: return name##_multiples(b, g);
    switch (f.type) { LONG_FORMATS(AS_MULTIPLES) }
    return both((vint){0} + 1);
}

INLINE vfloat float_value(Format f, Block b) {
    if (f.type == TYPE_f32) return (vfloat)word(b, 0);
    return f.type == TYPE_f16 ? half(b, 0) : (vfloat)(load_halves(b.scales) << 16);
}

// Turns floats into GGUF's blocks, for files. Compiled once for each instruction set.
// docs/blocks.md has the layouts.
#include "isa.h"
#include "encode/fit.c"

enum { Q4_0 = 2, Q4_1, Q5_0 = 6, Q5_1, Q8_0, Q2_K = 10, Q3_K, Q4_K, Q5_K, Q6_K };
enum { IQ4_NL = 20, IQ4_XS = 23, MAX_BYTES = 210 };

// The last two columns were tuned on the weights of SmolLM2-1.7B.
// clang-format off
static const Format FORMATS[] = {
    // type  bytes  groups  levels     multiples  stretch  neighbours
    {Q4_0,    18,   1, 32,   -8,   7,     1,   1,  1.0f,   0},
    {Q4_1,    20,   1, 32,    0,  15,     1,   1,  0.5f,   0},
    {Q5_0,    22,   1, 32,  -16,  15,     1,   1,  1.5f,   0},
    {Q5_1,    24,   1, 32,    0,  31,     1,   1,  0.5f,   0},
    {Q8_0,    34,   1, 32, -127, 127,     1,   1,  0,      0},
    {Q2_K,    84,  16, 16,    0,   3,     0,  15,  0.5f,   1},
    {Q3_K,   110,  16, 16,   -4,   3,   -32,  31,  0.9f,   1},
    {Q4_K,   144,   8, 32,    0,  15,     0,  63,  0.5f,   2},
    {Q5_K,   176,   8, 32,    0,  31,     0,  63,  0.5f,   2},
    {Q6_K,   210,  16, 16,  -32,  31,  -128, 127,  2.0f,   4},
    {IQ4_NL,  18,   1, 32, -127, 113,     1,   1,  16,     0},
    {IQ4_XS, 136,   8, 32, -127, 113,   -32,  31,  16,     1},
};
// clang-format on

// Writes `bits` of each code, from bit `shift` up. Successive runs of `run` codes share their
// bytes, from the low bits up. Returns the end.
NOINLINE vint *put_bits(vint *out, const vint *codes, int count, int shift, int bits, int run) {
    for (int first = 0; first < count; first += run * 8 / bits) {
        for (int i = 0; i < run; i++, out++) {
            *out = (vint){0};
            for (int place = 0, at = first + i; place < 8; place += bits, at += run)
                *out |= (codes[at] >> shift & ((1 << bits) - 1)) << place;
        }
    }
    return out;
}

INLINE vint *put_half(vint *out, vfloat x) {
    vint half = __builtin_convertvector(to_f16(x), vint);
    out[0] = half & 255, out[1] = half >> 8;
    return out + 2;
}

// Gives each byte of the blocks a vector.
static void pack(const Format *f, Block *b, vint *out) {
    vint steps[MAX_GROUPS] = {0}, depths[MAX_GROUPS] = {0}, *codes = b->codes;
    for (int g = 0; f->groups > 1 && g < f->groups; g++) {
        steps[g] = truncated(b->multiples[g].step - (f->type == Q6_K ? 0 : f->least_multiple));
        depths[g] = truncated(b->multiples[g].depth);
    }
    switch (f->type) {
    case Q8_0:
        out = put_half(out, b->unit.step);
        for (int i = 0; i < 32; i++) out[i] = codes[i] - 127;
        break;
    case Q2_K:
        for (int g = 0; g < 16; g++) *out++ = steps[g] | depths[g] << 4;
        out = put_bits(out, codes, 256, 0, 2, 32);
        put_half(put_half(out, b->unit.step), b->unit.depth);
        break;
    case Q3_K:
        out = put_bits(out, codes, 256, 2, 1, 32);
        out = put_bits(out, codes, 256, 0, 2, 32);
        out = put_bits(out, steps, 16, 0, 4, 8);
        out = put_bits(out, steps, 16, 4, 2, 4);
        put_half(out, b->unit.step);
        break;
    case Q4_K:
    case Q5_K:
        out = put_half(put_half(out, b->unit.step), b->unit.depth);
        for (int g = 0; g < 4; g++) {
            out[g] = steps[g] | steps[g + 4] >> 4 << 6;
            out[g + 4] = depths[g] | depths[g + 4] >> 4 << 6;
            out[g + 8] = (steps[g + 4] & 15) | depths[g + 4] << 4;
        }
        out += 12;
        if (f->type == Q5_K) out = put_bits(out, codes, 256, 4, 1, 32);
        put_bits(out, codes, 256, 0, 4, 32);
        break;
    case Q6_K:
        out = put_bits(out, codes, 256, 0, 4, 64);
        out = put_bits(out, codes, 256, 4, 2, 32);
        out = put_bits(out, steps, 16, 0, 8, 1);
        put_half(out, b->unit.step);
        break;
    case IQ4_XS:
        out = put_half(out, b->unit.step);
        out = put_bits(out, steps, 8, 4, 2, 1);
        out = put_bits(out, steps, 8, 0, 4, 1);
        put_bits(out, codes, 256, 0, 4, 16);
        break;
    default:
        out = put_half(out, b->unit.step);
        if (has_depth(f)) out = put_half(out, -b->unit.depth);
        if (f->type == Q5_0 || f->type == Q5_1) out = put_bits(out, codes, 32, 4, 1, 1);
        put_bits(out, codes, 32, 0, 4, 16);
    }
}

// Puts `size` floats from each start into a lane.
NOINLINE void into_lanes(vfloat *to, const float *const starts[LANES], int size) {
    for (int first = 0; first < size; first += LANES) {
        vfloat square[LANES];
        for (int lane = 0; lane < LANES; lane++) square[lane] = load(starts[lane] + first);
        transpose(square);
        memcpy(to + first, square, sizeof square);
    }
}

bool SUFFIXED(ISA, _encode)(int32_t type, const float *rows, const float *importance, int64_t count,
                            int32_t columns, uint8_t *blocks) {
    const Format *f = FORMATS;
    while (f->type != type)
        if (++f == FORMATS + sizeof FORMATS / sizeof *f) return false;
    bool is_searched = f->groups > 1 || type == IQ4_NL || (importance && type != Q8_0);
    int size = f->groups * f->group_size;
    int64_t total = count * columns / size;
    for (int64_t first = 0; first < total; first += LANES) {
        Block block;
        const float *values[LANES], *weights[LANES];
        for (int lane = 0; lane < LANES; lane++) {
            int64_t start = MIN(first + lane, total - 1) * size; // Spare lanes repeat the last.
            values[lane] = rows + start;
            weights[lane] = importance ? importance + start % columns : NULL;
        }
        into_lanes(block.values, values, size);
        if (importance) into_lanes(block.weights, weights, size);
        if (is_searched)
            fit_block(f, &block, importance);
        else
            round_block(f, &block);

        vint bytes[MAX_BYTES];
        pack(f, &block, bytes);
        for (int lane = 0; lane < MIN(LANES, total - first); lane++)
            for (int i = 0, end = f->bytes; i < end; i++) *blocks++ = bytes[i][lane];
    }
    return true;
}

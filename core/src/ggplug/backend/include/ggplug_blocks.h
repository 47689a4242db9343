/* Decodes GGUF's blocks and addresses the cache's pages, in C, C++, OpenCL C and CUDA.
 *
 * A row of a weight is whole blocks, with no alignment. Every block type is decoded in runs of 32
 * values. docs/blocks.md has the layouts.
 */
#ifndef GGPLUG_BLOCKS_H
#define GGPLUG_BLOCKS_H

#if defined(__OPENCL_VERSION__) || defined(__OPENCL_C_VERSION__)
#define GGPLUG_FUNCTION static inline
#define GGPLUG_GLOBAL __global
typedef long ggplug_long;
#elif defined(__CUDACC__)
#define GGPLUG_FUNCTION static __device__ inline
#define GGPLUG_GLOBAL
typedef long long ggplug_long;
#else
#define GGPLUG_FUNCTION static inline
#define GGPLUG_GLOBAL
typedef long long ggplug_long;
#endif

typedef GGPLUG_GLOBAL const unsigned char *ggplug_bytes;

enum {
    GGPLUG_F32 = 0,
    GGPLUG_F16 = 1,
    GGPLUG_Q4_0 = 2,
    GGPLUG_Q4_1 = 3,
    GGPLUG_Q5_0 = 6,
    GGPLUG_Q5_1 = 7,
    GGPLUG_Q8_0 = 8,
    GGPLUG_Q2_K = 10,
    GGPLUG_Q3_K = 11,
    GGPLUG_Q4_K = 12,
    GGPLUG_Q5_K = 13,
    GGPLUG_Q6_K = 14,
    GGPLUG_IQ2_XXS = 16,
    GGPLUG_IQ2_XS = 17,
    GGPLUG_IQ3_XXS = 18,
    GGPLUG_IQ1_S = 19,
    GGPLUG_IQ4_NL = 20,
    GGPLUG_IQ3_S = 21,
    GGPLUG_IQ2_S = 22,
    GGPLUG_IQ4_XS = 23,
    GGPLUG_I32 = 26,
    GGPLUG_IQ1_M = 29,
    GGPLUG_BF16 = 30,
    GGPLUG_MXFP4 = 39,
    GGPLUG_RUN = 32
};

typedef union {
    unsigned bits;
    float value;
} ggplug_word;

GGPLUG_FUNCTION float ggplug_from_bits(unsigned bits) {
    ggplug_word word;
    word.bits = bits;
    return word.value;
}

GGPLUG_FUNCTION unsigned ggplug_bits(float value) {
    ggplug_word word;
    word.value = value;
    return word.bits;
}

GGPLUG_FUNCTION unsigned ggplug_u16(ggplug_bytes at) { return at[0] | (unsigned)at[1] << 8; }

GGPLUG_FUNCTION unsigned ggplug_u32(ggplug_bytes at) {
    return ggplug_u16(at) | ggplug_u16(at + 2) << 16;
}

/* It makes no subnormal float, which a device may flush to zero. */
GGPLUG_FUNCTION float ggplug_from_half(unsigned stored) {
    unsigned size = stored & 0x7fff;
    unsigned bits = size < 0x400    ? ggplug_bits((float)size * (1.0f / 16777216))
                    : size < 0x7c00 ? (size << 13) + (112u << 23)
                                    : size << 13 | 0x7f800000u;
    return ggplug_from_bits(bits | (stored & 0x8000) << 16);
}

GGPLUG_FUNCTION float ggplug_half(ggplug_bytes at) { return ggplug_from_half(ggplug_u16(at)); }

/* To the nearest, with ties to even. */
GGPLUG_FUNCTION unsigned ggplug_to_half(float value) {
    unsigned bits = ggplug_bits(value), sign = bits >> 16 & 0x8000, size = bits & 0x7fffffff;
    if (size >= 0x47800000) return sign | (size > 0x7f800000 ? 0x7e00 : 0x7c00);
    /* Adding a half leaves just the bits of a subnormal, rounded by the adder. */
    if (size < 0x38800000) return sign | (ggplug_bits(ggplug_from_bits(size) + 0.5f) & 0x7ff);
    return sign | (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
}

GGPLUG_FUNCTION int ggplug_is_float(int type) {
    return type == GGPLUG_F32 || type == GGPLUG_F16 || type == GGPLUG_BF16;
}

/* The bytes of 256 values, or 0 for a type that ggplug_decode does not take. */
GGPLUG_FUNCTION int ggplug_bytes_per_256(int type) {
    switch (type) {
    case GGPLUG_F32: return 1024;
    case GGPLUG_F16:
    case GGPLUG_BF16: return 512;
    case GGPLUG_Q8_0: return 8 * 34;
    case GGPLUG_Q4_0:
    case GGPLUG_IQ4_NL: return 8 * 18;
    case GGPLUG_Q4_1: return 8 * 20;
    case GGPLUG_Q5_0: return 8 * 22;
    case GGPLUG_Q5_1: return 8 * 24;
    case GGPLUG_MXFP4: return 8 * 17;
    case GGPLUG_Q2_K: return 84;
    case GGPLUG_Q3_K: return 110;
    case GGPLUG_Q4_K: return 144;
    case GGPLUG_Q5_K: return 176;
    case GGPLUG_Q6_K: return 210;
    case GGPLUG_IQ4_XS: return 136;
    default: return 0;
    }
}

/* Value i of a row of F32, F16 or BF16, such as a cache's. */
GGPLUG_FUNCTION float ggplug_load(int type, ggplug_bytes row, int i) {
    if (type == GGPLUG_F32) return ggplug_from_bits(ggplug_u32(row + 4 * i));
    if (type == GGPLUG_F16) return ggplug_half(row + 2 * i);
    return ggplug_from_bits(ggplug_u16(row + 2 * i) << 16);
}

/* The same the other way, rounded as `kv_write` asks. */
GGPLUG_FUNCTION void ggplug_store(int type, GGPLUG_GLOBAL unsigned char *row, int i, float value) {
    unsigned bits = ggplug_bits(value);
    int count = type == GGPLUG_F32 ? 4 : 2;
    if (type == GGPLUG_F16) bits = ggplug_to_half(value);
    if (type == GGPLUG_BF16) {
        bits = (bits & 0x7fffffff) > 0x7f800000 ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    for (int byte = 0; byte < count; byte++)
        row[count * i + byte] = (unsigned char)(bits >> 8 * byte);
}

/* The cache's row that holds a position. `table` is the page table, whose rows have `width` pages.
 */
GGPLUG_FUNCTION ggplug_long ggplug_cache_row(GGPLUG_GLOBAL const int *table, int width,
                                             int page_size, int sequence, int position) {
    ggplug_long page = table[(ggplug_long)sequence * width + position / page_size];
    return page * page_size + position % page_size;
}

/* Of 32 nibbles in 16 bytes, the first half are the low ones. */
GGPLUG_FUNCTION int ggplug_nibble(ggplug_bytes at, int i) {
    return at[i & 15] >> (i >> 4) * 4 & 15;
}

/* The tables are words, since each language keeps constant arrays in its own way. */
GGPLUG_FUNCTION float ggplug_iq4_level(int q) {
    unsigned word = q < 4 ? 0xbfad9881u : q < 8 ? 0xf6eaddcfu : q < 12 ? 0x26190d01u : 0x71594535u;
    return (float)(signed char)(word >> (q & 3) * 8);
}

GGPLUG_FUNCTION float ggplug_twice_fp4(int q) {
    return (float)(0xc8643210u >> (q & 7) * 4 & 15) * (q & 8 ? -1.0f : 1.0f);
}

GGPLUG_FUNCTION void ggplug_decode_small(int type, ggplug_bytes block, float *y) {
    float d = ggplug_half(block);
    if (type == GGPLUG_Q8_0) {
        for (int i = 0; i < 32; i++) y[i] = d * (float)(signed char)block[2 + i];
    } else if (type == GGPLUG_IQ4_NL) {
        for (int i = 0; i < 32; i++) y[i] = d * ggplug_iq4_level(ggplug_nibble(block + 2, i));
    } else if (type == GGPLUG_MXFP4) {
        d = ggplug_from_bits(block[0] < 2 ? 0x200000u << block[0] : (block[0] - 1u) << 23);
        for (int i = 0; i < 32; i++) y[i] = d * ggplug_twice_fp4(ggplug_nibble(block + 1, i));
    } else {
        int has_min = type == GGPLUG_Q4_1 || type == GGPLUG_Q5_1;
        int has_fifth = type == GGPLUG_Q5_0 || type == GGPLUG_Q5_1;
        float least = has_min ? ggplug_half(block + 2) : d * (has_fifth ? -16.0f : -8.0f);
        ggplug_bytes rest = block + 2 + 2 * has_min;
        unsigned fifth = has_fifth ? ggplug_u32(rest) : 0;
        for (int i = 0; i < 32; i++) {
            int q = ggplug_nibble(rest + 4 * has_fifth, i) | (int)(fifth >> i & 1) << 4;
            y[i] = d * (float)q + least;
        }
    }
}

/* Run r of the eight in a block of Q4_K or Q5_K. */
GGPLUG_FUNCTION void ggplug_decode_q45_k(int has_fifth, ggplug_bytes block, int r, float *y) {
    ggplug_bytes packed = block + 4, low = block + 16 + 32 * has_fifth + 32 * (r >> 1);
    int scale = r < 4 ? packed[r] & 63 : (packed[r + 4] & 15) | (packed[r - 4] >> 6) << 4;
    int offset = r < 4 ? packed[r + 4] & 63 : packed[r + 4] >> 4 | (packed[r] >> 6) << 4;
    float d = ggplug_half(block) * (float)scale, least = ggplug_half(block + 2) * (float)offset;
    for (int i = 0; i < 32; i++) {
        int q = (low[i] >> 4 * (r & 1) & 15) | (has_fifth ? block[16 + i] >> r & 1 : 0) << 4;
        y[i] = d * (float)q - least;
    }
}

/* These three have a scale for each 16 values: s is its index, and h is the half of the run. */
GGPLUG_FUNCTION void ggplug_decode_sixteens(int type, ggplug_bytes block, int r, float *y) {
    int pair = 2 * (r & 3), group = 32 * (r >> 2);
    for (int h = 0; h < 32; h += 16) {
        int s = 2 * r + h / 16;
        if (type == GGPLUG_Q2_K) {
            float d = ggplug_half(block + 80) * (float)(block[s] & 15);
            float least = ggplug_half(block + 82) * (float)(block[s] >> 4);
            for (int i = h; i < h + 16; i++)
                y[i] = d * (float)(block[16 + group + i] >> pair & 3) - least;
        } else if (type == GGPLUG_Q3_K) {
            int low = block[96 + (s & 7)] >> 4 * (s >> 3) & 15;
            int high = block[104 + (s & 3)] >> 2 * (s >> 2) & 3;
            float d = ggplug_half(block + 108) * (float)((low | high << 4) - 32);
            for (int i = h; i < h + 16; i++) {
                y[i] =
                    d *
                    (float)(((block[32 + group + i] >> pair & 3) | (block[i] >> r & 1) << 2) - 4);
            }
        } else {
            float d = ggplug_half(block + 208) * (float)(signed char)block[192 + s];
            ggplug_bytes low = block + 2 * group + 32 * (r & 1), high = block + 128 + group;
            for (int i = h; i < h + 16; i++) {
                y[i] =
                    d * (float)(((low[i] >> 2 * (r & 2) & 15) | (high[i] >> pair & 3) << 4) - 32);
            }
        }
    }
}

/* Values `first` to `first + 32` of a row of `width`, where `first` is a multiple of 32. Past the
 * end of a row of floats they are 0. */
GGPLUG_FUNCTION void ggplug_decode(int type, ggplug_bytes row, int width, int first, float *y) {
    int bytes = ggplug_bytes_per_256(type), r = first >> 5 & 7;
    ggplug_bytes block = row + (first >> 8) * bytes;
    if (ggplug_is_float(type)) {
        for (int i = 0; i < 32; i++)
            y[i] = first + i < width ? ggplug_load(type, row, first + i) : 0;
    } else if (type == GGPLUG_Q4_K || type == GGPLUG_Q5_K) {
        ggplug_decode_q45_k(type == GGPLUG_Q5_K, block, r, y);
    } else if (type == GGPLUG_Q2_K || type == GGPLUG_Q3_K || type == GGPLUG_Q6_K) {
        ggplug_decode_sixteens(type, block, r, y);
    } else if (type == GGPLUG_IQ4_XS) {
        int low = block[4 + (r >> 1)] >> 4 * (r & 1) & 15,
            high = ggplug_u16(block + 2) >> 2 * r & 3;
        float d = ggplug_half(block) * (float)((low | high << 4) - 32);
        for (int i = 0; i < 32; i++)
            y[i] = d * ggplug_iq4_level(ggplug_nibble(block + 8 + 16 * r, i));
    } else {
        ggplug_decode_small(type, block + r * (bytes >> 3), y);
    }
}

/* Seven signs, and an eighth that makes the count of negative values even. */
GGPLUG_FUNCTION unsigned ggplug_even_signs(unsigned seven) {
    return seven | (0x6996u >> ((seven ^ seven >> 4) & 15) & 1) << 7;
}

/* Eight values of an IQ1 type: entry e of the 32 in block b of the row. */
GGPLUG_FUNCTION void ggplug_decode_iq1(int type, ggplug_bytes codebook, ggplug_bytes row, int b,
                                       int e, float *y) {
    unsigned index, scale, down;
    float d;
    if (type == GGPLUG_IQ1_S) {
        ggplug_bytes block = row + 50 * b;
        unsigned qh = ggplug_u16(block + 34 + e / 4 * 2);
        index = block[2 + e] | (qh >> e % 4 * 3 & 7) << 8;
        scale = qh >> 12 & 7, down = qh >> 15, d = ggplug_half(block);
    } else {
        ggplug_bytes block = row + 56 * b;
        unsigned qh = block[32 + e / 2] >> e % 2 * 4, bits = 0;
        for (int i = 0; i < 4; i++) bits |= (block[49 + 2 * i] >> 4) << 4 * i;
        index = block[e] | (qh & 7) << 8;
        scale = ggplug_u16(block + 48 + e / 8 * 2) >> e / 2 % 4 * 3 & 7;
        down = qh & 8, d = ggplug_from_half(bits);
    }
    for (int i = 0; i < 8; i++) {
        float level = (float)(signed char)codebook[8 * index + i] + (down ? -0.125f : 0.125f);
        y[i] = d * (float)(2 * scale + 1) * level;
    }
}

/* The same for IQ2 and IQ3. `low` and `high` are where the codebook has each four values. */
GGPLUG_FUNCTION void ggplug_decode_iq23(int type, ggplug_bytes codebook, ggplug_bytes row, int b,
                                        int e, float *y) {
    int is_iq3 = type == GGPLUG_IQ3_XXS || type == GGPLUG_IQ3_S, r = e / 4, j = e % 4;
    int bytes = type == GGPLUG_IQ2_XXS   ? 66
                : type == GGPLUG_IQ2_XS  ? 74
                : type == GGPLUG_IQ2_S   ? 82
                : type == GGPLUG_IQ3_XXS ? 98
                                         : 110;
    ggplug_bytes qs = row + bytes * b + 2;
    unsigned low, high = 0, signs, scale;
    if (type == GGPLUG_IQ2_XXS || type == GGPLUG_IQ3_XXS) {
        unsigned rest = ggplug_u32(is_iq3 ? qs + 64 + 4 * r : qs + 8 * r + 4);
        low = is_iq3 ? 4 * qs[2 * e] : 8 * qs[8 * r + j];
        if (is_iq3) high = 4 * qs[2 * e + 1];
        signs = ggplug_even_signs(rest >> 7 * j & 127), scale = rest >> 28;
    } else if (type == GGPLUG_IQ2_XS) {
        low = 8 * (ggplug_u16(qs + 2 * e) & 511);
        signs = ggplug_even_signs(qs[2 * e + 1] >> 1), scale = qs[64 + r] >> j / 2 * 4 & 15;
    } else if (type == GGPLUG_IQ2_S) {
        low = 8 * (qs[e] | (qs[64 + r] >> 2 * j & 3) << 8);
        signs = qs[32 + e], scale = qs[72 + r] >> j / 2 * 4 & 15;
    } else {
        low = 4 * (qs[2 * e] | (qs[64 + r] >> 2 * j & 1) << 8);
        high = 4 * (qs[2 * e + 1] | (qs[64 + r] >> (2 * j + 1) & 1) << 8);
        signs = qs[72 + e], scale = qs[104 + r / 2] >> r % 2 * 4 & 15;
    }
    float unit = type == GGPLUG_IQ3_S ? 1.0f : is_iq3 ? 0.25f : 0.125f;
    float d = ggplug_half(qs - 2) * unit * (float)(2 * scale + 1);
    for (int i = 0; i < 8; i++)
        y[i] =
            (signs >> i & 1 ? -d : d) * (float)codebook[is_iq3 && i >= 4 ? high + i - 4 : low + i];
}

/* As ggplug_decode, for the IQ1, IQ2 and IQ3 types. `codebook` has the bytes that
 * `ggplug.backend.codebook` gives for the type. */
GGPLUG_FUNCTION void ggplug_decode_coded(int type, ggplug_bytes codebook, ggplug_bytes row,
                                         int first, float *y) {
    for (int i = 0; i < 32; i += 8) {
        int b = first >> 8, e = (first + i) >> 3 & 31;
        if (type == GGPLUG_IQ1_S || type == GGPLUG_IQ1_M)
            ggplug_decode_iq1(type, codebook, row, b, e, y + i);
        else
            ggplug_decode_iq23(type, codebook, row, b, e, y + i);
    }
}

#endif

// One entry for each type. `scaling` and `level` say what its planes mean, for every kernel.
// `code`, `scales` and `super` read run r of a GGUF block of BYTES bytes, for the repacking.
#pragma once
#include "planes.cuh"

INLINE u32 two_bytes(const u8 *at) { return at[0] | at[1] << 8; }
INLINE u32 four_bytes(const u8 *at) { return two_bytes(at) | two_bytes(at + 2) << 16; }
INLINE u32 nibble(const u8 *at, int i) { return at[i % 16] >> (i / 16 * 4) & 15; }
INLINE u32 fifth_bit(const u8 *at, int i) { return (at[i / 8] >> (i % 8) & 1) << 4; }
INLINE u32 two_bits(const u8 *at, int r, int i) { return at[r / 4 * 32 + i] >> (r % 4 * 2) & 3; }
INLINE float signed_byte(u32 bits) { return static_cast<signed char>(bits); }

INLINE Scaling signed_halves(u32 scales, u32 super) {
    float d = from_half(super);
    return {{d * signed_byte(scales), d * signed_byte(scales >> 8)}, {0, 0}};
}

// Looks four codes up in a table of 16 bytes.
INLINE u32 look_up(u32 codes, u32 t0, u32 t1, u32 t2, u32 t3) {
    u32 nibbles = __byte_perm(codes | codes >> 4, 0, 0x4420), within = nibbles & 0x7777;
    u32 which = 0x3210 | (nibbles & 0x8888) >> 1;
    return __byte_perm(__byte_perm(t0, t1, within), __byte_perm(t2, t3, within), which);
}

struct F32 : Floats<F32, 32> {
    static INLINE Quad quad(const Raw &raw, int i) {
        const u32 *at = raw.at + 4 * i;
        return {{__uint_as_float(at[0]), __uint_as_float(at[1]), __uint_as_float(at[2]),
                 __uint_as_float(at[3])}};
    }
    static INLINE u32 bits(float x) { return __float_as_uint(x); }
};

struct F16 : Floats<F16, 16> {
    static INLINE Quad quad(const Raw &raw, int i) {
        u32 a = raw.at[2 * i], b = raw.at[2 * i + 1];
        return {{from_half(a), from_half(a >> 16), from_half(b), from_half(b >> 16)}};
    }
    static INLINE u32 bits(float x) { return to_halves(x, 0); }
    static INLINE Words<2> halves(const Raw &raw, int i) {
        return {{raw.at[2 * i], raw.at[2 * i + 1]}};
    }
};

template <class F> constexpr bool IS_F16 = false;
template <> constexpr bool IS_F16<F16> = true;

struct BF16 : Floats<BF16, 16> {
    static INLINE Quad quad(const Raw &raw, int i) {
        u32 a = raw.at[2 * i], b = raw.at[2 * i + 1];
        return {{__uint_as_float(a << 16), __uint_as_float(a & 0xFFFF0000),
                 __uint_as_float(b << 16), __uint_as_float(b & 0xFFFF0000)}};
    }
    static INLINE u32 bits(float x) {
        u32 all = __float_as_uint(x);
        return x != x ? 0x7FC0 : (all + 0x7FFF + (all >> 16 & 1)) >> 16;
    }
};

// A run with one f16 scale, at the start of its block.
template <class F, int LOW, int HIGH> struct Scaled : Quantized<F, LOW, HIGH, 2> {
    static INLINE Scaling scaling(u32 scales, u32) { return uniform(from_half(scales)); }
    static INLINE u32 scales(const u8 *b, int) { return two_bytes(b); }
};

struct Q8_0 : Scaled<Q8_0, 8, 0> {
    static constexpr int BYTES = 34;
    static INLINE u32 code(const u8 *b, int, int i) { return b[2 + i]; }
};

struct Q4_0 : Scaled<Q4_0, 4, 0> {
    static constexpr int BYTES = 18, BIAS = 8;
    static INLINE u32 code(const u8 *b, int, int i) { return nibble(b + 2, i); }
};

struct Q5_0 : Scaled<Q5_0, 4, 1> {
    static constexpr int BYTES = 22, BIAS = 16;
    static INLINE u32 code(const u8 *b, int, int i) {
        return nibble(b + 6, i) | fifth_bit(b + 2, i);
    }
};

struct IQ4_NL : Scaled<IQ4_NL, 4, 0> {
    static constexpr int BYTES = 18;
    static constexpr bool HAS_SIGNS = true;
    static INLINE u32 code(const u8 *b, int, int i) { return nibble(b + 2, i); }
    // −127 −104 −83 −65, −49 −35 −22 −10, 1 13 25 38, 53 69 89 113
    static INLINE u32 level(u32 codes) {
        return look_up(codes, 0xBFAD9881, 0xF6EADDCF, 0x26190D01, 0x71594535);
    }
};

struct MXFP4 : Quantized<MXFP4, 4, 0, 1> {
    static constexpr int BYTES = 17;
    static constexpr bool HAS_SIGNS = true;
    static INLINE u32 code(const u8 *b, int, int i) { return nibble(b + 1, i); }
    static INLINE u32 scales(const u8 *b, int) { return b[0]; }
    // Twice the values of E2M1, 0 1 2 3 4 6 8 12 and their negatives, so the scale is 2^(e − 128).
    static INLINE u32 level(u32 codes) {
        return look_up(codes, 0x03020100, 0x0C080604, 0xFDFEFF00, 0xF4F8FAFC);
    }
    static INLINE Scaling scaling(u32 e, u32) {
        return uniform(__uint_as_float(e < 2 ? 0x00200000 << e : (e - 1) << 23));
    }
};

// A run with an f16 scale and an f16 offset, at the start of its block.
template <class F, int HIGH> struct Shifted : Quantized<F, 4, HIGH, 4> {
    static constexpr bool HAS_OFFSET = true;
    static INLINE u32 scales(const u8 *b, int) { return four_bytes(b); }
    static INLINE Scaling scaling(u32 scales, u32) {
        return uniform(from_half(scales), from_half(scales >> 16));
    }
};

struct Q4_1 : Shifted<Q4_1, 0> {
    static constexpr int BYTES = 20;
    static INLINE u32 code(const u8 *b, int, int i) { return nibble(b + 4, i); }
};

struct Q5_1 : Shifted<Q5_1, 1> {
    static constexpr int BYTES = 24;
    static INLINE u32 code(const u8 *b, int, int i) {
        return nibble(b + 8, i) | fifth_bit(b + 4, i);
    }
};

// A run's six-bit multiples of its block's scale and minimum get a byte each.
template <class F, int HIGH> struct WithMinimum : Quantized<F, 4, HIGH, 2, 4> {
    static constexpr bool HAS_OFFSET = true;
    static INLINE u32 super(const u8 *b) { return four_bytes(b); }
    static INLINE u32 scales(const u8 *b, int r) {
        u32 s = b[4 + r % 4], m = b[8 + r % 4], rest = b[12 + r % 4];
        if (r < 4) return (s & 63) | (m & 63) << 8;
        return (rest & 15) | s >> 6 << 4 | (rest >> 4 | m >> 6 << 4) << 8;
    }
    static INLINE Scaling scaling(u32 scales, u32 super) {
        return uniform(from_half(super) * (scales & 255), -from_half(super >> 16) * (scales >> 8));
    }
    static INLINE u32 low_bits(const u8 *at, int r, int i) {
        return at[r / 2 * 32 + i] >> (r % 2 * 4) & 15;
    }
};

struct Q4_K : WithMinimum<Q4_K, 0> {
    static constexpr int BYTES = 144;
    static INLINE u32 code(const u8 *b, int r, int i) { return low_bits(b + 16, r, i); }
};

struct Q5_K : WithMinimum<Q5_K, 1> {
    static constexpr int BYTES = 176;
    static INLINE u32 code(const u8 *b, int r, int i) {
        return low_bits(b + 48, r, i) | (b[16 + i] >> r & 1) << 4;
    }
};

struct Q6_K : Quantized<Q6_K, 4, 2, 2, 2> {
    static constexpr int BYTES = 210, BIAS = 32;
    static constexpr bool HAS_HALVES = true;
    static INLINE u32 code(const u8 *b, int r, int i) {
        u32 low = b[r / 4 * 64 + r % 2 * 32 + i] >> (r / 2 % 2 * 4) & 15;
        return low | two_bits(b + 128, r, i) << 4;
    }
    static INLINE u32 scales(const u8 *b, int r) { return two_bytes(b + 192 + 2 * r); }
    static INLINE u32 super(const u8 *b) { return two_bytes(b + 208); }
    static INLINE Scaling scaling(u32 scales, u32 super) { return signed_halves(scales, super); }
};

struct Q3_K : Quantized<Q3_K, 2, 1, 2, 2> {
    static constexpr int BYTES = 110, BIAS = 4;
    static constexpr bool HAS_HALVES = true;
    static INLINE u32 code(const u8 *b, int r, int i) {
        return two_bits(b + 32, r, i) | (b[i] >> r & 1) << 2;
    }
    static INLINE u32 scale(const u8 *b, int half) {
        u32 low = b[96 + half % 8] >> (half / 8 * 4) & 15;
        return u8((low | (b[104 + half % 4] >> (half / 4 * 2) & 3) << 4) - 32);
    }
    static INLINE u32 scales(const u8 *b, int r) {
        return scale(b, 2 * r) | scale(b, 2 * r + 1) << 8;
    }
    static INLINE u32 super(const u8 *b) { return two_bytes(b + 108); }
    static INLINE Scaling scaling(u32 scales, u32 super) { return signed_halves(scales, super); }
};

struct Q2_K : Quantized<Q2_K, 2, 0, 2, 4> {
    static constexpr int BYTES = 84;
    static constexpr bool HAS_OFFSET = true, HAS_HALVES = true;
    static INLINE u32 code(const u8 *b, int r, int i) { return two_bits(b + 16, r, i); }
    static INLINE u32 scales(const u8 *b, int r) { return two_bytes(b + 2 * r); }
    static INLINE u32 super(const u8 *b) { return four_bytes(b + 80); }
    static INLINE Scaling scaling(u32 s, u32 super) {
        float d = from_half(super), m = -from_half(super >> 16);
        return {{d * (s & 15), d * (s >> 8 & 15)}, {m * (s >> 4 & 15), m * (s >> 12)}};
    }
};

struct IQ4_XS : Quantized<IQ4_XS, 4, 0, 1, 2> {
    static constexpr int BYTES = 136;
    static constexpr bool HAS_SIGNS = true;
    static INLINE u32 code(const u8 *b, int r, int i) { return nibble(b + 8 + 16 * r, i); }
    static INLINE u32 scales(const u8 *b, int r) {
        u32 low = b[4 + r / 2] >> (r % 2 * 4) & 15;
        return u8((low | (two_bytes(b + 2) >> (2 * r) & 3) << 4) - 32);
    }
    static INLINE u32 super(const u8 *b) { return two_bytes(b); }
    static INLINE u32 level(u32 codes) { return IQ4_NL::level(codes); }
    static INLINE Scaling scaling(u32 scales, u32 super) {
        return uniform(from_half(super) * signed_byte(scales));
    }
};

#ifdef CODEBOOKS
#include "coded_formats.cuh"
#endif

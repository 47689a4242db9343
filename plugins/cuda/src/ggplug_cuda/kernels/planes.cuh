// The layout that weights and caches share. A run of 32 values is spread over four arrays, so that
// every load is aligned and a warp's loads are contiguous:
//
//   low     the low bits of its codes, or its floats     8 to 128 bytes
//   high    the codes' other bits                        0, 4 or 8 bytes
//   scales  its scales                                   0 to 4 bytes
//   supers  the scales that eight runs share             0, 2 or 4 bytes for the eight
//
// Codes of B bits fill B words. Values 4i to 4i + 3 are in the bytes of word i % B, from bit
// B × (i / B), so a shift and a mask give four bytes that are ready for dp4a or a tensor core.
#pragma once
#include "common.cuh"

struct Planes {
    u8 *low, *high, *scales, *supers;
};

// value = scale × (code − BIAS) + offset, with a scale and an offset for each half of the run.
struct Scaling {
    float scale[2], offset[2];
};

struct alignas(16) Codes {
    Words<8> bytes;
    Scaling scaling;
};

INLINE Scaling uniform(float scale, float offset = 0) { return {{scale, scale}, {offset, offset}}; }

template <int BITS> INLINE u32 four_codes(const u32 *words, int i) {
    return words[i % BITS] >> (BITS * (i / BITS)) & ((1u << BITS) - 1) * 0x01010101;
}

template <int BITS> INLINE Words<BITS> packed(const Words<8> &bytes, int shift) {
    Words<BITS> words = {};
    UNROLL
    for (int i = 0; i < 8; i++) {
        u32 codes = bytes.at[i] >> shift & ((1u << BITS) - 1) * 0x01010101;
        words.at[i % BITS] |= codes << (BITS * (i / BITS));
    }
    return words;
}

template <int BYTES> INLINE u32 load_small(const u8 *plane, u32 index) {
    if constexpr (BYTES == 1) return plane[index];
    if constexpr (BYTES == 2) return reinterpret_cast<const u16 *>(plane)[index];
    return BYTES == 4 ? reinterpret_cast<const u32 *>(plane)[index] : 0;
}

template <int BYTES> INLINE void store_small(u8 *plane, u32 index, u32 bits) {
    if constexpr (BYTES == 1) plane[index] = bits;
    if constexpr (BYTES == 2) reinterpret_cast<u16 *>(plane)[index] = bits;
    if constexpr (BYTES == 4) reinterpret_cast<u32 *>(plane)[index] = bits;
}

// The base of a quantized format F, which adds `scaling` and may replace the constants and `level`.
template <class F, int LOW, int HIGH, int SCALE_BYTES, int SUPER_BYTES = 0> struct Quantized {
    static constexpr bool IS_QUANTIZED = true, IS_CODED = false;
    static constexpr int BITS = LOW + HIGH;
    // The runs in a GGUF block.
    static constexpr int RUNS = SUPER_BYTES ? 8 : 1;
    static constexpr int BIAS = 0;
    static constexpr bool HAS_OFFSET = false;
    // Whether the halves of a run differ in their scaling.
    static constexpr bool HAS_HALVES = false;
    // Whether `level` gives negative bytes.
    static constexpr bool HAS_SIGNS = BITS == 8;

    struct Raw {
        Words<LOW> low;
        Words<HIGH ? HIGH : 1> high;
        u32 scales, super;
    };

    // The signed bytes that four codes stand for.
    static INLINE u32 level(u32 codes) { return codes; }

    static INLINE Raw load(const Planes &planes, u32 index, u32 super_index) {
        Raw raw = {};
        raw.low = reinterpret_cast<const Words<LOW> *>(planes.low)[index];
        if constexpr (HIGH > 0)
            raw.high = reinterpret_cast<const Words<HIGH> *>(planes.high)[index];
        raw.scales = load_small<SCALE_BYTES>(planes.scales, index);
        raw.super = load_small<SUPER_BYTES>(planes.supers, super_index);
        return raw;
    }

    // `count` runs from `index` on.
    static INLINE void prefetch(const Planes &planes, u32 index, int count) {
        ::prefetch(planes.low + u64(index) * 4 * LOW, count * 4 * LOW);
        if constexpr (HIGH > 0) ::prefetch(planes.high + u64(index) * 4 * HIGH, count * 4 * HIGH);
        ::prefetch(planes.scales + u64(index) * SCALE_BYTES, count * SCALE_BYTES);
    }

    static INLINE void prefetch_supers(const Planes &planes, u32 index, int count) {
        if constexpr (SUPER_BYTES > 0)
            ::prefetch(planes.supers + u64(index) * SUPER_BYTES, count * SUPER_BYTES);
    }

    static INLINE void store(const Planes &planes, u32 index, const Words<8> &codes, u32 scales) {
        reinterpret_cast<Words<LOW> *>(planes.low)[index] = packed<LOW>(codes, 0);
        if constexpr (HIGH > 0)
            reinterpret_cast<Words<HIGH> *>(planes.high)[index] = packed<HIGH>(codes, LOW);
        store_small<SCALE_BYTES>(planes.scales, index, scales);
    }

    static INLINE void store_super(const Planes &planes, u32 super_index, u32 bits) {
        store_small<SUPER_BYTES>(planes.supers, super_index, bits);
    }

    static INLINE Codes unpack(const Raw &raw) {
        Codes codes;
        UNROLL
        for (int i = 0; i < 8; i++) {
            u32 four = four_codes<LOW>(raw.low.at, i);
            if constexpr (HIGH > 0) four |= four_codes<HIGH>(raw.high.at, i) << LOW;
            codes.bytes.at[i] = F::level(four);
        }
        codes.scaling = F::scaling(raw.scales, raw.super);
        return codes;
    }

    // Values 4i to 4i + 3. A byte is placed under the exponent of 2²³, which is faster than cvt.
    static INLINE Quad quad(const Codes &codes, int i) {
        Quad values;
        UNROLL
        for (int j = 0; j < 4; j++) {
            u32 bits = __byte_perm(codes.bytes.at[i] ^ 0x80808080, 0x4B000000, 0x7440 + j);
            values.at[j] =
                (__uint_as_float(bits) - (8388736 + F::BIAS)) * codes.scaling.scale[i / 4];
            if constexpr (F::HAS_OFFSET) values.at[j] += codes.scaling.offset[i / 4];
        }
        return values;
    }

    // The same in f16, where the exponent is that of 2¹⁰.
    static INLINE Words<2> halves(const Codes &codes, int i) {
        constexpr u32 SIGNS = F::HAS_SIGNS ? 0x80808080 : 0;
        constexpr u32 ORIGIN = (0x6400 + (SIGNS & 255) + F::BIAS) * 0x10001;
        const int half = F::HAS_HALVES ? i / 4 : 0;
        const float scale = codes.scaling.scale[half], offset = codes.scaling.offset[half];
        Words<2> pairs;
        UNROLL
        for (int j = 0; j < 2; j++) {
            u32 raised = __byte_perm(codes.bytes.at[i] ^ SIGNS, 0x64, 0x4140 + 0x202 * j);
            pairs.at[j] =
                multiply_add_halves(subtract_halves(raised, ORIGIN), to_halves(scale, scale),
                                    F::HAS_OFFSET ? to_halves(offset, offset) : 0);
        }
        return pairs;
    }
};

// The base of a float format, which adds `quad`. Its `low` plane is a plain padded matrix.
template <class F, int WIDTH> struct Floats {
    static constexpr bool IS_QUANTIZED = false;
    static constexpr int BITS = WIDTH;
    using Raw = Words<WIDTH>;

    static INLINE Raw load(const Planes &planes, u32 index, u32) {
        return reinterpret_cast<const Raw *>(planes.low)[index];
    }

    static INLINE void store(const Planes &planes, u32 index, const Raw &raw) {
        reinterpret_cast<Raw *>(planes.low)[index] = raw;
    }

    static INLINE void prefetch(const Planes &planes, u32 index, int count) {
        ::prefetch(planes.low + u64(index) * sizeof(Raw), count * sizeof(Raw));
    }

    static INLINE void prefetch_supers(const Planes &, u32, int) {}

    static INLINE Raw unpack(const Raw &raw) { return raw; }

    static INLINE Words<2> halves(const Raw &raw, int i) {
        Quad x = F::quad(raw, i);
        return {{to_halves(x.at[0], x.at[1]), to_halves(x.at[2], x.at[3])}};
    }
};

template <class F> INLINE Words<16> as_halves(const typename F::Raw &raw) {
    auto unpacked = F::unpack(raw);
    Words<16> halves;
    UNROLL
    for (int i = 0; i < 16; i++) halves.at[i] = F::halves(unpacked, i / 2).at[i % 2];
    return halves;
}

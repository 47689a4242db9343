// The IQ1, IQ2 and IQ3 types, whose values are looked up eight or four at a time. Their planes hold
// a run's fields as the file has them, and `supers` has d. `fields` reads run r of a GGUF block.
//
// _kernels.py writes codebooks.cuh, which has each type's entries as signed bytes.
#pragma once
#include "codebooks.cuh"
#include "planes.cuh"

INLINE u32 field(u32 word, int first, int bits) { return word >> first & ((1u << bits) - 1); }

// The eighth sign makes the count of negative values even.
INLINE u32 with_parity(u32 seven) { return seven | __popc(seven) << 7; }

// Negates the bytes whose bits are set among the low four. None is zero, so nothing carries.
INLINE u32 with_signs(u32 sizes, u32 signs) {
    u32 ones = (signs & 15) * 0x00204081 & 0x01010101;
    return (sizes ^ ones * 255) + ones;
}

INLINE Words<2> with_signs(Words<2> sizes, u32 signs) {
    return {{with_signs(sizes.at[0], signs), with_signs(sizes.at[1], signs >> 4)}};
}

// Bytes of −1, 0 or 1 become eight times that plus one, or minus one if `down` is 1.
INLINE Words<2> shifted(Words<2> entry, u32 down) {
    UNROLL
    for (u32 &four : entry.at)
        four = (((four & 0x1F1F1F1F) << 3 ^ 0x81818181) - down * 0x02020202) ^ 0x80808080;
    return entry;
}

// F adds `fields`, `eight`, which gives values 8i to 8i + 7, and `scale`, the s of a half of the
// run. A value is its byte times d × UNIT × (2s + 1).
template <class F, int LOW, int HIGH_BYTES, int SCALE_BYTES>
struct Coded : Quantized<F, LOW, 0, SCALE_BYTES, 2> {
    static constexpr bool IS_CODED = true, HAS_SIGNS = true;
    static constexpr float UNIT = 0.125f;

    struct Raw {
        Words<LOW> low;
        u32 high, scales, super;
    };

    static INLINE u32 super(const u8 *b) { return two_bytes(b); }

    static INLINE Raw load(const Planes &planes, u32 index, u32 super_index) {
        return {reinterpret_cast<const Words<LOW> *>(planes.low)[index],
                load_small<HIGH_BYTES>(planes.high, index),
                load_small<SCALE_BYTES>(planes.scales, index),
                load_small<2>(planes.supers, super_index)};
    }

    static INLINE void store(const Planes &planes, u32 index, const Raw &raw) {
        reinterpret_cast<Words<LOW> *>(planes.low)[index] = raw.low;
        store_small<HIGH_BYTES>(planes.high, index, raw.high);
        store_small<SCALE_BYTES>(planes.scales, index, raw.scales);
    }

    static INLINE u32 low_byte(const Raw &raw, int i) {
        return field(raw.low.at[i / 4], i % 4 * 8, 8);
    }

    static INLINE Codes unpack(const Raw &raw) {
        Codes codes = {};
        UNROLL
        for (int i = 0; i < 4; i++) {
            const Words<2> eight = F::eight(raw, i);
            codes.bytes.at[2 * i] = eight.at[0], codes.bytes.at[2 * i + 1] = eight.at[1];
        }
        const float d = from_half(raw.super) * F::UNIT;
        UNROLL
        for (int half = 0; half < 2; half++)
            codes.scaling.scale[half] = d * (2 * F::scale(raw, half) + 1);
        return codes;
    }
};

INLINE Words<2> eight_bytes(const u8 *at) { return {{four_bytes(at), four_bytes(at + 4)}}; }

// `scales` has the indices' tops, s and the direction.
struct IQ1_S : Coded<IQ1_S, 1, 0, 2> {
    static constexpr int BYTES = 50;
    static INLINE Raw fields(const u8 *b, int r) {
        return {{{four_bytes(b + 2 + 4 * r)}}, 0, two_bytes(b + 34 + 2 * r)};
    }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        u32 index = low_byte(raw, i) | field(raw.scales, 3 * i, 3) << 8;
        return shifted(IQ1_S_CODEBOOK[index], raw.scales >> 15);
    }
    static INLINE u32 scale(const Raw &raw, int) { return field(raw.scales, 12, 3); }
};

// `high` has the two s, and `scales` a nibble for each index, with its top and its direction.
struct IQ1_M : Coded<IQ1_M, 1, 1, 2> {
    static constexpr int BYTES = 56;
    static constexpr bool HAS_HALVES = true;
    static INLINE Raw fields(const u8 *b, int r) {
        u32 both = field(two_bytes(b + 48 + r / 2 * 2), r % 2 * 6, 6);
        return {{{four_bytes(b + 4 * r)}}, both, two_bytes(b + 32 + 2 * r)};
    }
    static INLINE u32 super(const u8 *b) {
        return b[49] >> 4 | (b[51] & 0xF0) | (b[53] & 0xF0) << 4 | (b[55] & 0xF0) << 8;
    }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        u32 index = low_byte(raw, i) | field(raw.scales, 4 * i, 3) << 8;
        return shifted(IQ1_M_CODEBOOK[index], field(raw.scales, 4 * i + 3, 1));
    }
    static INLINE u32 scale(const Raw &raw, int half) { return field(raw.high, 3 * half, 3); }
};

// `low` has four indices, and then four times seven signs and s.
struct IQ2_XXS : Coded<IQ2_XXS, 2, 0, 0> {
    static constexpr int BYTES = 66;
    static INLINE Raw fields(const u8 *b, int r) { return {eight_bytes(b + 2 + 8 * r)}; }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        u32 signs = with_parity(field(raw.low.at[1], 7 * i, 7));
        return with_signs(IQ2_XXS_CODEBOOK[low_byte(raw, i)], signs);
    }
    static INLINE u32 scale(const Raw &raw, int) { return raw.low.at[1] >> 28; }
};

// `low` has four times a 9-bit index and seven signs.
struct IQ2_XS : Coded<IQ2_XS, 2, 0, 1> {
    static constexpr int BYTES = 74;
    static constexpr bool HAS_HALVES = true;
    static INLINE Raw fields(const u8 *b, int r) {
        return {eight_bytes(b + 2 + 8 * r), 0, b[66 + r]};
    }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        u32 bits = field(raw.low.at[i / 2], i % 2 * 16, 16);
        return with_signs(IQ2_XS_CODEBOOK[bits & 511], with_parity(bits >> 9));
    }
    static INLINE u32 scale(const Raw &raw, int half) { return field(raw.scales, 4 * half, 4); }
};

// `low` has four indices and then the signs; `scales`, the indices' tops and then the two s.
struct IQ2_S : Coded<IQ2_S, 2, 0, 2> {
    static constexpr int BYTES = 82;
    static constexpr bool HAS_HALVES = true;
    static INLINE Raw fields(const u8 *b, int r) {
        Words<2> low = {{four_bytes(b + 2 + 4 * r), four_bytes(b + 34 + 4 * r)}};
        return {low, 0, b[66 + r] | u32(b[74 + r]) << 8};
    }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        u32 index = low_byte(raw, i) | field(raw.scales, 2 * i, 2) << 8;
        return with_signs(IQ2_S_CODEBOOK[index], raw.low.at[1] >> 8 * i);
    }
    static INLINE u32 scale(const Raw &raw, int half) { return field(raw.scales, 8 + 4 * half, 4); }
};

// `high` has four times seven signs, and s.
struct IQ3_XXS : Coded<IQ3_XXS, 2, 4, 0> {
    static constexpr int BYTES = 98;
    static constexpr float UNIT = 0.25f;
    static INLINE Raw fields(const u8 *b, int r) {
        return {eight_bytes(b + 2 + 8 * r), four_bytes(b + 66 + 4 * r)};
    }
    static INLINE u32 four(const Raw &raw, int i) {
        return IQ3_XXS_CODEBOOK[low_byte(raw, i)].at[0];
    }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        Words<2> sizes = {{four(raw, 2 * i), four(raw, 2 * i + 1)}};
        return with_signs(sizes, with_parity(field(raw.high, 7 * i, 7)));
    }
    static INLINE u32 scale(const Raw &raw, int) { return raw.high >> 28; }
};

// `high` has the signs; `scales`, the indices' tops and then s.
struct IQ3_S : Coded<IQ3_S, 2, 4, 2> {
    static constexpr int BYTES = 110;
    static constexpr float UNIT = 1;
    static INLINE Raw fields(const u8 *b, int r) {
        u32 scales = b[66 + r] | field(b[106 + r / 2], r % 2 * 4, 4) << 8;
        return {eight_bytes(b + 2 + 8 * r), four_bytes(b + 74 + 4 * r), scales};
    }
    static INLINE u32 four(const Raw &raw, int i) {
        return IQ3_S_CODEBOOK[low_byte(raw, i) | field(raw.scales, i, 1) << 8].at[0];
    }
    static INLINE Words<2> eight(const Raw &raw, int i) {
        Words<2> sizes = {{four(raw, 2 * i), four(raw, 2 * i + 1)}};
        return with_signs(sizes, raw.high >> 8 * i);
    }
    static INLINE u32 scale(const Raw &raw, int) { return raw.scales >> 8; }
};

// NEON with the dot product extension. Tiles are sized for 32 registers.
#include <arm_neon.h>

DECLARE_VECTORS(16);
enum { PANEL_VECTORS = 4, INT_TOKENS = 4, FLOAT_TOKENS = 5, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vfloat vmax(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
INLINE vuint load_halves(const uint8_t *p) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
INLINE vfloat load_f16(const uint8_t *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }

INLINE vint load_bytes(const uint8_t *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four))));
}

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    return (vuint)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

// Unsigned weights of under 8 bits read the same as signed ones.
INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, int bits) { return sum; }

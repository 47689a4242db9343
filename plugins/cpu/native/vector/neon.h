// NEON with the dot product extension. Tiles are sized for 32 registers.
#include <arm_neon.h>

DECLARE_VECTORS(16);
enum { PANEL_VECTORS = 4, INT_TOKENS = 4, FLOAT_TOKENS = 5, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return vfmaq_f32(c, a, b); }
INLINE vfloat vmax(vfloat a, vfloat b) { return vmaxq_f32(a, b); }
INLINE vint vmax_int(vint a, vint b) { return vmaxq_s32(a, b); }
INLINE vuint load_halves(const uint8_t *p) { return vmovl_u16(vreinterpret_u16_u8(vld1_u8(p))); }
INLINE vfloat load_f16(const uint8_t *p) { return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(p))); }

INLINE void store_bytes(int8_t *p, vint x) {
    int8x8_t bytes = vmovn_s16(vcombine_s16(vmovn_s32(x), vmovn_s32(x)));
    memcpy(p, &bytes, LANES);
}

INLINE vint load_bytes(const uint8_t *p) {
    uint32_t four;
    memcpy(&four, p, sizeof four);
    return vmovl_s16(vget_low_s16(vmovl_s8((int8x8_t)vdup_n_u32(four))));
}

INLINE vuint load_spaced(const uint8_t *p, size_t step) { return (vuint)vld1q_u8(p); }

INLINE vuint zip(vuint a, vuint b, int half) { return half ? vzip2q_u32(a, b) : vzip1q_u32(a, b); }

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    return (vuint)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
}

INLINE vuint pick_bytes(vuint x, uint32_t picks) {
    return (vuint)vqtbl1q_u8((uint8x16_t)x,
                             (uint8x16_t)((vuint){0, 4, 8, 12} * 0x01010101 + picks));
}

// Unsigned weights of under 8 bits read the same as signed ones.
INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    return vdotq_s32(sum, (int8x16_t)w, (int8x16_t)x);
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, vint multiple, int bits) { return sum * multiple; }

// Without the barrier, GCC starts all of a tile's products before it adds any, and spills.
INLINE void add_to_total(vint *total, vint x) {
    *total += x;
#ifndef __clang__
    __asm__ volatile("" : "+w"(*total));
#endif
}

INLINE vint dot_pairs(vint sum, vuint a, vuint b) {
    int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
    return sum + vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}

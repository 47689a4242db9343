// SVE with the 8-bit matrix extension, where vectors have exactly 256 bits. Tiles are sized for 32
// registers.
#include <arm_sve.h>

DECLARE_VECTORS(32);
enum { PANEL_VECTORS = 4, INT_TOKENS = 4, FLOAT_TOKENS = 5, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

// Our vectors convert to the SVE types with the same elements, and Clang allows no cast for that.
INLINE svuint32_t to_sve(vuint x) { return x; }
INLINE vuint from_sve(svuint32_t x) { return x; }
#define AS(type, x) svreinterpret_##type(to_sve((vuint)(x)))
#define WORDS(x) from_sve(svreinterpret_u32(x))
#define ALL svptrue_b8()

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) {
    return svmla_f32_x(ALL, AS(f32, c), AS(f32, a), AS(f32, b));
}
INLINE vfloat vmax(vfloat a, vfloat b) { return svmax_f32_x(ALL, AS(f32, a), AS(f32, b)); }
INLINE vint vmax_int(vint a, vint b) { return svmax_s32_x(ALL, AS(s32, a), AS(s32, b)); }
INLINE void store_bytes(int8_t *p, vint x) { svst1b_s32(ALL, p, AS(s32, x)); }
INLINE vint load_bytes(const uint8_t *p) { return svld1sb_s32(ALL, (const int8_t *)p); }
INLINE vuint load_halves(const uint8_t *p) { return svld1uh_u32(ALL, (const uint16_t *)p); }
INLINE vfloat load_f16(const uint8_t *p) { return svcvt_f32_f16_x(ALL, AS(f16, load_halves(p))); }
INLINE svuint8_t load_twice(const void *p) { return svld1rq_u8(ALL, (const uint8_t *)p); }

INLINE vuint load_spaced(const uint8_t *p, size_t step) {
    return WORDS(svsel_u8(svptrue_pat_b8(SV_VL16), load_twice(p), load_twice(p + step)));
}

INLINE vuint zip_words(vuint a, vuint b, int half) {
    return WORDS(half ? svzip2(AS(u32, a), AS(u32, b)) : svzip1(AS(u32, a), AS(u32, b)));
}

INLINE vint zip_eights(vint a, vint b, int half) {
    return (vint)WORDS(half ? svzip2(AS(u64, a), AS(u64, b)) : svzip1(AS(u64, a), AS(u64, b)));
}

INLINE vint unzip_eights(vint a, vint b, int odd) {
    return (vint)WORDS(odd ? svuzp2(AS(u64, a), AS(u64, b)) : svuzp1(AS(u64, a), AS(u64, b)));
}

// SVE's own zip spans the whole vector, so the wanted eights are first moved to its front.
INLINE vuint zip(vuint a, vuint b, int half) {
    return zip_words((vuint)unzip_eights((vint)a, (vint)a, half),
                     (vuint)unzip_eights((vint)b, (vint)b, half), 0);
}

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    return WORDS(svtbl_u8(load_twice(table), AS(u8, indices)));
}

INLINE vuint pick_bytes(vuint x, uint32_t picks) {
    return WORDS(svtbl_u8(AS(u8, x), svreinterpret_u8(svindex_u32(picks, 0x04040404))));
}

// Unsigned weights of under 8 bits read the same as signed ones.
INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    return svdot_s32(AS(s32, sum), AS(s8, w), AS(s8, x));
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, vint multiple, int bits) { return sum * multiple; }

// As in neon.h.
INLINE void add_to_total(vint *total, vint x) {
    *total += x;
#ifndef __clang__
    __asm__ volatile("" : "+w"(*total));
#endif
}

INLINE vint low_half(vuint x) { return svexth_s32_x(ALL, AS(s32, x)); }

INLINE vint dot_pairs(vint sum, vuint a, vuint b) {
    return sum + low_half(a) * low_half(b) + ((vint)a >> 16) * ((vint)b >> 16);
}

#define HAS_DOT_SQUARES

INLINE vint dot_squares(vint sums, vuint x, vuint w) {
    return svmmla_s32(AS(s32, sums), AS(s8, x), AS(s8, w));
}

INLINE vuint load_two_eights(const int8_t *p, const int8_t *q, int half) {
    svuint64_t x = svreinterpret_u64(load_twice(p)), y = svreinterpret_u64(load_twice(q));
    return WORDS(half ? svtrn2(x, y) : svtrn1(x, y));
}

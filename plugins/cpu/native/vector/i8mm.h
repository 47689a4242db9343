// NEON with the 8-bit matrix extension, which kernels/paired_tile.c uses for batches.
#include "neon.h"

#define HAS_DOT_SQUARES

INLINE vint dot_squares(vint sums, vuint x, vuint w) {
    return vmmlaq_s32(sums, (int8x16_t)x, (int8x16_t)w);
}

INLINE vuint zip_words(vuint a, vuint b, int half) { return zip(a, b, half); }

INLINE vint zip_eights(vint a, vint b, int half) {
    int64x2_t x = (int64x2_t)a, y = (int64x2_t)b;
    return (vint)(half ? vzip2q_s64(x, y) : vzip1q_s64(x, y));
}

INLINE vint unzip_eights(vint a, vint b, int odd) { return zip_eights(a, b, odd); }

INLINE vuint load_two_eights(const int8_t *p, const int8_t *q, int half) {
    return (vuint)zip_eights((vint)vld1q_s8(p), (vint)vld1q_s8(q), half);
}

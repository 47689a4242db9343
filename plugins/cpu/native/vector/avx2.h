// AVX2 with FMA and F16C. Tiles are sized for 16 registers, and were measured on Zen 3.
#include "x86_256.h"

enum { PANEL_VECTORS = 2, INT_TOKENS = 4, FLOAT_TOKENS = 6, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

INLINE __m256i widen(__m256i pairs) { return _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)); }

// Narrow weights sum in 16 bits for as long as that is safe. Full bytes would saturate at once, so
// their signs move over to the activations, and each step is widened.
INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    __m256i weights = (__m256i)w, values = (__m256i)x;
    if (bits == 8) {
        __m256i sizes = _mm256_abs_epi8(weights);
        sum += (vint)widen(_mm256_maddubs_epi16(sizes, _mm256_sign_epi8(values, weights)));
    } else {
        sum = (vint)_mm256_add_epi16((__m256i)sum, _mm256_maddubs_epi16(weights, values));
    }
    // Without this, compilers reorder the sums into a tree, and spill.
    __asm__("" : "+x"(sum));
    return sum;
}

#define HAS_HALF_SUMS

INLINE int dot_run(int bits) { return bits < 8 ? 8 >> MAX(bits - 4, 0) : 8; }

INLINE vint dot_finish(vint sum, vint multiple, int bits) {
    if (bits == 8) return sum * multiple;
    vuint low_half_twice = (vuint){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101 + 0x01000100;
    __m256i twice = _mm256_shuffle_epi8((__m256i)multiple, (__m256i)low_half_twice);
    return (vint)_mm256_madd_epi16((__m256i)sum, twice);
}

INLINE void add_to_total(vint *total, vint x) { *total += x; }

INLINE vint dot_pairs(vint sum, vuint a, vuint b) {
    return sum + (vint)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

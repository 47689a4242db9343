// AVX2 with FMA and F16C. Tiles are sized for 16 registers, and were measured on Zen 3.
#include <immintrin.h>

DECLARE_VECTORS(32);
enum { PANEL_VECTORS = 2, INT_TOKENS = 4, FLOAT_TOKENS = 6, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm256_max_ps(a, b); }
INLINE vint vmax_int(vint a, vint b) { return (vint)_mm256_max_epi32((__m256i)a, (__m256i)b); }
INLINE void store_bytes(int8_t *p, vint x) {
    __m128i halves = _mm_packs_epi32(_mm256_castsi256_si128((__m256i)x),
                                     _mm256_extracti128_si256((__m256i)x, 1));
    _mm_storel_epi64((__m128i *)p, _mm_packs_epi16(halves, halves));
}
INLINE __m128i load_128(const void *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE vint load_bytes(const uint8_t *p) {
    return (vint)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)p));
}
INLINE vuint load_halves(const uint8_t *p) { return (vuint)_mm256_cvtepu16_epi32(load_128(p)); }
INLINE vfloat load_f16(const uint8_t *p) { return _mm256_cvtph_ps(load_128(p)); }

INLINE vuint load_spaced(const uint8_t *p, size_t step) {
    return (vuint)_mm256_inserti128_si256(_mm256_castsi128_si256(load_128(p)), load_128(p + step),
                                          1);
}

INLINE vuint zip(vuint a, vuint b, int half) {
    __m256i x = (__m256i)a, y = (__m256i)b;
    return (vuint)(half ? _mm256_unpackhi_epi32(x, y) : _mm256_unpacklo_epi32(x, y));
}

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    __m256i both_halves = _mm256_broadcastsi128_si256(load_128(table));
    return (vuint)_mm256_shuffle_epi8(both_halves, (__m256i)indices);
}

INLINE vuint pick_bytes(vuint x, uint32_t picks) {
    vuint lanes = (vuint){0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
    return (vuint)_mm256_shuffle_epi8((__m256i)x, (__m256i)(lanes + picks));
}

// Broadcasts and blends take two thirds of the time of gathers or inserts, on Zen 5.
INLINE __m256 four_eights(const double *table, const uint16_t *at) {
    __m256d low =
        _mm256_blend_pd(_mm256_broadcast_sd(table + at[0]), _mm256_broadcast_sd(table + at[2]), 2);
    __m256d high =
        _mm256_blend_pd(_mm256_broadcast_sd(table + at[8]), _mm256_broadcast_sd(table + at[10]), 8);
    return (__m256)_mm256_blend_pd(low, high, 12);
}

#define HAS_LOOKUP_EIGHTS
INLINE void lookup_eights(const void *table, const uint16_t *indices, vuint found[2]) {
    __m256 first = four_eights(table, indices), second = four_eights(table, indices + 4);
    found[0] = (vuint)_mm256_shuffle_ps(first, second, 0x88);
    found[1] = (vuint)_mm256_shuffle_ps(first, second, 0xdd);
}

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

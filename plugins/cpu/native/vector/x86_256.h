// What the two sets of 256 bits share: all of AVX2, FMA and F16C but the integer products.
#include <immintrin.h>

DECLARE_VECTORS(32);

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

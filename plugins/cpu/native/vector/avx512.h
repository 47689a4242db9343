// AVX-512 with VNNI. Tiles are sized for 32 registers.
#ifdef GGPLUG_SIMDE
#include "avx512_simde.h"
#else
#include <immintrin.h>
#endif

DECLARE_VECTORS(64);
enum { PANEL_VECTORS = 2, INT_TOKENS = 6, FLOAT_TOKENS = 8, NARROW_TOKENS = 8, BYTE_BIAS = 128 };

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vfloat vmax(vfloat a, vfloat b) { return _mm512_max_ps(a, b); }
INLINE vint vmax_int(vint a, vint b) { return (vint)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE void store_bytes(int8_t *p, vint x) {
    _mm_storeu_si128((__m128i *)p, _mm512_cvtsepi32_epi8((__m512i)x));
}
INLINE __m128i load_128(const void *p) { return _mm_loadu_si128((const __m128i *)p); }
INLINE __m256i load_256(const void *p) { return _mm256_loadu_si256((const __m256i *)p); }
INLINE vint load_bytes(const uint8_t *p) { return (vint)_mm512_cvtepi8_epi32(load_128(p)); }
INLINE vuint load_halves(const uint8_t *p) { return (vuint)_mm512_cvtepu16_epi32(load_256(p)); }
INLINE vfloat load_f16(const uint8_t *p) { return _mm512_cvtph_ps(load_256(p)); }

INLINE vuint load_spaced(const uint8_t *p, size_t step) {
    __m512i x = _mm512_castsi128_si512(load_128(p));
    x = _mm512_inserti32x4(x, load_128(p + step), 1);
    x = _mm512_inserti32x4(x, load_128(p + 2 * step), 2);
    return (vuint)_mm512_inserti32x4(x, load_128(p + 3 * step), 3);
}

INLINE vuint zip(vuint a, vuint b, int half) {
    __m512i x = (__m512i)a, y = (__m512i)b;
    return (vuint)(half ? _mm512_unpackhi_epi32(x, y) : _mm512_unpacklo_epi32(x, y));
}

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    __m512i all_quarters = _mm512_broadcast_i32x4(load_128(table));
    return (vuint)_mm512_shuffle_epi8(all_quarters, (__m512i)indices);
}

INLINE vuint pick_bytes(vuint x, uint32_t picks) {
    vuint lanes = (vuint){0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12, 0, 4, 8, 12} * 0x01010101;
    return (vuint)_mm512_shuffle_epi8((__m512i)x, (__m512i)(lanes + picks));
}

// A permutation looks among 64 entries, and each further bit of the index halves the candidates.
#ifndef GGPLUG_SIMDE
#define HAS_LOOKUP_HALVES
INLINE vuint lookup_halves(const uint16_t *table, int bits, vuint indices) {
    __m512i at = (__m512i)indices, waiting[6] = {0};
    UNROLL
    for (int part = 0; part < 1 << (bits - 6); part++) {
        const uint16_t *entries = table + 64 * part;
        __m512i found = _mm512_permutex2var_epi16(_mm512_loadu_si512(entries), at,
                                                  _mm512_loadu_si512(entries + 32));
        int levels = __builtin_ctz(part + 1);
        UNROLL
        for (int level = 0; level < 5; level++) {
            __mmask32 is_later = _mm512_test_epi16_mask(at, _mm512_set1_epi16(64 << level));
            if (level < levels) found = _mm512_mask_blend_epi16(is_later, waiting[level], found);
        }
        waiting[levels] = found;
    }
    return (vuint)waiting[bits - 6];
}
#endif

// With the intrinsics, GCC copies a sum around every instruction, which halves the rate. It also
// puts additions off, and spills, and on Zen 5 a store costs as much as two multiplications.
#ifdef GGPLUG_SIMDE
#define ADD_PRODUCTS(name, sum, a, b)                                                              \
    sum = (vint)_mm512_##name##_epi32((__m512i)sum, (__m512i)a, (__m512i)b)
#define ADD_NOW(sum, a) sum += a
#else
#define ADD_PRODUCTS(name, sum, a, b) __asm__("vp" #name " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define ADD_NOW(sum, a) __asm__ volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(a))
#endif

INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    ADD_PRODUCTS(dpbusd, sum, w, x);
    return sum;
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, vint multiple, int bits) { return sum * multiple; }
INLINE void add_to_total(vint *total, vint x) { ADD_NOW(*total, x); }

INLINE vint dot_pairs(vint sum, vuint a, vuint b) {
    ADD_PRODUCTS(dpwssd, sum, a, b);
    return sum;
}

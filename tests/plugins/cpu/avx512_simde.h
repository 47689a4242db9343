// Stands in for <immintrin.h> in the AVX-512 kernels, so that they run on an AVX2 processor.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512.h>
#include <simde/x86/avx512/dpbusd.h>

#define __m512i simde__m512i
#define _mm512_broadcast_i32x4 simde_mm512_broadcast_i32x4
#define _mm512_dpbusd_epi32 simde_mm512_dpbusd_epi32
#define _mm512_dpwssd_epi32(sum, a, b) simde_mm512_add_epi32(sum, simde_mm512_madd_epi16(a, b))
#define _mm512_cvtsepi32_epi8 simde_mm512_cvtsepi32_epi8
#define _mm512_castsi128_si512 simde_mm512_castsi128_si512
#undef _mm512_inserti32x4
#define _mm512_inserti32x4 simde_mm512_inserti32x4
#define _mm512_unpackhi_epi32 simde_mm512_unpackhi_epi32
#define _mm512_unpacklo_epi32 simde_mm512_unpacklo_epi32
#define _mm512_max_epi32 simde_mm512_max_epi32
#define _mm512_fmadd_ps simde_mm512_fmadd_ps
#define _mm512_max_ps simde_mm512_max_ps
#define _mm512_shuffle_epi8 simde_mm512_shuffle_epi8

// Debian's SIMDe lacks these, which are their AVX2 forms on each half.
#define JOINED(type, half_type, low, high)                                                         \
    ((union {                                                                                      \
         half_type halves[2];                                                                      \
         type whole;                                                                               \
     }){{low, high}}                                                                               \
         .whole)
#define ON_HALVES(type, half_type, convert, x)                                                     \
    JOINED(type, half_type, convert(_mm256_castsi256_si128(x)),                                    \
           convert(_mm256_extracti128_si256(x, 1)))
#define _mm512_cvtepu16_epi32(x) ON_HALVES(simde__m512i, __m256i, _mm256_cvtepu16_epi32, x)
#define _mm512_cvtph_ps(x) ON_HALVES(simde__m512, __m256, _mm256_cvtph_ps, x)
#define _mm512_cvtepi8_epi32(x)                                                                    \
    JOINED(simde__m512i, __m256i, _mm256_cvtepi8_epi32(x),                                         \
           _mm256_cvtepi8_epi32(_mm_srli_si128(x, 8)))

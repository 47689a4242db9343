// The vector layer. Arithmetic, shifts and comparisons are the compiler's own vector operators.
// An instruction set's header adds its tuning numbers and the few operations that have none:
//
//   LANES           32-bit lanes in a vector
//   PANEL_VECTORS   vectors across a register tile; a panel has that many × LANES rows
//   INT_TOKENS      tokens down a register tile of integer dot products
//   FLOAT_TOKENS    the same for floats
//   NARROW_TOKENS   the same for a cache of under 8 bits, whose unpacking takes registers
//   BYTE_BIAS       what dot_step needs added to a signed 8-bit weight
//
//   vfma(a, b, c)              a × b + c
//   vmax(a, b)                 either one, if one is NaN
//   vmax_int(a, b)             the larger integer
//   store_bytes(p, x)          LANES integers that each fit a signed byte, narrowed
//   load_bytes(p)              LANES signed bytes, widened
//   load_halves(p)             LANES 16-bit integers, widened
//   load_f16(p)                LANES half floats, widened
//   load_spaced(p, step)       16 bytes from p, then 16 from p + step, and so on
//   zip(a, b, half)            in each four lanes, a's and b's by turns: their first two, or last
//   lookup_bytes(table, i)     table[i] for every byte of i, each below 16
//   lookup_halves(table, n, i) the same for 16-bit halves of n bits, if HAS_LOOKUP_HALVES
//   pick_bytes(x, picks)       in each lane, the bytes that those of the constant `picks` number
//   dot_step(sum, w, x, bits)  adds the four products of each lane's bytes, for signed x and for w
//                              of that many bits, unsigned if they are under 8
//   dot_run(bits)              how many steps a sum can take, starting from 0. With HAS_HALF_SUMS,
//                              each two bytes of a lane sum in 16 bits of their own, which wrap
//   dot_finish(sum, m, bits)   that sum as an int32 per lane, times an m of up to 16 bits
//   add_to_total(p, x)         *p += x, for a total that lives through a whole long block
//   dot_pairs(sum, a, b)       adds the two products of each lane's signed 16-bit halves
#pragma once

#include <float.h>
#include <math.h>
#include <string.h>

#include "../pool.h"

#define INLINE static inline __attribute__((always_inline))
#define NOINLINE static __attribute__((noinline))
#define ROLLED _Pragma("GCC unroll 1")
#if defined(GGPLUG_ROLLED) // Instrumented builds would take many minutes to compile.
#define UNROLL
#elif defined(__clang__)
#define UNROLL _Pragma("clang loop unroll(full)")
#else
#define UNROLL _Pragma("GCC unroll 32")
#endif

#define DECLARE_VECTORS(bytes)                                                                     \
    typedef float vfloat __attribute__((vector_size(bytes)));                                      \
    typedef int32_t vint __attribute__((vector_size(bytes)));                                      \
    typedef uint32_t vuint __attribute__((vector_size(bytes)));                                    \
    typedef uint16_t vhalves __attribute__((vector_size(bytes / 2)));                              \
    enum { LANES = bytes / 4 }

#include ISA_HEADER

enum { PANEL_ROWS = PANEL_VECTORS * LANES };

// Subtracting zero keeps every value, -0 too, so this compiles to a plain broadcast.
INLINE vfloat vsplat(float x) { return x - (vfloat){0}; }
INLINE vfloat to_floats(vint x) { return __builtin_convertvector(x, vfloat); }

INLINE vfloat vselect(vint mask, vfloat yes, vfloat no) {
    return (vfloat)((mask & (vint)yes) | (~mask & (vint)no));
}

INLINE vfloat load(const void *p) {
    vfloat x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE void store(void *p, vfloat x) { memcpy(p, &x, sizeof x); }

// Loads the first `count` lanes, or all if there are fewer, and makes the rest zero.
INLINE vfloat load_some(const float *p, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return load(p);
    float some[LANES] = {0};
    return load(memcpy(some, p, count * sizeof *p));
}

INLINE void store_some(float *p, vfloat x, int64_t count) {
    if (__builtin_expect(count >= LANES, 1)) return store(p, x);
    float all[LANES];
    store(all, x);
    memcpy(p, all, count * sizeof *p);
}

INLINE vuint broadcast_word(const void *p) {
    uint32_t bits;
    memcpy(&bits, p, sizeof bits);
    return (vuint){0} + bits;
}

// Lane i gets entry `indices[2i]`.
INLINE vuint lookup_words(const uint32_t *table, const uint16_t *indices) {
    uint32_t found[LANES];
    UNROLL
    for (int i = 0; i < LANES; i++) found[i] = table[indices[2 * i]];
    return (vuint)load(found);
}

// The same pointer, of which the compiler knows nothing.
INLINE const void *opaque(const void *p) {
    __asm__ volatile("" : "+r"(p));
    return p;
}

// Compilers make one shuffle of this.
INLINE vfloat swap_lanes(vfloat x, int distance) {
    vfloat swapped = x;
    UNROLL
    for (int i = 0; i < LANES; i++) swapped[i] = x[i ^ distance];
    return swapped;
}

// Swaps the blocks off the diagonal, at each size of block.
INLINE void transpose(vfloat square[LANES]) {
    UNROLL
    for (int level = 0; 1 << level < LANES; level++) {
        int distance = 1 << level;
        vint is_right = {0};
        UNROLL
        for (int lane = 0; lane < LANES; lane++) is_right[lane] = lane & distance ? -1 : 0;
        UNROLL
        for (int i = 0; i < LANES; i++) {
            if (i & distance) continue;
            vfloat upper = square[i], lower = square[i + distance];
            square[i] = vselect(is_right, swap_lanes(lower, distance), upper);
            square[i + distance] = vselect(is_right, lower, swap_lanes(upper, distance));
        }
    }
}

INLINE float sum_lanes(vfloat x) {
    UNROLL
    for (int level = 1; 1 << level <= LANES; level++) x += swap_lanes(x, LANES >> level);
    return x[0];
}

INLINE float max_lanes(vfloat x) {
    UNROLL
    for (int level = 1; 1 << level <= LANES; level++) x = vmax(x, swap_lanes(x, LANES >> level));
    return x[0];
}

// Adding this to a small float rounds it to an integer, which the low bits then hold.
static const float ROUNDER = 0x1.8p23f;

static const float LOG2_E = 0x1.715476p0f;

// 2^x for x ≤ 0, to 2e-7. Gives exactly 0 far below, and NaN for NaN.
INLINE vfloat vexp2(vfloat x) {
    // The sum's low bits hold the power's exponent, with its bias.
    vfloat rounded = x + (ROUNDER + 127), rest = x - (rounded - (ROUNDER + 127));
    const float minimax[] = {0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f, 1};
    vfloat series = vsplat(0.00132647273f);
    UNROLL
    for (int i = 0; i < 5; i++) series = vfma(series, rest, vsplat(minimax[i]));
    return vselect(x < -115.f, vsplat(0), series * (vfloat)((vuint)rounded << 23));
}

INLINE vfloat vexp(vfloat x) { return vexp2(x * LOG2_E); }

INLINE vfloat minus_size(vfloat x) { return (vfloat)((vuint)x | 0x80000000u); }

INLINE vfloat vsigmoid(vfloat x) {
    vfloat decay = vexp(minus_size(x));
    return vselect(x < 0.f, decay, vsplat(1)) / (1 + decay);
}

// Near zero the quotient would cancel, so a series takes over.
INLINE vfloat vtanh(vfloat x) {
    vfloat decay = vexp(2 * minus_size(x)), size = (1 - decay) / (1 + decay), square = x * x;
    vfloat series = x * (1 + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
    return vselect(square < 0.05f, series, vselect(x < 0.f, -size, size));
}

// Rounds to half floats, to nearest even.
INLINE vhalves to_f16(vfloat x) {
    vint size = (vint)x & 0x7fffffff;
    vuint normal = ((vuint)size - (112 << 23) + 0xfff + ((vuint)size >> 13 & 1)) >> 13;
    vuint subnormal = (vuint)((vfloat)size + 0.5f) - (vuint)vsplat(0.5f);
    vint too_large = 0x7c00 | ((size > 0x7f800000) & 0x200);
    vfloat bits = vselect(size < 113 << 23, (vfloat)subnormal, (vfloat)normal);
    bits = vselect(size >= 143 << 23, (vfloat)too_large, bits);
    return __builtin_convertvector((vuint)bits | ((vuint)x >> 16 & 0x8000), vhalves);
}

INLINE vhalves to_bf16(vfloat x) {
    vuint bits = (vuint)x, nearest = bits + 0x7fff + (bits >> 16 & 1);
    return __builtin_convertvector((vuint)vselect(x == x, (vfloat)nearest, vsplat(NAN)) >> 16,
                                   vhalves);
}

INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Expands to `case 1: CALL(1)` and so on up to `most`, so that each count gets unrolled code.
#define SWITCH_COUNT(count, most, CALL)                                                            \
    switch (count) {                                                                               \
        COUNT_CASE(1, most, CALL) COUNT_CASE(2, most, CALL) COUNT_CASE(3, most, CALL);             \
        COUNT_CASE(4, most, CALL) COUNT_CASE(5, most, CALL) COUNT_CASE(6, most, CALL);             \
        COUNT_CASE(7, most, CALL) COUNT_CASE(8, most, CALL);                                       \
    }
#define COUNT_CASE(n, most, CALL)                                                                  \
    case n:                                                                                        \
        if (n <= most) CALL(MIN(n, most));                                                         \
        break;

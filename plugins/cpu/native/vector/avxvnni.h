// AVX2 with the dot products of AVX-VNNI. Tiles are sized for 16 registers.
#include "x86_256.h"

enum { PANEL_VECTORS = 2, INT_TOKENS = 6, FLOAT_TOKENS = 6, NARROW_TOKENS = 4, BYTE_BIAS = 128 };

// Assembly, for the reason that avx512.h gives. Without {vex}, it would be encoded for AVX-512.
#define ADD_PRODUCTS(name, sum, a, b)                                                              \
    __asm__("%{vex%} vp" #name " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))

INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    ADD_PRODUCTS(dpbusd, sum, w, x);
    return sum;
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, vint multiple, int bits) { return sum * multiple; }
INLINE void add_to_total(vint *total, vint x) { *total += x; }

INLINE vint dot_pairs(vint sum, vuint a, vuint b) {
    ADD_PRODUCTS(dpwssd, sum, a, b);
    return sum;
}

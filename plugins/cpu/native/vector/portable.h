// Any processor: 128-bit vectors that the compiler lowers as it can. Not tuned.

// Forced unrolling would triple the time to compile, and gain nothing.
#undef UNROLL
#define UNROLL

DECLARE_VECTORS(16);
enum { PANEL_VECTORS = 2, INT_TOKENS = 4, FLOAT_TOKENS = 4, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

typedef int16_t vshort __attribute__((vector_size(16)));
typedef uint16_t vushort __attribute__((vector_size(16)));
typedef uint8_t vbytes __attribute__((vector_size(16)));

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return a * b + c; }

INLINE vfloat vmax(vfloat a, vfloat b) {
    return (vfloat)(((a > b) & (vint)a) | (~(a > b) & (vint)b));
}

INLINE vint vmax_int(vint a, vint b) { return ((a > b) & a) | (~(a > b) & b); }

INLINE void store_bytes(int8_t *p, vint x) {
    for (int i = 0; i < LANES; i++) p[i] = x[i];
}

INLINE vint load_bytes(const uint8_t *p) {
    return (vint){(int8_t)p[0], (int8_t)p[1], (int8_t)p[2], (int8_t)p[3]};
}

INLINE vuint load_halves(const uint8_t *p) {
    vhalves halves;
    memcpy(&halves, p, sizeof halves);
    return __builtin_convertvector(halves, vuint);
}

INLINE vfloat load_f16(const uint8_t *p) {
    vuint halves = load_halves(p), size = (halves & 0x7fff) << 13;
    // Subnormals go through integers, because arithmetic on subnormal floats is slow.
    vfloat small = __builtin_convertvector((vint)size, vfloat) * 0x1p-37f;
    vuint is_small = (vuint)((vint)size < 1 << 23), is_special = (vuint)((vint)size >= 31 << 23);
    vuint large = (size + (112 << 23)) | (is_special & 0x7f800000);
    return (vfloat)((is_small & (vuint)small) | (~is_small & large) | (halves >> 15 << 31));
}

INLINE vuint load_spaced(const uint8_t *p, size_t step) {
    vuint x;
    memcpy(&x, p, sizeof x);
    return x;
}

INLINE vuint zip(vuint a, vuint b, int half) {
    return (vuint){a[2 * half], b[2 * half], a[2 * half + 1], b[2 * half + 1]};
}

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    vbytes bytes = (vbytes)indices;
    for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
    return (vuint)bytes;
}

INLINE vuint pick_bytes(vuint x, uint32_t picks) {
    vuint picked = {0};
    for (int i = 0; i < 32; i += 8) picked |= (x >> (picks >> i & 3) * 8 & 255) << i;
    return picked;
}

INLINE vint low_half(vuint x) { return (vint)(x << 16) >> 16; }
INLINE vshort even_bytes(vuint x) { return (vshort)((vushort)x << 8) >> 8; }

INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    // Two products fit in 16 bits, since activations stop at ±127.
    vushort evens = (vushort)(even_bytes(w) * even_bytes(x));
    vint pairs = (vint)(evens + (vushort)(((vshort)w >> 8) * ((vshort)x >> 8)));
    return sum + low_half((vuint)pairs) + (pairs >> 16);
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, vint multiple, int bits) { return sum * multiple; }
INLINE void add_to_total(vint *total, vint x) { *total += x; }

INLINE vint dot_pairs(vint sum, vuint a, vuint b) {
    return sum + low_half(a) * low_half(b) + ((vint)a >> 16) * ((vint)b >> 16);
}

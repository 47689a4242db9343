// Any processor: 128-bit vectors that the compiler lowers as it can. Not tuned.
DECLARE_VECTORS(16);
enum { PANEL_VECTORS = 2, INT_TOKENS = 3, FLOAT_TOKENS = 4, NARROW_TOKENS = 4, BYTE_BIAS = 0 };

typedef int16_t vshort __attribute__((vector_size(16)));
typedef uint16_t vushort __attribute__((vector_size(16)));
typedef uint8_t vbytes __attribute__((vector_size(16)));

INLINE vfloat vfma(vfloat a, vfloat b, vfloat c) { return a * b + c; }

INLINE vfloat vmax(vfloat a, vfloat b) {
    return (vfloat)(((a > b) & (vint)a) | (~(a > b) & (vint)b));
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

INLINE vuint lookup_bytes(const int8_t table[16], vuint indices) {
    vbytes bytes = (vbytes)indices;
    for (int i = 0; i < 16; i++) bytes[i] = table[bytes[i]];
    return (vuint)bytes;
}

INLINE vshort even_bytes(vuint x) { return (vshort)((vushort)x << 8) >> 8; }

INLINE vint dot_step(vint sum, vuint w, vuint x, int bits) {
    // Two products fit in 16 bits, since activations stop at ±127.
    vushort evens = (vushort)(even_bytes(w) * even_bytes(x));
    vint pairs = (vint)(evens + (vushort)(((vshort)w >> 8) * ((vshort)x >> 8)));
    return sum + ((vint)((vuint)pairs << 16) >> 16) + (pairs >> 16);
}

INLINE int dot_run(int bits) { return 8; }
INLINE vint dot_finish(vint sum, int bits) { return sum; }

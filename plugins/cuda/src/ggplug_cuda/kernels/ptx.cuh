// Every line of PTX that the kernels use. No CUDA header is included, so none has to be installed.
#pragma once

#define INLINE __device__ __forceinline__
#define TABLE [[maybe_unused]] static __device__ const
#define PRAGMA(text) _Pragma(#text)
#define UNROLL PRAGMA(unroll)
#define UNROLL_BY(count) PRAGMA(unroll count)
#define ROLLED UNROLL_BY(1)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

template <class T> INLINE T *dynamic_shared() {
    extern __shared__ __align__(1024) u8 dynamic_bytes[];
    return reinterpret_cast<T *>(dynamic_bytes);
}

INLINE u32 in_shared(const void *address) { return __cvta_generic_to_shared(address); }

// Of the low 16 bits.
INLINE float from_half(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(u16(bits)));
    return value;
}

INLINE u32 to_halves(float low, float high) {
    u32 bits;
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(low), "f"(high));
#else
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(bits)
        : "f"(low), "f"(high));
#endif
    return bits;
}

INLINE u32 subtract_halves(u32 a, u32 b) {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

// Weaker than __threadfence, and enough to hand data over with an atomic.
INLINE void fence() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }

INLINE void prefetch(const void *global) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Four 8 × 8 matrices of 16-bit values. Lane 8i + r names row r of matrix i, and lane 4g + t gets
// row g, columns 2t and 2t + 1, of each.
INLINE void load_matrices(u32 (&m)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(in_shared(row))
                 : "memory");
}

INLINE void load_transposed_matrices(u32 (&m)[4], const void *row) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(in_shared(row))
                 : "memory");
}

// One 8 × 8 matrix, in which lane 4g + t has row g, columns 2t and 2t + 1.
INLINE u32 transposed(u32 m) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(m));
    return m;
}

INLINE void mma_f16_16x8x8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

INLINE void mma_s8_8x8x16(int &c0, int &c1, u32 a, u32 b) {
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
                 : "+r"(c0), "+r"(c1)
                 : "r"(a), "r"(b));
}

#if __CUDA_ARCH__ >= 800
INLINE void mma_f16_16x8x16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

INLINE void mma_s8_16x8x16(int (&c)[4], u32 a0, u32 a1, u32 b) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a0), "r"(a1), "r"(b));
}

INLINE void mma_s8_16x8x32(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    asm volatile("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Writes 16 bytes: the first `bytes` from `global`, and then zeros.
INLINE void cp_async(void *shared, const void *global, int bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(in_shared(shared)),
                 "l"(__cvta_generic_to_global(global)), "r"(bytes)
                 : "memory");
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int PENDING> INLINE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
#endif

#if __CUDA_ARCH__ >= 900
INLINE void griddep_launch() { asm volatile("griddepcontrol.launch_dependents;"); }
INLINE void griddep_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// The address and the size are multiples of 16.
INLINE void prefetch_bulk(const void *global, u32 bytes) {
    asm volatile(
        "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(global)),
        "r"(bytes));
}

// A signal in shared memory, whose phase flips each time that a bulk copy has arrived.
INLINE void init_signal(u64 *signal) {
    asm volatile(
        "mbarrier.init.shared.b64 [%0], 1; fence.proxy.async.shared::cta;" ::"r"(in_shared(signal))
        : "memory");
}

// With shared::cluster, sm_120 calls into the driver, which then keeps gigabytes for the call.
INLINE void copy_bulk(void *shared, const void *global, u32 bytes, u64 *signal) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared.b64 _, [%3], %2;"
        "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(
            in_shared(shared)),
        "l"(__cvta_generic_to_global(global)), "r"(bytes), "r"(in_shared(signal))
        : "memory");
}

// For the copy of that number, from 0.
INLINE void await_signal(u64 *signal, u32 copy) {
    asm volatile("{.reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1;"
                 "@!done bra again;}" ::"r"(in_shared(signal)),
                 "r"(copy % 2)
                 : "memory");
}
#endif

// Hopper's products, which four warps start together and which run on while they do other work.
// Each warp's a and c are as for mma, with a c[n] for each 8 columns of b.
#if __CUDA_ARCH__ == 900
// b's columns are 128 bytes apart, and chunk i of column n is in place i ^ n % 8.
INLINE u64 wgmma_columns(const void *shared) {
    return in_shared(shared) / 16 % 16384 | 1 << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS(n) "+f"(c[n][0]), "+f"(c[n][1]), "+f"(c[n][2]), "+f"(c[n][3])

INLINE void wgmma_32(float (*c)[4], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n32k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, "
                 "{%16, %17, %18, %19}, %20, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

INLINE void wgmma_64(float (*c)[4], const u32 (&a)[4], u64 b) {
    asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 "
                 "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, "
                 "%17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
                 "{%32, %33, %34, %35}, %36, 1, 1, 1, 0;"
                 : SUMS(0), SUMS(1), SUMS(2), SUMS(3), SUMS(4), SUMS(5), SUMS(6), SUMS(7)
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

INLINE void wgmma_begin() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING> INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a register's uses across wgmma's fences.
INLINE void pin(float &value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin(u32 &value) { asm volatile("" : "+r"(value)::"memory"); }
#endif

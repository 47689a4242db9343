// Takes the place of the plugin's ptx.cuh, so that a host compiler can build the shipped kernels.
//
// It stands in for:
// - threads, which are fibers that run one at a time, and blocks, which run one after another;
// - __syncthreads, __syncwarp, fence, shuffles, ballots and atomicAdd;
// - static and dynamic shared memory;
// - dp4a, byte_perm, the f16 conversions and the math functions, which are exact here;
// - ldmatrix and each mma shape, whose layouts test_fragments.py compares with CUTLASS's;
// - movmatrix, and cp.async and wgmma, which land at the wait;
// - prefetch, nanosleep and griddepcontrol, which do nothing.
//
// It stops at: a misaligned access; one past the end of an allocation or of dynamic shared memory;
// a launch past its bounds or with parameters of the wrong size; a warp whose lanes disagree on a
// collective; a launch whose first block never waits for inputs. Shared memory starts as NaN, and
// every other launch runs its threads and blocks backwards, so most missing barriers give wrong
// results.
//
// With --shim-races it also looks for races, as races.cpp describes. It times nothing, and it
// cannot show that a card agrees with it.
#pragma once

#define INLINE inline
#define TABLE static const
#define UNROLL
#define UNROLL_BY(count)
#define ROLLED
#define __global__ __attribute__((visibility("default")))
#define __launch_bounds__(...)
#define __grid_constant__
#define __shared__ __attribute__((section("shim_shared"))) static

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;

enum class Collective {
    WARP,
    EXCHANGE,
    LOAD,
    LOAD_TRANSPOSED,
    F16_K8,
    F16_K16,
    S8_M8,
    S8_K16,
    S8_K32
};

// What a lane brings to a collective. The result replaces `c`, or fills `a`.
struct Operands {
    u32 a[4], b[2];
    void *c;
    const void *row;
};

struct Index {
    u32 x;
};

struct Shim {
    Index thread, block, threads, blocks;
    u8 *dynamic_shared;
    Operands operands[32];
    u32 exchanged[32];
};

struct Kernel {
    void (*call)(void *const *parameters);
    int parameter_count;
    const int *parameter_sizes;
    int max_threads, waits;
    u8 *shared_start, *shared_end;
};

#pragma GCC visibility push(default)
extern Shim shim;
void shim_collective(Collective kind);
void shim_barrier();
void shim_start_copy(void *shared, const void *global, int bytes);
void shim_commit_copies();
void shim_land_copies(int pending);
void shim_start_product(float (*c)[4], int columns, const u32 *a, u64 b);
void shim_commit_products();
void shim_land_products(int pending);
void shim_note_wait();
void shim_fence();
int shim_atomic_add(int *at, int value);
extern "C" void __tsan_read_range(void *at, u64 nbytes), __tsan_write_range(void *at, u64 nbytes);
#pragma GCC visibility pop

#define threadIdx shim.thread
#define blockIdx shim.block
#define blockDim shim.threads
#define gridDim shim.blocks

template <class To, class From> inline To same_bits(From value) {
    return __builtin_bit_cast(To, value);
}
template <class T> inline T *dynamic_shared() { return reinterpret_cast<T *>(shim.dynamic_shared); }
inline Operands &own_operands() { return shim.operands[threadIdx.x % 32]; }

inline void __syncthreads() { shim_barrier(); }
inline void __syncwarp() { shim_collective(Collective::WARP); }
inline void fence() { shim_fence(); }
inline void __nanosleep(u32) {}
__attribute__((no_sanitize_thread)) inline void prefetch(const void *global) {
    (void)*static_cast<const volatile u8 *>(global);
}

// An access that the runtime makes for a thread, where the sanitizer does not see it.
inline void note(void (*hook)(void *, u64), const void *at, int nbytes) {
#ifdef __SANITIZE_THREAD__
    hook(const_cast<void *>(at), nbytes);
#endif
}

template <class T> inline T __shfl_xor_sync(u32, T value, int mask) {
    own_operands().b[0] = same_bits<u32>(value);
    shim_collective(Collective::EXCHANGE);
    return same_bits<T>(shim.exchanged[threadIdx.x % 32 ^ mask]);
}

inline int __shfl_sync(u32 lanes, int value, int lane) {
    return __shfl_xor_sync(lanes, value, threadIdx.x % 32 ^ lane);
}

inline u32 __ballot_sync(u32, bool vote) {
    u32 votes = __shfl_xor_sync(0, u32(vote), 0) * 0;
    for (int lane = 0; lane < 32; lane++) votes |= shim.exchanged[lane] << lane;
    return votes;
}

inline int atomicAdd(int *at, int value) { return shim_atomic_add(at, value); }

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline float min(float a, float b) { return a < b || b != b ? a : b; }
inline float max(float a, float b) { return a > b || b != b ? a : b; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline int __ffsll(u64 bits) { return __builtin_ffsll(bits); }
inline float __uint_as_float(u32 bits) { return same_bits<float>(bits); }
inline u32 __float_as_uint(float value) { return same_bits<u32>(value); }
inline int __float2int_rn(float x) { return x != x ? 0 : int(__builtin_rintf(x)); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
#define erfcf __builtin_erfcf
#define expf __builtin_expf
#define exp2f __builtin_exp2f
#define logf __builtin_logf
#define log1pf __builtin_log1pf
#define tanhf __builtin_tanhf
#define fmaf __builtin_fmaf
#define fabsf __builtin_fabsf
#define rintf __builtin_rintf
#define rint __builtin_rint

inline void sincospif(float x, float *sin, float *cos) {
    *sin = __builtin_sin(3.141592653589793 * x);
    *cos = __builtin_cos(3.141592653589793 * x);
}

inline int __dp4a(int a, int b, int c) {
    using s8 = signed char;
    return c + s8(a) * s8(b) + s8(a >> 8) * s8(b >> 8) + s8(a >> 16) * s8(b >> 16) +
           (a >> 24) * (b >> 24);
}

inline int __popc(u32 x) { return __builtin_popcount(x); }

inline u32 __byte_perm(u32 x, u32 y, u32 selector) {
    u64 bytes = u64(y) << 32 | x;
    auto pick = [&](int i) { return u32(bytes >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
    return pick(0) | pick(1) | pick(2) | pick(3);
}

inline float from_half(u32 bits) { return same_bits<_Float16>(u16(bits)); }

inline u32 to_halves(float low, float high) {
    return same_bits<u16>(_Float16(low)) | u32(same_bits<u16>(_Float16(high))) << 16;
}

inline u32 subtract_halves(u32 a, u32 b) {
    return to_halves(from_half(a) - from_half(b), from_half(a >> 16) - from_half(b >> 16));
}

inline u32 multiply_add_halves(u32 a, u32 b, u32 c) {
    auto one = [&](int i) { return from_half(a >> i) * from_half(b >> i) + from_half(c >> i); };
    return to_halves(one(0), one(16));
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline u32 transposed(u32 m) {
    __shfl_xor_sync(0, m, 0);
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    auto at = [&](int row) { return shim.exchanged[4 * row + g / 2] >> g % 2 * 16 & 0xFFFF; };
    return at(2 * t) | at(2 * t + 1) << 16;
}

inline void collective(Collective kind, const Operands &operands) {
    own_operands() = operands;
    shim_collective(kind);
}

inline void load_matrices(u32 (&m)[4], const void *row) {
    note(__tsan_read_range, row, 16);
    collective(Collective::LOAD, {{}, {}, m, row});
}

inline void load_transposed_matrices(u32 (&m)[4], const void *row) {
    note(__tsan_read_range, row, 16);
    collective(Collective::LOAD_TRANSPOSED, {{}, {}, m, row});
}

inline void mma_f16_16x8x8(float (&c)[4], u32 a0, u32 a1, u32 b) {
    collective(Collective::F16_K8, {{a0, a1}, {b}, c});
}

inline void mma_s8_8x8x16(int &c0, int &c1, u32 a, u32 b) {
    int c[2] = {c0, c1};
    collective(Collective::S8_M8, {{a}, {b}, c});
    c0 = c[0], c1 = c[1];
}

#if __CUDA_ARCH__ >= 800
inline void mma_f16_16x8x16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    collective(Collective::F16_K16, {{a[0], a[1], a[2], a[3]}, {b0, b1}, c});
}

inline void mma_s8_16x8x16(int (&c)[4], u32 a0, u32 a1, u32 b) {
    collective(Collective::S8_K16, {{a0, a1}, {b}, c});
}

inline void mma_s8_16x8x32(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    collective(Collective::S8_K32, {{a[0], a[1], a[2], a[3]}, {b0, b1}, c});
}

inline void cp_async(void *shared, const void *global, int bytes) {
    note(__tsan_read_range, global, bytes);
    note(__tsan_write_range, shared, 16);
    shim_start_copy(shared, global, bytes);
}
inline void cp_async_commit() { shim_commit_copies(); }
template <int PENDING> inline void cp_async_wait() { shim_land_copies(PENDING); }
#endif

#if __CUDA_ARCH__ >= 900
inline void griddep_launch() {}
inline void griddep_wait() { shim_note_wait(); }

inline void prefetch_bulk(const void *global, u32 bytes) {
    if ((u64(global) | bytes) % 16 || !bytes) __builtin_trap();
    prefetch(global);
    prefetch(static_cast<const u8 *>(global) + bytes - 1);
}

// A bulk copy lands at once, and its signal counts it.
inline void init_signal(u64 *signal) { *signal = 0; }

inline void copy_bulk(void *shared, const void *global, u32 bytes, u64 *signal) {
    if ((u64(shared) | u64(global) | bytes) % 16) __builtin_trap();
    for (u32 i = 0; i < bytes / 8; i++)
        static_cast<u64 *>(shared)[i] = static_cast<const u64 *>(global)[i];
    ++*signal;
}

inline void await_signal(u64 *signal, u32 copy) {
    if (*signal != copy + 1) __builtin_trap();
}
#endif

#if __CUDA_ARCH__ == 900
// A product is a run of mma, which reads shared memory as late as it may: at the wait.
inline u64 wgmma_columns(const void *shared) {
    return (static_cast<const u8 *>(shared) - shim.dynamic_shared) / 16;
}

inline void wgmma_32(float (*c)[4], const u32 (&a)[4], u64 b) { shim_start_product(c, 32, a, b); }
inline void wgmma_64(float (*c)[4], const u32 (&a)[4], u64 b) { shim_start_product(c, 64, a, b); }
inline void wgmma_begin() {}
inline void wgmma_commit() { shim_commit_products(); }
template <int PENDING> inline void wgmma_wait() { shim_land_products(PENDING); }
template <class T> inline void pin(T &) {}
#endif

// Makes a `Kernel` of a function, with its parameters passed as cuLaunchKernel passes them.
template <auto FUNCTION, class... A> struct Exported {
    static constexpr int sizes[] = {sizeof(A)...};

    template <unsigned long... I> static void call(void *const *parameters) {
        FUNCTION(*static_cast<A *>(parameters[I])...);
    }

    static constexpr auto entry = call<__integer_pack(sizeof...(A))...>;
};

template <auto FUNCTION, class... A> Exported<FUNCTION, A...> exported(void (*)(A...));

extern u8 __start_shim_shared[] __attribute__((weak, visibility("hidden")));
extern u8 __stop_shim_shared[] __attribute__((weak, visibility("hidden")));

constexpr int first_of(int threads, int = 0) { return threads; }

#define EXPORT(name, ...)                                                                          \
    using name##_exported = decltype(exported<name>(name));                                        \
    extern "C" __global__ const Kernel name##_kernel = {                                           \
        name##_exported::entry, sizeof(name##_exported::sizes) / sizeof(int),                      \
        name##_exported::sizes, first_of(__VA_ARGS__),                                             \
        __CUDA_ARCH__ >= 900,   __start_shim_shared,                                               \
        __stop_shim_shared};

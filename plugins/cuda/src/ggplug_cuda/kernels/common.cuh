// What all kernels share: live counts, checked indices, reductions, and one form of each
// instruction that differs between architectures.
#pragma once
#include "ptx.cuh"

#define KERNEL(...) extern "C" __global__ __launch_bounds__(__VA_ARGS__)
// A parameter that is indexed at run time, and must not be copied to local memory for that.
#define IN_PLACE const __grid_constant__

constexpr u32 ALL_LANES = 0xFFFFFFFF;
// Weights, cached heads and activations are all handled in runs of this many values.
constexpr int RUN = 32;
constexpr float LOG2_E = 1.4426950409f;

template <int N> struct alignas(N >= 4 ? 16 : 4 * N) Words {
    u32 at[N];
};

struct alignas(16) Quad {
    float at[4];
};

// Uploaded before each run. `fault` points into the run's pinned memory.
struct Step {
    int live[4];
    int *fault;
};

struct Span {
    int start, stop;
};

struct Rows {
    const Step *step;
    int extent;

    INLINE int live() const { return step->live[extent]; }

    // Indices are data, and one that is out of range fails the run.
    INLINE bool allows(int index, int limit) const {
        if (u32(index) >= u32(limit)) *step->fault = 1;
        return u32(index) < u32(limit);
    }

    INLINE int checked(int index, int limit) const { return allows(index, limit) ? index : 0; }

    // Entry i of a table of spans over these rows.
    INLINE Span span(const int *spans, int i) const {
        const int start = checked(spans[2 * i], live());
        return {start, start + 1 + checked(u32(spans[2 * i + 1]) - start - 1, live() - start)};
    }
};

INLINE int lane_id() { return threadIdx.x % 32; }
INLINE int warp_id() { return threadIdx.x / 32; }
// The same, from a whole warp. The compiler then knows that all lanes agree, and saves registers.
INLINE int uniform_warp_id() { return __shfl_sync(ALL_LANES, warp_id(), 0); }
INLINE u64 thread_id() { return u64(blockIdx.x) * blockDim.x + threadIdx.x; }
INLINE constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE float minus_infinity() { return __uint_as_float(0xFF800000); }

// Values 4i to 4i + 3 of a row, with zeros past its end.
INLINE Quad load_quad(const float *row, int i, int width, bool is_aligned) {
    Quad quad = {};
    if (is_aligned) return 4 * i < width ? reinterpret_cast<const Quad *>(row)[i] : quad;
    UNROLL
    for (int j = 0; j < 4; j++)
        if (4 * i + j < width) quad.at[j] = row[4 * i + j];
    return quad;
}

// The same values are stored. The row is aligned if four divides its width.
INLINE void store_quad(float *row, int i, int width, const Quad &quad) {
    if (width % 4 == 0) {
        if (4 * i < width) reinterpret_cast<Quad *>(row)[i] = quad;
        return;
    }
    UNROLL
    for (int j = 0; j < 4; j++)
        if (4 * i + j < width) row[4 * i + j] = quad.at[j];
}

// From Hopper on, a kernel starts while earlier ones still run. Until `wait_for_inputs` it may read
// only weights, the step and its launch's `early` tensors, and write nothing. No pointer may be
// `__restrict__`, since the compiler moves such loads above the wait.
INLINE void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
    griddep_launch();
#endif
}

INLINE void wait_for_inputs() {
#if __CUDA_ARCH__ >= 900
    griddep_wait();
#endif
}

INLINE void begin_kernel() {
    release_next_kernel();
    wait_for_inputs();
}

// For a block with no work, whose place the next kernel can take. One block must stay, or the next
// kernel's wait would not cover the earlier ones.
INLINE void leave() {
    if (blockIdx.x == 0) wait_for_inputs();
}

// Asks for bytes to be brought to the L2 cache. One thread does it all.
INLINE void prefetch(const void *global, u32 bytes) {
    const u32 slack = u64(global) % 16;
    const u8 *start = static_cast<const u8 *>(global) - slack;
#if __CUDA_ARCH__ >= 900
    prefetch_bulk(start, (slack + bytes + 15) / 16 * 16);
#else
    for (u32 i = 0; i < slack + bytes; i += 128) prefetch(start + i);
#endif
}

// 16 bytes from global to shared memory, or zeros. They have arrived after `finish_copies`.
INLINE void start_copy(void *shared, const void *global, bool wanted) {
#if __CUDA_ARCH__ >= 800
    cp_async(shared, global, wanted ? 16 : 0);
#else
    *static_cast<Words<4> *>(shared) = wanted ? *static_cast<const Words<4> *>(global) : Words<4>{};
#endif
}

// Ends a batch of copies, which may be empty.
INLINE void commit_copies() {
#if __CUDA_ARCH__ >= 800
    cp_async_commit();
#endif
}

// The block waits for all but its last PENDING batches.
template <int PENDING = 0> INLINE void finish_copies() {
#if __CUDA_ARCH__ >= 800
    cp_async_wait<PENDING>();
#endif
    __syncthreads();
}

// Whether this is the last of `count` blocks to arrive, which then sees what they all wrote. The
// counter is zero before and after. It overwrites the start of dynamic shared memory.
INLINE bool arrives_last(int *counter, int count) {
    bool &is_last = *dynamic_shared<bool>();
    __syncthreads();
    if (threadIdx.x == 0) {
        fence();
        is_last = atomicAdd(counter, 1) == count - 1;
        fence();
    }
    __syncthreads();
    if (is_last && threadIdx.x == 0) *counter = 0;
    return is_last;
}

// c += a · b, for 16 rows of a and 8 columns of b, each 32 bytes long. Lane 4g + t holds word t of
// the first 16 bytes of rows g and g + 8 in a[0] and a[1], and of column g in b0; a[2], a[3] and b1
// have the other 16. c is row g and then row g + 8, at columns 2t and 2t + 1.
INLINE void multiply_f16(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    mma_f16_16x8x16(c, a, b0, b1);
#else
    mma_f16_16x8x8(c, a[0], a[1], b0);
    mma_f16_16x8x8(c, a[2], a[3], b1);
#endif
}

INLINE void multiply_int8_half(int (&c)[4], u32 a0, u32 a1, u32 b) {
#if __CUDA_ARCH__ >= 800
    mma_s8_16x8x16(c, a0, a1, b);
#else
    mma_s8_8x8x16(c[0], c[1], a0, b);
    mma_s8_8x8x16(c[2], c[3], a1, b);
#endif
}

INLINE void multiply_int8(int (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
    mma_s8_16x8x32(c, a, b0, b1);
#else
    multiply_int8_half(c, a[0], a[1], b0);
    multiply_int8_half(c, a[2], a[3], b1);
#endif
}

// Over each aligned group of LANES lanes. The whole warp must take part.
template <int LANES = 32, class T> INLINE T warp_sum(T value) {
    UNROLL
    for (int i = 1; i < LANES; i *= 2) value += __shfl_xor_sync(ALL_LANES, value, i);
    return value;
}

template <int LANES = 32, class T> INLINE T warp_max(T value) {
    UNROLL
    for (int i = 1; i < LANES; i *= 2) value = max(value, __shfl_xor_sync(ALL_LANES, value, i));
    return value;
}

// `partials` is shared memory for a value of each warp, and serves one call.
INLINE float block_sum(float value, float *partials) {
    value = warp_sum(value);
    if (lane_id() == 0) partials[warp_id()] = value;
    __syncthreads();
    return warp_sum(lane_id() < blockDim.x / 32 ? partials[lane_id()] : 0);
}

INLINE float block_max(float value, float *partials) {
    value = warp_max(value);
    if (lane_id() == 0) partials[warp_id()] = value;
    __syncthreads();
    return warp_max(partials[lane_id() < blockDim.x / 32 ? lane_id() : 0]);
}

INLINE float largest_size(const Quad &x) {
    return max(max(fabsf(x.at[0]), fabsf(x.at[1])), max(fabsf(x.at[2]), fabsf(x.at[3])));
}

// f16 ends at 65,504, and real activations do not. So a row is divided by this power of two on its
// way to f16, and its products are multiplied by it. It is 1 for a row that stays below 2¹⁵.
INLINE float f16_scale(float largest) {
    return __uint_as_float(max(int(__float_as_uint(largest) >> 23) - 14, 127) << 23);
}

// Exact, for a power of two.
INLINE float inverse_scale(float scale) {
    return __uint_as_float(0x7F000000 - __float_as_uint(scale));
}

INLINE float inverse_rms(float squares, int count, float eps) {
    return rsqrtf(__fdividef(squares, count) + eps);
}

struct alignas(8) Angle {
    float sin, cos;
};

INLINE Angle angle_of(float radians, float magnitude = 1) {
    // In double, whole turns drop out exactly enough, with no slow path for large angles.
    const double turns = double(radians) * 0.15915494309189535;
    Angle angle;
    sincospif(float(2 * (turns - rint(turns))), &angle.sin, &angle.cos);
    return {angle.sin * magnitude, angle.cos * magnitude};
}

INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }

enum Activation { NOT_GATED, SILU, GELU, SIGMOID, CLAMPED_SILU };

INLINE float gated(int activation, float gate, float up) {
    float argument = gate, factor = activation == SIGMOID ? 1 : gate;
    if (activation == GELU) argument = 1.5957691216f * (gate + 0.044715f * gate * gate * gate);
    if (activation == CLAMPED_SILU) {
        // Comparisons, since min and max would drop a NaN.
        factor = gate > 7 ? 7 : gate;
        argument = 1.702f * factor;
        up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1;
    }
    return factor * sigmoid(argument) * up;
}

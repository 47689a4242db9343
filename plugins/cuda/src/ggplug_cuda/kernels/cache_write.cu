// Head norm, RoPE, Hadamard and the write to the cache, each of which may be left out.
//
// A block owns eight heads of one token's q, k or v, which is a whole number of K-quant blocks. A
// warp transforms each head in shared memory, and then a thread encodes each run.
#include "cache.cuh"

constexpr int HEADS = 8;

struct Source {
    const float *x, *norm;
    int heads, size, hadamard;
};

struct Write {
    Rows rows;
    // q, k and v. One that is left out has no heads.
    Source sources[3];
    Cache caches[2];
    const int *positions, *sequences;
    const float *frequencies;
    float *y;
    int pairs, interleaved;
    float magnitude, eps;
};

// With a gap after each run, lanes that read a run each use different banks.
struct Spaced {
    float *values;
    INLINE float &operator[](int i) const { return values[i + i / RUN]; }
};

// The warp transforms each `size` of the `count` values.
INLINE void mix(Spaced x, int count, int size) {
    for (int step = 1; step < size; step *= 2) {
        float factor = step == 1 ? rsqrtf(size) : 1;
        for (int pair = lane_id(); pair < count / 2; pair += 32) {
            int i = 2 * pair - (pair & (step - 1));
            float a = x[i] * factor, b = x[i + step] * factor;
            x[i] = a + b;
            x[i + step] = a - b;
        }
        __syncwarp();
    }
}

INLINE void turn(Spaced x, const Write &write, const Angle *angles) {
    for (int i = lane_id(); i < write.pairs; i += 32) {
        const int first = write.interleaved ? 2 * i : i;
        const int second = first + (write.interleaved ? 1 : write.pairs);
        const float a = x[first], b = x[second];
        x[first] = a * angles[i].cos - b * angles[i].sin;
        x[second] = a * angles[i].sin + b * angles[i].cos;
    }
    __syncwarp();
}

INLINE float steps(float x, float step, float least, float most) {
    return min(max(rintf(step == 0 ? 0 : x / step), least), most);
}

INLINE float as_half(float x) { return from_half(to_halves(x, 0)); }

// The encoders follow ggplug.graph's, bit for bit. A run that is not `wanted` is zeros, and only
// takes part in its block's scales.
template <class F>
INLINE void encode(const Planes &planes, u32 index, u32 super_index, const float (&x)[RUN],
                   bool wanted) {
    if constexpr (F::IS_QUANTIZED) {
        float low = x[0], high = x[0], step, raise = 0, least = 0, most = (1 << F::BITS) - 1;
        UNROLL
        for (float value : x) low = min(low, value), high = max(high, value);
        u32 scales;
        if constexpr (F::HAS_OFFSET) {
            float depth = max(-low, 0.0f), dmin = as_half(warp_max<8>(depth) / 63);
            float m = steps(depth, dmin, 0, 63);
            raise = dmin * m;
            float scale = max(high + raise, 0.0f) / most, d = as_half(warp_max<8>(scale) / 63);
            float s = steps(scale, d, 1, 63);
            step = d * s;
            scales = int(s) | int(m) << 8;
            if (wanted && lane_id() % 8 == 0)
                F::store_super(planes, super_index, to_halves(d, dmin));
        } else {
            least = F::BIAS ? -F::BIAS : -127;
            most = F::BIAS ? F::BIAS - 1 : 127;
            step = as_half(F::BIAS ? (high > -low ? high : low) / least : max(high, -low) / most);
            scales = to_halves(step, 0);
        }
        Words<8> codes = {};
        UNROLL
        for (int i = 0; i < RUN; i++) {
            u8 code = int(steps(x[i] + raise, step, least, most)) + F::BIAS;
            codes.at[i / 4] |= u32(code) << (i % 4 * 8);
        }
        if (wanted) F::store(planes, index, codes, scales);
    } else {
        typename F::Raw raw = {};
        UNROLL
        for (int i = 0; i < RUN; i++)
            raw.at[i * F::BITS / 32] |= F::bits(x[i]) << (i * F::BITS % 32);
        if (wanted) F::store(planes, index, raw);
    }
}

KERNEL(32 * HEADS, 1)
void write_heads(IN_PLACE Write write, int blocks) {
    release_next_kernel();
    int token = blockIdx.x / blocks, block = blockIdx.x % blocks, which = 0;
    if (token >= write.rows.live()) return leave();
    for (; block * HEADS >= write.sources[which].heads; which++)
        block -= ceil_div(write.sources[which].heads, HEADS);
    const Source &source = write.sources[which];
    const int size = source.size, runs = ceil_div(size, RUN), position = write.positions[token];

    // All that does not need the heads is done while they are being computed.
    Angle *angles = dynamic_shared<Angle>();
    float *staged = reinterpret_cast<float *>(angles + write.pairs), norm[MAX_RUNS];
    for (int i = threadIdx.x; which < 2 && i < write.pairs; i += blockDim.x)
        angles[i] = angle_of(position * write.frequencies[i], write.magnitude);
    auto load = [&](float (&to)[MAX_RUNS], const float *from) {
        UNROLL
        for (int r = 0; r < MAX_RUNS; r++)
            to[r] = from && r * RUN + lane_id() < size ? from[r * RUN + lane_id()] : 0;
    };
    load(norm, source.norm);
    auto find = [&](const Cache &cache) {
        return which && cache.pages ? cache.page(write.sequences[token], position) : -1;
    };
    const int page = find(write.caches[0]), recent_page = find(write.caches[1]);
    __syncthreads();
    wait_for_inputs();

    if (int head = block * HEADS + warp_id(); head < source.heads) {
        Spaced x = {staged + warp_id() * runs * (RUN + 1)};
        const u64 start = (u64(token) * source.heads + head) * size;
        float values[MAX_RUNS], squares = 0;
        load(values, source.x + start);
        UNROLL
        for (float value : values) squares += value * value;
        const float factor = source.norm ? inverse_rms(warp_sum(squares), size, write.eps) : 0;
        UNROLL
        for (int r = 0; r < MAX_RUNS; r++)
            if (r < runs)
                x[r * RUN + lane_id()] = source.norm ? values[r] * (factor * norm[r]) : values[r];
        __syncwarp();
        if (which < 2) turn(x, write, angles);
        mix(x, size, source.hadamard);
        UNROLL
        for (int r = 0; r < MAX_RUNS; r++)
            if (int i = r * RUN + lane_id(); which == 0 && i < size) write.y[start + i] = x[i];
    }
    if (which == 0) return;
    __syncthreads();

    if (warp_id() * 32 >= HEADS * runs) return;
    int head = block * HEADS + threadIdx.x / runs, run = threadIdx.x % runs;
    bool wanted = threadIdx.x < HEADS * runs && head < source.heads;
    float x[RUN];
    UNROLL
    for (int i = 0; i < RUN; i++) x[i] = wanted ? staged[threadIdx.x * (RUN + 1) + i] : 0;
    auto store = [&](auto format, const Cache &cache, int page) {
        const Half &half = cache.halves[which - 1];
        if (page >= 0)
            encode<decltype(format)>(half.planes, half.index(page, head, position % PAGE, run),
                                     half.super_index(page, head, position % PAGE, run), x, wanted);
    };
    with_format(write.caches[0].halves[which - 1].type,
                [&](auto format) { store(format, write.caches[0], page); });
    store(F16{}, write.caches[1], recent_page);
}

// A warp owns 128 values, which every size divides.
KERNEL(256)
void hadamard(Rows rows, int width, const float *x, int size, float *y) {
    __shared__ float staged[8][4 * (RUN + 1)];
    begin_kernel();
    u64 start = thread_id() / 32 * 128, end = u64(rows.live()) * width;
    if (start >= end) return;
    int count = end - start < 128 ? end - start : 128;
    Spaced values = {staged[warp_id()]};
    for (int i = lane_id(); i < count; i += 32) values[i] = x[start + i];
    __syncwarp();
    mix(values, count, size);
    for (int i = lane_id(); i < count; i += 32) y[start + i] = values[i];
}

// A block copies the keys or the values of one page.
KERNEL(256)
void copy_pages(Rows rows, IN_PLACE Cache cache, const int *sources, const int *targets) {
    begin_kernel();
    int copy = blockIdx.x / 2;
    if (copy >= rows.live()) return;
    int from = sources[copy], to = targets[copy];
    if (!rows.allows(from, cache.pages) || !rows.allows(to, cache.pages)) return;
    const Half &half = cache.halves[blockIdx.x % 2];
    auto copy_plane = [&](u8 *plane, int slot_bytes) {
        Words<4> *chunks = reinterpret_cast<Words<4> *>(plane);
        u64 count = slot_bytes * (PAGE / 16);
        for (int i = threadIdx.x; i < count; i += blockDim.x)
            chunks[to * count + i] = chunks[from * count + i];
    };
    int runs = half.heads * half.runs();
    copy_plane(half.planes.low, runs * half.bytes[0]);
    copy_plane(half.planes.high, runs * half.bytes[1]);
    copy_plane(half.planes.scales, runs * half.bytes[2]);
    copy_plane(half.planes.supers, half.supers() * half.bytes[3]);
}

// Whole rows of a weight of type FORMAT: into planes, and out of them. A thread owns one run, and
// run r of row n has the index n × runs + r.
#include "formats.cuh"

template <class F>
INLINE void repack_run(const Planes &planes, u32 index, const u8 *rows, u32 row, int r, int width) {
    if constexpr (F::IS_QUANTIZED) {
        const u8 *block = rows + (u64(row) * (width / RUN) + r) / F::RUNS * F::BYTES;
        if constexpr (F::IS_CODED) {
            F::store(planes, index, F::fields(block, r % F::RUNS));
        } else {
            Words<8> codes = {};
            UNROLL
            for (int i = 0; i < RUN; i++)
                codes.at[i / 4] |= F::code(block, r % F::RUNS, i) << (i % 4 * 8);
            F::store(planes, index, codes, F::scales(block, r % F::RUNS));
        }
        if constexpr (F::RUNS > 1)
            if (r % F::RUNS == 0) F::store_super(planes, index / F::RUNS, F::super(block));
    } else {
        constexpr int EACH = F::BITS / 16;
        const u16 *from = reinterpret_cast<const u16 *>(rows) + (u64(row) * width + r * RUN) * EACH;
        typename F::Raw raw = {};
        UNROLL
        for (int i = 0; i < RUN * EACH; i++)
            if (r * RUN + i / EACH < width) raw.at[i / 2] |= u32(from[i]) << (i % 2 * 16);
        F::store(planes, index, raw);
    }
}

// `rows` has `count` rows as GGUF stores them.
KERNEL(256)
void repack(Planes planes, const u8 *rows, int first_row, int count, int width) {
    begin_kernel();
    u32 runs = ceil_div(width, RUN), i = thread_id();
    if (i < count * runs)
        repack_run<FORMAT>(planes, first_row * runs + i, rows, i / runs, i % runs, width);
}

KERNEL(256)
void lookup(Rows rows, Planes table, int table_rows, int width, const int *ids, float *y) {
    begin_kernel();
    int runs = ceil_div(width, RUN), token = thread_id() / runs, r = thread_id() % runs;
    if (token >= rows.live()) return;
    u32 index = rows.checked(ids[token], table_rows) * runs + r;
    auto unpacked = FORMAT::unpack(FORMAT::load(table, index, index / 8));
    UNROLL
    for (int i = 0; i < RUN; i++) {
        float value = FORMAT::quad(unpacked, i / 4).at[i % 4];
        if (r * RUN + i < width) y[u64(token) * width + r * RUN + i] = value;
    }
}

// `count` runs from index `first`, as the plain matrix that cuBLAS reads.
KERNEL(256)
void unpack(Planes planes, int first, int count, void *y, int to_f16) {
    // A lane's run passes through here, so that the warp's stores are contiguous.
    __shared__ Words<4> staged[8][32][5];
    begin_kernel();
    const u32 i = thread_id(), index = first + min(int(i), count - 1), start = i - lane_id();
    FORMAT::Raw raw = FORMAT::load(planes, index, index / 8);
    if (to_f16) {
        reinterpret_cast<Words<16> &>(staged[warp_id()][lane_id()]) = as_halves<FORMAT>(raw);
        __syncwarp();
        UNROLL
        for (int j = 0; j < 4; j++)
            if (int chunk = 32 * j + lane_id(); start + chunk / 4 < count)
                static_cast<Words<4> *>(y)[u64(start) * 4 + chunk] =
                    staged[warp_id()][chunk / 4][chunk % 4];
    } else if (i < count) {
        auto unpacked = FORMAT::unpack(raw);
        UNROLL
        for (int j = 0; j < 8; j++)
            static_cast<Quad *>(y)[u64(i) * 8 + j] = FORMAT::quad(unpacked, j);
    }
}

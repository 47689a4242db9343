// Head norm, RoPE, Hadamard and the write to the cache, and the copying of pages.
#include "heads.cuh"

// A token has `blocks` blocks, each for eight heads of its q, k or v.
KERNEL(32 * HEADS, 1)
void write_heads(IN_PLACE Write write, int blocks) {
    release_next_kernel();
    const int token = blockIdx.x / blocks;
    if (token >= write.rows.live()) return leave();
    write.run_block(token, QUERY, blockIdx.x % blocks, [&](int half, auto use) {
        with_format(write.caches[0].halves[half].type, use);
    });
}

// A warp owns 128 values, which every size divides.
KERNEL(256)
void hadamard(Rows rows, int width, const float *x, int size, float *y) {
    begin_kernel();
    const u64 start = thread_id() / 32 * 128, end = u64(rows.live()) * width;
    if (start >= end) return;
    const int count = end - start < 128 ? end - start : 128;
    const Quad values = load_quad(x + start, lane_id(), count, count % 4 == 0);
    store_quad(y + start, lane_id(), count, mixed(values, size));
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

// Finds accesses that nothing orders, in kernels built with -fsanitize=thread, whose hooks these
// are. It remembers a write and two reads of each word, and forgets a word whose cell another one
// takes. So it may miss a race, but one that it names is real.
//
// Order comes from __syncthreads; from __syncwarp, and no other collective; from fences around an
// atomicAdd, between blocks; and from griddepcontrol.wait, between launches that overlap.
#include "races.h"

#include <cstdio>
#include <vector>

namespace {

constexpr u64 CELLS = 1 << 18, STACK_REACH = 32 << 10;

// Time 0 stands for none.
struct Access {
    u32 time, block, thread;
};

// The write may be of another word than the reads, or streaming weights would forget every write.
struct Cell {
    u64 written, read;
    Access write, first_read, last_read;
};

struct Range {
    u64 start, size;
    bool has(u64 address) const { return address - start < size; }
};

Cell cells[2][CELLS];
Range static_shared, dynamic_bytes;
// Times. All before `settled` had ended when the present launch began.
u32 now = 1, settled, launched, block_began, barrier, warp_barriers[32], acquired;
// For each block, the time up to which others may see what it did.
std::vector<u32> published;
bool has_fenced, has_arrived;
char race[160];

bool is_before(const Access &it, bool is_shared) {
    if (it.time < launched) return is_shared || it.time < settled || has_waited();
    if (it.time < block_began)
        return is_shared || (it.time < published[it.block] && acquired < barrier);
    if (it.time < barrier || it.thread == threadIdx.x) return true;
    return it.thread / 32 == threadIdx.x / 32 && it.time < warp_barriers[it.thread / 32];
}

void report(const Access &other, bool is_shared, bool writes) {
    if (*race) return;
    const char *launch = other.time < launched ? "an earlier launch" : "this launch";
    snprintf(race, sizeof race, "block %u, thread %u %s %s memory, against %u, %u of %s",
             blockIdx.x, threadIdx.x, writes ? "writes" : "reads", is_shared ? "shared" : "global",
             other.block, other.thread, launch);
}

void touch(u64 address, bool is_shared, bool writes) {
    Cell &cell = cells[is_shared][(address / 4 + address % 4 * (CELLS / 4)) % CELLS];
    auto check = [&](const Access &it) {
        if (it.time && !is_before(it, is_shared)) report(it, is_shared, writes);
    };
    const Access own = {now, blockIdx.x, threadIdx.x};
    if (cell.written == address) check(cell.write);
    if (writes) {
        if (cell.read == address) {
            check(cell.first_read);
            check(cell.last_read);
            cell.read = 0;
        }
        cell.written = address, cell.write = own;
    } else {
        if (cell.read != address) cell.read = address, cell.first_read = cell.last_read = {};
        bool is_outdated = !cell.first_read.time || is_before(cell.first_read, is_shared);
        (is_outdated ? cell.first_read : cell.last_read) = own;
    }
}

bool is_shared(u64 address) { return dynamic_bytes.has(address) || static_shared.has(address); }

inline void access(const void *pointer, u64 nbytes, bool writes) {
    const u64 address = u64(pointer);
    if (Range{u64(&shim), sizeof shim}.has(address)) return;
    if (Range{u64(__builtin_frame_address(0)), STACK_REACH}.has(address)) return;
    for (u64 i = 0; i < nbytes; i += 4) touch(address + i, is_shared(address), writes);
}

} // namespace

void note_launch(const Kernel &kernel, int shared_bytes, bool overlaps) {
    static_shared = {u64(kernel.shared_start), u64(kernel.shared_end - kernel.shared_start)};
    dynamic_bytes = {u64(shim.dynamic_shared), u64(shared_bytes)};
    launched = ++now;
    if (!overlaps) settled = launched;
    published.assign(gridDim.x, 0);
    *race = 0;
}

void note_block() {
    block_began = barrier = ++now;
    acquired = -1;
    has_fenced = has_arrived = false;
}

void note_barrier() { barrier = ++now; }
void note_warp_barrier(int warp) { warp_barriers[warp] = ++now; }
const char *found_race() { return *race ? race : nullptr; }

void shim_fence() {
    has_fenced = true;
    if (has_arrived) acquired = now;
}

int shim_atomic_add(int *at, int value) {
    if (!is_shared(u64(at))) {
        has_arrived = true;
        if (has_fenced) published[blockIdx.x] = barrier;
    }
    return (*at += value) - value;
}

#define HOOKS(size)                                                                                \
    void __tsan_read##size(void *at) { access(at, size, false); }                                  \
    void __tsan_write##size(void *at) { access(at, size, true); }

extern "C" {
HOOKS(1)
HOOKS(2)
HOOKS(4)
HOOKS(8)
HOOKS(16)
void __tsan_read_range(void *at, u64 nbytes) { access(at, nbytes, false); }
void __tsan_write_range(void *at, u64 nbytes) { access(at, nbytes, true); }
void __tsan_init() {}
}

// Runs a launch on the calling thread. A lane runs until it reaches a collective, a barrier or its
// end, and hands over to the next lane; the last hands back to `run_warp`. x86-64 only.
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>

#include "races.h"

Shim shim;

namespace {

constexpr int MAX_THREADS = 1024, MAX_COPIES = 256, MAX_PRODUCTS = 32, SHARED_BYTES = 256 << 10,
              PAGE_BYTES = 4096;
// Not a power of two, so that the stacks' tops do not share a few cache sets.
constexpr int STACK_BYTES = 32 * 1024 + 576;
constexpr int AT_BARRIER = -1, ENDED = -2;

struct Context {
    void *stack, *frame, *resume;
};

struct Copy {
    void *shared;
    u8 bytes[16];
    int batch;
};

struct Product {
    float (*c)[4];
    u32 a[4];
    u64 b;
    int columns, batch;
};

// Work that a thread has started, in batches.
template <class T, int MOST> struct Started {
    T items[MOST];
    int count, batch;
};

struct Fiber {
    Context context;
    int reason;
    bool has_waited;
};

Fiber fibers[MAX_THREADS];
Started<Copy, MAX_COPIES> copies[MAX_THREADS];
Started<Product, MAX_PRODUCTS> products[MAX_THREADS];
alignas(64) u8 stacks[MAX_THREADS][STACK_BYTES];
Context scheduler;
const Kernel *kernel;
void *const *parameters;
// XORed into a lane's number to give its turn.
int backwards;

[[noreturn]] void fail(const char *why) {
    fprintf(stderr, "shim: %s, in block %u\n", why, blockIdx.x);
    abort();
}

// No system call, and no return that the processor would mispredict.
inline __attribute__((always_inline)) void jump(Context *from, Context *to) {
    asm volatile("lea 1f(%%rip), %%rax; mov %%rsp, (%0); mov %%rbp, 8(%0); mov %%rax, 16(%0);"
                 "mov (%1), %%rsp; mov 8(%1), %%rbp; jmp *16(%1); 1:"
                 : "+D"(from), "+S"(to)
                 :
                 : "rax", "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15",
                   "xmm0", "xmm1", "xmm2", "xmm3", "xmm4", "xmm5", "xmm6", "xmm7", "xmm8", "xmm9",
                   "xmm10", "xmm11", "xmm12", "xmm13", "xmm14", "xmm15", "memory", "cc");
}

inline __attribute__((always_inline)) void yield(int reason) {
    Fiber &own = fibers[threadIdx.x];
    own.reason = reason;
    bool is_last = (threadIdx.x % 32 ^ backwards) == 31;
    if (!is_last) threadIdx.x += backwards ? -1 : 1;
    jump(&own.context, is_last ? &scheduler : &fibers[threadIdx.x].context);
}

void run_thread() {
    kernel->call(parameters);
    if (!blockIdx.x && !has_waited()) fail("a thread never waited for inputs");
    if (copies[threadIdx.x].count || products[threadIdx.x].count)
        fail("a thread ended with work on its way");
    for (;;) yield(ENDED);
}

void load(bool transposed) {
    for (const Operands &lane : shim.operands)
        if (u64(lane.row) % 16) fail("ldmatrix was given a misaligned row");
    for (int lane = 0; lane < 32; lane++)
        for (int m = 0; m < 4; m++) {
            auto row = [&](int r) {
                return static_cast<const u16 *>(shim.operands[8 * m + r].row);
            };
            int g = lane / 4, t = lane % 4;
            u32 low = transposed ? row(2 * t)[g] : row(g)[2 * t];
            u32 high = transposed ? row(2 * t + 1)[g] : row(g)[2 * t + 1];
            static_cast<u32 *>(shim.operands[lane].c)[m] = low | high << 16;
        }
}

// Register i of A is row g + 8 × (i % 2), in part i / 2 of the depth, and register i of B is column
// g in part i. In a part, lane 4g + t has the t-th word. C is rows g and g + 8, columns 2t and 2t
// + 1.
template <class Value, class Sum, int ROWS, int PARTS> void multiply() {
    constexpr int EACH = 4 / sizeof(Value), DEPTH = 4 * EACH * PARTS;
    Sum a[ROWS][DEPTH], b[DEPTH][8], c[ROWS][8] = {};
    for (int lane = 0; lane < 32; lane++)
        for (int part = 0; part < PARTS; part++) {
            const Operands &own = shim.operands[lane];
            int g = lane / 4, k = (4 * part + lane % 4) * EACH;
            Value values[EACH];
            memcpy(values, &own.b[part], 4);
            for (int i = 0; i < EACH; i++) b[k + i][g] = values[i];
            for (int half = 0; half < ROWS / 8; half++) {
                memcpy(values, &own.a[2 * part + half], 4);
                for (int i = 0; i < EACH; i++) a[g + 8 * half][k + i] = values[i];
            }
        }
    for (int row = 0; row < ROWS; row++)
        for (int k = 0; k < DEPTH; k++)
            for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < 32; lane++)
        for (int i = 0; i < ROWS / 4; i++)
            static_cast<Sum *>(shim.operands[lane].c)[i] +=
                c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

// Until the warp reaches a barrier. Returns false if it has ended.
bool run_warp(int warp) {
    for (Fiber *lanes = fibers + 32 * warp;;) {
        threadIdx.x = 32 * warp + backwards;
        jump(&scheduler, &fibers[threadIdx.x].context);
        for (int lane = 1; lane < 32; lane++)
            if (lanes[lane].reason != lanes[0].reason) fail("a warp's lanes have diverged");
        if (lanes[0].reason < 0) return lanes[0].reason == AT_BARRIER;
        switch (Collective(lanes[0].reason)) {
        case Collective::WARP: note_warp_barrier(warp); break;
        case Collective::EXCHANGE:
            for (int lane = 0; lane < 32; lane++) shim.exchanged[lane] = shim.operands[lane].b[0];
            break;
        case Collective::LOAD: load(false); break;
        case Collective::LOAD_TRANSPOSED: load(true); break;
        case Collective::F16_K8: multiply<_Float16, float, 16, 1>(); break;
        case Collective::F16_K16: multiply<_Float16, float, 16, 2>(); break;
        case Collective::S8_M8: multiply<signed char, int, 8, 1>(); break;
        case Collective::S8_K16: multiply<signed char, int, 16, 1>(); break;
        case Collective::S8_K32: multiply<signed char, int, 16, 2>(); break;
        }
    }
}

void run_block() {
    int warps = blockDim.x / 32;
    note_block();
    for (u32 i = 0; i < blockDim.x; i++)
        fibers[i] = {{stacks[i] + STACK_BYTES - 8, nullptr, reinterpret_cast<void *>(run_thread)}};
    for (int waiting = warps; waiting;) {
        waiting = 0;
        for (int i = 0; i < warps; i++) waiting += run_warp(backwards ? warps - 1 - i : i);
        if (waiting && waiting != warps) fail("some warps ended before a barrier");
        note_barrier();
    }
}

template <class T, int MOST> T &start(Started<T, MOST> &started, T item) {
    if (started.count == MOST) fail("too much work is on its way");
    item.batch = started.batch;
    return started.items[started.count++] = item;
}

template <class T, int MOST, class Land>
void land(Started<T, MOST> &started, int pending, Land finish) {
    int kept = 0;
    for (int i = 0; i < started.count; i++)
        if (started.items[i].batch < started.batch - pending)
            finish(started.items[i]);
        else
            started.items[kept++] = started.items[i];
    started.count = kept;
}

} // namespace

bool has_waited() { return !kernel->waits || fibers[threadIdx.x].has_waited; }
void shim_collective(Collective kind) { yield(int(kind)); }
void shim_barrier() { yield(AT_BARRIER); }
void shim_note_wait() { fibers[threadIdx.x].has_waited = true; }

void shim_start_copy(void *shared, const void *global, int bytes) {
    if ((u64(shared) | u64(global)) % 16) fail("cp.async was given a misaligned address");
    memcpy(start(copies[threadIdx.x], {shared}).bytes, global, bytes);
    memset(shared, 0xFF, 16);
}

void shim_commit_copies() { copies[threadIdx.x].batch++; }

void shim_land_copies(int pending) {
    land(copies[threadIdx.x], pending, [](const Copy &it) { memcpy(it.shared, it.bytes, 16); });
}

void shim_start_product(float (*c)[4], int columns, const u32 *a, u64 b) {
    if (blockDim.x % 128) fail("wgmma needs whole groups of four warps");
    start(products[threadIdx.x], {c, {a[0], a[1], a[2], a[3]}, b, columns});
}

void shim_commit_products() { products[threadIdx.x].batch++; }

void shim_land_products(int pending) {
    land(products[threadIdx.x], pending, [](const Product &it) {
        for (int n = 0; n < it.columns; n += 8) {
            auto word = [&](int chunk) {
                const u64 at = 16 * (it.b + chunk) + 128 * (n + threadIdx.x % 32 / 4);
                const u8 *swizzled = shim.dynamic_shared + (at ^ at / 128 % 8 * 16);
                return reinterpret_cast<const u32 *>(swizzled)[threadIdx.x % 4];
            };
            const u32 *a = it.a;
            collective(Collective::F16_K16,
                       {{a[0], a[1], a[2], a[3]}, {word(0), word(1)}, it.c[n / 8]});
        }
    });
}

// Memory that ends at a page that cannot be touched. `nbytes` is a multiple of 16.
extern "C" u8 *shim_map(u64 nbytes) {
    u64 pages = (nbytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    void *start = mmap(0, pages + 2 * PAGE_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    u8 *first = static_cast<u8 *>(start) + PAGE_BYTES;
    if (start == MAP_FAILED || mprotect(first, pages, PROT_READ | PROT_WRITE)) fail("no memory");
    return first + pages - nbytes;
}

extern "C" void shim_unmap(u8 *address, u64 nbytes) {
    u64 slack = u64(address) % PAGE_BYTES;
    munmap(address - slack - PAGE_BYTES, slack + nbytes + 2 * PAGE_BYTES);
}

// Returns a race, or null.
extern "C" const char *shim_launch(const Kernel *launched, int blocks, int threads,
                                   int shared_bytes, void *const *launch_parameters,
                                   bool overlaps) {
    static u8 *shared_end = shim_map(SHARED_BYTES) + SHARED_BYTES;
    kernel = launched, parameters = launch_parameters, backwards ^= 31;
    gridDim.x = blocks, blockDim.x = threads;
    shim.dynamic_shared = shared_end - (shared_bytes + 15) / 16 * 16;
    note_launch(*kernel, shared_bytes, overlaps);
    for (int i = 0; i < blocks; i++) {
        blockIdx.x = backwards ? blocks - 1 - i : i;
        memset(shim.dynamic_shared, 0xFF, shared_bytes);
        memset(kernel->shared_start, 0xFF, kernel->shared_end - kernel->shared_start);
        run_block();
    }
    return found_race();
}

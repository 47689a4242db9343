// Threads, memory, files and the processor's features, on Linux, macOS and Windows.
#define _GNU_SOURCE
#define _FILE_OFFSET_BITS 64
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#ifdef _WIN32
#include <windows.h>
#else
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#include <sys/prctl.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#undef MIN
#undef MAX
#include "platform.h"

#ifdef _WIN32
// The library's entry point where it is linked without MinGW's runtime. It has nothing to set up.
BOOL WINAPI dll_entry(HINSTANCE library, DWORD reason, void *reserved) { return TRUE; }
#endif

// Threads and time

struct Thread {
    void (*body)(void *);
    void *argument;
#ifdef _WIN32
    HANDLE handle;
#else
    pthread_t handle;
#endif
};

#ifdef _WIN32
struct Bell {
    SRWLOCK lock;
    CONDITION_VARIABLE rung;
};

static DWORD WINAPI enter(void *thread) {
    ((Thread *)thread)->body(((Thread *)thread)->argument);
    return 0;
}

static bool spawn(Thread *thread) {
    thread->handle = CreateThread(NULL, 0, enter, thread, 0, NULL);
    return thread->handle != NULL;
}

void thread_join(Thread *thread) {
    WaitForSingleObject(thread->handle, INFINITE);
    CloseHandle(thread->handle);
    free(thread);
}

void thread_yield(void) { SwitchToThread(); }

double seconds_now(void) {
    LARGE_INTEGER count, frequency;
    QueryPerformanceCounter(&count);
    QueryPerformanceFrequency(&frequency);
    return (double)count.QuadPart / frequency.QuadPart;
}

Bell *bell_create(void) { return calloc(1, sizeof(Bell)); }

void bell_wait(Bell *bell, bool (*condition)(void *), void *argument) {
    AcquireSRWLockExclusive(&bell->lock);
    while (!condition(argument)) SleepConditionVariableSRW(&bell->rung, &bell->lock, INFINITE, 0);
    ReleaseSRWLockExclusive(&bell->lock);
}

void bell_ring(Bell *bell) {
    AcquireSRWLockExclusive(&bell->lock);
    WakeAllConditionVariable(&bell->rung);
    ReleaseSRWLockExclusive(&bell->lock);
}
#else
struct Bell {
    pthread_mutex_t lock;
    pthread_cond_t rung;
};

static void *enter(void *thread) {
    ((Thread *)thread)->body(((Thread *)thread)->argument);
    return NULL;
}

static bool spawn(Thread *thread) { return !pthread_create(&thread->handle, NULL, enter, thread); }

void thread_join(Thread *thread) {
    pthread_join(thread->handle, NULL);
    free(thread);
}

void thread_yield(void) { sched_yield(); }

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

Bell *bell_create(void) {
    Bell *bell = malloc(sizeof *bell);
    if (bell) *bell = (Bell){PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    return bell;
}

void bell_wait(Bell *bell, bool (*condition)(void *), void *argument) {
    pthread_mutex_lock(&bell->lock);
    while (!condition(argument)) pthread_cond_wait(&bell->rung, &bell->lock);
    pthread_mutex_unlock(&bell->lock);
}

void bell_ring(Bell *bell) {
    pthread_mutex_lock(&bell->lock);
    pthread_cond_broadcast(&bell->rung);
    pthread_mutex_unlock(&bell->lock);
}
#endif

Thread *thread_start(void (*body)(void *), void *argument) {
    Thread *thread = malloc(sizeof *thread);
    if (thread) *thread = (Thread){.body = body, .argument = argument};
    if (thread && spawn(thread)) return thread;
    free(thread);
    return NULL;
}

void bell_destroy(Bell *bell) { free(bell); }

// Memory

#if defined(GGPLUG_SANITIZE)
// AddressSanitizer guards the ends of heap blocks, and not those of mappings.
uint8_t *ggplug_allocate(size_t bytes, bool dense) {
    void *memory;
    return posix_memalign(&memory, CACHE_LINE, bytes) ? NULL : memset(memory, 0, bytes);
}

void ggplug_free(uint8_t *memory, size_t bytes) { free(memory); }
#elif defined(_WIN32)
uint8_t *ggplug_allocate(size_t bytes, bool dense) {
    return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void ggplug_free(uint8_t *memory, size_t bytes) { VirtualFree(memory, 0, MEM_RELEASE); }
#else
uint8_t *ggplug_allocate(size_t bytes, bool dense) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
#ifdef MADV_HUGEPAGE
    // Other memory fills from its start. Once it is past one huge page, another wastes little.
    size_t small = dense ? 0 : MIN(bytes, (size_t)2 << 20);
    madvise(memory, small, MADV_NOHUGEPAGE);
    madvise((uint8_t *)memory + small, bytes - small, MADV_HUGEPAGE);
#endif
    return memory;
}

void ggplug_free(uint8_t *memory, size_t bytes) { munmap(memory, bytes); }
#endif

// Files

#ifdef _WIN32
#undef fseeko
#define fseeko _fseeki64

// Python's paths are in UTF-8, and fopen would read them in the system's code page.
static FILE *open_to_read(const char *path) {
    int count = MultiByteToWideChar(CP_UTF8, 0, path, -1, NULL, 0);
    wchar_t *wide = count ? malloc(count * sizeof *wide) : NULL;
    if (!wide) return NULL;
    MultiByteToWideChar(CP_UTF8, 0, path, -1, wide, count);
    FILE *file = _wfopen(wide, L"rb");
    free(wide);
    return file;
}
#else
static FILE *open_to_read(const char *path) { return fopen(path, "rb"); }
#endif

bool read_file(const char *path, int64_t offset, size_t bytes, uint8_t *to) {
    FILE *file = open_to_read(path);
    if (!file) return false;
    setvbuf(file, NULL, _IONBF, 0);
    bool is_whole = fseeko(file, offset, SEEK_SET) == 0 && fread(to, 1, bytes, file) == bytes;
    fclose(file);
    return is_whole;
}

// Mapped files

// A signal handler may walk the list at any time, so a guard is reused and never freed.
struct Guard {
    _Atomic bool is_taken, has_faulted;
    _Atomic uintptr_t start;
    _Atomic size_t bytes;
    Guard *next;
};

static Guard *_Atomic guards;

Guard *ggplug_guard(const uint8_t *mapping, size_t bytes) {
    Guard *guard = guards;
    while (guard && atomic_exchange(&guard->is_taken, true)) guard = guard->next;
    if (!guard) {
        if (!(guard = calloc(1, sizeof *guard))) return NULL;
        guard->is_taken = true;
        while (!atomic_compare_exchange_weak(&guards, &guard->next, guard)) continue;
    }
    guard->has_faulted = false;
    guard->start = (uintptr_t)mapping;
    guard->bytes = bytes;
    return guard;
}

bool ggplug_has_faulted(const Guard *guard) { return guard->has_faulted; }

void ggplug_unguard(Guard *guard) {
    guard->bytes = 0;
    guard->is_taken = false;
}

#ifdef _WIN32
// Windows lets no one shorten a mapped file.
void ggplug_catch_faults(void) {}

bool ggplug_lock(const uint8_t *memory, size_t bytes) {
    SIZE_T least, most;
    HANDLE self = GetCurrentProcess();
    return GetProcessWorkingSetSize(self, &least, &most) &&
           SetProcessWorkingSetSize(self, least + bytes, most + bytes) &&
           VirtualLock((void *)memory, bytes);
}

// Unlocking pages that are not locked takes them out of the working set.
void ggplug_release_pages(const uint8_t *mapped, size_t bytes) {
    VirtualUnlock((void *)mapped, bytes);
}

void request_pages(const uint8_t *mapped, size_t bytes) {
#if _WIN32_WINNT >= 0x0602
    WIN32_MEMORY_RANGE_ENTRY range = {(void *)mapped, bytes};
    PrefetchVirtualMemory(GetCurrentProcess(), 1, &range, 0);
#endif
}
#else
static struct sigaction earlier_action;

static void on_bus_fault(int number, siginfo_t *fault, void *context) {
    bool was_sent = fault->si_code <= 0 || fault->si_code == SI_USER;
    for (Guard *guard = guards; guard && !was_sent; guard = guard->next) {
        if ((uintptr_t)fault->si_addr - guard->start >= guard->bytes) continue;
        guard->has_faulted = true;
        int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
        if (mmap((void *)guard->start, guard->bytes, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
    }
    // It is not ours. It recurs under the earlier handler, and is fatal if that hands it back.
    sigaction(SIGBUS, &earlier_action, NULL);
    earlier_action = (struct sigaction){.sa_handler = SIG_DFL};
    if (was_sent) raise(SIGBUS);
}

void ggplug_catch_faults(void) {
    struct sigaction ours = {.sa_sigaction = on_bus_fault, .sa_flags = SA_SIGINFO | SA_ONSTACK},
                     old;
    if (!sigaction(SIGBUS, &ours, &old) && old.sa_sigaction != on_bus_fault) earlier_action = old;
}

static uintptr_t page_of(const uint8_t *byte) { return (uintptr_t)byte & -sysconf(_SC_PAGESIZE); }

bool ggplug_lock(const uint8_t *memory, size_t bytes) {
    return !mlock((void *)page_of(memory), (uintptr_t)memory + bytes - page_of(memory));
}

void ggplug_release_pages(const uint8_t *mapped, size_t bytes) {
    madvise((void *)page_of(mapped), (uintptr_t)mapped + bytes - page_of(mapped), MADV_DONTNEED);
}

void request_pages(const uint8_t *mapped, size_t bytes) {
    // Linux cuts a request down to the disk's read-ahead, which is seldom below this.
    const size_t most = 128 << 10;
    for (uintptr_t at = page_of(mapped), end = (uintptr_t)mapped + bytes; at < end; at += most)
        madvise((void *)at, MIN(end - at, most), MADV_WILLNEED);
}
#endif

// The processor

#ifdef __APPLE__
int32_t system_number(const char *name) {
    int32_t value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, NULL, 0) ? 0 : value;
}
#endif

void ggplug_processor_name(char name[64]) {
#if defined(__x86_64__)
    unsigned words[12] = {0};
    for (unsigned leaf = 0, *w = words; leaf < 3; leaf++, w += 4)
        __get_cpuid(0x80000002 + leaf, w, w + 1, w + 2, w + 3);
    memcpy(name, words, sizeof words);
#elif defined(__APPLE__)
    size_t size = 63;
    sysctlbyname("machdep.cpu.brand_string", name, &size, NULL, 0);
#endif
}

#if defined(__x86_64__)
void cpu_relax(void) { __builtin_ia32_pause(); }

// Whether the processor has all these bits of leaf 7, and the system saves these registers.
static bool x86_has(unsigned leaf7_b, unsigned leaf7_c, unsigned saved_registers) {
    const unsigned basics = bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C;
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || (c & basics) != basics) return false;
    __asm__("xgetbv" : "=a"(a), "=d"(d) : "c"(0));
    if ((a & saved_registers) != saved_registers) return false;
    return __get_cpuid_count(7, 0, &a, &b, &c, &d) && (b & leaf7_b) == leaf7_b &&
           (c & leaf7_c) == leaf7_c;
}

bool cpu_has_avx2(void) { return x86_has(bit_AVX2, 0, 0x06); }

bool cpu_has_avx_vnni(void) {
    const unsigned avx_vnni = 1 << 4; // Older compilers have no name for it.
    unsigned a, b, c, d;
    return cpu_has_avx2() && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & avx_vnni);
}

bool cpu_has_avx512_vnni(void) {
#ifdef GGPLUG_SIMDE
    return cpu_has_avx2();
#else
    return x86_has(bit_AVX512F | bit_AVX512BW | bit_AVX512VL | bit_AVX512DQ, bit_AVX512VNNI, 0xe6);
#endif
}
#elif defined(__aarch64__)
void cpu_relax(void) { __asm__ volatile("yield"); }

// Features go by their numbers where older headers have no names for them.
#if defined(__linux__)
enum { HAS_SVE = 1 << 22, HAS_SVE_I8MM = 1 << 9, HAS_I8MM = 1 << 13, GET_SVE_BYTES = 51 };

bool cpu_has_neon_dot(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
bool cpu_has_i8mm(void) { return cpu_has_neon_dot() && (getauxval(AT_HWCAP2) & HAS_I8MM); }

// Threads inherit the length of their vectors.
bool cpu_has_sve_256(void) {
    return cpu_has_i8mm() && (getauxval(AT_HWCAP) & HAS_SVE) &&
           (getauxval(AT_HWCAP2) & HAS_SVE_I8MM) && (prctl(GET_SVE_BYTES) & 0xffff) == 32;
}
#elif defined(__APPLE__)
bool cpu_has_neon_dot(void) { return true; }
bool cpu_has_i8mm(void) { return system_number("hw.optional.arm.FEAT_I8MM"); }
#elif defined(_WIN32)
enum { FEATURE_DOT = 43, FEATURE_I8MM = 66 };

bool cpu_has_neon_dot(void) { return IsProcessorFeaturePresent(FEATURE_DOT); }
bool cpu_has_i8mm(void) { return IsProcessorFeaturePresent(FEATURE_I8MM); }
#else
bool cpu_has_neon_dot(void) { return false; }
bool cpu_has_i8mm(void) { return false; }
#endif
#else
void cpu_relax(void) {}
#endif

// What the rest of the library needs from the operating system and the processor.
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "api.h"

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))

enum { CACHE_LINE = 64 };

typedef struct Thread Thread;
Thread *thread_start(void (*body)(void *), void *argument);
void thread_join(Thread *thread);
void thread_yield(void);

// Tells the core that this is a spin loop.
void cpu_relax(void);
double seconds_now(void);

// Lets threads sleep until a condition holds. Ring after making it hold.
typedef struct Bell Bell;
Bell *bell_create(void);
void bell_wait(Bell *bell, bool (*condition)(void *), void *argument);
void bell_ring(Bell *bell);
void bell_destroy(Bell *bell);

// False unless all the bytes were read.
bool read_file(const char *path, int64_t offset, size_t bytes, uint8_t *to);
// Starts to read the pages of a mapped file that are not in memory, and does not wait for them.
void request_pages(const uint8_t *mapped, size_t bytes);

// Only on macOS: what sysctl has under this name, or 0.
int32_t system_number(const char *name);

bool cpu_has_avx2(void);
bool cpu_has_avx_vnni(void);
bool cpu_has_avx512_vnni(void);
bool cpu_has_neon_dot(void);
bool cpu_has_i8mm(void);
// Only on Linux.
bool cpu_has_sve_256(void);

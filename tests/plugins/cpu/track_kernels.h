// Given to the compiler with -include, this makes a process fail at exit if it used an instruction
// set and left one of its kernels unrun. For x86-64 ELF.
//
// Assembly is copied wherever a function is inlined and dropped with dead code, so the section ends
// up with one record for each specialisation that the library really holds.
#ifdef ISA
#include <stdio.h>
#include <unistd.h>

#define TRACK_QUOTE(text) #text
#define TRACK_STRING(text) TRACK_QUOTE(text)
#define TRACK_SECTION "tracked_" TRACK_STRING(ISA)

#define TRACK_KERNEL(name, f, tokens)                                                              \
    __asm__ volatile(".pushsection " TRACK_SECTION ", \"aw\"\n.balign 32\n"                        \
                     "1: .long 0, %c0, %c1, %c2\n.asciz \"" name "\"\n.balign 32\n"                \
                     ".popsection\nmovl $1, 1b(%%rip)" ::"i"((f).type),                            \
                     "i"((f).bits), "i"(tokens))

typedef struct {
    int ran, type, bits, tokens;
    char name[16];
} Tracked;

extern Tracked first_tracked[] __asm__("__start_" TRACK_SECTION);
extern Tracked end_of_tracked[] __asm__("__stop_" TRACK_SECTION);

// The optimiser may copy a kernel's first lines, so a kernel ran if any of its records did.
static int has_run(const Tracked *kernel) {
    for (const Tracked *it = first_tracked; it < end_of_tracked; it++)
        if (it->ran && !__builtin_memcmp(&it->type, &kernel->type, sizeof *it - sizeof it->ran))
            return 1;
    return 0;
}

__attribute__((destructor)) static void report_tracked(void) {
    int ran = 0, all = end_of_tracked - first_tracked;
    for (const Tracked *it = first_tracked; it < end_of_tracked; it++) ran += has_run(it);
    if (ran == 0) return;
    fprintf(stderr, TRACK_STRING(ISA) ": %d of %d kernels ran\n", ran, all);
    for (const Tracked *it = first_tracked; it < end_of_tracked; it++)
        if (!has_run(it))
            fprintf(stderr, "never ran: %s, type %d, %d bits, %d tokens\n", it->name, it->type,
                    it->bits, it->tokens);
    if (ran < all) _exit(1);
}
#endif

// Compiles in a moment, and only if the compiler and its assembler know the instruction set ISA.
#include "isa.h"

void trial(vint *sum, const vuint *bytes) {
    *sum = dot_step(*sum, bytes[0], bytes[1], 8);
#ifdef HAS_DOT_SQUARES
    *sum = dot_squares(*sum, bytes[0], bytes[1]);
#endif
}

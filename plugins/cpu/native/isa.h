// For a file that is compiled once for each instruction set, with ISA set to its name.
#pragma once

#define QUOTE(text) #text
#define STRING(text) QUOTE(text)
#define JOIN(a, b) a##b
#define SUFFIXED(isa, suffix) JOIN(isa, suffix)
#define ISA_HEADER STRING(ISA.h)

#include "vector/vector.h"

bool SUFFIXED(ISA, _encode)(int32_t type, const float *rows, const float *importance, int64_t count,
                            int32_t columns, uint8_t *blocks);

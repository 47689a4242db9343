// What the runtime tells races.cpp.
#pragma once
#include "ptx.cuh"

void note_launch(const Kernel &kernel, int shared_bytes, bool overlaps);
void note_block();
void note_barrier();
void note_warp_barrier(int warp);
// The first race since the launch, or null.
const char *found_race();
// Whether the running thread has passed griddepcontrol.wait, or has no need to.
bool has_waited();

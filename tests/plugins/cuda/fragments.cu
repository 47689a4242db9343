// One warp runs each matrix instruction on registers that the test has filled.
#include "common.cuh"

struct Lane {
    u32 a[4], b[2];
    float f16[4];
    int int8[4], int8_half[4];
    u32 loaded[4], transposed[4];
};

KERNEL(32)
void fragments(Lane *lanes) {
    __shared__ Words<4> rows[32];
    begin_kernel();
    Lane own = lanes[lane_id()];
    multiply_f16(own.f16, own.a, own.b[0], own.b[1]);
    multiply_int8(own.int8, own.a, own.b[0], own.b[1]);
    multiply_int8_half(own.int8_half, own.a[0], own.a[1], own.b[0]);
    rows[lane_id()] = {{own.a[0], own.a[1], own.a[2], own.a[3]}};
    __syncthreads();
    load_matrices(own.loaded, &rows[lane_id()]);
    load_transposed_matrices(own.transposed, &rows[lane_id()]);
    lanes[lane_id()] = own;
}

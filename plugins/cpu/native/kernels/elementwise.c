// Ops that treat each value on its own. A task is one row.
#include "../vector/vector.h"

static void add_row(const void *context, int64_t row, int thread) {
    const Add *op = context;
    const float *a = op->a + row * op->width, *b = op->b + row * op->b_stride;
    float *y = op->y + row * op->width;
    for (int i = 0, width = op->width; i < width; i++) y[i] = a[i] + b[i];
}

static bool add(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Add *)arguments)->rows, add_row, arguments);
    return true;
}

static void scale_row(const void *context, int64_t row, int thread) {
    const Scale *op = context;
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES) {
        vfloat x = load_some(op->x + i, end - i) * op->factor;
        store_some(op->y + i, op->cap ? vtanh(x / op->cap) * op->cap : x, end - i);
    }
}

static bool scale(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Scale *)arguments)->rows, scale_row, arguments);
    return true;
}

// Keeps NaN.
INLINE vfloat at_most(vfloat x, float limit) { return vselect(x > limit, vsplat(limit), x); }

INLINE vfloat gated(Activation activation, vfloat gate, vfloat up) {
    const float sqrt_8_over_pi = 1.5957691216f;
    switch (activation) {
    case UNGATED: return up;
    case SILU: return gate * vsigmoid(gate) * up;
    case GELU: return gate * vsigmoid(sqrt_8_over_pi * gate * (1 + 0.044715f * gate * gate)) * up;
    case SIGMOID: return vsigmoid(gate) * up;
    case CLAMPED_SILU:
        gate = at_most(gate, 7);
        return gate * vsigmoid(1.702f * gate) * (1 - at_most(-at_most(up, 7), 7));
    }
    __builtin_unreachable();
}

static void glu_row(const void *context, int64_t row, int thread) {
    const Glu *op = context;
    for (int64_t i = row * op->width, end = i + op->width; i < end; i += LANES) {
        vfloat gate = op->one_gate ? vsplat(op->gate[row]) : load_some(op->gate + i, end - i);
        store_some(op->y + i, gated(op->activation, gate, load_some(op->up + i, end - i)), end - i);
    }
}

static bool glu(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Glu *)arguments)->rows, glu_row, arguments);
    return true;
}

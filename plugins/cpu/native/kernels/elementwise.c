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

static void mul_row(const void *context, int64_t row, int thread) {
    const Add *op = context;
    const float *a = op->a + row * op->width, *b = op->b + row * op->b_stride;
    float *y = op->y + row * op->width;
    for (int i = 0, width = op->width; i < width; i++) y[i] = a[i] * b[i];
}

static bool mul(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Add *)arguments)->rows, mul_row, arguments);
    return true;
}

// This one is applied to logits, so its tasks are pieces that take no notice of rows.
static void scale_piece(const void *context, int64_t piece, int thread) {
    const Scale *op = context;
    int64_t end = MIN((piece + 1) * PIECE_VALUES, (int64_t)*op->rows * op->width);
    for (int64_t i = piece * PIECE_VALUES; i < end; i += LANES) {
        vfloat x = load_some(op->x + i, end - i) * op->factor;
        store_some(op->y + i, op->cap ? vtanh(x / op->cap) * op->cap : x, end - i);
    }
}

static bool scale(Pool *pool, const void *arguments) {
    const Scale *op = arguments;
    parallel_for(pool, ceil_div((int64_t)*op->rows * op->width, PIECE_VALUES), scale_piece, op);
    return true;
}

// Keeps NaN.
INLINE vfloat at_most(vfloat x, float limit) { return vselect(x > limit, vsplat(limit), x); }

static void clamp_row(const void *context, int64_t row, int thread) {
    const Clamp op = *(const Clamp *)context;
    for (int64_t i = row * op.width, end = i + op.width; i < end; i += LANES) {
        vfloat x = at_most(load_some(op.x + i, end - i), op.high);
        store_some(op.y + i, vselect(x < op.low, vsplat(op.low), x), end - i);
    }
}

static bool clamp(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Clamp *)arguments)->rows, clamp_row, arguments);
    return true;
}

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

// x × Φ(x). The polynomial is a minimax fit of log Φ(−|x|), which gives Φ to 2e-8 before rounding.
// It keeps falling past the fitted range of 0 to 6, so it needs no clamp.
INLINE vfloat exact_gelu(vfloat x) {
    const float fit[] = {2.28390968e-5f,  -1.08963257e-4f, -1.40464096e-4f, 4.95113146e-3f,
                         -3.64224908e-2f, -0.318288353f,   -0.797886532f,   -0.693147152f};
    vfloat size = (vfloat)((vint)x & 0x7fffffff), series = vsplat(-1.57636279e-6f);
    UNROLL
    for (int i = 0; i < 8; i++) series = vfma(series, size, vsplat(fit[i]));
    vfloat tail = vexp(series);
    return x * vselect(x < 0.f, tail, 1 - tail);
}

static void gelu_row(const void *context, int64_t row, int thread) {
    const Gelu op = *(const Gelu *)context;
    for (int64_t i = row * op.width, end = i + op.width; i < end; i += LANES) {
        vfloat x = load_some(op.x + i, end - i);
        store_some(op.y + i, op.exact ? exact_gelu(x) : gated(GELU, x, vsplat(1)), end - i);
    }
}

static bool gelu(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Gelu *)arguments)->rows, gelu_row, arguments);
    return true;
}

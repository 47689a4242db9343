// RoPE, after a norm of each head if there is one. A task is one token, with all its heads.
#include "../vector/vector.h"

enum { PAIRS_AT_ONCE = 64 };

INLINE void turn(float *restrict a, float *restrict b, int stride, const float *restrict cosines,
                 const float *restrict sines, int count) {
    for (int i = 0; i < count; i++) {
        float first = a[i * stride], second = b[i * stride];
        a[i * stride] = first * cosines[i] - second * sines[i];
        b[i * stride] = first * sines[i] + second * cosines[i];
    }
}

static void rope_token(const void *context, int64_t token, int thread) {
    const Rope *op = context;
    int64_t size = op->head_size;
    for (const RopeTarget *it = op->targets; it < op->targets + 2; it++)
        for (int64_t head = token * it->heads; head < (token + 1) * it->heads; head++) {
            const float *x = it->x + head * size;
            if (it->norm) rms_norm(x, it->norm, op->eps, size, it->y + head * size);
            if (!it->norm) memcpy(it->y + head * size, x, size * sizeof *x);
        }

    for (int first = 0; first < op->pairs; first += PAIRS_AT_ONCE) {
        float cosines[PAIRS_AT_ONCE], sines[PAIRS_AT_ONCE];
        int count = MIN(op->pairs - first, PAIRS_AT_ONCE);
        for (int i = 0; i < count; i++) {
            float angle = (float)op->positions[token] * op->frequencies[first + i];
            cosines[i] = op->magnitude * cosf(angle);
            sines[i] = op->magnitude * sinf(angle);
        }
        for (const RopeTarget *it = op->targets; it < op->targets + 2; it++)
            for (int64_t head = token * it->heads; head < (token + 1) * it->heads; head++) {
                float *y = it->y + head * size;
                if (op->interleaved)
                    turn(y + 2 * first, y + 2 * first + 1, 2, cosines, sines, count);
                else
                    turn(y + first, y + first + op->pairs, 1, cosines, sines, count);
            }
    }
}

static bool rope(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Rope *)arguments)->rows, rope_token, arguments);
    return true;
}

static void axial_rope_token(const void *context, int64_t token, int thread) {
    const AxialRope *op = context;
    const int32_t *positions = op->positions + token * op->axis_count;
    int64_t width = op->heads * op->head_size;
    float *row = memcpy(op->y + token * width, op->x + token * width, width * sizeof(float));
    // Unless they are interleaved, the pairs are in runs of `gap`, whose first values are adjacent.
    int gap = op->gap, run = gap == 1 ? op->pairs : gap;
    for (int first = 0, count; first < op->pairs; first += count) {
        float cosines[PAIRS_AT_ONCE], sines[PAIRS_AT_ONCE];
        count = MIN(run - first % run, PAIRS_AT_ONCE);
        for (int i = 0; i < count; i++) {
            float angle = (float)positions[(int)op->axes[first + i]] * op->frequencies[first + i];
            cosines[i] = cosf(angle);
            sines[i] = sinf(angle);
        }
        for (int head = 0; head < op->heads; head++) {
            float *y = row + head * op->head_size + first + first / gap * gap;
            if (gap == 1)
                turn(y, y + 1, 2, cosines, sines, count);
            else
                turn(y, y + gap, 1, cosines, sines, count);
        }
    }
}

static bool axial_rope(Pool *pool, const void *arguments) {
    const AxialRope *op = arguments;
    for (int i = 0; i < op->pairs; i++)
        if (!(op->axes[i] >= 0 && op->axes[i] < (double)op->axis_count)) return false;
    parallel_for(pool, *op->rows, axial_rope_token, op);
    return true;
}

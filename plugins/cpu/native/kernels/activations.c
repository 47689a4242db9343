// The inputs of a matmul, in the form that each size of weight block takes.
//
// Float weights take rows of floats. For the others, activations are rounded to 8 bits in blocks of
// the weights' own size. Those are stored as [stretch][token], where a stretch is 256 columns.
#include "formats.h"

// Of a short block: Σ q, which a weight's centre multiplies, and scale × Σ q, for an offset.
typedef struct {
    float scale;
    int32_t sum;
    float scaled_sum;
} ShortSums;

// One token's stretch, as short blocks or as a long one, whose groups each need their Σ q.
typedef struct {
    int8_t q[STRETCH];
    union {
        ShortSums shorts[STRETCH / SHORT_BLOCK];
        struct {
            float scale;
            int16_t sums_of_16[STRETCH / 16], sums_of_32[STRETCH / 32];
#ifdef HAS_HALF_SUMS
            // Of each 16: −32 Σ q over the first two bytes of its words, and over the last two.
            int16_t centres[STRETCH / 16][2];
#endif
        };
    };
} Stretch;

// NaN if there is one, which then reaches the scale and the result.
INLINE float largest_size(const float *x, int count) {
    vint sizes = {0};
    UNROLL
    for (int i = 0; i < count; i += LANES) sizes = vmax_int(sizes, (vint)load(x + i) & 0x7fffffff);
    UNROLL
    for (int level = 1; 1 << level <= LANES; level++)
        sizes = vmax_int(sizes, (vint)swap_lanes((vfloat)sizes, LANES >> level));
    return ((vfloat)sizes)[0];
}

// Returns the scale, and gives the sum of each `group` of q.
INLINE float round_block(const float *restrict x, int size, int8_t *restrict q, int group,
                         int16_t *restrict sums) {
    float largest = largest_size(x, size), inverse = largest > 0x1p-100f ? 127 / largest : 0;
    for (int first = 0; first < size; first += group) {
        vint sum = {0};
        UNROLL
        for (int i = first; i < first + group; i += LANES) {
            vint steps = (vint)((vuint)(load(x + i) * inverse + ROUNDER) << 24) >> 24;
            store_bytes(q + i, steps);
            sum += steps;
        }
        sums[first / group] = sum_lanes(to_floats(sum));
    }
    return largest / 127;
}

static void round_shorts(const float *x, int count, Stretch *to) {
    for (int i = 0; i < count; i += SHORT_BLOCK) {
        int16_t sum;
        float scale = round_block(x + i, SHORT_BLOCK, to->q + i, SHORT_BLOCK, &sum);
        to->shorts[i / SHORT_BLOCK] = (ShortSums){scale, sum, scale * sum};
    }
}

static void round_long(const float *x, Stretch *to) {
    to->scale = round_block(x, LONG_BLOCK, to->q, 16, to->sums_of_16);
    for (int g = 0; g < LONG_BLOCK / 32; g++)
        to->sums_of_32[g] = to->sums_of_16[2 * g] + to->sums_of_16[2 * g + 1];
#ifdef HAS_HALF_SUMS
    for (int g = 0; g < LONG_BLOCK / 16; g++) {
        int first = 0;
        for (int i = 16 * g; i < 16 * g + 16; i += 4) first += to->q[i] + to->q[i + 1];
        to->centres[g][0] = -32 * first;
        to->centres[g][1] = -32 * (to->sums_of_16[g] - first);
    }
#endif
}

// Some tokens in each form that is needed, one form after another. Block sizes are powers of two,
// and `block_sizes` has the bit of each. Token t gives row `first` + t of the result, or if there
// are `targets`, the row at that place among them.
typedef struct {
    uint8_t *data;
    int first, tokens, columns, block_sizes;
    const int32_t *targets;
} Batch;

INLINE size_t token_bytes(size_t columns, int block_sizes) {
    int rounded_forms = !!(block_sizes & SHORT_BLOCK) + !!(block_sizes & LONG_BLOCK);
    return (block_sizes & 1) * columns * sizeof(float) +
           rounded_forms * ceil_div(columns, STRETCH) * sizeof(Stretch);
}

INLINE size_t batch_bytes(int columns, int block_sizes, size_t tokens) {
    return round_up(tokens * token_bytes(columns, block_sizes), CACHE_LINE);
}

// A batch's memory may be cut into batches of its own.
INLINE Batch part_of(Batch whole, int first, int most_tokens) {
    whole.data += first * token_bytes(whole.columns, whole.block_sizes);
    whole.first += first;
    whole.tokens = MIN(whole.tokens - first, most_tokens);
    return whole;
}

INLINE int64_t row_of(const Batch *batch, int token) {
    return batch->targets ? batch->targets[batch->first + token] : batch->first + token;
}

INLINE float *floats_of(const Batch *batch, size_t token) {
    return (float *)batch->data + token * batch->columns;
}

INLINE Stretch *stretch_of(const Batch *batch, int block_size, int column, int token) {
    size_t earlier_forms = token_bytes(batch->columns, batch->block_sizes & (block_size - 1));
    Stretch *form = (Stretch *)(batch->data + batch->tokens * earlier_forms);
    return form + (size_t)column / STRETCH * batch->tokens + token;
}

static void set_token(const Batch *batch, int token, const float *x) {
    int columns = batch->columns, sizes = batch->block_sizes;
    if (sizes & 1) memcpy(floats_of(batch, token), x, columns * sizeof *x);
    for (int i = 0; i < columns; i += STRETCH) {
        if (sizes & SHORT_BLOCK)
            round_shorts(x + i, MIN(columns - i, STRETCH),
                         stretch_of(batch, SHORT_BLOCK, i, token));
        if (sizes & LONG_BLOCK) round_long(x + i, stretch_of(batch, LONG_BLOCK, i, token));
    }
}

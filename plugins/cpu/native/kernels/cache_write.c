// Rounds keys and values into the pages of cache.c, exactly as the kv_write op defines.
//
// Positions share bytes and cache lines, so a page's head has one writer. A task takes some heads
// of the tokens whose page numbers leave one remainder.
#include "formats.h"

enum { WRITE_TASKS_PER_THREAD = 8, MAX_MULTIPLE = 63 };

static void write_floats(const Side *side, uint8_t *head, int slot, const float *x) {
    int type = side->f.type, width = side->f.bits / 8, size = side->size;
    for (int i = 0; i < size; i += LANES) {
        vfloat values = load_some(x + i, size - i);
        vhalves halves = type == TYPE_bf16 ? to_bf16(values) : to_f16(values);
        int lane = side->is_keys ? slot : i, step = side->is_keys ? i : slot;
        uint8_t *to = head + float_step_at(side, lane, step) + lane % PANEL_ROWS * width;
        if (!side->is_keys) {
            type == TYPE_f32 ? store(to, values) : (void)memcpy(to, &halves, sizeof halves);
            continue;
        }
        for (int j = 0; j < MIN(size - i, LANES); j++) {
            if (type == TYPE_f32) ((float *)to)[j * PANEL_ROWS] = values[j];
            if (type != TYPE_f32) ((uint16_t *)to)[j * PANEL_ROWS] = halves[j];
        }
    }
}

// A run of a head, padded with zeros. If a value is not finite, both bounds are NaN.
typedef struct {
    vfloat values[RUN / LANES];
    float low, high;
} Run;

static void load_run(const float *x, int count, Run *run) {
    vfloat highs = vsplat(-INFINITY), depths = highs, faults = {0};
    for (int i = 0; i < RUN; i += LANES) {
        vfloat values = run->values[i / LANES] =
            i < count ? load_some(x + i, count - i) : vsplat(0);
        highs = vmax(highs, values);
        depths = vmax(depths, -values);
        faults += values * 0;
    }
    float fault = sum_lanes(faults);
    run->low = fault - max_lanes(depths);
    run->high = fault + max_lanes(highs);
}

INLINE float max_or_nan(float a, float b) { return a > b || __builtin_isnan(a) ? a : b; }

// clamp(rint(x / step)), where a step of zero gives a quotient of zero.
INLINE vfloat steps(vfloat x, float step, float least, float most) {
    vfloat quotient = step == 0 ? vsplat(0) : x / step;
    quotient = vselect(quotient > least, quotient, vsplat(least));
    return vselect(quotient < most, quotient, vsplat(most)) + ROUNDER - ROUNDER;
}

// Stores x as one position's half float, and returns what that reads back as.
static float store_half(uint8_t *halves, int slot, float x) {
    vhalves rounded = to_f16(vsplat(x));
    ((uint16_t *)halves)[slot] = rounded[0];
    return load_f16((const uint8_t *)&rounded)[0];
}

INLINE void store_quant(int bits, uint8_t *slab, unsigned lane, int step, unsigned q) {
    uint8_t *byte = slab + step_at(bits, lane, step) + lane % step_bytes(bits);
    int shift = lane % PANEL_ROWS / step_bytes(bits) * 4;
    *byte = bits == 8 ? q : (*byte & ~(15 << shift)) | (q & 15) << shift;
    if (bits != 5) return;
    uint32_t *fifth_bits = (uint32_t *)(slab + fifth_bits_at(bits)) + step;
    *fifth_bits = (*fifth_bits & ~(1u << lane)) | (unsigned)(q < 16) << lane;
}

static void store_run(const Side *side, uint8_t *slab, int slot, const Run *run, float raise,
                      float step, int least, int most) {
    int bits = side->f.bits, bias = least < 0 ? centre(bits) : 0;
    bool is_keys = side->is_keys;
    for (int i = 0; i < RUN; i += LANES) {
        vfloat rounded = steps(run->values[i / LANES] + raise, step, least, most);
        vint q = __builtin_convertvector(rounded, vint) + bias;
        for (int j = 0; j < LANES; j++) {
            int lane = is_keys ? slot : i + j, at = is_keys ? i + j : slot;
            if (bits == 8) store_quant(8, slab, lane, at, q[j]);
            if (bits == 5) store_quant(5, slab, lane, at, q[j]);
            if (bits == 4) store_quant(4, slab, lane, at, q[j]);
        }
    }
}

// Q8_0, Q5_0 and Q4_0: x ≈ d × q.
static void encode_centred(const Side *side, uint8_t *slab, int slot, const Run *run) {
    int bits = side->f.bits, half = 1 << (bits - 1);
    float extreme = run->high > -run->low ? run->high : run->low;
    float d = bits == 8 ? fabsf(extreme) / 127 : extreme / -half;
    d = store_half(slab + slab_scales_at(bits), slot, d);
    store_run(side, slab, slot, run, 0, d, bits == 8 ? -127 : -half, half - 1);
}

// Q5_K and Q4_K: x ≈ d × s × q − dmin × m, for the `count` runs of one block.
static void encode_offset(const Side *side, uint8_t *block_scales, uint8_t *const *slabs, int slot,
                          const Run *runs, int count) {
    int bits = side->f.bits, top = (1 << bits) - 1;
    float m[BLOCK_RUNS], scales[BLOCK_RUNS], deepest = 0, largest = 0;
    for (int i = 0; i < count; i++) deepest = max_or_nan(deepest, -runs[i].low);
    float dmin = store_half(block_scales + HALVES_BYTES, slot, deepest / MAX_MULTIPLE);
    for (int i = 0; i < count; i++) {
        m[i] = steps(vsplat(-runs[i].low), dmin, 0, MAX_MULTIPLE)[0];
        scales[i] = (runs[i].high + dmin * m[i]) / top;
        largest = max_or_nan(largest, scales[i]);
    }
    float d = store_half(block_scales, slot, largest / MAX_MULTIPLE);
    for (int i = 0; i < count; i++) {
        float s = steps(vsplat(scales[i]), d, 1, MAX_MULTIPLE)[0];
        slabs[i][slab_scales_at(bits) + slot] = s;
        slabs[i][slab_scales_at(bits) + PAGE_SLOTS + slot] = m[i];
        store_run(side, slabs[i], slot, &runs[i], dmin * m[i], d * s, 0, top);
    }
}

// Heads `first` to `end` of the row x. They hold whole blocks, or end the row.
static void write_heads(const Side *side, int first, int end, uint8_t *page, int slot,
                        const float *x) {
    Run runs[BLOCK_RUNS];
    uint8_t *slabs[BLOCK_RUNS];
    x += first * side->size;
    for (int head = first, count = 0; head < end; head++, x += side->size) {
        if (is_float(side->f)) {
            write_floats(side, page + head_at(side, head), slot, x);
            continue;
        }
        for (int run = 0; run < side->runs; run++) {
            load_run(x + run * RUN, side->size - run * RUN, &runs[count]);
            slabs[count] = page + slab_at(side, head, run);
            if (!is_k_quant(side->f)) {
                encode_centred(side, slabs[0], slot, runs);
            } else if (++count == BLOCK_RUNS || (head == end - 1 && run == side->runs - 1)) {
                uint8_t *block_scales = page + block_scales_at(side, head, run);
                encode_offset(side, block_scales, slabs, slot, runs, count);
                count = 0;
            }
        }
    }
}

typedef struct {
    const KVWrite *op;
    Layout layout;
    int remainders, task_heads;
} WriteJob;

// The fewest heads that hold whole blocks.
INLINE int block_heads(const Side *side) {
    return is_k_quant(side->f) ? BLOCK_RUNS >> __builtin_ctz(side->runs | BLOCK_RUNS) : 1;
}

static void write_pages(const void *context, int64_t task, int thread) {
    const WriteJob *job = context;
    const KVWrite *op = job->op;
    const Side *keys = &job->layout.keys, *values = &job->layout.values;
    int heads = op->cache.heads, first = task / job->remainders * job->task_heads;
    int end = MIN(first + job->task_heads, heads);
    for (int64_t token = 0; token < *op->at.rows; token++) {
        int page = *own_page(&op->at, op->at.table, token);
        if (page % job->remainders != task % job->remainders) continue;
        int slot = op->at.positions[token] % PAGE_SLOTS;
        uint8_t *to = page_at(&job->layout, page);
        write_heads(keys, first, end, to, slot, op->k + token * heads * keys->size);
        write_heads(values, first, end, to, slot, op->v + token * heads * values->size);
    }
}

static bool kv_write(Pool *pool, const void *arguments) {
    const KVWrite *op = arguments;
    const Addresses *at = &op->at;
    if (!tokens_in_range(at)) return false;
    for (int t = 0; t < *at->rows; t++)
        if (!all_below(own_page(at, at->table, t), 1, op->cache.pages)) return false;
    WriteJob job = {op, layout_of(&op->cache)};
    job.task_heads = MAX(block_heads(&job.layout.keys), block_heads(&job.layout.values));
    int64_t groups = ceil_div(op->cache.heads, job.task_heads);
    job.remainders = MIN(*at->rows, ceil_div(pool_threads(pool) * WRITE_TASKS_PER_THREAD, groups));
    parallel_for(pool, groups * job.remainders, write_pages, &job);
    return true;
}

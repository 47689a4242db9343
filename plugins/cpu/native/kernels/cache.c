// The paged cache. A page holds each head's keys and then its values.
//
// Both are panels, so that attention's two products are register tiles. For keys the lanes are
// positions, and a tile steps through a key's values. For values it is the other way round.
//
// Floats are float panels (formats.h), with a value's head padded to whole panels.
//
// A quantized head is a slab for each run of 32 values, which holds that run of all 32 positions:
//
//   quants       [panel][step][lane], a byte each. With fewer bits, a byte has the low four of a
//                lane in the panel's first half, and of the same lane in its second half
//   fifth bits   a word for each step, with an inverted bit for each lane, in 5-bit types
//   scales       a half float for each position, or for a K-quant a byte of s, and then one of m
//
// A K-quant's block is eight runs, of whichever heads. Its d and dmin are at the end of the page,
// as [block][d, dmin][position]. Runs that would only fill up the last block are not stored.
#include "formats.h"

enum { PAGE_SLOTS = 32, RUN = 32, BLOCK_RUNS = 8, HALVES_BYTES = 2 * PAGE_SLOTS };

// The keys or the values of a page.
typedef struct {
    Format f;
    bool is_keys;
    int size, runs;
    // Offsets in a page: of the first head, from one head to the next, and of d and dmin.
    size_t start, head_stride, blocks_at;
} Side;

typedef struct {
    uint8_t *data;
    size_t page_bytes;
    Side keys, values;
} Layout;

INLINE bool is_k_quant(Format f) { return f.size > RUN; }

// What Q8_0, Q5_0 and Q4_0 add to a signed quant to store it.
INLINE int centre(int bits) { return bits == 8 ? 0 : 1 << (bits - 1); }

INLINE size_t step_bytes(int bits) { return bits == 8 ? PANEL_ROWS : PANEL_ROWS / 2; }
INLINE size_t fifth_bits_at(int bits) { return RUN * PAGE_SLOTS / PANEL_ROWS * step_bytes(bits); }
INLINE size_t slab_scales_at(int bits) { return RUN * PAGE_SLOTS * bits / 8; }
INLINE size_t slab_bytes(int bits) { return slab_scales_at(bits) + HALVES_BYTES; }

// Where a slab has one step of the panel that `lane` is in.
INLINE size_t step_at(int bits, unsigned lane, int64_t step) {
    return (lane / PANEL_ROWS * RUN + step) * step_bytes(bits);
}

// The same for floats, from the start of a head.
INLINE size_t float_step_at(const Side *side, unsigned lane, int step) {
    size_t steps = side->is_keys ? side->size : PAGE_SLOTS;
    return (lane / PANEL_ROWS * steps + step) * block_bytes(side->f);
}

INLINE size_t head_at(const Side *side, int head) { return side->start + head * side->head_stride; }

INLINE size_t slab_at(const Side *side, int head, int run) {
    return head_at(side, head) + run * slab_bytes(side->f.bits);
}

INLINE size_t block_scales_at(const Side *side, int head, int run) {
    return side->blocks_at + (size_t)(head * side->runs + run) / BLOCK_RUNS * 2 * HALVES_BYTES;
}

INLINE size_t head_bytes(const Side *side) {
    if (!is_float(side->f)) return side->runs * slab_bytes(side->f.bits);
    return float_step_at(side, side->is_keys ? PAGE_SLOTS : round_up(side->size, PANEL_ROWS), 0);
}

INLINE size_t block_scales_bytes(const Side *side, int heads) {
    return is_k_quant(side->f) ? ceil_div(heads * side->runs, BLOCK_RUNS) * 2 * HALVES_BYTES : 0;
}

static Layout layout_of(const Cache *it) {
    Side keys = {format_of(it->key_type), true, it->key_size, ceil_div(it->key_size, RUN)};
    Side values = {format_of(it->value_type), false, it->value_size, ceil_div(it->value_size, RUN)};
    values.start = head_bytes(&keys);
    keys.head_stride = values.head_stride = values.start + head_bytes(&values);
    keys.blocks_at = it->heads * keys.head_stride;
    values.blocks_at = keys.blocks_at + block_scales_bytes(&keys, it->heads);
    size_t end = values.blocks_at + block_scales_bytes(&values, it->heads);
    return (Layout){it->data, end, keys, values};
}

static size_t page_bytes(const Cache *cache) { return layout_of(cache).page_bytes; }

INLINE uint8_t *page_at(const Layout *layout, int page) {
    return layout->data + page * layout->page_bytes;
}

INLINE const int32_t *pages_of(const Addresses *at, const int32_t *table, int64_t token) {
    return table + (int64_t)at->sequences[token] * at->table_width;
}

INLINE const int32_t *own_page(const Addresses *at, const int32_t *table, int64_t token) {
    return pages_of(at, table, token) + at->positions[token] / PAGE_SLOTS;
}

static bool tokens_in_range(const Addresses *at) {
    return all_below(at->sequences, *at->rows, *at->table_rows) &&
           all_below(at->positions, *at->rows, (int64_t)at->table_width * PAGE_SLOTS);
}

static bool copy_pages(Pool *pool, const void *arguments) {
    const CopyPages *op = arguments;
    Layout layout = layout_of(&op->cache);
    if (!all_below(op->sources, *op->rows, op->cache.pages)) return false;
    if (!all_below(op->targets, *op->rows, op->cache.pages)) return false;
    for (int i = 0; i < *op->rows; i++)
        memmove(page_at(&layout, op->targets[i]), page_at(&layout, op->sources[i]),
                layout.page_bytes);
    return true;
}

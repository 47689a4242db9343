// The paged cache.
//
// Layout. A page holds each head's keys and then its values, both as float panels (formats.h), so
// that attention's two products are plain float tiles. In a key panel the lanes are positions and
// the columns are a key's values. In a value panel it is the other way round, and the head is
// padded to whole panels. A write task is one token.
#include "formats.h"

enum { PAGE_SLOTS = 32 };

INLINE size_t key_panel_bytes(const Cache *cache) {
    return cache->key_size * block_bytes(format_of(cache->key_type));
}

INLINE size_t value_panel_bytes(const Cache *cache) {
    return PAGE_SLOTS * block_bytes(format_of(cache->value_type));
}

INLINE size_t keys_bytes(const Cache *cache) {
    return PAGE_SLOTS / PANEL_ROWS * key_panel_bytes(cache);
}

INLINE size_t head_bytes(const Cache *cache) {
    return keys_bytes(cache) + ceil_div(cache->value_size, PANEL_ROWS) * value_panel_bytes(cache);
}

static size_t page_bytes(const Cache *cache) { return cache->heads * head_bytes(cache); }

INLINE const int32_t *pages_of(const Addresses *at, int64_t token) {
    return at->table + (int64_t)at->sequences[token] * at->table_width;
}

INLINE uint8_t *head_at(const Cache *cache, int page, int head) {
    return cache->data + ((size_t)page * cache->heads + head) * head_bytes(cache);
}

static bool tokens_in_range(const Addresses *at) {
    return all_below(at->sequences, *at->rows, *at->table_rows) &&
           all_below(at->positions, *at->rows, (int64_t)at->table_width * PAGE_SLOTS);
}

// Stores the lanes of `x` that are among the first `count`, `stride` elements apart.
INLINE void store_as(int type, uint8_t *to, size_t stride, vfloat x, int count) {
    vhalves halves = to_f16(x);
    for (int i = 0; i < MIN(count, LANES); i++) {
        if (type == TYPE_f16) ((uint16_t *)to)[i * stride] = halves[i];
        if (type == TYPE_f32) ((float *)to)[i * stride] = x[i];
    }
}

static void write_token(const void *context, int64_t token, int thread) {
    const KVWrite *op = context;
    const Cache cache = op->cache;
    int position = op->at.positions[token], slot = position % PAGE_SLOTS;
    int page = pages_of(&op->at, token)[position / PAGE_SLOTS];
    size_t key_width = format_of(cache.key_type).bits / 8;
    size_t value_width = format_of(cache.value_type).bits / 8;
    for (int head = 0; head < cache.heads; head++) {
        uint8_t *keys = head_at(&cache, page, head), *values = keys + keys_bytes(&cache);
        keys += slot / PANEL_ROWS * key_panel_bytes(&cache) + slot % PANEL_ROWS * key_width;
        values += slot * PANEL_ROWS * value_width;

        const float *k = op->k + (token * cache.heads + head) * cache.key_size;
        for (int i = 0, left = cache.key_size; left > 0; i += LANES, left -= LANES)
            store_as(cache.key_type, keys + i * key_width * PANEL_ROWS, PANEL_ROWS,
                     load_some(k + i, left), left);

        const float *v = op->v + (token * cache.heads + head) * cache.value_size;
        for (int i = 0, left = cache.value_size; left > 0; i += LANES, left -= LANES) {
            size_t at = i / PANEL_ROWS * value_panel_bytes(&cache) + i % PANEL_ROWS * value_width;
            store_as(cache.value_type, values + at, 1, load_some(v + i, left), LANES);
        }
    }
}

static bool kv_write(Pool *pool, const void *arguments) {
    const KVWrite *op = arguments;
    const Addresses *at = &op->at;
    if (!tokens_in_range(at)) return false;
    for (int t = 0; t < *at->rows; t++)
        if (!all_below(pages_of(at, t) + at->positions[t] / PAGE_SLOTS, 1, op->cache.pages))
            return false;
    parallel_for(pool, *at->rows, write_token, op);
    return true;
}

static bool copy_pages(Pool *pool, const void *arguments) {
    const CopyPages *op = arguments;
    const Cache *cache = &op->cache;
    if (!all_below(op->sources, *op->rows, cache->pages)) return false;
    if (!all_below(op->targets, *op->rows, cache->pages)) return false;
    for (int i = 0; i < *op->rows; i++)
        memmove(head_at(cache, op->targets[i], 0), head_at(cache, op->sources[i], 0),
                page_bytes(cache));
    return true;
}

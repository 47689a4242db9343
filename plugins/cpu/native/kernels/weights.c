// Into the panel layout of formats.h, and one row back out of it. A task is one token's row.
#include "formats.h"

INLINE void repack_as(Format f, const Matrix *matrix, const uint8_t *rows, int count) {
    TRACK_KERNEL("repack", f, 0);
    size_t blocks = matrix->columns / f.size, stored = block_bytes(f) / PANEL_ROWS;
    int words_at = f.scales_at ? 0 : f.scale_bytes, width = scale_width(f);
    for (int top = 0; top < count; top += PANEL_ROWS) {
        uint8_t *to = panel_at(matrix, f, top / PANEL_ROWS);
        int height = MIN(count - top, PANEL_ROWS);
        for (size_t block = 0; block < blocks; block++, to += block_bytes(f))
            for (int row = 0; row < height; row++) {
                const uint8_t *from = rows + ((top + row) * blocks + block) * stored;
                for (int i = 0; i < f.scale_bytes / width; i++)
                    memcpy(to + (i * PANEL_ROWS + row) * width, from + f.scales_at + i * width,
                           width);
                for (int i = 0; i < f.words; i++) {
                    uint32_t bits;
                    memcpy(&bits, from + words_at + 4 * i, 4);
                    if (i == 0 && (f.type == TYPE_q5_0 || f.type == TYPE_q5_1))
                        bits = spread_fifth_bits(bits);
                    if (f.type == TYPE_q8_0) bits ^= BYTE_BIAS * 0x01010101u;
                    memcpy(to + f.scale_bytes * PANEL_ROWS + (i * PANEL_ROWS + row) * 4, &bits, 4);
                }
            }
    }
}

static void repack(const Matrix *matrix, const uint8_t *rows, int32_t count) {
#define AS_REPACK(name, id, ...)                                                                   \
    case id: repack_as(format_of(id), matrix, rows, count); break;
    switch (matrix->type) { ALL_FORMATS(AS_REPACK) }
}

static bool load_pieces(const Piece *pieces, int32_t count, uint8_t *spare) {
    for (const Piece *it = pieces; it < pieces + count; it++) {
        if (!read_file(it->path, it->offset, it->bytes, spare)) return false;
        repack(&it->matrix, spare, it->count);
    }
    return true;
}

static void lookup_row(const void *context, int64_t token, int thread) {
    const Lookup *op = context;
    Format f = format_of(op->table.type);
    int id = op->ids[token], vector = id % PANEL_ROWS / LANES, lane = id % LANES;
    const uint8_t *block = panel_at(&op->table, f, id / PANEL_ROWS);
    float *y = op->y + token * op->table.columns, *end = y + op->table.columns;
    for (; y < end; block += block_bytes(f)) {
        if (is_coded(f)) {
            decode_coded(&op->table, block, vector, lane, y);
            y += f.size;
            continue;
        }
        Block b = block_at(f, block, vector, 0);
        if (is_float(f)) *y++ = float_value(f, b)[lane];
        for (int i = 0; i < f.size / 4; i++) {
            b.span = 4 * i / SPAN;
            Multiples m = multiples(f, b, 4 * i / f.group);
            float scale = scale_of(f, b)[lane] * m.scale[lane];
            float offset = has_offset(f) ? offset_of(f, b)[lane] * m.minimum[lane] : 0;
            uint32_t bytes = quants(f, b, i % (SPAN / 4))[lane];
            for (int byte = 0; byte < 4; byte++, bytes >>= 8) {
                int q = BYTE_BIAS ? (uint8_t)bytes : (int8_t)bytes;
                *y++ = scale * (q - centre_of(f)) + offset;
            }
        }
    }
}

static bool lookup(Pool *pool, const void *arguments) {
    const Lookup *op = arguments;
    if (!all_below(op->ids, *op->rows, op->table.rows)) return false;
    parallel_for(pool, *op->rows, lookup_row, op);
    return true;
}

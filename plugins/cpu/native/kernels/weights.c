// Into the panel layout of formats.h, and one row back out of it. A task is one token's row.
//
// Rows are repacked a stretch of columns at a time, by transposing their 32-bit words. Loading does
// that once. For a mapped matrix it is done at each use, into a buffer that stays in the nearest
// cache, so the tiles read the same bytes and give the same bits.
#include "formats.h"

// A stretch is 256 columns, or 64 of floats. None takes more bytes in a row than Q8_0's.
enum { STRETCH = LONG_BLOCK, FLOAT_STRETCH = 64, MOST_STRETCH_BYTES = 272, QUAD_BYTES = 16 };

typedef struct {
    _Alignas(CACHE_LINE) uint8_t bytes[MOST_STRETCH_BYTES * PANEL_ROWS];
} Repacked;

// With a `stride`, its `height` rows lie as in the file.
typedef struct {
    const uint8_t *start;
    size_t stride;
    int height;
} Panel;

INLINE int stretch_columns(Format f) { return is_float(f) ? FLOAT_STRETCH : STRETCH; }
INLINE size_t row_bytes(Format f, size_t columns) {
    return columns / f.size * (block_bytes(f) / PANEL_ROWS);
}

INLINE Panel panel_of(const Matrix *matrix, Format f, int64_t index) {
    if (!matrix->mapped ||
        (matrix->is_filled && __atomic_load_n(matrix->is_filled, __ATOMIC_ACQUIRE)))
        return (Panel){panel_at(matrix, f, index)};
    size_t stride = row_bytes(f, matrix->columns), top = index * PANEL_ROWS;
    return (Panel){matrix->mapped + top * stride, stride, MIN(matrix->rows - top, PANEL_ROWS)};
}

// LANES rows. They are read across, which no processor foresees, so the next panel is prefetched at
// the same pace, from `ahead` on.
typedef struct {
    const uint8_t *start;
    size_t stride;
    uintptr_t ahead;
} Rows;

// Four words of each row from `byte` on, as a vector for each word.
INLINE void load_quad(Rows *rows, size_t byte, vuint words[4]) {
    UNROLL
    for (int i = 0; i < LANES * QUAD_BYTES; i += CACHE_LINE, rows->ahead += CACHE_LINE)
        __builtin_prefetch((const void *)rows->ahead);
    vuint r[4];
    UNROLL
    for (int i = 0; i < 4; i++)
        r[i] = load_spaced(rows->start + byte + i * rows->stride, 4 * rows->stride);
    UNROLL
    for (int i = 0; i < 4; i++)
        words[i] = zip(zip(r[0], r[2], i / 2), zip(r[1], r[3], i / 2), i % 2);
}

INLINE void store_halves(const uint8_t *to, vuint x) {
    vhalves halves = __builtin_convertvector(x, vhalves);
    memcpy((uint8_t *)to, &halves, sizeof halves);
}

INLINE void store_word(Format f, Block to, int i, vuint bits) {
    if ((f.type == TYPE_q5_0 || f.type == TYPE_q5_1) && i == 0) bits = spread_fifth_bits(bits);
    if (f.type == TYPE_q8_0) bits ^= each_byte(BYTE_BIAS);
    store((uint8_t *)to.words + i * PANEL_ROWS * 4, (vfloat)bits);
}

// Nothing outside the block is read, so its last quad may overlap the one before.
INLINE void transpose_block(Format f, Rows *rows, size_t at, Block to) {
    vuint quad[4];
    load_quad(rows, at + (f.scales_at ? f.scales_at + f.scale_bytes - QUAD_BYTES : 0), quad);
    vuint scales = f.scales_at ? quad[3] >> (32 - 8 * f.scale_bytes) : quad[0];
    if (f.scale_bytes == 1) store_bytes((int8_t *)to.scales, (vint)(scales << 24) >> 24);
    if (f.scale_bytes >= 2) store_halves(to.scales, scales);
    if (f.scale_bytes == 4) store_halves(to.scales + PANEL_ROWS * 2, scales >> 16);
    ROLLED
    for (int next = 0; next < f.words; next += 4) {
        int first = MIN(next, f.words - 4);
        load_quad(rows, at + (f.scales_at ? 0 : f.scale_bytes) + 4 * first, quad);
        UNROLL
        for (int i = 0; i < 4; i++) store_word(f, to, first + i, quad[i]);
    }
}

INLINE void transpose_floats(Format f, Rows *rows, size_t at, uint8_t *to, int vector) {
    vuint quad[4];
    load_quad(rows, at, quad);
    UNROLL
    for (int i = 0; i < QUAD_BYTES / (int)row_bytes(f, 1); i++) {
        Block b = block_at(f, to + i * block_bytes(f), vector, 0);
        if (f.words) store_word(f, b, 0, quad[i % 4]);
        if (!f.words) store_halves(b.scales, quad[i / 2] >> i % 2 * 16);
    }
}

INLINE void transpose_as(Format f, Panel panel, size_t first, size_t bytes, uint8_t *to) {
    TRACK_KERNEL("repack", f, 0);
    size_t step = is_float(f) ? QUAD_BYTES : row_bytes(f, f.size);
    uintptr_t ahead = (uintptr_t)panel.start + (panel.stride + first) * PANEL_ROWS;
    ROLLED
    for (int vector = 0; vector < PANEL_VECTORS; vector++) {
        Rows rows = {panel.start + vector * LANES * panel.stride + first, panel.stride};
        ROLLED
        for (size_t at = 0; at < bytes; at += step) {
            uint8_t *block = to + at * PANEL_ROWS;
            rows.ahead = ahead + (vector * bytes + at) * LANES;
            if (is_float(f)) transpose_floats(f, &rows, at, block, vector);
            if (!is_float(f)) transpose_block(f, &rows, at, block_at(f, block, vector, 0));
        }
    }
}

// `bytes` of each row of a whole panel, from `first` on: whole blocks, or whole quads of floats.
NOINLINE void transpose_rows(int type, const Panel *panel, size_t first, size_t bytes,
                             uint8_t *to) {
#define AS_TRANSPOSE(name, id, ...)                                                                \
    case id: transpose_as(format_of(id), *panel, first, bytes, to); break;
    switch (type) { ALL_FORMATS(AS_TRANSPOSE) }
}

// At a matrix's edges, the rows are first padded with zeros.
NOINLINE void transpose_edge(int type, const Panel *panel, size_t first, size_t bytes,
                             uint8_t *to) {
    Repacked padded, packed;
    size_t stride = round_up(bytes, QUAD_BYTES);
    memset(padded.bytes, 0, PANEL_ROWS * stride);
    for (int row = 0; row < panel->height; row++)
        memcpy(padded.bytes + row * stride, panel->start + row * panel->stride + first, bytes);
    transpose_rows(type, &(Panel){padded.bytes, stride, PANEL_ROWS}, 0, bytes, packed.bytes);
    memcpy(to, packed.bytes, PANEL_ROWS * bytes);
}

// The stretch from `column` on, in the panel layout. If it must be repacked, it is put at `spare`.
INLINE const uint8_t *packed_stretch(Format f, const Panel *panel, size_t column, uint8_t *spare) {
    size_t first = row_bytes(f, column);
    if (!panel->stride) return panel->start + first * PANEL_ROWS;
    size_t bytes = MIN(row_bytes(f, stretch_columns(f)), panel->stride - first);
    if (panel->height < PANEL_ROWS || (is_float(f) && bytes % QUAD_BYTES))
        transpose_edge(f.type, panel, first, bytes, spare);
    else
        transpose_rows(f.type, panel, first, bytes, spare);
    return spare;
}

static void repack(const Matrix *matrix, const uint8_t *rows, int32_t count) {
    Format f = format_of(matrix->type);
    Matrix source = {.type = f.type, .rows = count, .columns = matrix->columns, .mapped = rows};
    for (int64_t index = 0; index * PANEL_ROWS < count; index++) {
        Panel panel = panel_of(&source, f, index);
        uint8_t *to = panel_at(matrix, f, index);
        for (int column = 0; column < matrix->columns; column += stretch_columns(f))
            packed_stretch(f, &panel, column, to + row_bytes(f, column) * PANEL_ROWS);
    }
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
    int id = op->ids[token], row = id % PANEL_ROWS;
    Panel panel = panel_of(&op->table, f, id / PANEL_ROWS);
    // Its neighbours in a file are left on the disk.
    if (panel.stride) panel.start += row * panel.stride, panel.height = 1, row = 0;
    int vector = row / LANES, lane = row % LANES;
    Repacked spare;
    const uint8_t *block = NULL;
    float *y = op->y + token * op->table.columns;
    for (int column = 0; column < op->table.columns; column += f.size, block += block_bytes(f)) {
        if (column % stretch_columns(f) == 0)
            block = packed_stretch(f, &panel, column, spare.bytes);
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

// A cache is two sets of planes. Its runs lie as [page][head][slot][run], with each head padded to
// whole runs, so one head's page is contiguous in each plane. A K-quant's block spans heads, so its
// supers lie as [page][slot][block].
#pragma once
#include "formats.cuh"

constexpr int PAGE = 32;
// Below any score, and finite, so that a row that has seen nothing yet makes no NaN.
constexpr float NO_PEAK = -1e30f;

// GGUF's numbers.
enum Type {
    F32_TYPE,
    F16_TYPE,
    Q4_0_TYPE,
    Q5_0_TYPE = 6,
    Q8_0_TYPE = 8,
    Q4_K_TYPE = 12,
    Q5_K_TYPE
};

// The keys or the values.
struct Half {
    Planes planes;
    int type, heads, size;
    // A run's bytes in each plane, or eight runs' in the last.
    int bytes[4];

    INLINE int runs() const { return ceil_div(size, RUN); }
    INLINE int supers() const { return ceil_div(heads * runs(), 8); }

    INLINE u32 index(int page, int head, int slot, int run) const {
        return ((page * heads + head) * PAGE + slot) * runs() + run;
    }

    INLINE u32 super_index(int page, int head, int slot, int run) const {
        return (page * PAGE + slot) * supers() + (head * runs() + run) / 8;
    }

    template <class F> INLINE typename F::Raw load(int page, int head, int slot, int run) const {
        return F::load(planes, index(page, head, slot, run), super_index(page, head, slot, run));
    }

    template <class F> INLINE void prefetch(int page, int head, int slot, int slots) const {
        F::prefetch(planes, index(page, head, slot, 0), slots * runs());
        F::prefetch_supers(planes, super_index(page, 0, slot, 0), slots * supers());
    }
};

// A cache with its page table. A cache that an op lacks has no pages.
struct Cache {
    Half halves[2];
    int pages, table_width;
    const int *table;
    Rows table_rows;

    // −1 if the address is out of range.
    INLINE int page(int sequence, int position) const {
        const Rows &rows = table_rows;
        if (!rows.allows(sequence, rows.live()) || !rows.allows(position, table_width * PAGE))
            return -1;
        int found = table[u64(sequence) * table_width + position / PAGE];
        return rows.allows(found, pages) ? found : -1;
    }
};

// Calls `use` with a value of the format's type. The branch is the same for a whole warp, and is
// taken once for many values, so one kernel serves all 64 pairs of types.
template <class Use> INLINE void with_format(int type, Use use) {
    switch (type) {
    case F32_TYPE: return use(F32{});
    case F16_TYPE: return use(F16{});
    case Q8_0_TYPE: return use(Q8_0{});
    case Q5_0_TYPE: return use(Q5_0{});
    case Q4_0_TYPE: return use(Q4_0{});
    case Q5_K_TYPE: return use(Q5_K{});
    case Q4_K_TYPE: return use(Q4_K{});
    default: return use(BF16{});
    }
}

// The Hadamard transform of each `size` of a warp's 128 values, of which each lane has a quad.
INLINE Quad mixed(Quad x, int size) {
    if (size == 1) return x;
    auto butterfly = [&](int i, int j, float factor) {
        const float a = x.at[i] * factor, b = x.at[j] * factor;
        x.at[i] = a + b, x.at[j] = a - b;
    };
    butterfly(0, 1, rsqrtf(size)), butterfly(2, 3, rsqrtf(size));
    if (size > 2) butterfly(0, 2, 1), butterfly(1, 3, 1);
    UNROLL
    for (int i = 1; i < 32; i *= 2) {
        if (4 * i >= size) break;
        const float sign = lane_id() & i ? -1 : 1;
        UNROLL
        for (float &value : x.at) value = sign * value + __shfl_xor_sync(ALL_LANES, value, i);
    }
    return x;
}

// The first and the last position that a token reads.
struct Reach {
    int first, last;
};

struct Attention {
    Rows rows;
    // The cache, and then the recent one.
    Cache caches[2];
    // `spans` takes the place of the other three, and the cache then holds the step's own rows.
    const int *positions, *last_positions, *sequences, *spans;
    // `scales`, if given, are what the cached keys and the values were divided by.
    const float *q, *value_q, *sinks, *scales;
    float *y;
    float scale;
    int window, group;

    INLINE int position(int token) const {
        return spans ? token : rows.checked(positions[token], caches[0].table_width * PAGE);
    }

    INLINE int sequence(int token) const { return spans ? 0 : sequences[token]; }

    INLINE Reach reach(int token) const {
        if (spans) {
            const Span span = rows.span(spans, token);
            return {span.start, span.stop - 1};
        }
        const int own = position(token), room = caches[0].table_width * PAGE - own;
        const int ahead = last_positions ? rows.checked(u32(last_positions[token]) - own, room) : 0;
        return {max(own + 1 - window, 0), own + ahead};
    }

    // Where a token that reads as far as `last` finds `position`.
    INLINE const Cache &source(int last, int position) const {
        return caches[caches[1].pages && position / PAGE == last / PAGE];
    }
};

// Head norm, RoPE and Hadamard, each of which may be left out. A warp takes a head from memory to
// its registers, and from there to y or the cache.
#pragma once
#include "encode.cuh"

enum Which { QUERY, KEY, VALUE };

struct Source {
    const float *x, *norm;
    int heads, size, hadamard;
};

struct Write {
    Rows rows;
    // By `Which`. One that is left out has no heads.
    Source sources[3];
    Cache caches[2];
    const int *positions, *sequences;
    const float *frequencies;
    float *y;
    int pairs, interleaved;
    float magnitude, eps;

    // What the block can do for heads of this kind while they are being computed. A barrier must
    // follow.
    INLINE void prepare(int which, int position, Angle *angles) const {
        for (int i = threadIdx.x; which != VALUE && i < pairs; i += blockDim.x)
            angles[i] = angle_of(position * frequencies[i], magnitude);
        touch_norm(which);
    }

    INLINE void touch_norm(int which) const {
        const Source &source = sources[which];
        if (source.norm && 8 * threadIdx.x < source.size) prefetch(source.norm + 8 * threadIdx.x);
    }

    // Each lane loads the partners that RoPE gives its values, so only the Hadamard trades any.
    INLINE Head transformed(int which, int token, int head, const Angle *angles) const {
        const Source &source = sources[which];
        const int size = head < source.heads ? source.size : 0;
        const int turned = which == VALUE ? 0 : min(2 * pairs, size);
        const float *x = source.x + (u64(token) * source.heads + head) * size, *norm = source.norm;
        Head y;
        float squares = 0;
        UNROLL
        for (int j = 0; j < 4 * HEAD_STEPS; j++) {
            const int i = j / 4 * 128 + 4 * lane_id() + j % 4;
            const bool is_second = interleaved ? j % 2 : i >= pairs, turns = i < turned;
            const int partner = i + (interleaved ? 1 : pairs) * (is_second ? -1 : 1);
            const float own = i < size ? x[i] : 0, other = turns ? x[partner] : 0;
            const float own_weight = norm && i < size ? norm[i] : 1;
            const float other_weight = norm && turns ? norm[partner] : 1;
            Angle angle = {0, 1};
            if (turns) angle = angles[interleaved ? i / 2 : min(i, partner)];
            squares += own * own;
            y.quads[j / 4].at[j % 4] = own * own_weight * angle.cos +
                                       other * other_weight * (is_second ? angle.sin : -angle.sin);
        }
        const float factor = norm ? inverse_rms(warp_sum(squares), source.size, eps) : 1;
        UNROLL
        for (Quad &quad : y.quads) {
            UNROLL
            for (float &value : quad.at) value *= size ? factor : 0;
            quad = mixed(quad, source.hadamard);
        }
        return y;
    }

    INLINE void store_query(int token, int head, const Head &x) const {
        const Source &source = sources[QUERY];
        float *row = y + (u64(token) * source.heads + head) * source.size;
        UNROLL
        for (int s = 0; s < HEAD_STEPS; s++)
            store_quad(row, 32 * s + lane_id(), source.size, x.quads[s]);
    }

    // A block takes HEADS heads. `block` counts from the first of kind `which`. `with_type` calls
    // its second argument with the format of that half of the cache.
    template <class WithType>
    INLINE void run_block(int token, int which, int block, WithType with_type) const {
        for (; block * HEADS >= sources[which].heads; which++)
            block -= ceil_div(sources[which].heads, HEADS);
        const int head = block * HEADS + warp_id(), position = positions[token];
        Angle *angles = dynamic_shared<Angle>();
        prepare(which, position, angles);
        auto find = [&](const Cache &cache) {
            return which != QUERY && cache.pages ? cache.page(sequences[token], position) : -1;
        };
        const int page = find(caches[0]), recent_page = find(caches[1]), slot = position % PAGE;
        __syncthreads();
        wait_for_inputs();

        const Head x = transformed(which, token, head, angles);
        if (which == QUERY && head < sources[QUERY].heads) store_query(token, head, x);
        if (recent_page >= 0)
            store_head<F16>(caches[1].halves[which - KEY], recent_page, head, slot, x);
        if (page < 0) return;
        with_type(which - KEY, [&](auto format) {
            Range *ranges = reinterpret_cast<Range *>(angles + pairs);
            store_head<decltype(format)>(caches[0].halves[which - KEY], page, head, slot, x,
                                         ranges);
        });
    }
};

/* One kernel for each op of docs/ops.md. ggplug_blocks.h is compiled in front of this file.
 *
 * Every launch has the same shape. Dimension 1 is the live rows. Dimension 0 is a fixed number of
 * work items, which share out the row's values, heads or runs with FOR_EACH. No two items write
 * one place, so there are no barriers.
 */

/* A View is two arguments: its buffer, and where its rows lie in that. */
typedef struct {
    long offset, nbytes, row_bytes, width, type;
} Layout;

#define VIEW(name) global uchar *name##_buffer, Layout name
#define CACHE VIEW(keys), VIEW(values), int page_size, int heads
#define ROW(type, view, row) ((global type *)(view##_buffer + view.offset + (row) * view.row_bytes))
#define FOR_EACH(i, count) for (int i = get_global_id(0); i < (count); i += get_global_size(0))

/* The cache's row for a position in the sequence of token t. */
#define CACHE_ROW(t, position)                                                                     \
    ggplug_cache_row(ROW(int, page_table, 0), page_table.width, page_size,                         \
                     *ROW(int, sequences, t), position)

/* The tokens that share one decoding of a weight. */
#define TILE 8

/* Kahan's sum, for rows so long that a plain one drifts. */
typedef struct {
    float total, lost;
} Sum;

static void accumulate(Sum *sum, float term) {
    float corrected = term - sum->lost, total = sum->total + corrected;
    sum->lost = (total - sum->total) - corrected;
    sum->total = total;
}

kernel void add(VIEW(out), VIEW(x), VIEW(addend)) {
    int t = get_global_id(1);
    bool is_vector = addend.nbytes == addend.row_bytes;
    global float *other = ROW(float, addend, is_vector ? 0 : t);
    FOR_EACH(i, out.width) ROW(float, out, t)[i] = ROW(float, x, t)[i] + other[i];
}

kernel void glu(VIEW(out), VIEW(gate), VIEW(up)) {
    int t = get_global_id(1);
    FOR_EACH(i, out.width) {
        float g = ROW(float, gate, t)[i];
        ROW(float, out, t)[i] = g / (1 + exp(-g)) * ROW(float, up, t)[i];
    }
}

kernel void gather(VIEW(out), VIEW(x), VIEW(rows)) {
    int t = get_global_id(1);
    FOR_EACH(i, out.width) ROW(float, out, t)[i] = ROW(float, x, *ROW(int, rows, t))[i];
}

/* An item decodes a run of 32 values. A row of floats may end inside its last run. */
kernel void lookup(VIEW(out), VIEW(table), VIEW(ids)) {
    int t = get_global_id(1), width = table.width;
    FOR_EACH(run, (width + GGPLUG_RUN - 1) / GGPLUG_RUN) {
        int first = run * GGPLUG_RUN;
        float decoded[GGPLUG_RUN];
        ggplug_decode(table.type, ROW(uchar, table, *ROW(int, ids, t)), width, first, decoded);
        for (int i = 0; i < min(GGPLUG_RUN, width - first); i++)
            ROW(float, out, t)[first + i] = decoded[i];
    }
}

static float dot_run(const float *decoded, global const float *x, int count) {
    float4 sums = 0;
    int i = 0;
    for (; i + 4 <= count; i += 4) sums += vload4(0, decoded + i) * vload4(0, x + i);
    for (; i < count; i++) sums.x += decoded[i] * x[i];
    return sums.x + sums.y + sums.z + sums.w;
}

/* An item multiplies a row of the weight by TILE tokens, since decoding costs more than the
 * products do. The items of a tile's first token do the whole tile. */
kernel void matmul(VIEW(out), VIEW(x), VIEW(weight)) {
    int t = get_global_id(1), width = weight.width;
    if (t % TILE != 0) return;
    int tokens = min(TILE, (int)get_global_size(1) - t);
    FOR_EACH(n, out.width) {
        Sum sums[TILE] = {{0}};
        for (int first = 0; first < width; first += GGPLUG_RUN) {
            int count = min(GGPLUG_RUN, width - first);
            float decoded[GGPLUG_RUN];
            ggplug_decode(weight.type, ROW(uchar, weight, n), width, first, decoded);
            for (int j = 0; j < tokens; j++)
                accumulate(&sums[j], dot_run(decoded, ROW(float, x, t + j) + first, count));
        }
        for (int j = 0; j < tokens; j++) ROW(float, out, t + j)[n] = sums[j].total;
    }
}

/* An item normalizes a run as long as the weight: the whole row, or one head. */
kernel void rms_norm(VIEW(out), VIEW(x), VIEW(weight), float eps) {
    int t = get_global_id(1), size = weight.width;
    FOR_EACH(run, x.width / size) {
        global float *from = ROW(float, x, t) + run * size, *to = ROW(float, out, t) + run * size;
        Sum squares = {0};
        for (int i = 0; i < size; i++) accumulate(&squares, from[i] * from[i]);
        float scale = rsqrt(squares.total / size + eps);
        for (int i = 0; i < size; i++) to[i] = from[i] * scale * ROW(float, weight, 0)[i];
    }
}

/* An item turns a head. */
kernel void rope(VIEW(out), VIEW(x), VIEW(positions), VIEW(frequencies), int head_size,
                 int interleaved) {
    int t = get_global_id(1), pairs = frequencies.width;
    FOR_EACH(head, x.width / head_size) {
        global float *from = ROW(float, x, t) + head * head_size;
        global float *to = ROW(float, out, t) + head * head_size;
        for (int i = 0; i < pairs; i++) {
            int a = interleaved ? 2 * i : i, b = interleaved ? a + 1 : a + pairs;
            float angle = *ROW(int, positions, t) * ROW(float, frequencies, 0)[i];
            float cosine = cos(angle), sine = sin(angle);
            to[a] = from[a] * cosine - from[b] * sine;
            to[b] = from[a] * sine + from[b] * cosine;
        }
        for (int i = 2 * pairs; i < head_size; i++) to[i] = from[i];
    }
}

kernel void kv_write(CACHE, VIEW(k), VIEW(v), VIEW(positions), VIEW(sequences), VIEW(page_table)) {
    int t = get_global_id(1);
    long row = CACHE_ROW(t, *ROW(int, positions, t));
    FOR_EACH(i, k.width) ggplug_store(keys.type, ROW(uchar, keys, row), i, ROW(float, k, t)[i]);
    FOR_EACH(i, v.width) ggplug_store(values.type, ROW(uchar, values, row), i, ROW(float, v, t)[i]);
}

/* An item attends for one query head. Its softmax keeps no scores: when a larger one turns up, it
 * scales down what it has summed so far. */
kernel void attention(VIEW(out), CACHE, VIEW(q), VIEW(positions), VIEW(sequences), VIEW(page_table),
                      float scale) {
    int t = get_global_id(1), key_size = keys.width / heads, value_size = values.width / heads;
    int query_heads = q.width / key_size;
    FOR_EACH(head, query_heads) {
        int cache_head = head / (query_heads / heads);
        global float *query = ROW(float, q, t) + head * key_size;
        global float *y = ROW(float, out, t) + head * value_size;
        float largest = -INFINITY, total = 0;
        for (int i = 0; i < value_size; i++) y[i] = 0;
        for (int position = 0; position <= *ROW(int, positions, t); position++) {
            long row = CACHE_ROW(t, position);
            ggplug_bytes key = ROW(uchar, keys, row), value = ROW(uchar, values, row);
            float score = 0;
            for (int i = 0; i < key_size; i++)
                score += query[i] * ggplug_load(keys.type, key, cache_head * key_size + i);
            score *= scale;
            float shrink = exp(fmin(largest - score, 0)), share = exp(fmin(score - largest, 0));
            largest = fmax(largest, score);
            total = total * shrink + share;
            for (int i = 0; i < value_size; i++) {
                float term = ggplug_load(values.type, value, cache_head * value_size + i);
                y[i] = y[i] * shrink + share * term;
            }
        }
        for (int i = 0; i < value_size; i++) y[i] /= total;
    }
}

/* One item keeps the best k in order, by insertion. An equal value stays behind earlier ones. */
kernel void top_k(VIEW(values), VIEW(ids), VIEW(x), int k) {
    if (get_global_id(0) != 0) return;
    int t = get_global_id(1);
    global float *best = ROW(float, values, t);
    global int *best_ids = ROW(int, ids, t);
    for (int id = 0; id < x.width; id++) {
        float value = ROW(float, x, t)[id];
        int place = min(id, k);
        for (; place > 0 && value > best[place - 1]; place--) {
            if (place == k) continue; /* The last one drops out. */
            best[place] = best[place - 1];
            best_ids[place] = best_ids[place - 1];
        }
        if (place < k) {
            best[place] = value;
            best_ids[place] = id;
        }
    }
}

/* One item sums the row, less its largest value so that nothing overflows. */
kernel void log_sum_exp(VIEW(out), VIEW(x)) {
    if (get_global_id(0) != 0) return;
    int t = get_global_id(1);
    float largest = -INFINITY;
    for (int i = 0; i < x.width; i++) largest = fmax(largest, ROW(float, x, t)[i]);
    Sum sum = {0};
    for (int i = 0; i < x.width; i++) accumulate(&sum, exp(ROW(float, x, t)[i] - largest));
    *ROW(float, out, t) = largest + log(sum.total);
}

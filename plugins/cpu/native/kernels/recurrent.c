// The causal convolution, the gated delta rule and the selective scan.
//
// None mixes its columns, so a task is a strip of columns of one sequence, and takes the tokens
// in order. A slot holds exactly what the next token would have found, so where a step ends makes
// no difference.
//
// Workspace: the first token of each sequence, and then the count of all tokens.
#include "formats.h"

enum { CONV_STRIP = 128, CONV_CUTS = 4, DELTA_VECTORS = 4, DELTA_STRIP = DELTA_VECTORS * LANES };
enum { SCAN_TOKENS = 4, SCAN_VECTORS = 2, SCAN_STRIP = SCAN_VECTORS * LANES };

// One sequence's tokens. With no `source`, it starts from zeros.
typedef struct {
    int64_t first, end;
    const float *source;
    float *target;
} Tokens;

// Fills the workspace. Returns the count of sequences, or -1 for an index out of range.
static int find_sequences(const Slots *at) {
    if (!all_below(at->sequences, *at->rows, *at->table_rows)) return -1;
    int count = 0;
    for (int t = 0; t < *at->rows; t++) {
        if (at->token_slots && at->token_slots[t] >= at->slots) return -1;
        if (t > 0 && at->sequences[t] == at->sequences[t - 1]) continue;
        const int32_t *pair = at->table + 2 * (int64_t)at->sequences[t];
        if (at->positions[t] < 0 || !all_below(pair + 1, 1, at->slots)) return -1;
        if (at->positions[t] > 0 && !all_below(pair, 1, at->slots)) return -1;
        at->firsts[count++] = t;
    }
    at->firsts[count] = *at->rows;
    return count;
}

static Tokens tokens_at(const Slots *at, int64_t index) {
    int first = at->firsts[index];
    const int32_t *pair = at->table + 2 * (int64_t)at->sequences[first];
    const float *source = at->positions[first] ? at->data + (size_t)pair[0] * at->size : NULL;
    return (Tokens){first, at->firsts[index + 1], source, at->data + (size_t)pair[1] * at->size};
}

// Where the state after this token is to be kept, or null.
INLINE float *token_slot(const Slots *at, int64_t token) {
    if (!at->token_slots || at->token_slots[token] < 0) return NULL;
    return at->data + (size_t)at->token_slots[token] * at->size;
}

// A strip of the row of x at `token`, which may lie before these tokens. A slot is [row][channel].
INLINE const float *conv_row(const CausalConv *op, Tokens it, int64_t token, int64_t left) {
    static const float zeros[CONV_STRIP];
    if (token >= it.first) return op->x + token * op->channels + left;
    return it.source ? it.source + (token - it.first + op->taps - 1) * op->channels + left : zeros;
}

// Stores the rows before `end`, the oldest first, because the source may be the slot.
INLINE void store_rows(const CausalConv *op, Tokens it, int64_t end, int64_t left, int width,
                       float *slot) {
    for (int64_t j = 0; j < op->taps - 1; j++)
        memmove(slot + j * op->channels + left, conv_row(op, it, end - (op->taps - 1) + j, left),
                width * sizeof(float));
}

typedef struct {
    const CausalConv *op;
    int strip;
} ConvJob;

static void conv_strip(const void *context, int64_t task, int thread) {
    const ConvJob *job = context;
    const CausalConv *op = job->op;
    int64_t strips = ceil_div(op->channels, job->strip), left = task % strips * job->strip;
    int width = MIN(op->channels - left, job->strip), taps = op->taps;
    Tokens it = tokens_at(&op->at, task / strips);

    float weights[MAX_TAPS][CONV_STRIP];
    for (int j = 0; j < taps; j++)
        for (int i = 0; i < width; i++) weights[j][i] = op->weight[(left + i) * taps + j];
    for (int64_t t = it.first; t < it.end; t++) {
        const float *rows[MAX_TAPS];
        for (int j = 0; j < taps; j++) rows[j] = conv_row(op, it, t - (taps - 1) + j, left);
        for (int i = 0; i < width; i += LANES) {
            vfloat sum = op->bias ? load_some(op->bias + left + i, width - i) : (vfloat){0};
            for (int j = 0; j < taps; j++)
                sum = vfma(load_some(weights[j] + i, width - i), load_some(rows[j] + i, width - i),
                           sum);
            if (op->silu) sum *= vsigmoid(sum);
            store_some(op->y + t * op->channels + left + i, sum, width - i);
        }
        float *kept = token_slot(&op->at, t);
        if (kept) store_rows(op, it, t + 1, left, width, kept);
    }
    store_rows(op, it, it.end, left, width, it.target);
}

static bool causal_conv(Pool *pool, const void *arguments) {
    const CausalConv *op = arguments;
    int sequences = find_sequences(&op->at);
    if (sequences < 0) return false;
    int cuts = cuts_for(pool, sequences * ceil_div(op->channels, CONV_STRIP), CONV_CUTS);
    ConvJob job = {op, CONV_STRIP / CONV_CUTS * (CONV_CUTS / cuts)};
    parallel_for(pool, sequences * ceil_div(op->channels, job.strip), conv_strip, &job);
    return true;
}

// Puts a part of the state that these tokens start from in their target, to be updated there.
INLINE float *start_in_target(Tokens it, size_t offset, size_t bytes) {
    if (!it.source) memset(it.target + offset, 0, bytes);
    if (it.source && it.source != it.target) memcpy(it.target + offset, it.source + offset, bytes);
    return it.target + offset;
}

INLINE float softplus(float x) { return MAX(x, 0) + log1pf(expf(-fabsf(x))); }

// One token on `width` columns of a head's matrix, which are stored together as [key][width]. The
// lengths of q and k are taken out of the sums, not out of the vectors.
INLINE void delta_token(const GatedDelta *op, int64_t token, int head, int left, int width,
                        float *state) {
    int64_t size = op->key_size, keys = op->key_heads * size, gate = token * op->heads + head;
    const float *row = op->qkv + token * (2 * keys + op->heads * op->value_size);
    int key_head = op->grouped ? head / (op->heads / op->key_heads) : head % op->key_heads;
    const float *q = row + key_head * size, *k = q + keys;
    const float *value = row + 2 * keys + head * op->value_size + left;
    float q_scale = 1 / sqrtf((sum_squares(q, size) + op->eps) * size);
    float k_scale = 1 / sqrtf(sum_squares(k, size) + op->eps);
    float decay = expf(op->rate[head] * softplus(op->alpha[gate] + op->bias[head]));
    float strength = 1 / (1 + expf(-op->beta[gate]));

    vfloat recalled[DELTA_VECTORS] = {0}, change[DELTA_VECTORS] = {0}, y[DELTA_VECTORS] = {0};
#define EACH_VECTOR                                                                                \
    UNROLL                                                                                         \
    for (int v = 0, at = 0; v < DELTA_VECTORS; v++, at += LANES)                                   \
        if (at < width)
    for (int64_t i = 0; i < size; i++) {
        const float *line = state + i * width;
        EACH_VECTOR recalled[v] = vfma(vsplat(k[i]), load_some(line + at, width - at), recalled[v]);
    }
    EACH_VECTOR {
        vfloat error = load_some(value + at, width - at) - recalled[v] * (decay * k_scale);
        change[v] = error * (strength * k_scale);
    }
    for (int64_t i = 0; i < size; i++) {
        float *line = state + i * width;
        vfloat key = vsplat(k[i]), query = vsplat(q[i]);
        EACH_VECTOR {
            // Decoding comes to each strip once, and finds it in no cache.
            if (at * sizeof(float) % CACHE_LINE == 0)
                prefetch(line + at, size * width * sizeof *line);
            vfloat updated = vfma(key, change[v], load_some(line + at, width - at) * decay);
            store_some(line + at, updated, width - at);
            y[v] = vfma(query, updated, y[v]);
        }
    }
    EACH_VECTOR store_some(op->y + gate * op->value_size + left + at, y[v] * q_scale, width - at);
}

typedef struct {
    const GatedDelta *op;
    int strip;
} DeltaJob;

static void delta_strip(const void *context, int64_t task, int thread) {
    const DeltaJob *job = context;
    const GatedDelta *op = job->op;
    int strips = ceil_div(op->value_size, job->strip), head = task / strips % op->heads;
    int left = task % strips * job->strip, width = MIN(op->value_size - left, job->strip);
    Tokens it = tokens_at(&op->at, task / strips / op->heads);

    size_t offset = (size_t)(head * op->value_size + left) * op->key_size;
    size_t bytes = width * sizeof(float) * op->key_size;
    float *state = start_in_target(it, offset, bytes);
    for (int64_t t = it.first; t < it.end; t++) {
        switch (width) {
        case DELTA_STRIP: delta_token(op, t, head, left, DELTA_STRIP, state); break;
        case DELTA_STRIP / 2: delta_token(op, t, head, left, DELTA_STRIP / 2, state); break;
        default: delta_token(op, t, head, left, width, state);
        }
        float *kept = token_slot(&op->at, t);
        if (kept) memcpy(kept + offset, state, bytes);
    }
}

static bool gated_delta(Pool *pool, const void *arguments) {
    const GatedDelta *op = arguments;
    int sequences = find_sequences(&op->at);
    if (sequences < 0) return false;
    // The strips are also the state's layout, so they must not depend on the batch. A state
    // never leaves its device, whose thread count is fixed.
    bool are_few = op->heads * ceil_div(op->value_size, DELTA_STRIP) < 4 * pool_threads(pool);
    DeltaJob job = {op, are_few ? DELTA_STRIP / 2 : DELTA_STRIP};
    int64_t strips = op->heads * ceil_div(op->value_size, job.strip);
    parallel_for(pool, sequences * strips, delta_strip, &job);
    return true;
}

// What one token gives a head.
typedef struct {
    const float *x, *b, *c;
    float *y;
    float step, decay, skip;
} ScanToken;

// `count` tokens on `width` columns of a head's matrix, which are stored together as [row][width].
// Each value stays in a register through all the tokens, and meets the same sums as with one.
INLINE void scan_strip(const ScanToken *tokens, int count, int64_t rows, int left, int width,
                       float *state) {
    vfloat x[SCAN_TOKENS][SCAN_VECTORS] = {0}, y[SCAN_TOKENS][SCAN_VECTORS] = {0};
    ScanToken own[SCAN_TOKENS]; // The stores to the state cannot change a copy.
    memcpy(own, tokens, count * sizeof *own);
#define EACH_TOKEN_AND_VECTOR                                                                      \
    UNROLL                                                                                         \
    for (int t = 0; t < count; t++) UNROLL                                                         \
    for (int v = 0, at = 0; v < SCAN_VECTORS; v++, at += LANES)                                    \
        if (at < width)
    EACH_TOKEN_AND_VECTOR {
        vfloat input = load_some(own[t].x + left + at, width - at);
        x[t][v] = input * own[t].step, y[t][v] = input * own[t].skip;
    }
    for (int64_t i = 0; i < rows; i++, state += width) {
        vfloat s[SCAN_VECTORS] = {0};
        EACH_TOKEN_AND_VECTOR {
            // Decoding comes to each strip once, and finds it in no cache.
            if (count == 1 && at * sizeof(float) % CACHE_LINE == 0)
                prefetch(state + at, PREFETCH_BYTES);
            if (t == 0) s[v] = load_some(state + at, width - at);
            s[v] = vfma(vsplat(own[t].b[i]), x[t][v], s[v] * own[t].decay);
            y[t][v] = vfma(vsplat(own[t].c[i]), s[v], y[t][v]);
            if (t == count - 1) store_some(state + at, s[v], width - at);
        }
    }
    EACH_TOKEN_AND_VECTOR store_some(own[t].y + left + at, y[t][v], width - at);
}

// A task has `width` columns of a head, which are whole strips.
typedef struct {
    const SelectiveScan *op;
    int width;
} ScanJob;

static void scan_columns(const void *context, int64_t task, int thread) {
    const ScanJob *job = context;
    const SelectiveScan *op = job->op;
    int64_t parts = ceil_div(op->head_size, job->width), first = task % parts * job->width;
    int64_t end = MIN(first + job->width, op->head_size);
    int64_t head = task / parts % op->heads, size = op->head_size, rows = op->state_size;
    int64_t values = op->heads * size, stride = values + 2 * op->groups * rows;
    Tokens it = tokens_at(&op->at, task / parts / op->heads);
    size_t offset = (head * size + first) * rows, bytes = (end - first) * rows * sizeof(float);
    float *state = start_in_target(it, offset, bytes);

    for (int64_t t = it.first; t < it.end;) {
        // A run of tokens ends early where the state is to be kept.
        ScanToken tokens[SCAN_TOKENS];
        float *kept = NULL;
        int count = 0;
        for (; count < SCAN_TOKENS && t < it.end && !kept; count++, t++) {
            const float *row = op->xbc + t * stride, *x = row + head * size;
            const float *b = row + values + head / (op->heads / op->groups) * rows;
            float step = softplus(op->dt[t * op->heads + head] + op->bias[head]);
            float *y = op->y + t * values + head * size, decay = expf(op->rate[head] * step);
            tokens[count] =
                (ScanToken){x, b, b + op->groups * rows, y, step, decay, op->skip[head]};
            kept = token_slot(&op->at, t);
            // Rows lie too far apart for the processor to guess.
            for (int i = first; i < end; i += CACHE_LINE / sizeof(float))
                prefetch(x + i, SCAN_TOKENS * stride * sizeof(float));
        }
        for (int left = first; left < end; left += SCAN_STRIP) {
            float *strip = state + (left - first) * rows;
            if (size - left < SCAN_STRIP)
                for (int i = 0; i < count; i++)
                    scan_strip(tokens + i, 1, rows, left, size - left, strip);
            else if (count < SCAN_TOKENS)
                for (int i = 0; i < count; i++)
                    scan_strip(tokens + i, 1, rows, left, SCAN_STRIP, strip);
            else
                scan_strip(tokens, SCAN_TOKENS, rows, left, SCAN_STRIP, strip);
        }
        if (kept) memcpy(kept + offset, state, bytes);
    }
}

static bool selective_scan(Pool *pool, const void *arguments) {
    const SelectiveScan *op = arguments;
    int sequences = find_sequences(&op->at);
    if (sequences < 0) return false;
    int64_t heads = (int64_t)sequences * op->heads, strips = ceil_div(op->head_size, SCAN_STRIP);
    ScanJob job = {op, strips / cuts_for(pool, heads, strips) * SCAN_STRIP};
    parallel_for(pool, heads * ceil_div(op->head_size, job.width), scan_columns, &job);
    return true;
}

/* Each op's arguments. Written by `python scripts/op_header.py`, from the ops' definitions.
 *
 * docs/ops.md has each op's whole meaning. An argument that is not set has its default, which
 * for None is NULL or 0. A release only adds ops, and arguments at the end of a struct.
 */
// clang-format off
#ifndef GGPLUG_OPS_H
#define GGPLUG_OPS_H

enum { GGPLUG_TOKENS, GGPLUG_OUTPUTS, GGPLUG_SEQUENCES, GGPLUG_COPIES };
enum { GGPLUG_SILU, GGPLUG_GELU, GGPLUG_SIGMOID, GGPLUG_CLAMPED_SILU };

/* y = x + addend, where the addend is a tensor like x, or a vector that is added to each row */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *addend;
} ggplug_add;

/* y[t] = softmax(scale × q[t] · Kᵀ) · V for each head, over positions 0 to positions[t] of token
 * t's sequence */
typedef struct {
    uint32_t struct_size;
    const ggplug_cache *cache;
    const ggplug_view *q;
    const ggplug_view *positions;
    const ggplug_view *sequences;
    const ggplug_view *page_table;
    float scale;
    int32_t window;
    const ggplug_view *sinks;
    const ggplug_cache *recent;
    const ggplug_view *recent_table;
    const ggplug_view *last_positions;
    const ggplug_view *value_q;
} ggplug_attention;

/* `rope` with several positions for each row: θ = float32(positions[axes[i]] × frequencies[i]) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *positions;
    const ggplug_view *frequencies;
    const ggplug_view *axes;
    int32_t head_size;
    int32_t gap;
} ggplug_axial_rope;

/* y[t, c] = silu(Σ weight[c, j] × x[t − (taps − 1) + j, c]), over j from 0 to taps − 1 */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *state;
    const ggplug_view *x;
    const ggplug_view *weight;
    const ggplug_view *positions;
    const ggplug_view *sequences;
    const ggplug_view *slot_table;
    const ggplug_view *token_slots;
    int32_t silu;
    const ggplug_view *bias;
} ggplug_causal_conv;

/* y = min(max(x, low), high) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    float low;
    float high;
} ggplug_clamp;

/* Copies page sources[i] of the cache to page targets[i] */
typedef struct {
    uint32_t struct_size;
    const ggplug_cache *cache;
    const ggplug_view *sources;
    const ggplug_view *targets;
} ggplug_copy_pages;

/* y = glu(expert_matmul(x, gate), expert_matmul(x, up)) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *gate;
    const ggplug_view *up;
    const ggplug_view *ids;
    int32_t activation;
    const ggplug_view *gate_bias;
    const ggplug_view *up_bias;
} ggplug_expert_glu;

/* y[t, i] = x[t, i] · weight[ids[t, i]]ᵀ + bias[ids[t, i]], for each of a token's k choices */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *weight;
    const ggplug_view *ids;
    const ggplug_view *bias;
} ggplug_expert_matmul;

/* For each value head, with its matrix S of key size × value size, and token by token: S ← S ×
 * exp(rate × softplus(alpha + bias)); S ← S + k ⊗ (v − k · S) × σ(beta); y = q · S / sqrt(key
 * size) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *state;
    const ggplug_view *qkv;
    const ggplug_view *alpha;
    const ggplug_view *beta;
    const ggplug_view *rate;
    const ggplug_view *bias;
    int32_t key_heads;
    int32_t key_size;
    float eps;
    const ggplug_view *positions;
    const ggplug_view *sequences;
    const ggplug_view *slot_table;
    const ggplug_view *token_slots;
    int32_t grouped;
} ggplug_gated_delta;

/* y[i] = x[rows[i]] */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *rows;
} ggplug_gather;

/* y = x × σ(sqrt(8 / π) × (x + 0.044715 x³)), or if `exact`, x × (1 + erf(x / √2)) / 2 */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    int32_t exact;
} ggplug_gelu;

/* y = gate × σ(gate) × up, where σ(x) = 1 / (1 + exp(−x)) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *gate;
    const ggplug_view *up;
    int32_t activation;
} ggplug_glu;

/* y[i] = Σ (−1)^popcount(i & j) × x[j] / sqrt(size), over each run of `size` values in a row */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    int32_t size;
} ggplug_hadamard;

/* Stores k[t] and v[t] at token t's place in the cache, rounded to the cache's types */
typedef struct {
    uint32_t struct_size;
    const ggplug_cache *cache;
    const ggplug_view *k;
    const ggplug_view *v;
    const ggplug_view *positions;
    const ggplug_view *sequences;
    const ggplug_view *page_table;
} ggplug_kv_write;

/* y = c / sqrt(mean(c²) + eps) × weight + bias, where c = x − mean(x), over each row */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *weight;
    const ggplug_view *bias;
    float eps;
} ggplug_layer_norm;

/* y = log(Σ exp(x)) over each row */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
} ggplug_log_sum_exp;

/* y[t] = table[ids[t]] */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *table;
    const ggplug_view *ids;
} ggplug_lookup;

/* y = x · weightᵀ */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *weight;
} ggplug_matmul;

/* y = x · weightᵀ + addend, where the addend is a residual or a bias */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *weight;
    const ggplug_view *addend;
} ggplug_matmul_add;

/* y = x × factor, where the factor is a tensor like x, or a vector that multiplies each row */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *factor;
} ggplug_mul;

/* y = glu(rms_norm(x) · gateᵀ, rms_norm(x) · upᵀ) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *norm;
    float eps;
    const ggplug_view *gate;
    const ggplug_view *up;
    int32_t activation;
} ggplug_norm_glu;

/* y[i] = rms_norm(x) · weights[i]ᵀ + biases[i], for sibling weights whose types may differ */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *norm;
    float eps;
    const ggplug_view *const *weights;
    int32_t weights_count;
    const ggplug_view *const *biases;
    int32_t biases_count;
} ggplug_norm_project;

/* y = x / sqrt(mean(x²) + eps) × weight, over each run of len(weight) values in a row */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *weight;
    float eps;
} ggplug_rms_norm;

/* Turns pair i of each head by θ = float32(position × frequencies[i]): (a, b) → magnitude × (a
 * cos θ − b sin θ, a sin θ + b cos θ) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *positions;
    const ggplug_view *frequencies;
    int32_t head_size;
    int32_t interleaved;
    float magnitude;
} ggplug_rope;

/* y = rope(q), and writes rope(k) and v to the cache */
typedef struct {
    uint32_t struct_size;
    const ggplug_cache *cache;
    const ggplug_view *q;
    const ggplug_view *k;
    const ggplug_view *v;
    const ggplug_view *positions;
    const ggplug_view *sequences;
    const ggplug_view *page_table;
    const ggplug_view *frequencies;
    int32_t interleaved;
    const ggplug_view *q_norm;
    const ggplug_view *k_norm;
    float eps;
    float magnitude;
    int32_t key_hadamard;
    int32_t value_hadamard;
    const ggplug_cache *recent;
    const ggplug_view *recent_table;
} ggplug_rope_kv_write;

/* shares, ids = the softmax of the k largest of each row, and their ids, in `top_k`'s order */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    int32_t k;
    const ggplug_view *scales;
    int32_t sigmoid;
    const ggplug_view *bias;
    int32_t normalized;
    int32_t groups;
    int32_t used_groups;
} ggplug_route;

/* y = the id that each row draws from its candidates, by top-k, top-p, min-p and temperature */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *logits;
    const ggplug_view *ids;
    const ggplug_view *rules;
} ggplug_sample;

/* y = factor × x, or with a `cap`, cap × tanh(factor × x / cap) */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    float factor;
    float cap;
} ggplug_scale;

/* For each head, with its matrix S of state size × head size, and token by token: Δ =
 * softplus(dt + bias); S ← S × exp(rate × Δ) + B ⊗ x × Δ; y = C · S + skip × x */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *state;
    const ggplug_view *xbc;
    const ggplug_view *dt;
    const ggplug_view *rate;
    const ggplug_view *bias;
    const ggplug_view *skip;
    int32_t groups;
    int32_t state_size;
    const ggplug_view *positions;
    const ggplug_view *sequences;
    const ggplug_view *slot_table;
    const ggplug_view *token_slots;
} ggplug_selective_scan;

/* y = values `start` to `start + size` of each run of `run` values in a row of x */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    int32_t run;
    int32_t start;
    int32_t size;
} ggplug_slice;

/* y[t] = softmax(scale × q[t] · Kᵀ) · V for each head, over the rows of k and v in spans[t] */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *q;
    const ggplug_view *k;
    const ggplug_view *v;
    const ggplug_view *spans;
    int32_t head_size;
    float scale;
} ggplug_span_attention;

/* y[i] = the mean of the rows of x in spans[i] */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *spans;
} ggplug_span_mean;

/* values, ids = the k largest of each row, largest first, and the lower id first among equals */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    int32_t k;
} ggplug_top_k;

/* y[t] = Σ shares[t, i] × x[t, i], over a token's k choices */
typedef struct {
    uint32_t struct_size;
    const ggplug_view *x;
    const ggplug_view *shares;
} ggplug_weighted_sum;

#endif

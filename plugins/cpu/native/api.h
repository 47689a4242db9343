// All that Python calls. cffi parses this file too, so it holds declarations and nothing else.
//
// Python checks every size against the op's shape rule. Kernels check the indices that are data.
// A `rows` field points at a live count, which changes between runs. Activations are dense f32.

typedef struct Pool Pool;

enum { MAX_HADAMARD = 128, MAX_TAPS = 16, MAX_ROUTED = 4096 };
typedef enum { UNGATED, SILU, GELU, SIGMOID, CLAMPED_SILU } Activation;

// Of an IQ1, IQ2 or IQ3 type, as kernels/codebooks.c describes it. Levels have a centre added: the
// narrow one if none is larger, since AVX2 multiplies five bits faster than seven.
enum { CODED_CENTRE = 64, NARROW_CENTRE = 15 };
typedef struct {
    uint16_t packed[2048]; // An entry's codes, with those of its even values in the low byte.
    uint32_t codes[2048];  // The same in nibbles.
    int8_t levels[16];
} Codebook;

// A weight in the panel layout of kernels/formats.h. `type` is a GGUF id. If it is `mapped`, its
// rows are read there as they lie in the file, until another thread sets `is_filled`.
typedef struct {
    uint8_t *panels;
    int32_t type, rows, columns;
    const Codebook *codebook; // Or null.
    const uint8_t *mapped;
    const bool *is_filled; // Null if it has no panels.
} Matrix;

// A matrix's first `count` rows, as they lie in a file.
typedef struct {
    Matrix matrix;
    int32_t count;
    const char *path;
    int64_t offset;
    size_t bytes;
} Piece;

typedef struct {
    const int32_t *rows;
    Matrix table;
    const int32_t *ids;
    float *y;
} Lookup;

// y = x · weightᵀ + addend. A bias has `addend_stride` 0. The activation is for an op's gate.
typedef struct {
    Matrix weight;
    const float *addend;
    int32_t addend_stride;
    float *y;
    Activation activation;
} Projection;

// Projections of one input, after a norm if there is one. With a `gate` there is one projection,
// whose y gets the GLU of the two.
typedef struct {
    const int32_t *rows;
    const float *x, *norm;
    float eps;
    const Projection *projections;
    int32_t projection_count;
    const Projection *gate;
    uint8_t *workspace;
} Linear;

// The weights and biases are those of the first of `experts`, and the others follow them.
typedef struct {
    const int32_t *rows, *ids;
    const float *x;
    const Projection *projection, *gate;
    int32_t experts, k;
    bool shared_input;
    uint8_t *workspace;
} Experts;

// A mapped stack of experts.
typedef struct {
    const uint8_t *start;
    size_t expert_bytes;
} Stack;

typedef struct {
    const int32_t *rows, *ids;
    int32_t k, experts;
    const Stack *stacks;
    int32_t stack_count;
} ReadAhead;

typedef struct {
    const int32_t *rows;
    const float *x, *shares;
    float *y;
    int32_t width, k;
} WeightedSum;

typedef struct {
    const int32_t *rows;
    const float *x, *weight;
    float *y;
    int32_t width, run;
    float eps;
} Norm;

typedef struct {
    const int32_t *rows;
    const float *x, *weight, *bias;
    float *y;
    int32_t width;
    float eps;
} LayerNorm;

// Of `add` and `mul`. A vector has `b_stride` 0.
typedef struct {
    const int32_t *rows;
    const float *a, *b;
    float *y;
    int32_t width, b_stride;
} Add;

typedef struct {
    const int32_t *rows;
    const float *gate, *up;
    float *y;
    int32_t width;
    bool one_gate;
    Activation activation;
} Glu;

typedef struct {
    const int32_t *rows;
    const float *x;
    float *y;
    int32_t width;
    bool exact;
} Gelu;

typedef struct {
    const int32_t *rows;
    const float *x;
    float *y;
    int32_t width;
    float low, high;
} Clamp;

// A `cap` of 0 is none.
typedef struct {
    const int32_t *rows;
    const float *x;
    float *y;
    int32_t width;
    float factor, cap;
} Scale;

typedef struct {
    const int32_t *rows;
    const float *x;
    float *y;
    int32_t runs, run, start, size;
} Slice;

// x may be y.
typedef struct {
    const int32_t *rows;
    const float *x;
    float *y;
    int32_t width, size;
} Hadamard;

typedef struct {
    const int32_t *rows, *x_rows, *ids;
    const float *x;
    float *y;
    int32_t width;
} Gather;

// For top_k and log_sum_exp.
typedef struct {
    const int32_t *rows;
    const float *x;
    float *y;
    int32_t *ids;
    int32_t width, k;
} Reduction;

typedef struct {
    const int32_t *rows;
    const float *logits;
    const int32_t *ids, *rules;
    int32_t *y;
    int32_t width;
} Sample;

typedef struct {
    Reduction choice;
    const float *scales, *bias;
    int32_t groups, used_groups;
    bool sigmoid, normalized;
} Route;

typedef struct {
    const float *x, *norm;
    float *y;
    int32_t heads;
} RopeTarget;

// Q and K share the sines and cosines. An unused target has no heads.
typedef struct {
    const int32_t *rows, *positions;
    const float *frequencies;
    RopeTarget targets[2];
    int32_t head_size, pairs;
    bool interleaved;
    float magnitude, eps;
} Rope;

// A row has `axis_count` positions.
typedef struct {
    const int32_t *rows, *positions;
    const float *x, *frequencies, *axes;
    float *y;
    int32_t heads, head_size, pairs, gap, axis_count;
} AxialRope;

// `heads` counts those of k and v, and `group` is the query heads for each.
typedef struct {
    const int32_t *rows, *spans;
    const float *q, *k, *v;
    float *y;
    int32_t heads, group, size;
    float scale;
    uint8_t *workspace;
} SpanAttention;

typedef struct {
    const int32_t *rows, *x_rows, *spans;
    const float *x;
    float *y;
    int32_t width;
} SpanMean;

typedef struct {
    uint8_t *data;
    int32_t pages, heads, key_size, value_size, key_type, value_type;
} Cache;

typedef struct {
    const int32_t *rows, *positions, *sequences, *table, *table_rows;
    int32_t table_width;
} Addresses;

typedef struct {
    Cache cache;
    Addresses at;
    const float *k, *v;
} KVWrite;

// `group` is the query heads for each of the cache's. A `window` of 0 is none. Where no token
// reads ahead, `last_positions` are the positions.
typedef struct {
    Cache cache;
    Addresses at;
    const int32_t *last_positions;
    const float *q;
    float *y;
    int32_t group, window;
    float scale;
    uint8_t *workspace;
    const float *sinks, *value_q;
    const int32_t *recent_table;
    Cache recent;
} Attention;

typedef struct {
    Cache cache;
    const int32_t *rows, *sources, *targets;
} CopyPages;

// Recurrent state, and its addresses. `firsts` is a workspace of one more number than the rows.
typedef struct {
    float *data;
    int32_t slots, size;
    const int32_t *rows, *positions, *sequences, *table, *table_rows;
    const int32_t *token_slots; // Or null.
    int32_t *firsts;
} Slots;

typedef struct {
    Slots at;
    const float *x, *weight;
    float *y;
    int32_t channels, taps, silu;
    const float *bias; // Or null.
} CausalConv;

typedef struct {
    Slots at;
    const float *qkv, *alpha, *beta, *rate, *bias;
    float *y;
    int32_t key_heads, key_size, heads, value_size;
    float eps;
    int32_t grouped;
} GatedDelta;

typedef struct {
    Slots at;
    const float *xbc, *dt, *rate, *bias, *skip;
    float *y;
    int32_t groups, state_size, heads, head_size;
} SelectiveScan;

// Takes one of the structs above. Returns false, with nothing written, if an index is out of range.
typedef bool (*Kernel)(Pool *pool, const void *arguments);

typedef struct {
    Kernel kernel;
    const void *arguments;
} Step;

// The kernels of one instruction set. Layouts and workspaces differ from one set to the next.
typedef struct {
    const char *name;
    int32_t panel_rows, page_size;

    // Writes `count` rows of finite floats as a file's blocks. `importance` is NULL, or has a
    // weight for each column. False for a type that it cannot write, which no rows are needed to
    // learn.
    bool (*encode)(int32_t type, const float *rows, const float *importance, int64_t count,
                   int32_t columns, uint8_t *blocks);
    // Fills the panels of the matrix's first `count` rows.
    void (*repack)(const Matrix *matrix, const uint8_t *rows, int32_t count);
    // Reads each piece into `spare` and repacks it. False if one cannot be read.
    bool (*load)(const Piece *pieces, int32_t count, uint8_t *spare);
    size_t (*page_bytes)(const Cache *cache);
    // `block_sizes` is the sum of the distinct block sizes among the weights.
    size_t (*linear_workspace)(int32_t columns, int32_t block_sizes, int32_t rows, int32_t threads);
    size_t (*expert_workspace)(int32_t columns, int32_t block_sizes, int32_t choices,
                               int32_t experts);
    size_t (*attention_workspace)(const Cache *cache, int32_t group, int32_t rows, int32_t threads);
    size_t (*span_workspace)(int32_t size, int32_t group, int32_t rows, int32_t threads);

    Kernel lookup, linear, norm, add, glu, scale, slice, hadamard, gather, top_k, log_sum_exp;
    Kernel rope, kv_write, attention, copy_pages;
    Kernel route, experts, weighted_sum, causal_conv, gated_delta, selective_scan, mul;
    Kernel layer_norm, gelu, clamp, axial_rope, span_attention, span_mean, sample;

    // The ceilings. `sweep` reads a buffer, in a power of two of streams for each thread. `spin`
    // returns how many int8 or f32 operations it did.
    void (*sweep)(Pool *pool, const uint8_t *buffer, size_t bytes, int32_t streams);
    double (*spin)(Pool *pool, bool floats);
} Kernels;

// The instruction sets that this processor runs, the best first, and then NULL.
const Kernels *ggplug_kernels(int32_t rank);

// Runs the steps in order. Returns the index of the one that refused its indices, or -1.
int32_t ggplug_run(Pool *pool, const Step *steps, int32_t count);

// A kernel. It asks the disk for all the chosen experts at once, where faults would ask for a few
// pages at a time.
bool ggplug_read_ahead(Pool *pool, const void *arguments);

// `threads` counts the caller. NULL if the system gives no more threads.
Pool *ggplug_pool_create(int32_t threads);
void ggplug_pool_destroy(Pool *pool);
// Reports how many tasks the step has in each of its rounds, and runs none of them.
bool ggplug_count_tasks(int32_t threads, const Step *step, void (*report)(int64_t tasks));

// The physical cores that this process may use, less the very slow ones, within its container's
// quota. `root` is put before the paths of the system's files, and is empty outside tests.
int32_t ggplug_usable_cores(const char *root);

// Writes the processor's model name, if the system tells it, into zeroed memory.
void ggplug_processor_name(char name[64]);

// Zeroed, page-aligned memory that costs nothing until it is touched, or NULL. `dense` says that
// all of it will be, so that huge pages waste nothing.
uint8_t *ggplug_allocate(size_t bytes, bool dense);
void ggplug_free(uint8_t *memory, size_t bytes);
// Keeps the memory out of swap until it is freed. False if the system refuses.
bool ggplug_lock(const uint8_t *memory, size_t bytes);

// Reading a mapped file past its end, or from a failing disk, is a bus fault. A guarded mapping
// turns to zeros instead, and its guard tells of that. NULL if there is no memory.
typedef struct Guard Guard;
Guard *ggplug_guard(const uint8_t *mapping, size_t bytes);
bool ggplug_has_faulted(const Guard *guard);
void ggplug_unguard(Guard *guard);
// Call it before each use of a guarded mapping, since any library may take the signal over.
void ggplug_catch_faults(void);
// Takes the pages of these bytes out of the process, and leaves them in the system's cache.
void ggplug_release_pages(const uint8_t *mapped, size_t bytes);

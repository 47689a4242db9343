// Reductions of rows as wide as a vocabulary. First a task is one piece of a row. Then a task is a
// row, and reduces the results of its pieces in the same way.
#include "../vector/vector.h"

// The pieces' results lie on the stack, which has room for MOST_RESULTS.
enum { PIECE_VALUES = 8192, MOST_RESULTS = 8192 };

// `results` is laid out as [row][piece].
typedef struct {
    const Reduction *op;
    int64_t pieces;
    float *results;
    int32_t *ids;
} PieceJob;

// Counts from the start of the first row.
INLINE int64_t piece_start(const PieceJob *job, int64_t piece) {
    return piece * job->op->width / job->pieces;
}

// Insertion: once the list has settled, almost every value fails the first comparison.
static void top_k_row(const void *context, int64_t row, int thread) {
    const Reduction *op = context;
    const float *x = op->x + row * op->width;
    float *values = op->y + row * op->k, smallest = 0;
    int32_t *ids = op->ids + row * op->k;
    for (int id = 0, k = op->k, width = op->width; id < width; id++) {
        if (id >= k && !(x[id] > smallest)) continue;
        int place = MIN(id, k - 1);
        for (; place > 0 && x[id] > values[place - 1]; place--) {
            values[place] = values[place - 1];
            ids[place] = ids[place - 1];
        }
        values[place] = x[id];
        ids[place] = id;
        smallest = values[MIN(id, k - 1)];
    }
}

static void top_k_piece(const void *context, int64_t task, int thread) {
    const PieceJob *job = context;
    int64_t k = job->op->k, start = piece_start(job, task), end = piece_start(job, task + 1);
    int32_t *ids = job->ids + task * k;
    Reduction piece = {NULL, job->op->x + start, job->results + task * k, ids, end - start, k};
    top_k_row(&piece, 0, thread);
    for (int i = 0; i < k; i++) ids[i] += start % job->op->width;
}

// Equal candidates are in the order of their ids, so the pieces make no difference.
static void top_k_of_pieces(const void *context, int64_t row, int thread) {
    const PieceJob *job = context;
    Reduction all = *job->op;
    all.x = job->results, all.width = job->pieces * all.k;
    top_k_row(&all, row, thread);
    int32_t *ids = all.ids + row * all.k;
    for (int i = 0; i < all.k; i++) ids[i] = job->ids[row * all.width + ids[i]];
}

static bool top_k(Pool *pool, const void *arguments) {
    const Reduction *op = arguments;
    float results[MOST_RESULTS];
    int32_t ids[MOST_RESULTS];
    int64_t rows = *op->rows;
    int64_t most = MIN(op->width / PIECE_VALUES, MOST_RESULTS / op->k / MAX(rows, 1));
    PieceJob job = {op, cuts_for(pool, rows, most), results, ids};
    if (job.pieces == 1) {
        parallel_for(pool, rows, top_k_row, op);
        return true;
    }
    parallel_for(pool, rows * job.pieces, top_k_piece, &job);
    parallel_for(pool, rows, top_k_of_pieces, &job);
    return true;
}

// A row's last values, with -∞ in the lanes past its end.
INLINE vfloat load_logits(const float *x, int count) {
    vfloat values = load_some(x, count);
    for (int lane = count; lane < LANES; lane++) values[lane] = -INFINITY;
    return values;
}

// The peak is finite, so that a piece with nothing but −∞ gives −∞ and not NaN.
static float log_sum_exp_of(const float *x, int width) {
    vfloat peaks = vsplat(-FLT_MAX), sums = {0};
    for (int i = 0; i < width; i += LANES) peaks = vmax(peaks, load_logits(x + i, width - i));
    float peak = max_lanes(peaks);
    for (int i = 0; i < width; i += LANES) sums += vexp(load_logits(x + i, width - i) - peak);
    return peak + logf(sum_lanes(sums));
}

static void log_sum_exp_piece(const void *context, int64_t task, int thread) {
    const PieceJob *job = context;
    int64_t start = piece_start(job, task);
    job->results[task] = log_sum_exp_of(job->op->x + start, piece_start(job, task + 1) - start);
}

static void log_sum_exp_of_pieces(const void *context, int64_t row, int thread) {
    const PieceJob *job = context;
    job->op->y[row] = log_sum_exp_of(job->results + row * job->pieces, job->pieces);
}

// The pieces change the rounding, so they depend on the width alone.
static bool log_sum_exp(Pool *pool, const void *arguments) {
    Reduction op = *(const Reduction *)arguments;
    float results[MOST_RESULTS];
    PieceJob job = {&op, MIN(ceil_div(op.width, PIECE_VALUES), MOST_RESULTS), results};
    for (int64_t left = *op.rows, rows; left > 0; left -= rows) {
        rows = MIN(left, MOST_RESULTS / job.pieces);
        parallel_for(pool, rows * job.pieces, log_sum_exp_piece, &job);
        parallel_for(pool, rows, log_sum_exp_of_pieces, &job);
        op.x += rows * op.width, op.y += rows;
    }
    return true;
}

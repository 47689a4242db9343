// A mixture of experts. A choice is one of a token's k experts, and has a row of y.
//
// The choices are sorted by expert and cut into bands, which go through the tiles of linear.c.
// First a task gathers and rounds a part of one band. Then a task is one panel of a band's expert.
// A row's result does not depend on its band.
//
// Workspace: [each band's batch][bands][counts][sorted choices].
#include "formats.h"

typedef struct {
    int32_t expert, first, count;
} ExpertBand;

typedef struct {
    const Experts *op;
    Batch all;
    ExpertBand *bands;
    int parts;
} ExpertJob;

INLINE size_t most_bands(int choices, int experts) { return experts + choices / BAND_TOKENS; }

static size_t expert_workspace(int32_t columns, int32_t block_sizes, int32_t choices,
                               int32_t experts) {
    return batch_bytes(columns, block_sizes, choices) +
           most_bands(choices, experts) * sizeof(ExpertBand) +
           ((size_t)experts + choices) * sizeof(int32_t);
}

// A counting sort. Returns the count of bands.
static int sort_choices(ExpertJob *job, int32_t *places, int32_t *sorted) {
    const Experts *op = job->op;
    int bands = 0;
    memset(places, 0, op->experts * sizeof *places);
    for (int i = 0; i < job->all.tokens; i++) places[op->ids[i]]++;
    for (int expert = 0, first = 0; expert < op->experts; expert++) {
        int end = first + places[expert];
        places[expert] = first;
        for (; first < end; first = MIN(first + BAND_TOKENS, end))
            job->bands[bands++] = (ExpertBand){expert, first, MIN(end - first, BAND_TOKENS)};
    }
    for (int i = 0; i < job->all.tokens; i++) sorted[places[op->ids[i]]++] = i;
    job->all.targets = sorted;
    return bands;
}

static void gather_band(const void *context, int64_t task, int thread) {
    const ExpertJob *job = context;
    const Experts *op = job->op;
    ExpertBand it = job->bands[task / job->parts];
    Batch band = part_of(job->all, it.first, it.count);
    int part = task % job->parts;
    for (int t = it.count * part / job->parts; t < it.count * (part + 1) / job->parts; t++)
        set_token(&band, t,
                  op->x + row_of(&band, t) / (op->shared_input ? op->k : 1) * band.columns);
}

// Each expert's matrix is padded to whole panels. In a file it is not.
static Projection of_expert(Projection stack, int64_t expert) {
    Matrix *weight = &stack.weight;
    Format f = format_of(weight->type);
    if (weight->mapped) weight->mapped += expert * weight->rows * row_bytes(f, weight->columns);
    if (weight->panels) weight->panels = panel_at(weight, f, expert * panel_count(&stack));
    if (stack.addend) stack.addend += expert * weight->rows;
    return stack;
}

static void expert_panel(const void *context, int64_t task, int thread) {
    const ExpertJob *job = context;
    const Experts *op = job->op;
    int64_t panels = panel_count(op->projection);
    ExpertBand it = job->bands[task / panels];
    Batch band = part_of(job->all, it.first, it.count);
    Projection to = of_expert(*op->projection, it.expert), gate;
    if (op->gate) gate = of_expert(*op->gate, it.expert);
    project_panel(&band, op->gate ? &gate : NULL, &to, task % panels);
}

static bool experts(Pool *pool, const void *arguments) {
    const Experts *op = arguments;
    int choices = *op->rows * op->k, columns = op->projection->weight.columns;
    if (!all_below(op->ids, choices, op->experts)) return false;
    int sizes = block_size(op->gate) | block_size(op->projection);
    ExpertJob job = {op, {op->workspace, 0, choices, columns, sizes}};
    job.bands = (ExpertBand *)(op->workspace + batch_bytes(columns, sizes, choices));
    int32_t *places = (int32_t *)(job.bands + most_bands(choices, op->experts));
    int bands = sort_choices(&job, places, places + op->experts);
    job.parts = cuts_for(pool, bands, choices / MAX(bands, 1));
    parallel_for(pool, bands * job.parts, gather_band, &job);
    parallel_for(pool, bands * panel_count(op->projection), expert_panel, &job);
    return true;
}

INLINE float logistic(float x) { return 1 / (1 + expf(-x)); }

// Sets the keys of all but the best groups to −∞.
static void keep_best_groups(const Route *op, float *keys) {
    int size = op->choice.width / op->groups;
    float marks[MAX_ROUTED / 2];
    for (int group = 0; group < op->groups; group++) {
        float best[2];
        top_k_row(&(Reduction){NULL, keys + group * size, best, (int32_t[2]){0}, size, 2}, 0, 0);
        marks[group] = !op->sigmoid ? best[0]
                       : op->bias   ? best[0] + best[1]
                                    : logistic(best[0]) + logistic(best[1]);
    }
    for (int group = 0; group < op->groups; group++) {
        int better = 0;
        for (int i = 0; i < op->groups; i++)
            better += marks[i] > marks[group] || (marks[i] == marks[group] && i < group);
        if (better < op->used_groups) continue;
        for (int i = 0; i < size; i++) keys[group * size + i] = -INFINITY;
    }
}

static void route_row(const void *context, int64_t row, int thread) {
    const Route *op = context;
    int width = op->choice.width, k = op->choice.k;
    const float *x = op->choice.x + row * width;
    float keys[MAX_ROUTED], *shares = op->choice.y + row * k, peak = -INFINITY, total = 1, sum = 0;
    int32_t *ids = op->choice.ids + row * k;
    for (int i = 0; i < width; i++) peak = MAX(peak, x[i]);
    // Where only normalized shares depend on the softmax's total, it cancels.
    if (!op->sigmoid && (op->bias || !op->normalized)) {
        total = 0;
        for (int i = 0; i < width; i++) total += expf(x[i] - peak);
    }
#define SCORE(i) (op->sigmoid ? logistic(x[i]) : expf(x[i] - peak) / total)
    for (int i = 0; i < width; i++) keys[i] = op->bias ? SCORE(i) + op->bias[i] : x[i];
    if (op->groups > 1) keep_best_groups(op, keys);
    top_k_row(&(Reduction){NULL, keys, shares, ids, width, k}, 0, thread);
    for (int i = 0; i < k; i++) sum += shares[i] = SCORE(ids[i]);
#undef SCORE
    sum = op->normalized ? sum + 1e-20f : 1;
    for (int i = 0; i < k; i++) shares[i] = shares[i] / sum * (op->scales ? op->scales[ids[i]] : 1);
}

static bool route(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const Route *)arguments)->choice.rows, route_row, arguments);
    return true;
}

static void weighted_sum_row(const void *context, int64_t row, int thread) {
    const WeightedSum *op = context;
    for (int64_t i = 0, width = op->width; i < width; i += LANES) {
        vfloat sum = {0};
        for (int64_t choice = row * op->k; choice < (row + 1) * op->k; choice++)
            sum = vfma(load_some(op->x + choice * width + i, width - i), vsplat(op->shares[choice]),
                       sum);
        store_some(op->y + row * width + i, sum, width - i);
    }
}

static bool weighted_sum(Pool *pool, const void *arguments) {
    parallel_for(pool, *((const WeightedSum *)arguments)->rows, weighted_sum_row, arguments);
    return true;
}
